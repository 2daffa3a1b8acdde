/* Kernels for the integers of compressed-tensors. Each has one flaw, or none. */
#include "base/sizes.h"
#include "tests/specimens/product.h"

typedef enum flaw {
    NO_FLAW,
    CODES_IN_TWOS_COMPLEMENT,
    ZEROS_IN_TWOS_COMPLEMENT,
    BOTH_IN_TWOS_COMPLEMENT,
    CODE_OFFSET_LEFT_ON,
    CODES_REVERSED,
    ZEROS_REVERSED,
    BOTH_REVERSED,
    ZEROS_PLUS_ONE,
    ZEROS_MINUS_ONE,
    ZEROS_IGNORED,
    ZEROS_ALONG_GROUPS,
    ZERO_WORDS_TRANSPOSED,
    SCALES_TRANSPOSED,
    ROWS_UNPADDED,
    G_IDX_IGNORED,
    SCALE_OVER_HIGHEST_CODE,
    ZERO_ADDED_LAST,
    LAST_ZERO_WORD_SKIPPED,
    EIGHT_ZEROS_IN_A_WORD,
    G_IDX_READ_BACKWARD
} flaw;

static int64_t per_word(const qc_call *call) {
    return 32 / call->bits;
}

static int32_t half_range(const qc_call *call) {
    return 1 << (call->bits - 1);
}

/* A word past the end of the tensor counts as 0. */
static int32_t field_of(const qc_call *call, const qc_tensor *words, int64_t word, int64_t slot) {
    bool is_inside = word < words->shape[0] * words->shape[1];
    uint32_t bits = is_inside ? ((const uint32_t *)words->data)[word] : 0;
    return (int32_t)(bits >> slot * call->bits & ((1u << call->bits) - 1));
}

static int32_t signed_value(const qc_call *call, int32_t field, bool is_twos_complement) {
    if (is_twos_complement) {
        return field < half_range(call) ? field : field - 2 * half_range(call);
    }
    return field - half_range(call);
}

static int32_t read_code(const qc_call *call, const qc_tensor *packed, flaw its, int64_t n,
                         int64_t k) {
    int64_t count = per_word(call);
    int64_t index = n * (its == ROWS_UNPADDED ? call->k : packed->shape[1] * count) + k;
    bool reversed = its == CODES_REVERSED || its == BOTH_REVERSED;
    int32_t field =
        field_of(call, packed, index / count, reversed ? count - 1 - index % count : index % count);
    if (its == CODE_OFFSET_LEFT_ON) {
        return field;
    }
    return signed_value(call, field,
                        its == CODES_IN_TWOS_COMPLEMENT || its == BOTH_IN_TWOS_COMPLEMENT);
}

static int32_t read_zero(const qc_call *call, const qc_tensor *zeros, flaw its, int64_t n,
                         int64_t group) {
    int64_t count = per_word(call);
    int32_t moved = (its == ZEROS_PLUS_ONE) - (its == ZEROS_MINUS_ONE);
    if (!zeros->data || its == ZEROS_IGNORED ||
        (its == LAST_ZERO_WORD_SKIPPED && n / count >= call->n / count)) {
        return its == ZEROS_MINUS_ONE ? 0 : moved;
    }
    int64_t groups = zeros->shape[1];
    int64_t word = n / (its == EIGHT_ZEROS_IN_A_WORD ? 8 : count) * groups + group;
    int64_t slot = n % count;
    if (its == ZEROS_ALONG_GROUPS) {
        word = n * ceil_div(groups, count) + group / count;
        slot = group % count;
    } else if (its == ZERO_WORDS_TRANSPOSED) {
        word = group * zeros->shape[0] + n / count;
    } else if (its == ZEROS_REVERSED || its == BOTH_REVERSED) {
        slot = count - 1 - slot;
    }
    return moved + signed_value(call, field_of(call, zeros, word, slot),
                                its == ZEROS_IN_TWOS_COMPLEMENT || its == BOTH_IN_TWOS_COMPLEMENT);
}

