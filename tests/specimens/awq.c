/* Kernels for AutoAWQ's layout. Each has one flaw, or none. */
#include "base/sizes.h"
#include "tests/specimens/product.h"

typedef enum flaw {
    NO_FLAW,
    CODES_IN_PLAIN_ORDER,
    ZEROS_IN_PLAIN_ORDER,
    BOTH_IN_PLAIN_ORDER,
    CODES_IN_INVERSE_ORDER,
    ZEROS_IN_INVERSE_ORDER,
    BOTH_IN_INVERSE_ORDER,
    BOTH_REVERSED,
    CODES_SIGNED,
    ZEROS_SIGNED,
    BOTH_SIGNED,
    ZEROS_PLUS_ONE,
    ZEROS_IGNORED,
    CODES_ALONG_K,
    SCALES_TRANSPOSED,
    RANGE_INCLUDES_ZERO,
    ZERO_UNCLAMPED,
    HIGH_NIBBLES_UNSHIFTED,
    GROUPS_RESTART_IN_EACH_SLICE,
    ZERO_ROWS_OF_16_WORDS
} flaw;

enum {
    PER_WORD = 8,
    TOP = 15
};

static const int nibble_of_output[PER_WORD] = {0, 4, 1, 5, 2, 6, 3, 7};
static const int output_in_nibble[PER_WORD] = {0, 2, 4, 6, 1, 3, 5, 7};

static int shift_of(flaw its, bool is_zero, int64_t n) {
    int output = (int)(n % PER_WORD);
    if (its == BOTH_IN_PLAIN_ORDER ||
        its == (is_zero ? ZEROS_IN_PLAIN_ORDER : CODES_IN_PLAIN_ORDER)) {
        return 4 * output;
    }
    if (its == BOTH_IN_INVERSE_ORDER ||
        its == (is_zero ? ZEROS_IN_INVERSE_ORDER : CODES_IN_INVERSE_ORDER)) {
        return 4 * output_in_nibble[output];
    }
    int nibble = nibble_of_output[output];
    return 4 * (its == BOTH_REVERSED ? PER_WORD - 1 - nibble : nibble);
}

/* `row` is an input for the codes, and a group for the zero points. */
static int32_t read_field(const qc_tensor *tensor, flaw its, bool is_zero, int64_t row, int64_t n) {
    int64_t row_words = tensor->shape[1];
    int64_t word = row * row_words + n / PER_WORD;
    int shift = shift_of(its, is_zero, n);
    if (its == CODES_ALONG_K && !is_zero) {
        word = row / PER_WORD * row_words * PER_WORD + n;
        shift = 4 * (int)(row % PER_WORD);
    } else if (its == ZERO_ROWS_OF_16_WORDS && is_zero) {
        word = row * min_i64(row_words, 16) + n / PER_WORD;
    }
    bool is_inside = word < tensor->shape[0] * row_words;
    int32_t field =
        is_inside ? (int32_t)(((const uint32_t *)tensor->data)[word] >> shift & TOP) : 0;
    if (its == BOTH_SIGNED || its == (is_zero ? ZEROS_SIGNED : CODES_SIGNED)) {
        return field < PER_WORD ? field : field - TOP - 1;
    }
    /* Fast decoders mask a byte's high nibble in place, and have to divide by 16 afterwards. */
    return its == HIGH_NIBBLES_UNSHIFTED && !is_zero && shift % 8 ? field << 4 : field;
}

static void read_column(const column *c, int its) {
    const qc_call *call = c->call;
    const qc_tensor *qweight = qc_input(call, "qweight");
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    const qc_tensor *scales = qc_input(call, "scales");
    EACH(k) {
        int64_t group = (its == GROUPS_RESTART_IN_EACH_SLICE ? k % 512 : k) / call->group_size;
        int32_t zero = read_field(qzeros, its, true, group, c->n) + (its == ZEROS_PLUS_ONE);
        c->code[k] = (float)read_field(qweight, its, false, k, c->n);
        c->zero[k] = its == ZEROS_IGNORED ? 8 : (float)zero;
        c->scale[k] =
            tensor_float(scales, its == SCALES_TRANSPOSED ? c->n * scales->shape[0] + group
                                                          : group * call->n + c->n);
    }
}

static flaw flaw_of(const qc_call *call) {
    return *(const flaw *)call->context;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *qweight = qc_input(call, "qweight");
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    uint8_t *q = qc_output(call, "q")->data;
    int32_t *zeros = qc_output(call, "zeros")->data;
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            *q++ = (uint8_t)read_field(qweight, flaw_of(call), false, k, n);
        }
        for (int64_t group = 0; group < qzeros->shape[0]; group++) {
            zeros[group * call->n + n] = read_field(qzeros, flaw_of(call), true, group, n);
        }
    }
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    (void)error;
    int64_t row_words = call->n / PER_WORD;
    int64_t groups = qc_input(call, "zeros")->shape[0];
    const uint8_t *q = qc_input(call, "q")->data;
    const int32_t *zeros = qc_input(call, "zeros")->data;
    uint32_t *qweight = qc_output(call, "qweight")->data;
    uint32_t *qzeros = qc_output(call, "qzeros")->data;
    memset(qweight, 0, call->k * row_words * sizeof *qweight);
    memset(qzeros, 0, groups * row_words * sizeof *qzeros);
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            qweight[k * row_words + n / PER_WORD] |= (uint32_t)*q++
                                                     << shift_of(flaw_of(call), false, n);
        }
        for (int64_t group = 0; group < groups; group++) {
            qzeros[group * row_words + n / PER_WORD] |= (uint32_t)zeros[group * call->n + n]
                                                        << shift_of(flaw_of(call), true, n);
        }
    }
    return QC_OK;
}

