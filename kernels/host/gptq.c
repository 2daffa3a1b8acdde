/* GPTQ's adapter and its round-to-nearest quantizer. */
#include "kernels/host/gptq.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/grouped.h"
#include "kernels/host/table.h"

#include <float.h>
#include <inttypes.h>

void gptq_read_columns(const qc_call *call, int64_t first, int64_t count, uint8_t *codes,
                       void *words) {
    const host_primitives *use = host_primitives_of(call);
    const uint32_t *qweight = qc_input(call, "qweight")->data;
    int64_t depth = call->k * call->bits / 32;
    use->transpose_words(&(transposition){qweight + first, words, depth, count, call->n, depth});
    use->unpack(call->bits, words, codes, count * call->k);
}

void gptq_write_columns(const qc_call *call, int64_t first, int64_t count, const uint8_t *codes,
                        void *words) {
    const host_primitives *use = host_primitives_of(call);
    uint32_t *qweight = qc_output(call, "qweight")->data;
    int64_t depth = call->k * call->bits / 32;
    use->pack(call->bits, codes, words, count * call->k);
    use->transpose_words(&(transposition){words, qweight + first, count, depth, depth, call->n});
}

zero_coding zero_coding_of(const qc_call *call) {
    const char *rule = qc_parameter(call, "zero_rule")->text;
    zero_coding coding = {.bits = call->bits, .wraps = strcmp(rule, "v1_add") != 0};
    if (strcmp(rule, "v1_word") == 0 && call->bits != 3) {
        coding.word_bias = UINT32_MAX / ((1u << call->bits) - 1); /* 1 in every field */
    } else {
        coding.field_bias = strcmp(rule, "v2") != 0;
    }
    return coding;
}

void gptq_read_zeros(const qc_call *call, const zero_coding *coding, const uint32_t *qzeros,
                     int64_t group, int64_t first, int64_t count, int32_t *zeros) {
    int bits = coding->bits;
    int64_t skipped = first % GPTQ_COLUMNS;
    const uint32_t *stored = qzeros + (group * call->n + first - skipped) * bits / 32;
    uint32_t words[8] = {0};
    for (int64_t i = 0; i * 32 < (skipped + count) * bits; i++) {
        words[i] = stored[i] + coding->word_bias;
    }
    int32_t mask = coding->wraps ? (1 << bits) - 1 : -1;
    for (int64_t i = 0; i < count; i++) {
        zeros[i] =
            (stream_code((const uint8_t *)words, bits, skipped + i) + coding->field_bias) & mask;
    }
}

static void read_codes(const grouped_layer *layer, int64_t first, int64_t count, uint8_t *codes,
                       void *scratch) {
    gptq_read_columns(layer->call, first, count, codes, scratch);
}

static void read_groups(const grouped_layer *layer, int64_t first, int64_t count, float *scales,
                        float *zeros) {
    const qc_call *call = layer->call;
    const qc_tensor *stored = qc_input(call, "scales");
    const uint32_t *qzeros = qc_input(call, "qzeros")->data;
    zero_coding coding = zero_coding_of(call);
    for (int64_t group = 0; group < layer->groups; group++) {
        int32_t points[GROUPED_ROWS];
        gptq_read_zeros(call, &coding, qzeros, group, first, count, points);
        for (int64_t row = 0; row < count; row++) {
            scales[row * layer->groups + group] =
                tensor_float(stored, group * call->n + first + row);
            zeros[row * layer->groups + group] = (float)points[row];
        }
    }
}

grouped_layer gptq_host_layer(const qc_call *call) {
    const qc_tensor *scales = qc_input(call, "scales");
    return (grouped_layer){.call = call,
                           .group_size = call->group_size,
                           .groups = tensor_present(scales) ? scales->shape[0]
                                                            : ceil_div(call->k, call->group_size),
                           .group_of = qc_input(call, "g_idx")->data,
                           .weight_dtype = scales->dtype,
                           .read_codes = read_codes,
                           .read_groups = read_groups};
}

/* False if the scale is out of range. */
static bool fit_grid(value_range range, bool symmetric, int bits, code_grid *grid) {
    if (symmetric) {
        range.high = range_magnitude(range, 0);
        range.low = range.low < 0 ? -range.high : 0;
    }
    if (range.low == 0 && range.high == 0) {
        range = (value_range){-1, 1, true};
    }
    int32_t top = (1 << bits) - 1;
    float scale = (range.high - range.low) / (float)top;
    if (isinf(scale) || scale < FLT_MIN) {
        return false;
    }
    int32_t zero = symmetric ? 1 << (bits - 1) : (int32_t)rintf(-range.low / scale);
    *grid = (code_grid){.scale = scale, .low = -zero, .high = top - zero, .offset = zero};
    return true;
}

static qc_status quantize_rows(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    const qc_tensor *scales = qc_output(call, "scales");
    int32_t *zeros = qc_output(call, "zeros")->data;
    uint8_t *codes = qc_output(call, "q")->data;
    bool symmetric = qc_parameter(call, "sym")->integer;
    for (int64_t row = task->first; row < task->first + task->count; row++) {
        for (int64_t k = 0, group = 0; k < call->k; group++) {
            int64_t first = row * call->k + k;
            int64_t count = min_i64(call->group_size, call->k - k);
            value_range range;
            code_grid grid;
            TRY(weight_range(task, weight, first, count, &range));
            if (!fit_grid(range, symmetric, call->bits, &grid)) {
                return QC_FAIL(task->error, QC_ERROR_VALUE,
                               "group %" PRId64 " of row %" PRId64
                               " spans %g to %g, so its scale is not a normal f32",
                               group, row, (double)range.low, (double)range.high);
            }
            encode_weights(task, weight, first, count, grid, codes + first);
            tensor_set_float(scales, group * call->n + row, grid.scale);
            zeros[group * call->n + row] = grid.offset;
            k += count;
        }
    }
    return QC_OK;
}

/* Neighbouring rows' scales share cache lines, so they go to one thread. */
static host_loop quantize_loop(const qc_call *call) {
    return (host_loop){quantize_rows, call->n, .grain = host_grain(call->n, call->k, GPTQ_COLUMNS)};
}

const host_op gptq_host_ops[] = {
    {"gptq", "quantize", .loop = quantize_loop},
    {"gptq", "dequantize", .loop = grouped_dequantize_loop},
    {0},
};
