/* GPTQ's layout: packing, zero rules, dequantization and the product. */
#include "reference/gptq.h"

#include "reference/bit_stream.h"
#include "reference/product.h"

static const char *const gptq_zero_rules[] = {"v1_wrap", "v1_add", "v1_word", "v2", NULL};

static qc_status plan_zero_rule(const qc_call *call, qc_error *error) {
    int rule;
    return param_choice(call, "zero_rule", gptq_zero_rules, &rule, error);
}

gptq_zero_rule gptq_rule_of(const qc_call *call) {
    int rule = GPTQ_V1_WRAP;
    param_choice(call, "zero_rule", gptq_zero_rules, &rule, NULL);
    return rule == GPTQ_V1_WORD && call->bits == 3 ? GPTQ_V1_WRAP : (gptq_zero_rule)rule;
}

/* 0x11111111 for 4 bits. */
static uint32_t one_in_every_field(int bits) {
    return UINT32_MAX / ((1u << bits) - 1);
}

int32_t gptq_read_zero(const uint32_t *row, int bits, gptq_zero_rule rule, int64_t n) {
    if (rule == GPTQ_V1_WORD) {
        uint32_t word = row[n * bits / 32] + one_in_every_field(bits);
        return (int32_t)word_stream_get(&word, 1, bits, n % (32 / bits));
    }
    int32_t field = (int32_t)word_stream_get(row, 1, bits, n);
    if (rule == GPTQ_V2) {
        return field;
    }
    return rule == GPTQ_V1_ADD ? field + 1 : (field + 1) & ((1 << bits) - 1);
}

static qc_status require_whole_words(const char *name, int64_t count, int bits, qc_error *error) {
    if (count * bits % 32 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "%s = %" PRId64
                       " does not fill whole words at %d bits; expected a multiple of %d",
                       name, count, bits, bits == 3 ? 32 : 32 / bits);
    }
    return QC_OK;
}

static int64_t zero_words(const qc_call *call) {
    return call->n * call->bits / 32;
}

static qc_status plan_pack(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", GPTQ_WIDTHS, error));
    TRY(plan_zero_rule(call, error));
    TRY(EXPECT(call, error, "q", QC_BIT(QC_U8), SOME, SOME));
    call->n = input_length(call, "q", 0);
    call->k = input_length(call, "q", 1);
    TRY(require_whole_words("K", call->k, call->bits, error));
    TRY(require_whole_words("N", call->n, call->bits, error));
    TRY(EXPECT(call, error, "zeros", QC_BIT(QC_I32), SOME, call->n));
    DECLARE(call, "qweight", QC_I32, call->k * call->bits / 32, call->n);
    DECLARE(call, "qzeros", QC_I32, input_length(call, "zeros", 0), zero_words(call));
    return QC_OK;
}

/* Rows hold whole words, so all of qzeros is one stream. */
static qc_status pack_zeros(const qc_call *call, qc_error *error) {
    gptq_zero_rule rule = gptq_rule_of(call);
    const int32_t *zeros = input_data(call, "zeros");
    uint32_t *words = output_data(call, "qzeros");
    int64_t count = qc_tensor_count(qc_input(call, "zeros"));
    int32_t top = (1 << call->bits) - 1;
    int32_t least = rule == GPTQ_V1_ADD;
    int32_t field_offset = rule == GPTQ_V1_ADD || rule == GPTQ_V1_WRAP;

    clear_output(call, "qzeros");
    for (int64_t i = 0; i < count; i++) {
        if (zeros[i] < least || zeros[i] > least + top) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "zeros[%" PRId64 ", %" PRId64 "] is %d; the rule %s stores %d to %d",
                           i / call->n, i % call->n, zeros[i], gptq_zero_rules[rule], least,
                           least + top);
        }
        word_stream_put(words, 1, call->bits, i, (zeros[i] - field_offset) & top);
    }
    if (rule == GPTQ_V1_WORD) {
        for (int64_t i = 0; i < count * call->bits / 32; i++) {
            words[i] -= one_in_every_field(call->bits);
        }
    }
    return QC_OK;
}

