#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/operations/values.h"

static void declare_packed(const check_case *c, qc_call *call) {
    qc_set_int(call, "nbits", c->bits);
    declare_vector(call, "W_q_packed", QC_I32, ceil_div(max_i64(c->n, 1) * c->k, 32 / c->bits));
}

static void describe_unpack(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_packed(c, call);
    qc_set_int(call, "numel", c->k);
}

static const checked_op unpack = {
    .uses = USES_BITS,
    .probes = QC_BIT(DATA_CODES),
    .describe = describe_unpack,
    .fill = fill_packed_input,
};

static void describe_quantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "nbits", c->bits);
    qc_set_int(call, "group_size", c->group_size);
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
}

static qc_status fill_quantize(const target *t, const check_case *c, problem *p, qc_error *error) {
    (void)t;
    int32_t top = (1 << c->bits) - 1;
    const grid levels = {.steps = top, .f16_parameters = true, .most = 32000.0f * (float)top};
    rng r = case_rng(c);
    fill_groups(&r, c->probe, &levels, c->n * c->k, c->group_size, qc_input(&p->call, "weight"));
    return answer_from_reference(c, p, error);
}

static const checked_op quantize = {
    .uses = USES_N | USES_BITS | USES_DTYPE,
    .grouping = FLAT_GROUPS,
    .probes = QUANTIZER_PROBES | QC_BIT(DATA_BAD_LARGE),
    .describe = describe_quantize,
    .fill = fill_quantize,
};

static void describe_dequantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_packed(c, call);
    qc_set_int(call, "group_size", c->group_size);
    qc_set_int(call, "out_features", c->n);
    qc_set_int(call, "quant_in_features", c->k);
    qc_set_text(call, "dtype", qc_dtype_name(c->dtype));
    declare_matrix(call, "scale", c->scale_dtype, c->n * c->k / c->group_size, 1);
    declare_matrix(call, "zero", c->scale_dtype, c->n * c->k / c->group_size, 1);
}

static float zero_point(rng *r, data_kind kind, int32_t top) {
    const float edges[] = {0, -0.0f, (float)top, 0x1p-24f, -1.5f, (float)top + 2.25f, 1000};
    int64_t choice = rng_below(r, 14);
    if (kind == DATA_EDGES && choice < 7) {
        return edges[choice];
    }
    float zero = (float)(rng_uniform(r) * top);
    return choice % 4 ? zero : rintf(zero);
}

static qc_status fill_dequantize(const target *t, const check_case *c, problem *p,
                                 qc_error *error) {
    const qc_tensor *zero = qc_input(&p->call, "zero");
    int32_t top = (1 << c->bits) - 1;
    bool symmetric = t->contract.symmetric == QC_ALWAYS;
    if (t->layer && symmetric) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the layer is asymmetric");
    }
    rng r = case_rng(c);
    fill_bytes(&r, qc_input(&p->call, "W_q_packed"));
    fill_scales(&r, c->probe, c->probe == DATA_EDGES, qc_input(&p->call, "scale"));
    for (int64_t i = 0; i < zero->shape[0]; i++) {
        tensor_set_float(zero, i, symmetric ? (float)(top + 1) / 2 : zero_point(&r, c->probe, top));
    }
    adopt_layer(t, &p->call);
    return answer_from_reference(c, p, error);
}

static const checked_op dequantize = {
    .uses = USES_N | USES_BITS | USES_DTYPE | USES_SCALE_DTYPE,
    .grouping = FLAT_GROUPS,
    .probes = DECODER_PROBES,
    .serves = layer_is_plain,
    .describe = describe_dequantize,
    .fill = fill_dequantize,
};

const check_suite dashq_suites[] = {
    {OPERATION_SUITE("dashq", unpack)},
    {OPERATION_SUITE("dashq", quantize)},
    {OPERATION_SUITE("dashq", dequantize)},
    {0},
};
