#include "verify/operations/values.h"

static void describe_quantize(const target *t, const check_case *c, qc_call *call) {
    bool divides = strcmp(t->contract.scale_rule, "divide") == 0;
    qc_set_int(call, "group_size", c->group_size);
    qc_set_text(call, "scale_rule",
                divides != case_has(c, WITH_OTHER_SCALE_RULE) ? "divide" : "reciprocal");
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
}

static qc_status fill_quantize(const target *t, const check_case *c, problem *p, qc_error *error) {
    (void)t;
    const grid levels = {.steps = 14, .symmetric = true, .most = INFINITY};
    rng r = case_rng(c);
    fill_groups(&r, c->probe, &levels, c->k, c->group_size, qc_input(&p->call, "weight"));
    return answer_from_reference(c, p, error);
}

static const checked_op quantize = {
    .uses = USES_N | USES_DTYPE,
    .grouping = WHOLE_GROUPS,
    .k_multiple = 8,
    .probes = QUANTIZER_PROBES,
    .variants = {WITH_OTHER_SCALE_RULE},
    .describe = describe_quantize,
    .fill = fill_quantize,
};

static void describe_dequantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "group_size", c->group_size);
    declare_matrix(call, "q_weight", QC_I32, c->n, c->k / 8);
    declare_matrix(call, "scales", c->scale_dtype ? c->scale_dtype : QC_F32, c->n,
                   c->k / c->group_size);
}

static qc_status fill_dequantize(const target *t, const check_case *c, problem *p,
                                 qc_error *error) {
    rng r = case_rng(c);
    fill_bytes(&r, qc_input(&p->call, "q_weight"));
    fill_scales(&r, c->probe, c->probe == DATA_EDGES, qc_input(&p->call, "scales"));
    adopt_layer(t, &p->call);
    return answer_from_reference(c, p, error);
}

static const checked_op dequantize = {
    .uses = USES_N | USES_SCALE_DTYPE,
    .grouping = WHOLE_GROUPS,
    .k_multiple = 8,
    .probes = DECODER_PROBES,
    .serves = layer_is_plain,
    .describe = describe_dequantize,
    .fill = fill_dequantize,
};

const check_suite sym4_suites[] = {
    {OPERATION_SUITE("sym4", quantize)},
    {OPERATION_SUITE("sym4", dequantize)},
    {0},
};
