/* The products that are not groupwise: W4A4's two, gemm_packed and the dense one. */
#include "base/status.h"
#include "base/tensor.h"
#include "verify/bound.h"
#include "verify/operations/int8.h"
#include "verify/operations/orbit.h"
#include "verify/operations/table_probes.h"

#include <stdlib.h>

enum {
    PRODUCT_USES = USES_M | USES_N | USES_DTYPE | USES_SCALE_DTYPE,
    PRODUCT_PROBES = QC_BIT(DATA_REALISTIC + 1) - QC_BIT(DATA_SPARSE_X),
    /* These need an x that is not made of codes. */
    DENSE_X_PROBES = QC_BIT(DATA_OUTLIERS) | QC_BIT(DATA_GAUSSIAN_X)
};

static void fill_realistic_activations(rng *r, const qc_call *call) {
    code_matrix codes = activation_codes(call);
    if (!codes.data) {
        fill_rows(r, DATA_REALISTIC, false, qc_input(call, "x"));
        return;
    }
    fill_gaussian_codes(r, &codes);
    for (int64_t m = 0; m < call->m; m++) {
        double norm = (0.25 + rng_uniform(r)) * sqrt((double)call->k);
        tensor_set_float(qc_input(call, "token_norms"), m, (float)norm);
    }
}

static qc_status fill_inputs(const target *t, const check_case *c, const qc_call *call,
                             qc_error *error) {
    if (c->probe != DATA_REALISTIC) {
        return table_probe_fill(t, c, call, error);
    }
    rng r = case_rng(t, c);
    const qc_tensor *weight = qc_input(call, "weight");
    fill_realistic_activations(&r, call);
    if (!weight->data) {
        return fill_realistic_weight(t, &r, call, error);
    }
    fill_realistic_bias(t, &r, call);
    if (!t->layer) {
        fill_groups(&r, DATA_REALISTIC, NULL, c->k, c->k, weight);
        return QC_OK;
    }
    qc_tensor stored;
    TRY(qc_loaded_layer_weight(t->layer, qc_reference(), &stored, error));
    for (int64_t i = 0; i < c->n * c->k; i++) {
        tensor_set_float(weight, i, tensor_float(&stored, i));
    }
    qc_tensor_free(&stored);
    return QC_OK;
}

/* Rows of codes, a table and a factor for each row; or else a dense tensor. */
typedef struct operand {
    code_matrix codes;
    const float *table;
    const qc_tensor *factors, *dense;
    qc_dtype dtype; /* to which its values are rounded */
} operand;

static void operand_row(const void *context, int64_t row, float *values, float *parts) {
    const operand *o = context;
    int64_t k = o->codes.columns;
    float factor = o->codes.data ? tensor_float(o->factors, row) : 0;
    for (int64_t i = 0; i < k; i++) {
        values[i] = o->codes.data
                        ? round_float(o->dtype, factor * o->table[code_get(&o->codes, row, i)])
                        : tensor_float(o->dense, row * k + i);
    }
    for (int64_t i = 0; parts && i < k; i++) {
        parts[i] = fabsf(values[i]);
    }
}

static qc_status answer_sum(const target *t, const check_case *c, float *values, problem *p,
                            qc_error *error) {
    const qc_call *call = &p->call;
    const qc_tensor *bias = qc_input(call, "bias");
    bool lut = tensor_present(qc_input(call, "a_packed"));
    operand x = {activation_codes(call), qc_input(call, "a_centroids")->data,
                 qc_input(call, "token_norms"), qc_input(call, "x"), QC_F32};
    operand w = {weight_codes(call), qc_input(call, lut ? "w_centroids" : "centroids")->data,
                 qc_input(call, lut ? "row_scale" : "row_norms"), qc_input(call, "weight"),
                 lut ? QC_F32 : c->dtype};
    float *offsets = bias->data ? values + c->m * c->k : NULL;
    for (int64_t m = 0; m < c->m; m++) {
        operand_row(&x, m, values + m * c->k, NULL);
    }
    for (int64_t n = 0; offsets && n < c->n; n++) {
        offsets[n] = round_float(c->bits ? c->dtype : QC_F32, tensor_float(bias, n));
    }
    product terms = {c->m, c->n, c->k, values, offsets, .row = operand_row, .context = &w};
    p->by_value = true;
    if (c->probe != DATA_REALISTIC) {
        return oracle_exact(&terms, c->dtype, &p->expected[0], error);
    }
    /* Each operand that has a table may be rounded as an entry of it, and again with its factor. */
    arithmetic allowed = {.output = c->dtype,
                          .accumulate = t->contract.accumulate,
                          .scale = c->dtype,
                          .weight_roundings =
                              2 * (x.codes.data != NULL) + 2 * (w.codes.data != NULL)};
    return bound_product(&terms, &allowed, p, error);
}

