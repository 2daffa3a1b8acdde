#include "kernels/host/rows.h"

#include "base/tensor.h"

host_loop host_row_loop(qc_status (*run)(const host_task *), int64_t rows, int64_t length) {
    return (host_loop){run, rows, host_grain(rows, length, 1), 2 * length, length};
}

void read_row(const host_primitives *use, const qc_tensor *from, int64_t row, float *values) {
    use->widen(from->dtype, float_address(from->data, from->dtype, row * tensor_row_stride(from)),
               values, from->shape[from->rank - 1]);
}

void write_row(const host_primitives *use, const float *values, const qc_tensor *to, int64_t row) {
    int64_t length = to->shape[to->rank - 1];
    use->narrow(to->dtype, values, float_address(to->data, to->dtype, row * length), length);
}

void gather_values(const float *from, const int32_t *order, float *to, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        to[i] = from[order[i]];
    }
}

typedef struct gather_job {
    const int32_t *x_map;
    uint16_t *to;
} gather_job;

static qc_status gather_rows(const host_task *task) {
    const gather_job *job = task->job;
    const qc_tensor *x = qc_input(task->call, "x");
    int64_t k = task->call->k;
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        const uint16_t *from = (const uint16_t *)x->data + row * tensor_row_stride(x);
        for (int64_t i = 0; i < k; i++) {
            job->to[row * k + i] = from[job->x_map[i]];
        }
    }
    return QC_OK;
}

qc_status gather_f16_x(const qc_call *call, const int32_t *x_map, uint16_t *to, qc_error *error) {
    host_loop loop = {gather_rows, call->m, .grain = host_grain(call->m, call->k, 1)};
    return host_loop_run(loop, call, &(gather_job){x_map, to}, NULL, error);
}

void output_columns_init(output_columns *columns, const qc_call *call, qc_dtype bias_rounding,
                         int64_t first, int64_t count) {
    const qc_tensor *bias = qc_input(call, "bias");
    columns->use = host_primitives_of(call);
    columns->y = qc_output(call, "y");
    columns->n = call->n;
    columns->first = first;
    columns->count = count;
    columns->has_bias = tensor_present(bias);
    if (columns->has_bias) {
        columns->use->widen(bias->dtype, float_address(bias->data, bias->dtype, first),
                            columns->bias, count);
        columns->use->round(bias_rounding, columns->bias, count);
    }
}

void output_columns_store(const output_columns *columns, int64_t row, float *sums) {
    if (columns->has_bias) {
#pragma omp simd
        for (int64_t i = 0; i < columns->count; i++) {
            sums[i] += columns->bias[i];
        }
    }
    const qc_tensor *y = columns->y;
    columns->use->narrow(y->dtype, sums,
                         float_address(y->data, y->dtype, row * columns->n + columns->first),
                         columns->count);
}
