#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/codes.h"
#include "verify/operations/values.h"

#define ZERO_RULE_VARIANTS                                                                         \
    WITH_ASYMMETRY, WITH_ASYMMETRY | WITH_V1_ADD, WITH_ASYMMETRY | WITH_V1_WORD,                   \
        WITH_ASYMMETRY | WITH_V2

static bool is_v2(const char *rule) {
    return strcmp(rule, "v2") == 0;
}

static bool layer_is_v2(const qc_loaded_layer *layer) {
    return strcmp(layer->info.format, "gptq_v2") == 0;
}

/* A complete kernel takes any rule, and so reads a layer's zero points as they are stored. */
static const char *zero_rule(const target *t, const check_case *c) {
    const char *rule = case_has(c, WITH_V1_ADD)    ? "v1_add"
                       : case_has(c, WITH_V1_WORD) ? "v1_word"
                       : case_has(c, WITH_V2)      ? "v2"
                                                   : t->contract.zero_rule;
    if (t->layer && t->contract.complete && layer_is_v2(t->layer) != is_v2(rule)) {
        return is_v2(rule) ? "v1_wrap" : "v2";
    }
    return rule;
}

static int64_t group_count(const check_case *c) {
    return ceil_div(c->k, c->group_size);
}

static void declare_qweight(const check_case *c, qc_call *call) {
    qc_set_int(call, "bits", c->bits);
    declare_matrix(call, "qweight", QC_I32, c->k * c->bits / 32, c->n);
}

/* Any value up to `top`, but often one of the ends, where the zero rules part. */
static int32_t zero_field(rng *r, int32_t top) {
    const int32_t ends[] = {0, 1, top - 1, top};
    int64_t choice = rng_below(r, 12);
    return choice < 4 ? ends[choice] : (int32_t)rng_between(r, 0, top);
}

static code_matrix qzeros_of(const qc_call *call) {
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    return (code_matrix){qzeros->data, qzeros->shape[0], call->n, call->bits, 32, PACKED_FLAT};
}

static int32_t symmetric_field(const target *t, const check_case *c) {
    return (1 << (c->bits - 1)) - !is_v2(zero_rule(t, c));
}

static void fill_packed(const target *t, const check_case *c, rng *r, const qc_call *call) {
    code_matrix fields = qzeros_of(call);
    int32_t middle = symmetric_field(t, c);
    fill_bytes(r, qc_input(call, "qweight"));
    for (int64_t group = 0; group < fields.rows; group++) {
        for (int64_t n = 0; n < c->n; n++) {
            code_set(&fields, group, n,
                     case_has(c, WITH_ASYMMETRY) ? zero_field(r, code_top(&fields)) : middle);
        }
    }
}

static void fill_g_idx(const check_case *c, rng *r, const qc_tensor *g_idx) {
    int32_t *groups = g_idx->data;
    for (int64_t k = 0; k < c->k; k++) {
        groups[k] =
            (int32_t)(case_has(c, WITH_SHARD) ? rng_below(r, group_count(c)) : k / c->group_size);
    }
    if (case_has(c, WITH_ACT_ORDER)) {
        shuffle(r, groups, c->k);
    }
}

static void describe_quantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "bits", c->bits);
    qc_set_int(call, "group_size", c->group_size);
    qc_set_bool(call, "sym", !case_has(c, WITH_ASYMMETRY));
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
}

static qc_status fill_quantize(const target *t, const check_case *c, problem *p, qc_error *error) {
    (void)t;
    const grid levels = {.steps = (1 << c->bits) - 1,
                         .symmetric = !case_has(c, WITH_ASYMMETRY),
                         .least = 0x1p-117f,
                         .most = 0x1p126f};
    rng r = case_rng(c);
    fill_groups(&r, c->probe, &levels, c->k, c->group_size, qc_input(&p->call, "weight"));
    return answer_from_reference(c, p, error);
}

static const checked_op quantize = {
    .uses = USES_N | USES_BITS | USES_DTYPE,
    .grouping = RAGGED_GROUPS,
    .probes = QUANTIZER_PROBES | QC_BIT(DATA_BAD_LARGE) | QC_BIT(DATA_BAD_SMALL),
    .variants = {WITH_ASYMMETRY},
    .describe = describe_quantize,
    .fill = fill_quantize,
};

static void describe_pack(const target *t, const check_case *c, qc_call *call) {
    qc_set_int(call, "bits", c->bits);
    qc_set_text(call, "zero_rule", zero_rule(t, c));
    declare_matrix(call, "q", QC_U8, c->n, c->k);
    declare_matrix(call, "zeros", QC_I32, group_count(c), c->n);
}

static qc_status fill_pack(const target *t, const check_case *c, problem *p, qc_error *error) {
    const qc_tensor *tensor = qc_input(&p->call, "zeros");
    int32_t *zeros = tensor->data;
    int64_t count = qc_tensor_count(tensor);
    int32_t top = (1 << c->bits) - 1;
    int32_t least = strcmp(zero_rule(t, c), "v1_add") == 0;
    rng r = case_rng(c);
    fill_codes(&r, c->probe, c->bits, qc_input(&p->call, "q"));
    for (int64_t i = 0; i < count; i++) {
        zeros[i] = case_has(c, WITH_ASYMMETRY) ? least + zero_field(&r, top) : (top + 1) / 2;
    }
    if (c->probe == DATA_BAD_ZERO) {
        int64_t place = telling_index(&r, count);
        zeros[place] = rng_bool(&r) ? least - 1 : least + top + 1;
    }
    return answer_from_reference(c, p, error);
}

