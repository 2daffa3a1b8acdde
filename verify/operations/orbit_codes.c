/* OrbitQuant's layouts, its decoders and AdaLN. */
#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/operations/orbit.h"

static void describe_unpack(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "bits", c->bits);
    qc_set_int(call, "count", c->k);
    declare_stream(call, c->k, c->bits);
}

static const checked_op unpack = {
    .uses = USES_BITS,
    .probes = QC_BIT(DATA_CODES),
    .describe = describe_unpack,
    .fill = fill_packed_input,
};

static void set_n_and_k(const check_case *c, qc_call *call) {
    qc_set_int(call, "n", c->n);
    qc_set_int(call, "k", c->k);
}

static void describe_to_gemm_layout(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    set_n_and_k(c, call);
    declare_stream(call, c->n * c->k, 4);
}

static const checked_op to_gemm_layout = {
    .uses = USES_N,
    .k_multiple = 2,
    .probes = QC_BIT(DATA_CODES),
    .describe = describe_to_gemm_layout,
    .fill = fill_packed_input,
};

static void describe_expand_int8(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_matrix(call, "w_native", QC_U8, c->k / 2, c->n);
    declare_vector(call, "w_table", QC_I8, 16);
}

static qc_status fill_expand_int8(const target *t, const check_case *c, problem *p,
                                  qc_error *error) {
    rng r = case_rng(t, c);
    int32_t values[16];
    fill_spread_table(&r, 127, values, 16);
    store_table(values, 1, qc_input(&p->call, "w_table"));
    return fill_packed_input(t, c, p, error);
}

static const checked_op expand_int8 = {
    .uses = USES_N,
    .k_multiple = 2,
    .probes = QC_BIT(DATA_CODES),
    .describe = describe_expand_int8,
    .fill = fill_expand_int8,
};

static void describe_dequantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    set_n_and_k(c, call);
    qc_set_text(call, "dtype", qc_dtype_name(c->dtype));
    declare_packed_weight(c, call);
    if (case_has(c, WITH_ORIGINAL_BASIS)) {
        qc_set_text(call, "basis", "original");
        declare_rotation(c, call);
    }
}

static qc_status fill_dequantize(const target *t, const check_case *c, problem *p,
                                 qc_error *error) {
    rng r = case_rng(t, c);
    const qc_tensor *centroids = qc_input(&p->call, "centroids");
    fill_bytes(&r, qc_input(&p->call, "packed"));
    fill_scales(&r, c->probe, false, qc_input(&p->call, "row_norms"));
    /* Stored tables need not be symmetric. */
    for (int32_t code = 0; code < 1 << c->bits; code++) {
        float centroid = model_centroid(code, c->bits, c->k);
        tensor_set_float(centroids, code, centroid * (1 + (float)rng_uniform(&r) / 512));
    }
    if (case_has(c, WITH_ORIGINAL_BASIS)) {
        fill_rotation(&r, &p->call);
    }
    adopt_layer(t, &p->call);
    return answer_from_reference(c, p, error);
}

static const checked_op dequantize = {
    .uses = USES_N | USES_BITS | USES_DTYPE,
    .grouping = BLOCKS,
    .probes = DECODER_PROBES,
    .variants = {WITH_ORIGINAL_BASIS},
    .serves = layer_is_plain,
    .layer_options = WITH_ORIGINAL_BASIS,
    .describe = describe_dequantize,
    .fill = fill_dequantize,
};

static void describe_adaln_quantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "group_size", c->group_size);
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
}

static qc_status fill_adaln_quantize(const target *t, const check_case *c, problem *p,
                                     qc_error *error) {
    (void)t;
    const quantizer_grid levels = {
        .steps = 14, .symmetric = true, .scale_dtype = QC_F32, .most = INFINITY};
    rng r = case_rng(t, c);
    fill_groups(&r, c->probe, &levels, c->k, c->group_size, qc_input(&p->call, "weight"));
    return answer_from_reference(c, p, error);
}

static const checked_op adaln_quantize = {
    .uses = USES_N | USES_DTYPE,
    .grouping = RAGGED_GROUPS,
    .probes = QUANTIZER_PROBES,
    .describe = describe_adaln_quantize,
    .fill = fill_adaln_quantize,
};

static void describe_adaln_dequantize(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    set_n_and_k(c, call);
    qc_set_int(call, "group_size", c->group_size);
    qc_set_text(call, "dtype", qc_dtype_name(c->dtype));
    declare_stream(call, c->n * round_up(c->k, c->group_size), 4);
    declare_matrix(call, "scales", QC_BF16, c->n, ceil_div(c->k, c->group_size));
}

static qc_status fill_adaln_dequantize(const target *t, const check_case *c, problem *p,
                                       qc_error *error) {
    rng r = case_rng(t, c);
    fill_bytes(&r, qc_input(&p->call, "packed"));
    fill_scales(&r, c->probe, false, qc_input(&p->call, "scales"));
    adopt_layer(t, &p->call);
    return answer_from_reference(c, p, error);
}

static bool is_adaln(const qc_loaded_layer *layer) {
    return layer_is(layer, "adaln");
}

static const checked_op adaln_dequantize = {
    .uses = USES_N | USES_DTYPE,
    .grouping = RAGGED_GROUPS,
    .probes = DECODER_PROBES,
    .serves = is_adaln,
    .describe = describe_adaln_dequantize,
    .fill = fill_adaln_dequantize,
};

const check_suite orbit_code_suites[] = {
    {OPERATION_SUITE("orbit", unpack)},
    {OPERATION_SUITE("orbit", to_gemm_layout)},
    {OPERATION_SUITE("orbit", expand_int8)},
    {OPERATION_SUITE("orbit", dequantize)},
    {OPERATION_SUITE("orbit", adaln_quantize)},
    {OPERATION_SUITE("orbit", adaln_dequantize)},
    {0},
};