static qc_status pack(const qc_call *call, qc_error *error) {
    TRY(require_codes_fit(call, "q", error));
    const uint8_t *q = input_data(call, "q");
    uint32_t *qweight = output_data(call, "qweight");
    clear_output(call, "qweight");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            word_stream_put(qweight + n, call->n, call->bits, k, q[n * call->k + k]);
        }
    }
    return pack_zeros(call, error);
}

qc_status gptq_plan_qweight(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", GPTQ_WIDTHS, error));
    TRY(EXPECT(call, error, "qweight", QC_BIT(QC_I32), SOME, SOME));
    int64_t rows = input_length(call, "qweight", 0);
    if (rows * 32 % call->bits != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "qweight has %" PRId64 " rows, which end inside a %d-bit code", rows,
                       call->bits);
    }
    call->k = rows * 32 / call->bits;
    call->n = input_length(call, "qweight", 1);
    return require_whole_words("N", call->n, call->bits, error);
}

static qc_status plan_unpack(qc_call *call, qc_error *error) {
    TRY(gptq_plan_qweight(call, error));
    TRY(plan_zero_rule(call, error));
    TRY(EXPECT(call, error, "qzeros", QC_BIT(QC_I32), SOME, zero_words(call)));
    DECLARE(call, "q", QC_U8, call->n, call->k);
    DECLARE(call, "zeros", QC_I32, input_length(call, "qzeros", 0), call->n);
    return QC_OK;
}

static qc_status unpack(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *qweight = input_data(call, "qweight");
    uint8_t *q = output_data(call, "q");
    for (int64_t n = 0; n < call->n; n++) {
        for (int64_t k = 0; k < call->k; k++) {
            q[n * call->k + k] = (uint8_t)word_stream_get(qweight + n, call->n, call->bits, k);
        }
    }
    gptq_zero_rule rule = gptq_rule_of(call);
    const uint32_t *qzeros = input_data(call, "qzeros");
    int32_t *zeros = output_data(call, "zeros");
    int64_t count = qc_tensor_count(qc_output(call, "zeros"));
    for (int64_t i = 0; i < count; i++) {
        zeros[i] = gptq_read_zero(qzeros, call->bits, rule, i);
    }
    return QC_OK;
}

qc_status gptq_plan_layer(qc_call *call, qc_error *error) {
    TRY(gptq_plan_qweight(call, error));
    TRY(plan_group_size_or_row(call, error));
    TRY(EXPECT(call, error, "g_idx", QC_BIT(QC_I32), call->k));
    /* A row shard of an act-order layer keeps all of that layer's groups. */
    int64_t groups =
        tensor_present(qc_input(call, "g_idx")) ? SOME : ceil_div(call->k, call->group_size);
    TRY(EXPECT(call, error, "scales", FLOAT_TYPES, groups, call->n));
    return EXPECT(call, error, "qzeros", QC_BIT(QC_I32), input_length(call, "scales", 0),
                  zero_words(call));
}

qc_status gptq_check_g_idx(const qc_call *call, qc_error *error) {
    const int32_t *g_idx = input_data(call, "g_idx");
    const qc_tensor *scales = qc_input(call, "scales");
    int64_t groups =
        tensor_present(scales) ? scales->shape[0] : ceil_div(call->k, call->group_size);
    for (int64_t k = 0; g_idx && k < call->k; k++) {
        if (g_idx[k] < 0 || g_idx[k] >= groups) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "g_idx[%" PRId64 "] is %d; expected a group from 0 to %" PRId64, k,
                           g_idx[k], groups - 1);
        }
    }
    return QC_OK;
}

bool gptq_is_sequential(const qc_call *call) {
    const int32_t *g_idx = input_data(call, "g_idx");
    for (int64_t k = 0; g_idx && k < call->k; k++) {
        if (g_idx[k] != k / call->group_size) {
            return false;
        }
    }
    return true;
}