static const checked_op pack = {
    .uses = USES_N | USES_BITS,
    .grouping = RAGGED_GROUPS,
    .k_fills_words = true,
    .n_fills_words = true,
    .probes = QC_BIT(DATA_CODES) | QC_BIT(DATA_BAD_CODE) | QC_BIT(DATA_BAD_ZERO),
    .variants = {ZERO_RULE_VARIANTS},
    .describe = describe_pack,
    .fill = fill_pack,
};

static void describe_unpack(const target *t, const check_case *c, qc_call *call) {
    declare_qweight(c, call);
    qc_set_text(call, "zero_rule", zero_rule(t, c));
    declare_matrix(call, "qzeros", QC_I32, group_count(c), c->n * c->bits / 32);
}

static qc_status fill_unpack(const target *t, const check_case *c, problem *p, qc_error *error) {
    rng r = case_rng(c);
    fill_packed(t, c, &r, &p->call);
    return answer_from_reference(c, p, error);
}

static const checked_op unpack = {
    .uses = USES_N | USES_BITS,
    .grouping = RAGGED_GROUPS,
    .k_fills_words = true,
    .n_fills_words = true,
    .probes = QC_BIT(DATA_CODES),
    .variants = {ZERO_RULE_VARIANTS},
    .describe = describe_unpack,
    .fill = fill_unpack,
};

static void describe_dequantize(const target *t, const check_case *c, qc_call *call) {
    describe_unpack(t, c, call);
    qc_set_int(call, "group_size", c->group_size);
    declare_matrix(call, "scales", c->dtype, group_count(c), c->n);
    if (!case_has(c, WITHOUT_G_IDX)) {
        declare_vector(call, "g_idx", QC_I32, c->k);
    }
}

/* v1 stores each zero point less 1, and v2 as it is. */
static void convert_layer_zeros(const target *t, const check_case *c, const qc_call *call) {
    code_matrix fields = qzeros_of(call);
    int32_t step = is_v2(zero_rule(t, c)) - layer_is_v2(t->layer);
    for (int64_t i = 0; step && i < fields.rows * c->n; i++) {
        code_set(&fields, 0, i, (code_get(&fields, 0, i) + step) & code_top(&fields));
    }
}

/* A real layer's data may lie outside the contract. */
static qc_status check_layer(const target *t, const check_case *c, const qc_call *call,
                             qc_error *error) {
    code_matrix fields = qzeros_of(call);
    const int32_t *g_idx = qc_input(call, "g_idx")->data;
    int32_t middle = symmetric_field(t, c);
    for (int64_t k = 0; g_idx && k < c->k && t->contract.act_order == QC_NEVER; k++) {
        if (g_idx[k] != k / c->group_size) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer has act-order");
        }
    }
    for (int64_t i = 0; i < fields.rows * c->n && t->contract.symmetric == QC_ALWAYS; i++) {
        if (code_get(&fields, i / c->n, i % c->n) != middle) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is asymmetric");
        }
    }
    return QC_OK;
}

static qc_status fill_dequantize(const target *t, const check_case *c, problem *p,
                                 qc_error *error) {
    rng r = case_rng(c);
    fill_packed(t, c, &r, &p->call);
    fill_scales(&r, c->probe, true, qc_input(&p->call, "scales"));
    if (!case_has(c, WITHOUT_G_IDX)) {
        fill_g_idx(c, &r, qc_input(&p->call, "g_idx"));
    }
    if (t->layer) {
        adopt_layer(t, &p->call);
        convert_layer_zeros(t, c, &p->call);
        TRY(check_layer(t, c, &p->call, error));
    }
    return answer_from_reference(c, p, error);
}

static const checked_op dequantize = {
    .uses = USES_N | USES_BITS | USES_DTYPE,
    .grouping = RAGGED_GROUPS,
    .k_fills_words = true,
    .n_fills_words = true,
    .probes = DECODER_PROBES,
    .variants = {ZERO_RULE_VARIANTS, WITH_ASYMMETRY | WITH_ACT_ORDER,
                 WITH_ASYMMETRY | WITH_ACT_ORDER | WITH_SHARD, WITH_ASYMMETRY | WITHOUT_G_IDX},
    .serves = layer_is_plain,
    .describe = describe_dequantize,
    .fill = fill_dequantize,
};

static void describe_make_sequential(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_qweight(c, call);
    qc_set_int(call, "group_size", c->group_size);
    declare_vector(call, "g_idx", QC_I32, c->k);
    /* x is only gathered, so its rows need not be a dimension of their own. */
    declare_matrix(call, "x", QC_F16, c->k % 37 + 1, c->k);
}

static qc_status fill_make_sequential(const target *t, const check_case *c, problem *p,
                                      qc_error *error) {
    (void)t;
    rng r = case_rng(c);
    fill_bytes(&r, qc_input(&p->call, "qweight"));
    fill_scales(&r, c->probe, true, qc_input(&p->call, "x"));
    fill_g_idx(c, &r, qc_input(&p->call, "g_idx"));
    return answer_from_reference(c, p, error);
}

static const checked_op make_sequential = {
    .uses = USES_N | USES_BITS,
    .grouping = RAGGED_GROUPS,
    .k_fills_words = true,
    .n_fills_words = true,
    .probes = DECODER_PROBES,
    .variants = {WITH_ACT_ORDER},
    .describe = describe_make_sequential,
    .fill = fill_make_sequential,
};

const check_suite gptq_suites[] = {
    {OPERATION_SUITE("gptq", quantize)},        {OPERATION_SUITE("gptq", pack)},
    {OPERATION_SUITE("gptq", unpack)},          {OPERATION_SUITE("gptq", dequantize)},
    {OPERATION_SUITE("gptq", make_sequential)}, {0},
};