static void read_column(const column *c, int its) {
    const qc_call *call = c->call;
    const qc_tensor *packed = qc_input(call, "packed");
    const qc_tensor *zeros = qc_input(call, "packed_zeros");
    const qc_tensor *scales = qc_input(call, "scales");
    bool reads_from_the_end = its == G_IDX_READ_BACKWARD && qc_input(call, "g_idx")->data;
    EACH(k) {
        int64_t group = c->group[reads_from_the_end ? c->k - 1 - k : k];
        group = its == G_IDX_IGNORED ? k / call->group_size : group;
        c->code[k] = (float)read_code(call, packed, its, c->n, k);
        c->zero[k] = (float)read_zero(call, zeros, its, c->n, group);
        c->scale[k] =
            tensor_float(scales, its == SCALES_TRANSPOSED ? group * call->n + c->n
                                                          : c->n * scales->shape[1] + group);
    }
}

static flaw flaw_of(const qc_call *call) {
    return *(const flaw *)call->context;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *packed = qc_input(call, "packed");
    const qc_tensor *packed_zeros = qc_input(call, "packed_zeros");
    int8_t *q = qc_output(call, "q")->data;
    int8_t *zeros = qc_output(call, "zeros")->data;
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            *q++ = (int8_t)read_code(call, packed, flaw_of(call), n, k);
        }
        for (int64_t group = 0; zeros && group < packed_zeros->shape[1]; group++) {
            *zeros++ = (int8_t)read_zero(call, packed_zeros, flaw_of(call), n, group);
        }
    }
    return QC_OK;
}

static void put_field(const qc_call *call, uint32_t *word, int64_t slot, int32_t value,
                      bool in_twos_complement) {
    int32_t field = value + (in_twos_complement ? 0 : half_range(call));
    *word |= ((uint32_t)field & ((1u << call->bits) - 1)) << slot * call->bits;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    (void)error;
    flaw its = flaw_of(call);
    int64_t count = per_word(call);
    int64_t row_words = ceil_div(call->k, count);
    int64_t groups = qc_input(call, "zeros")->shape[1];
    const int8_t *q = qc_input(call, "q")->data;
    const int8_t *zeros = qc_input(call, "zeros")->data;
    uint32_t *words = qc_output(call, "packed")->data;
    uint32_t *zero_words = qc_output(call, "packed_zeros")->data;
    memset(words, 0, call->n * row_words * sizeof *words);
    if (zeros) {
        memset(zero_words, 0, ceil_div(call->n, count) * groups * sizeof *zero_words);
    }
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            int64_t index = n * (its == ROWS_UNPADDED ? call->k : row_words * count) + k;
            put_field(call, &words[index / count], index % count, *q++,
                      its == BOTH_IN_TWOS_COMPLEMENT);
        }
        for (int64_t group = 0; zeros && group < groups; group++) {
            put_field(call, &zero_words[n / count * groups + group], n % count, *zeros++,
                      its == BOTH_IN_TWOS_COMPLEMENT);
        }
    }
    return QC_OK;
}

static qc_status quantize_group(const qc_call *call, int64_t group, qc_error *error) {
    const qc_tensor *weight = qc_input(call, "weight");
    int64_t start = group * call->group_size;
    qc_dtype type = call->dtype;
    float half = (float)half_range(call);
    float low = 0;
    float high = 0;
    for (int64_t i = start; i < start + call->group_size; i++) {
        low = fminf(low, tensor_float(weight, i));
        high = fmaxf(high, tensor_float(weight, i));
    }
    float steps = half - (flaw_of(call) == SCALE_OVER_HIGHEST_CODE ? 1 : 0.5f);
    float scale = round_float(type, fmaxf(-low, high) / steps);
    float zero = 0;
    if (!qc_parameter(call, "sym")->integer) {
        scale = round_float(type, round_float(type, high - low) / (2 * half - 1));
        zero = round_float(type, -half - round_float(type, low / scale));
        zero = isnan(zero) ? 0 : rintf(fminf(fmaxf(zero, -half), half - 1));
    }
    if (isinf(scale)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the range overflows");
    }
    scale = scale == 0 ? ldexpf(1, 1 - significand_bits(type)) : scale;
    tensor_set_float(qc_output(call, "scales"), group, scale);
    ((int8_t *)qc_output(call, "zeros")->data)[group] = (int8_t)zero;
    int8_t *q = qc_output(call, "q")->data;
    for (int64_t i = start; i < start + call->group_size; i++) {
        float quotient = round_float(type, tensor_float(weight, i) / scale);
        float code = flaw_of(call) == ZERO_ADDED_LAST ? rintf(quotient) + zero
                                                      : rintf(round_float(type, quotient + zero));
        q[i] = (int8_t)fminf(fmaxf(code, -half), half - 1);
    }
    return QC_OK;
}

