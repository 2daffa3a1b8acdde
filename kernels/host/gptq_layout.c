/* GPTQ's packers and make_sequential. A task is a run of GPTQ_COLUMNS outputs. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/gptq.h"
#include "kernels/host/grouped.h"
#include "kernels/host/table.h"

#include <inttypes.h>

/* `copies` of the task's codes fit in the scratch. */
static host_loop column_loop(const qc_call *call, qc_status (*run)(const host_task *), int copies) {
    return (host_loop){run, call->n, GPTQ_COLUMNS,
                       .bytes = copies * min_i64(call->n, GPTQ_COLUMNS) * call->k};
}

static qc_status pack_zeros(const host_task *task, const zero_coding *coding, int64_t group) {
    const qc_call *call = task->call;
    int64_t first = group * call->n + task->first;
    const int32_t *zeros = (const int32_t *)qc_input(call, "zeros")->data + first;
    int32_t top = (1 << call->bits) - 1;
    int32_t least = coding->wraps ? 0 : 1;
    uint8_t fields[GPTQ_COLUMNS];
    for (int64_t i = 0; i < task->count; i++) {
        if (zeros[i] < least || zeros[i] > least + top) {
            return QC_FAIL(task->error, QC_ERROR_VALUE,
                           "zeros[%" PRId64 ", %" PRId64 "] is %d, but zero_rule %s holds %d to %d",
                           group, task->first + i, zeros[i], qc_parameter(call, "zero_rule")->text,
                           least, least + top);
        }
        fields[i] = (uint8_t)((zeros[i] - coding->field_bias) & top);
    }
    uint32_t *words = (uint32_t *)qc_output(call, "qzeros")->data + first * call->bits / 32;
    task->use->pack(call->bits, fields, (uint8_t *)words, task->count);
    for (int64_t i = 0; i < task->count * call->bits / 32; i++) {
        words[i] -= coding->word_bias;
    }
    return QC_OK;
}

static qc_status pack_columns(const host_task *task) {
    const qc_call *call = task->call;
    const uint8_t *codes = qc_input(call, "q")->data;
    TRY(check_codes(codes, call->bits, task->first * call->k, task->count * call->k, task->error));
    gptq_write_columns(call, task->first, task->count, codes + task->first * call->k, task->bytes);
    zero_coding coding = zero_coding_of(call);
    for (int64_t group = 0; group < qc_input(call, "zeros")->shape[0]; group++) {
        TRY(pack_zeros(task, &coding, group));
    }
    return QC_OK;
}

static host_loop pack_loop(const qc_call *call) {
    return column_loop(call, pack_columns, 1);
}

static qc_status unpack_columns(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    uint8_t *codes = qc_output(call, "q")->data;
    int32_t *zeros = qc_output(call, "zeros")->data;
    gptq_read_columns(call, task->first, task->count, codes + task->first * call->k, task->bytes);
    zero_coding coding = zero_coding_of(call);
    for (int64_t group = 0; group < qzeros->shape[0]; group++) {
        gptq_read_zeros(call, &coding, qzeros->data, group, task->first, task->count,
                        zeros + group * call->n + task->first);
    }
    return QC_OK;
}

static host_loop unpack_loop(const qc_call *call) {
    return column_loop(call, unpack_columns, 1);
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

qc_status gptq_gather_x(const qc_call *call, const int32_t *x_map, uint16_t *to, qc_error *error) {
    host_loop loop = {gather_rows, call->m, .grain = host_grain(call->m, call->k, 1)};
    return host_loop_run(loop, call, &(gather_job){x_map, to}, NULL, error);
}

static qc_status reorder_columns(const host_task *task) {
    const int32_t *x_map = task->job;
    int64_t k = task->call->k;
    uint8_t *words = task->bytes;
    uint8_t *codes = words + task->count * k;
    uint8_t *sorted = codes + task->count * k;
    gptq_read_columns(task->call, task->first, task->count, codes, words);
    for (int64_t row = 0; row < task->count; row++) {
        for (int64_t i = 0; i < k; i++) {
            sorted[row * k + i] = codes[row * k + x_map[i]];
        }
    }
    gptq_write_columns(task->call, task->first, task->count, sorted, words);
    return QC_OK;
}

/* The sort is over before the loop starts, so the two share the workspace. */
static size_t make_sequential_bytes(const qc_call *call) {
    int64_t loop_bytes = (int64_t)host_loop_bytes(column_loop(call, reorder_columns, 3));
    return (size_t)max_i64(loop_bytes, gptq_host_layer(call).groups * (int64_t)sizeof(int64_t));
}

static qc_status require_even_groups(const grouped_layer *layer, const int64_t *ends,
                                     qc_error *error) {
    for (int64_t group = 0, start = 0; group < layer->groups; start = ends[group++]) {
        int64_t expected = min_i64(layer->group_size, layer->call->k - start);
        if (ends[group] - start != expected) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "g_idx puts %" PRId64 " inputs in group %" PRId64 ", not %" PRId64
                           ", so the layer cannot be made sequential; use gemm, which reads g_idx",
                           ends[group] - start, group, expected);
        }
    }
    return QC_OK;
}

static qc_status make_sequential(const qc_call *call, qc_error *error) {
    int32_t *x_map = qc_output(call, "x_map")->data;
    grouped_layer layer = gptq_host_layer(call);
    grouped_sort(&layer, x_map, call->workspace);
    TRY(require_even_groups(&layer, call->workspace, error));
    TRY(gptq_gather_x(call, x_map, qc_output(call, "x")->data, error));
    return host_loop_run(column_loop(call, reorder_columns, 3), call, x_map, call->workspace,
                         error);
}

const host_op gptq_layout_host_ops[] = {
    {"gptq", "pack", .loop = pack_loop},
    {"gptq", "unpack", .loop = unpack_loop},
    {"gptq", "make_sequential", .workspace_bytes = make_sequential_bytes, .run = make_sequential},
    {0},
};