void gptq_dequantize_row(const qc_call *call, int64_t n, float *row) {
    gptq_zero_rule rule = gptq_rule_of(call);
    const uint32_t *qweight = input_data(call, "qweight");
    const uint32_t *qzeros = input_data(call, "qzeros");
    const int32_t *g_idx = input_data(call, "g_idx");
    const qc_tensor *scales = qc_input(call, "scales");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = g_idx ? g_idx[k] : k / call->group_size;
        int32_t code = (int32_t)word_stream_get(qweight + n, call->n, call->bits, k);
        int32_t zero = gptq_read_zero(qzeros + group * zero_words(call), call->bits, rule, n);
        float scale = tensor_float(scales, group * call->n + n);
        row[k] = round_float(scales->dtype, scale * (float)(code - zero));
    }
}

static qc_status plan_dequantize(qc_call *call, qc_error *error) {
    TRY(gptq_plan_layer(call, error));
    TRY(plan_zero_rule(call, error));
    call->dtype = qc_input(call, "scales")->dtype;
    DECLARE(call, "weight", call->dtype, call->n, call->k);
    return QC_OK;
}

static qc_status dequantize(const qc_call *call, qc_error *error) {
    return write_weight(call, gptq_dequantize_row, error);
}

qc_status gptq_plan_gemm(qc_call *call, qc_error *error) {
    TRY(gptq_plan_layer(call, error));
    TRY(plan_zero_rule(call, error));
    return plan_product(call, FLOAT_TYPES, error);
}

static qc_status gemm(const qc_call *call, qc_error *error) {
    return exact_product(call, gptq_dequantize_row, BIAS_AS_GIVEN, error);
}

static const operation pack_operation = {
    .info = {.name = "pack",
             .kind = QC_OP_EXACT,
             .params = {GPTQ_BITS, GPTQ_ZERO_RULE},
             .inputs = {{"q"}, {"zeros"}},
             .outputs = {{"qweight"}, {"qzeros"}}},
    .plan = plan_pack,
    .run = pack,
};

static const operation unpack_operation = {
    .info = {.name = "unpack",
             .kind = QC_OP_EXACT,
             .params = {GPTQ_BITS, GPTQ_ZERO_RULE},
             .inputs = {{"qweight"}, {"qzeros"}},
             .outputs = {{"q"}, {"zeros"}}},
    .plan = plan_unpack,
    .run = unpack,
};

static const operation dequantize_operation = {
    .info = {.name = "dequantize",
             .kind = QC_OP_EXACT,
             .params = {GPTQ_GROUPS, GPTQ_ZERO_RULE},
             .inputs = {{"qweight"}, {"qzeros"}, {"scales"}, OPTIONAL("g_idx")},
             .outputs = {{"weight"}}},
    .plan = plan_dequantize,
    .check_tables = gptq_check_g_idx,
    .run = dequantize,
};

static const operation gemm_operation = {
    .info = {.name = "gemm",
             .kind = QC_OP_SUM,
             .params = {GPTQ_GROUPS, GPTQ_ZERO_RULE},
             .inputs = {{"x"}, GPTQ_WEIGHTS},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = gptq_plan_gemm,
    .check_tables = gptq_check_g_idx,
    .has_usual_dtypes = scales_and_bias_have_usual_dtype,
    .run = gemm,
    .weight_row = gptq_dequantize_row,
};

const operation *const gptq_operations[MAX_FORMAT_OPERATIONS] = {&gptq_quantize_operation,
                                                                 &pack_operation,
                                                                 &unpack_operation,
                                                                 &dequantize_operation,
                                                                 &gptq_make_sequential_operation,
                                                                 &gptq_shard_operation,
                                                                 &gemm_operation,
                                                                 &gptq_exllama_operation,
                                                                 NULL};