static qc_status quantize(const qc_call *call, qc_error *error) {
    qc_status status = QC_OK;
    for (int64_t group = 0; status == QC_OK && group * call->group_size < call->n * call->k;
         group++) {
        status = quantize_group(call, group, error);
    }
    return status;
}

/* clang-format off */
#define GEMM_OF(width, its) \
    SLOW_PRODUCT("int", "gemm", AND(TAKES(width, QC_F16)), \
                 .read_column = read_column, .flaw = (its))
#define GEMM(its) GEMM_OF(4, its)
#define CODEC(function, its) \
    {.format = "int", .op = #function, .run = (function), .context = &(flaw){its}}
/* clang-format on */

const specimen faulty_int[] = {
    {"int-twos-complement-codes", "code-sign", "", GEMM(CODES_IN_TWOS_COMPLEMENT)},
    {"int-twos-complement-zeros", "zero-point-sign", "only-asymmetric",
     GEMM(ZEROS_IN_TWOS_COMPLEMENT)},
    {"int-twos-complement-both", "code-sign", "", GEMM_OF(8, BOTH_IN_TWOS_COMPLEMENT)},
    {"int-offset-left-on", "code-sign", "", GEMM(CODE_OFFSET_LEFT_ON)},
    {"int-codes-reversed", "code-order", "", GEMM(CODES_REVERSED)},
    {"int-zeros-reversed", "zero-order", "only-asymmetric", GEMM(ZEROS_REVERSED)},
    {"int-both-reversed", "code-order", "", GEMM_OF(8, BOTH_REVERSED)},
    {"int-zeros-plus-one", "zero-off-by-one", "", GEMM(ZEROS_PLUS_ONE)},
    {"int-zeros-minus-one", "zero-off-by-one", "only-asymmetric", GEMM(ZEROS_MINUS_ONE)},
    {"int-zeros-ignored", "zero-ignored", "only-asymmetric", GEMM(ZEROS_IGNORED)},
    {"int-zeros-along-groups", "zero-layout", "only-asymmetric", GEMM(ZEROS_ALONG_GROUPS)},
    {"int-zero-words-transposed", "zero-layout", "only-asymmetric", GEMM(ZERO_WORDS_TRANSPOSED)},
    {"int-scales-transposed", "scales-transposed", "", GEMM(SCALES_TRANSPOSED)},
    {"int-rows-unpadded", "code-layout", "k-not-multiple", GEMM(ROWS_UNPADDED)},
    {"int-g-idx-ignored", "g-idx-ignored", "only-act-order", GEMM(G_IDX_IGNORED)},
    {"int-unpack-twos-complement", "code-sign", "", CODEC(unpack, BOTH_IN_TWOS_COMPLEMENT)},
    {"int-unpack-zeros-transposed", "zero-layout", "only-asymmetric",
     CODEC(unpack, ZERO_WORDS_TRANSPOSED)},
    {"int-pack-twos-complement", "code-sign", "", CODEC(pack, BOTH_IN_TWOS_COMPLEMENT)},
    {"int-pack-rows-unpadded", "code-layout", "k-not-multiple", CODEC(pack, ROWS_UNPADDED)},
    {"int-quantize-over-7", "scale-steps", "", CODEC(quantize, SCALE_OVER_HIGHEST_CODE)},
    {"int-quantize-zero-last", "rounding-steps", "only-asymmetric",
     CODEC(quantize, ZERO_ADDED_LAST)},
    /* No hypothesis was written for these. */
    {"int-last-zero-word-skipped", "zero-ignored", "only-asymmetric n-not-multiple column-tail",
     GEMM(LAST_ZERO_WORD_SKIPPED)},
    {"int-eight-zeros-in-a-word", "column-index zero-layout", "only-asymmetric",
     GEMM_OF(8, EIGHT_ZEROS_IN_A_WORD)},
    {"int-g-idx-backward", "group-index gather", "only-act-order", GEMM(G_IDX_READ_BACKWARD)},
    {NULL}};

const specimen sound_int[] = {{"int-gemm", .kernel = GEMM(NO_FLAW)},
                              {"int-gemm-8-bits", .kernel = GEMM_OF(8, NO_FLAW)},
                              {"int-pack", .kernel = CODEC(pack, NO_FLAW)},
                              {"int-unpack", .kernel = CODEC(unpack, NO_FLAW)},
                              {"int-quantize", .kernel = CODEC(quantize, NO_FLAW)},
                              {NULL}};