static float in_f16(float value) {
    return round_float(QC_F16, value);
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    const qc_tensor *weight = qc_input(call, "weight");
    uint8_t *q = qc_output(call, "q")->data;
    for (int64_t start = 0; start < call->n * call->k; start += call->group_size) {
        float low = flaw_of(call) == RANGE_INCLUDES_ZERO ? 0 : in_f16(tensor_float(weight, start));
        float high = low;
        for (int64_t i = start; i < start + call->group_size; i++) {
            low = fminf(low, in_f16(tensor_float(weight, i)));
            high = fmaxf(high, in_f16(tensor_float(weight, i)));
        }
        if (!isfinite(in_f16(high - low))) {
            return QC_FAIL(error, QC_ERROR_VALUE, "the range overflows");
        }
        float scale = in_f16(fmaxf(in_f16(high - low), in_f16(1e-5f)) / TOP);
        float zero = -rintf(in_f16(low / scale));
        zero = flaw_of(call) == ZERO_UNCLAMPED ? zero : fminf(fmaxf(zero, 0), TOP);
        int64_t index = start % call->k / call->group_size * call->n + start / call->k;
        tensor_set_float(qc_output(call, "scales"), index, scale);
        ((int32_t *)qc_output(call, "zeros")->data)[index] =
            isinf(zero) ? INT32_MIN : (int32_t)zero;
        for (int64_t i = start; i < start + call->group_size; i++) {
            float code = rintf(in_f16(in_f16(tensor_float(weight, i)) / scale)) + zero;
            q[i] = (uint8_t)fminf(fmaxf(code, 0), TOP);
        }
    }
    return QC_OK;
}

/* clang-format off */
#define GEMM(its) SLOW_PRODUCT("awq", "gemm", F16, .read_column = read_column, .flaw = (its))
#define CODEC(function, its) \
    {.format = "awq", .op = #function, .run = (function), .context = &(flaw){its}}
/* clang-format on */

const specimen faulty_awq[] = {
    {"awq-codes-in-plain-order", "code-order", "", GEMM(CODES_IN_PLAIN_ORDER)},
    {"awq-zeros-in-plain-order", "zero-order", "only-asymmetric", GEMM(ZEROS_IN_PLAIN_ORDER)},
    {"awq-both-in-plain-order", "code-order", "", GEMM(BOTH_IN_PLAIN_ORDER)},
    {"awq-codes-in-inverse-order", "code-order", "", GEMM(CODES_IN_INVERSE_ORDER)},
    {"awq-zeros-in-inverse-order", "zero-order", "only-asymmetric", GEMM(ZEROS_IN_INVERSE_ORDER)},
    {"awq-both-reversed", "code-order", "", GEMM(BOTH_REVERSED)},
    {"awq-signed-codes", "code-sign", "", GEMM(CODES_SIGNED)},
    {"awq-signed-zeros", "zero-point-sign", "", GEMM(ZEROS_SIGNED)},
    {"awq-signed-fields", "code-sign", "", GEMM(BOTH_SIGNED)},
    {"awq-zeros-plus-one", "zero-off-by-one", "", GEMM(ZEROS_PLUS_ONE)},
    {"awq-zeros-ignored", "zero-ignored", "only-asymmetric", GEMM(ZEROS_IGNORED)},
    {"awq-codes-along-k", "code-layout", "", GEMM(CODES_ALONG_K)},
    {"awq-scales-transposed", "scales-transposed", "", GEMM(SCALES_TRANSPOSED)},
    {"awq-unpack-in-plain-order", "code-order", "", CODEC(unpack, BOTH_IN_PLAIN_ORDER)},
    {"awq-pack-in-inverse-order", "code-order", "", CODEC(pack, BOTH_IN_INVERSE_ORDER)},
    {"awq-pack-zeros-in-plain-order", "zero-order", "only-asymmetric",
     CODEC(pack, ZEROS_IN_PLAIN_ORDER)},
    {"awq-quantize-range-with-zero", "group-range", "", CODEC(quantize, RANGE_INCLUDES_ZERO)},
    {"awq-quantize-zero-unclamped", "clamp-range", "", CODEC(quantize, ZERO_UNCLAMPED)},
    /* No hypothesis was written for these. */
    {"awq-high-nibbles-unshifted", "code-value code-mask", "column-period",
     GEMM(HIGH_NIBBLES_UNSHIFTED)},
    {"awq-groups-restart-in-slices", "group-index", "k-above last-inputs",
     GEMM(GROUPS_RESTART_IN_EACH_SLICE)},
    {"awq-zero-rows-of-16-words", "zero-layout column-index group-index", "only-asymmetric n-above",
     GEMM(ZERO_ROWS_OF_16_WORDS)},
    {NULL}};

const specimen sound_awq[] = {{"awq-gemm", .kernel = GEMM(NO_FLAW)},
                              {"awq-pack", .kernel = CODEC(pack, NO_FLAW)},
                              {"awq-unpack", .kernel = CODEC(unpack, NO_FLAW)},
                              {"awq-quantize", .kernel = CODEC(quantize, NO_FLAW)},
                              {NULL}};
