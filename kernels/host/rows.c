#include "kernels/host/rows.h"

#include "base/tensor.h"
#include "kernels/host/table.h"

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

void output_columns_init(output_columns *columns, const qc_call *call, bool rounds_bias,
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
        columns->use->round(rounds_bias ? columns->y->dtype : QC_F32, columns->bias, count);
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
