/* NF4's quantizer. Codes and groups both run through the flat matrix. */
#include "base/sizes.h"
#include "base/status.h"
#include "kernels/host/quantize.h"
#include "kernels/host/table.h"

#define LEAST_DIVISOR 1e-38f

typedef struct sorted_levels {
    uint8_t codes[TABLE_LEVELS];
    float midpoints[TABLE_LEVELS - 1];
} sorted_levels;

/* Of two equal levels, the lower code comes first. */
static sorted_levels sort_levels(const float *table) {
    sorted_levels sorted;
    for (int code = 0; code < TABLE_LEVELS; code++) {
        int place = code;
        for (; place > 0 && table[sorted.codes[place - 1]] > table[code]; place--) {
            sorted.codes[place] = sorted.codes[place - 1];
        }
        sorted.codes[place] = (uint8_t)code;
    }
    for (int i = 0; i + 1 < TABLE_LEVELS; i++) {
        sorted.midpoints[i] = (table[sorted.codes[i]] + table[sorted.codes[i + 1]]) / 2;
    }
    return sorted;
}

/* The format treats a short last group apart, with arithmetic of its own. */
static qc_status scale_group(const host_task *task, int64_t group, float *values) {
    const qc_call *call = task->call;
    float *absmax = (float *)qc_output(call, "absmax")->data + group;
    int64_t first = group * call->group_size;
    int64_t length = min_i64(call->group_size, call->n * call->k - first);
    value_range range;
    TRY(weight_range(task, qc_input(call, "weight"), first, length, &range));
    float divisor = range_magnitude(range, LEAST_DIVISOR);
    if (length < call->group_size) {
        *absmax = divisor;
        task->use->divide(values, divisor, length);
        return QC_OK;
    }
    *absmax = range_magnitude(range, 0);
    float reciprocal = 1 / divisor;
#pragma omp simd
    for (int64_t i = 0; i < length; i++) {
        values[i] *= reciprocal;
    }
    return QC_OK;
}

static qc_status quantize_groups(const host_task *task) {
    const qc_call *call = task->call;
    const sorted_levels *levels = task->job;
    int64_t first = task->first * call->group_size;
    int64_t count = min_i64(task->count * call->group_size, call->n * call->k - first);
    widen_weights(task, first, count);
    for (int64_t i = 0; i < task->count; i++) {
        TRY(scale_group(task, task->first + i, task->values + i * call->group_size));
    }
    if (count % 2) {
        task->values[count++] = 0;
    }
    const uint8_t *places = task->bytes;
    uint8_t *packed = (uint8_t *)qc_output(call, "packed")->data + first / 2;
    task->use->classify(task->values, levels->midpoints, NIBBLE_BITS, task->bytes, count);
    for (int64_t i = 0; i < count / 2; i++) {
        packed[i] = (uint8_t)(levels->codes[places[2 * i]] << NIBBLE_BITS |
                              levels->codes[places[2 * i + 1]]);
    }
    return QC_OK;
}

static size_t quantize_bytes(const qc_call *call) {
    return host_loop_bytes(flat_group_loop(quantize_groups, call));
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    const weight_format *format = format_find(call->format);
    const char *variant = qc_parameter(call, "quant_type")->text;
    layer_dims dims = {.n = call->n,
                       .k = call->k,
                       .group_size = call->group_size,
                       .bits = call->bits,
                       .variant = format_find_variant(format, variant)};
    packed_layer layer;
    TRY(format_lay_out(format, &dims, &layer, error));
    sorted_levels levels = sort_levels(layer.layout.table);
    return host_loop_run(flat_group_loop(quantize_groups, call), call, &levels, call->workspace,
                         error);
}

const host_op nf4_host_ops[] = {
    {"nf4", "quantize", .workspace_bytes = quantize_bytes, .run = quantize},
    {0},
};
