/* DASH-Q's packers, quantizer and adapter. Codes and groups both run through the flat matrix. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "kernels/host/bits.h"
#include "kernels/host/grouped.h"
#include "kernels/host/table.h"

#include <inttypes.h>

enum {
    MOST_PER_PADDED_WORD = 10 /* at 3 bits */
};

/* Words without spare bits make a plain bit stream. */
static bool is_stream(int bits) {
    return 32 % bits == 0;
}

/* `count` is at least 1, and `words` starts at a word's first code. */
static void pack_words(const host_primitives *use, int bits, const uint8_t *codes, uint32_t *words,
                       int64_t count) {
    int per_word = 32 / bits;
    if (is_stream(bits)) {
        words[(count - 1) / per_word] = 0;
        use->pack(bits, codes, (uint8_t *)words, count);
        return;
    }
    uint32_t used_bits = (1u << per_word * bits) - 1;
    int64_t i = 0;
    for (; i + MOST_PER_PADDED_WORD <= count; i += per_word) {
        uint64_t eight;
        memcpy(&eight, codes + i, 8);
        uint64_t two = (uint64_t)(codes[i + 8] | codes[i + 9] << bits);
        *words++ = (uint32_t)(squeeze_codes(eight, bits) | two << 8 * bits) & used_bits;
    }
    for (; i < count; i += per_word) {
        uint32_t word = 0;
        for (int place = 0; place < per_word && i + place < count; place++) {
            word |= (uint32_t)codes[i + place] << place * bits;
        }
        *words++ = word;
    }
}

static uint8_t code_at(const uint32_t *words, int bits, int64_t index) {
    int per_word = 32 / bits;
    return (uint8_t)(words[index / per_word] >> index % per_word * bits & ((1u << bits) - 1));
}

static void unpack_words(const host_primitives *use, int bits, const uint32_t *words, int64_t first,
                         uint8_t *codes, int64_t count) {
    if (is_stream(bits)) {
        unpack_from(use, bits, (const uint8_t *)words, first, codes, count);
        return;
    }
    int per_word = 32 / bits;
    int64_t i = 0;
    for (; i < count && (first + i) % per_word; i++) {
        codes[i] = code_at(words, bits, first + i);
    }
    /* Each word writes ten codes, and the next one overwrites those that were not real. */
    const uint32_t *word = words + (first + i) / per_word;
    for (; i + MOST_PER_PADDED_WORD <= count; i += per_word, word++) {
        uint64_t eight = *word;
        SPREAD_CODES(eight, bits);
        memcpy(codes + i, &eight, 8);
        codes[i + 8] = *word >> 24 & 7;
        codes[i + 9] = *word >> 27 & 7;
    }
    for (; i < count; i++) {
        codes[i] = code_at(words, bits, first + i);
    }
}

static void read_codes(const grouped_layer *layer, int64_t first, int64_t count, uint8_t *codes,
                       void *scratch) {
    (void)scratch;
    const qc_call *call = layer->call;
    unpack_words(host_primitives_of(call), call->bits, qc_input(call, "W_q_packed")->data,
                 first * call->k, codes, count * call->k);
}

static void read_terms(const grouped_layer *layer, const char *name, int64_t row, float *terms) {
    const host_primitives *use = host_primitives_of(layer->call);
    const qc_tensor *stored = qc_input(layer->call, name);
    int64_t first = row * layer->call->k / layer->group_size;
    int64_t count = ceil_div(row_phase(layer, row) + layer->call->k, layer->group_size);
    use->widen(stored->dtype, float_address(stored->data, stored->dtype, first), terms, count);
    use->round(layer->weight_dtype, terms, count);
}

static void read_groups(const grouped_layer *layer, int64_t first, int64_t count, float *scales,
                        float *zeros) {
    for (int64_t i = 0; i < count; i++) {
        read_terms(layer, "scale", first + i, scales + i * layer->groups);
        read_terms(layer, "zero", first + i, zeros + i * layer->groups);
    }
}

grouped_layer dashq_host_layer(const qc_call *call) {
    bool crosses_rows = call->k % call->group_size != 0;
    return (grouped_layer){.call = call,
                           .group_size = call->group_size,
                           .groups = ceil_div(call->k, call->group_size) + crosses_rows,
                           .crosses_rows = crosses_rows,
                           .weight_dtype = call->dtype,
                           .rounds_bias = true,
                           .read_codes = read_codes,
                           .read_groups = read_groups};
}

/* Packs codes `first` onward of the whole matrix; `first` starts a word. */
static void store_codes(const host_task *task, const uint8_t *codes, int64_t first, int64_t count) {
    int bits = task->call->bits;
    uint32_t *words = qc_output(task->call, "W_q_packed")->data;
    pack_words(task->use, bits, codes, words + first / (32 / bits), count);
}

static qc_status pack_codes(const host_task *task) {
    const uint8_t *codes = qc_input(task->call, "codes")->data;
    TRY(check_codes(codes, task->call->bits, task->first, task->count, task->error));
    store_codes(task, codes + task->first, task->first, task->count);
    return QC_OK;
}

static host_loop pack_loop(const qc_call *call) {
    return host_code_loop(pack_codes, qc_input(call, "codes"), 32 / call->bits);
}

static qc_status unpack_codes(const host_task *task) {
    uint8_t *codes = qc_output(task->call, "codes")->data;
    unpack_words(task->use, task->call->bits, qc_input(task->call, "W_q_packed")->data, task->first,
                 codes + task->first, task->count);
    return QC_OK;
}

static host_loop unpack_loop(const qc_call *call) {
    return host_code_loop(unpack_codes, qc_output(call, "codes"), 32 / call->bits);
}

static qc_status quantize_groups(const host_task *task) {
    const qc_call *call = task->call;
    const qc_tensor *weight = qc_input(call, "weight");
    uint16_t *scales = qc_output(call, "scale")->data;
    uint16_t *zeros = qc_output(call, "zero")->data;
    int64_t size = call->group_size;
    int32_t top = (1 << call->bits) - 1;
    for (int64_t i = 0, group = task->first; i < task->count; i++, group++) {
        value_range range;
        TRY(weight_range(task, weight, group * size, size, &range));
        scales[group] = f32_to_f16(fmaxf((range.high - range.low) / (float)top, 0x1p-24f));
        float scale = f16_to_f32(scales[group]);
        if (isinf(scale)) {
            return QC_FAIL(task->error, QC_ERROR_VALUE,
                           "group %" PRId64 " spans %g to %g, so its scale overflows f16", group,
                           (double)range.low, (double)range.high);
        }
        zeros[group] = f32_to_f16(fabsf(range.low) / scale);
        code_grid grid = {.scale = scale, .shift = f16_to_f32(zeros[group]), .high = top};
        encode_weights(task, weight, group * size, size, grid, task->bytes + i * size);
    }
    store_codes(task, task->bytes, task->first * size, task->count * size);
    return QC_OK;
}

static host_loop quantize_loop(const qc_call *call) {
    int64_t groups = call->n * call->k / call->group_size;
    int64_t grain = host_grain(groups, call->group_size, 32 / call->bits);
    return (host_loop){quantize_groups, groups, grain, .bytes = grain * call->group_size};
}

const host_op dashq_host_ops[] = {
    {"dashq", "pack", .loop = pack_loop},
    {"dashq", "unpack", .loop = unpack_loop},
    {"dashq", "quantize", .loop = quantize_loop},
    {"dashq", "dequantize", .loop = grouped_dequantize_loop},
    {0},
};