static qc_status fill_sum(const target *t, const check_case *c, problem *p, qc_error *error) {
    TRY(fill_inputs(t, c, &p->call, error));
    qc_tensor values = vector_view(NULL, QC_F32, c->m * c->k + c->n);
    TRY(qc_tensor_allocate(&values, error));
    qc_status status = answer_sum(t, c, values.data, p, error);
    qc_tensor_free(&values);
    return status;
}

static void declare_w4a4(const check_case *c, qc_call *call) {
    qc_set_text(call, "dtype", qc_dtype_name(c->dtype));
    declare_matrix(call, "a_packed", QC_U8, c->m, c->k / 2);
    declare_vector(call, "token_norms", QC_F32, c->m);
    declare_native_weight(c, call);
}

static void describe_gemm_lut(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_w4a4(c, call);
    declare_vector(call, "a_centroids", QC_F32, W4A4_LEVELS);
    declare_vector(call, "w_centroids", QC_F32, W4A4_LEVELS);
}

static const checked_op gemm_lut = {
    .uses = PRODUCT_USES,
    .k_multiple = 2,
    .probes = PRODUCT_PROBES,
    .variants = {WITH_BIAS},
    .serves = layer_is_w4a4,
    .has_case = table_probe_is_exact,
    .describe = describe_gemm_lut,
    .fill = fill_sum,
};

static void describe_gemm_int8(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_w4a4(c, call);
    declare_int8_tables(c, call);
}

static qc_status answer_gemm_int8(const target *t, const check_case *c, problem *p,
                                  qc_error *error) {
    code_matrix packed = activation_codes(&p->call);
    code_range *codes = packed.data ? malloc((size_t)(c->m * c->k) * sizeof *codes) : NULL;
    if (!codes) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t i = 0; i < c->m * c->k; i++) {
        uint8_t code = (uint8_t)code_get(&packed, 0, i);
        codes[i] = (code_range){code, code, code};
    }
    bool rounds = c->probe == DATA_REALISTIC || c->probe == DATA_DENSE_TOP;
    int8_rows rows = {codes, qc_input(&p->call, "token_norms")->data,
                      .bounded = rounds && !t->contract.complete};
    p->by_value = !t->contract.complete;
    qc_status status = int8_answer(&rows, case_has(c, WITH_ACC), p, error);
    free(codes);
    return status;
}

static qc_status fill_gemm_int8(const target *t, const check_case *c, problem *p, qc_error *error) {
    TRY(fill_inputs(t, c, &p->call, error));
    fill_w_int8(&p->call);
    return answer_gemm_int8(t, c, p, error);
}

static const checked_op gemm_int8 = {
    .uses = PRODUCT_USES,
    .k_multiple = 2,
    .probes = PRODUCT_PROBES,
    .variants = {WITH_BIAS, WITH_W_INT8, WITH_BIAS | WITH_W_INT8, WITH_BIAS | WITH_ACC},
    .serves = layer_is_w4a4,
    .layer_options = WITH_W_INT8,
    .has_case = table_probe_is_exact,
    .describe = describe_gemm_int8,
    .fill = fill_gemm_int8,
    .answer = answer_gemm_int8,
};

static void describe_gemm_packed(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_matrix(call, "x", c->dtype, c->m, c->k);
    declare_packed_weight(c, call);
    declare_bias(c, call);
}

static const checked_op gemm_packed = {
    .uses = PRODUCT_USES | USES_BITS | USES_STRIDE,
    .probes = PRODUCT_PROBES | DENSE_X_PROBES,
    .variants = {WITH_BIAS},
    .serves = layer_is_plain,
    .has_case = table_probe_is_exact,
    .describe = describe_gemm_packed,
    .fill = fill_sum,
};

static void describe_gemm(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_matrix(call, "x", c->dtype, c->m, c->k);
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
    declare_bias(c, call);
}

static bool is_multiplied_densely(const qc_loaded_layer *layer) {
    return layer_is(layer, "adaln") || strcmp(layer->info.format, "dense") == 0;
}

static const checked_op gemm = {
    .uses = PRODUCT_USES | USES_STRIDE,
    .probes = (PRODUCT_PROBES | DENSE_X_PROBES) & ~QC_BIT(DATA_BITS_TABLE),
    .variants = {WITH_BIAS},
    .serves = is_multiplied_densely,
    .has_case = table_probe_is_exact,
    .describe = describe_gemm,
    .fill = fill_sum,
};

const check_suite table_product_suites[] = {
    {OPERATION_SUITE("orbit", gemm_lut)},
    {OPERATION_SUITE("orbit", gemm_int8)},
    {OPERATION_SUITE("orbit", gemm_packed)},
    {OPERATION_SUITE("dense", gemm)},
    {0},
};
