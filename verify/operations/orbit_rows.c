/* OrbitQuant's operations on whole rows: the rotation, the norm and what is built on them. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/operations/int8.h"
#include "verify/operations/orbit.h"

#include <stdlib.h>

enum {
    ROW_PROBES =
        QC_BIT(DATA_EDGES) | QC_BIT(DATA_REALISTIC) | NON_FINITE_PROBES | QC_BIT(DATA_BAD_LARGE),
    ROW_QUANTIZER_PROBES = ROW_PROBES | QC_BIT(DATA_TIES) | QC_BIT(DATA_SPARSE_X)
};

/* A narrow accumulator cannot hold the squares of the edges. */
static bool fits_accumulator(const target *t, const check_case *c) {
    return c->probe != DATA_EDGES || t->contract.accumulate == QC_F32;
}

static void describe_rotate(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_bool(call, "inverse", case_has(c, WITH_INVERSE));
    declare_matrix(call, "x", QC_F32, c->m, c->k);
    declare_rotation(c, call);
}

static qc_status fill_rotate(const target *t, const check_case *c, problem *p, qc_error *error) {
    (void)t;
    rng r = case_rng(t, c);
    fill_rows(&r, c->probe, true, qc_input(&p->call, "x"));
    fill_rotation(&r, &p->call);
    return answer_from_reference(c, p, error);
}

static const checked_op rotate = {
    .uses = USES_M,
    .grouping = BLOCKS,
    .probes = QC_BIT(DATA_INTEGERS) | QC_BIT(DATA_EDGES) | QC_BIT(DATA_REALISTIC),
    .variants = {WITH_INVERSE},
    .describe = describe_rotate,
    .fill = fill_rotate,
};

/* `norms` are the reference's, in f32. */
static qc_status bound_norms(const target *t, const check_case *c, const qc_tensor *norms,
                             problem *p, int output, qc_error *error) {
    qc_dtype dtype = p->call.outputs[output].tensor.dtype;
    TRY(allocate_bound(p, output, error));
    double *bound = p->bound[output].data;
    for (int64_t i = 0; i < norms->shape[0]; i++) {
        double norm = tensor_float(norms, i);
        bound[i] = norm * norm_error(t, c);
        bound[i] += dtype == QC_F32 || norm == 0 ? 0 : half_ulp(dtype, norm + bound[i]);
    }
    return QC_OK;
}

static void describe_norm(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_matrix(call, "x", c->dtype, c->m, c->k);
}

static qc_status answer_norm(const target *t, const check_case *c, problem *p, qc_error *error) {
    TRY(answer_from_reference(c, p, error));
    return t->contract.complete || p->refusal ? QC_OK
                                              : bound_norms(t, c, &p->expected[0], p, 0, error);
}

static qc_status fill_norm(const target *t, const check_case *c, problem *p, qc_error *error) {
    rng r = case_rng(t, c);
    fill_rows(&r, c->probe, t->contract.complete, qc_input(&p->call, "x"));
    return answer_norm(t, c, p, error);
}

static const checked_op norm = {
    .uses = USES_M | USES_DTYPE,
    .probes = ROW_PROBES | QC_BIT(DATA_INTEGERS) | QC_BIT(DATA_NEAR_TIES),
    .has_case = fits_accumulator,
    .describe = describe_norm,
    .fill = fill_norm,
    .answer = answer_norm,
};

static void declare_quantizer(const check_case *c, int32_t bits, qc_call *call) {
    if (case_has(c, WITH_LARGE_EPS)) {
        qc_set_real(call, "eps", 0.7);
    }
    declare_rotation(c, call);
    declare_vector(call, "boundaries", QC_F32, (1 << bits) - 1);
}

/* Moves each boundary but the middle one onto a value that lies between its two centroids. */
static void put_boundaries_on_values(const qc_call *call, const unit_rows *units) {
    const qc_tensor *boundaries = qc_input(call, "boundaries");
    const float *values = units->rotated.data;
    int64_t count = min_i64(qc_tensor_count(&units->rotated), 1024);
    int32_t bits = __builtin_popcountll((uint64_t)boundaries->shape[0]);
    for (int32_t i = 0; i < boundaries->shape[0]; i++) {
        float low = model_centroid(i, bits, call->k);
        float high = model_centroid(i + 1, bits, call->k);
        for (int64_t j = 0; j < count && low * high > 0; j++) {
            if (low < values[j] && values[j] < high) {
                tensor_set_float(boundaries, i, values[j]);
                break;
            }
        }
    }
}

/* Makes the answer, from rows whose codes may lie in these ranges. */
typedef qc_status answer_function(const target *t, const check_case *c, const unit_rows *units,
                                  const code_range *ranges, problem *p, qc_error *error);

static qc_status fill_quantizer(const target *t, const check_case *c, problem *p, qc_error *error) {
    const checked_op *op = t->suite->context;
    const qc_call *call = &p->call;
    rng r = case_rng(t, c);
    fill_rows(&r, c->probe, t->contract.complete, qc_input(call, c->m ? "x" : "weight"));
    fill_rotation(&r, call);
    fill_codebook(call->bits, c->k, qc_input(call, "centroids"), qc_input(call, "boundaries"));
    adopt_tensor(t, "perm", qc_input(call, "perm"));
    adopt_tensor(t, "signs", qc_input(call, "signs"));
    adopt_tensor(t, "a_centroids", qc_input(call, "centroids"));
    adopt_tensor(t, "a_boundaries", qc_input(call, "boundaries"));
    return probe_is_refusal(c->probe) ? answer_from_reference(c, p, error)
                                      : op->answer(t, c, p, error);
}

static qc_status answer_from_ranges(const target *t, const check_case *c, answer_function *answer,
                                    problem *p, qc_error *error) {
    const qc_call *call = &p->call;
    unit_rows units;
    code_range *ranges = NULL;
    qc_status status = unit_rows_compute(call, &units, error);
    if (status == QC_OK && c->probe == DATA_TIES) {
        put_boundaries_on_values(call, &units);
    }
    status = status == QC_OK ? code_ranges(t, c, call, &units, &ranges, error) : status;
    status = status == QC_OK ? answer(t, c, &units, ranges, p, error) : status;
    free(ranges);
    unit_rows_free(&units);
    return status;
}

static void describe_quantize_weight(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "bits", c->bits);
    declare_matrix(call, "weight", c->dtype, c->n, c->k);
    declare_quantizer(c, c->bits, call);
}

static qc_status expect_weight(const target *t, const check_case *c, const unit_rows *units,
                               const code_range *ranges, problem *p, qc_error *error) {
    TRY(answer_from_reference(c, p, error));
    if (t->contract.complete) {
        return QC_OK;
    }
    p->detail = matrix_view(NULL, QC_U8, c->n, c->k * (int64_t)sizeof *ranges);
    TRY(qc_tensor_allocate(&p->detail, error));
    memcpy(p->detail.data, ranges, qc_tensor_bytes(&p->detail));
    qc_tensor_free(&p->expected[1]);
    TRY(qc_tensor_convert(&units->norms, QC_F32, &p->expected[1], error));
    return bound_norms(t, c, &units->norms, p, 1, error);
}

static qc_status answer_quantize_weight(const target *t, const check_case *c, problem *p,
                                        qc_error *error) {
    return answer_from_ranges(t, c, expect_weight, p, error);
}

/* Packed codes cannot have a bound, so each code that is in its range becomes the expected one. */
static qc_status judge_quantize_weight(const problem *p, const qc_tensor *outputs, judgement *j,
                                       qc_error *error) {
    const code_range *ranges = p->detail.data;
    if (!ranges) {
        return judge_outputs(p, outputs, j, error);
    }
    problem lenient = *p;
    TRY(qc_tensor_convert(&p->expected[0], QC_U8, &lenient.expected[0], error));
    code_matrix actual = {outputs[0].data, 1, p->call.n * p->call.k, p->call.bits, PACKED_FLAT};
    code_matrix expected = actual;
    expected.data = lenient.expected[0].data;
    for (int64_t i = 0; i < actual.columns; i++) {
        int32_t code = code_get(&actual, 0, i);
        if (code != ranges[i].code && ranges[i].low <= code && code <= ranges[i].high) {
            code_set(&expected, 0, i, code);
        }
    }
    qc_status status = judge_outputs(&lenient, outputs, j, error);
    qc_tensor_free(&lenient.expected[0]);
    return status;
}

static const checked_op quantize_weight = {
    .uses = USES_N | USES_BITS | USES_DTYPE,
    .grouping = BLOCKS,
    .probes = ROW_QUANTIZER_PROBES,
    .variants = {WITH_LARGE_EPS},
    .has_case = fits_accumulator,
    .describe = describe_quantize_weight,
    .fill = fill_quantizer,
    .answer = answer_quantize_weight,
};

enum {
    OUTPUT_CODES,
    OUTPUT_NORMS,
    OUTPUT_DEQUANTIZED
};

static void describe_quantize_activation(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    qc_set_int(call, "bits", c->bits);
    declare_matrix(call, "x", c->dtype, c->m, c->k);
    declare_quantizer(c, c->bits, call);
    declare_vector(call, "centroids", QC_F32, 1 << c->bits);
}

static qc_status bound_codes(const code_range *ranges, problem *p, qc_error *error) {
    TRY(allocate_bound(p, OUTPUT_CODES, error));
    double *bound = p->bound[OUTPUT_CODES].data;
    for (int64_t i = 0; i < p->call.m * p->call.k; i++) {
        bound[i] = (double)max_i64(ranges[i].high - ranges[i].code, ranges[i].code - ranges[i].low);
    }
    return QC_OK;
}

static qc_status bound_dequantized(const target *t, const check_case *c, const float *norms,
                                   const code_range *ranges, problem *p, qc_error *error) {
    const float *centroids = qc_input(&p->call, "centroids")->data;
    qc_tensor *expected = &p->expected[OUTPUT_DEQUANTIZED];
    qc_tensor_free(expected);
    expected->dtype = QC_F64;
    TRY(qc_tensor_allocate(expected, error));
    TRY(allocate_bound(p, OUTPUT_DEQUANTIZED, error));
    double *values = expected->data;
    double *bound = p->bound[OUTPUT_DEQUANTIZED].data;
    double relative = norm_error(t, c) + 0x1p-23;
    for (int64_t i = 0; i < c->m * c->k; i++) {
        double length = norms[i / c->k];
        double centroid = centroids[ranges[i].code];
        double gap =
            fmax(centroids[ranges[i].high] - centroid, centroid - centroids[ranges[i].low]);
        double reach = (fabs(centroid) + gap) * length;
        values[i] = centroid * length;
        bound[i] = gap * length + reach * relative + half_ulp(c->dtype, reach * (1 + relative));
    }
    return QC_OK;
}

static qc_status expect_activation(const target *t, const check_case *c, const unit_rows *units,
                                   const code_range *ranges, problem *p, qc_error *error) {
    bool exact = t->contract.complete;
    TRY(answer_from_reference(c, p, error));
    if (case_has(c, WITHOUT_CODES)) {
        omit_output(p, OUTPUT_CODES);
    } else if (!exact) {
        TRY(bound_codes(ranges, p, error));
    }
    if (!case_has(c, WITH_DEQUANTIZED)) {
        omit_output(p, OUTPUT_DEQUANTIZED);
    } else if (!exact) {
        TRY(bound_dequantized(t, c, units->norms.data, ranges, p, error));
    }
    return exact ? QC_OK : bound_norms(t, c, &units->norms, p, OUTPUT_NORMS, error);
}

static qc_status answer_quantize_activation(const target *t, const check_case *c, problem *p,
                                            qc_error *error) {
    return answer_from_ranges(t, c, expect_activation, p, error);
}

static const checked_op quantize_activation = {
    .uses = USES_M | USES_BITS | USES_DTYPE,
    .grouping = BLOCKS,
    .probes = ROW_QUANTIZER_PROBES,
    .variants = {WITH_DEQUANTIZED, WITH_DEQUANTIZED | WITHOUT_CODES, WITH_LARGE_EPS},
    .serves = layer_is_plain,
    .layer_options = WITH_DEQUANTIZED,
    .has_case = fits_accumulator,
    .describe = describe_quantize_activation,
    .fill = fill_quantizer,
    .answer = answer_quantize_activation,
};

static void describe_linear_int8(const target *t, const check_case *c, qc_call *call) {
    (void)t;
    declare_matrix(call, "x", c->dtype, c->m, c->k);
    declare_quantizer(c, 4, call);
    declare_native_weight(c, call);
    declare_int8_tables(c, call);
}

static qc_status expect_product(const target *t, const check_case *c, const unit_rows *units,
                                const code_range *ranges, problem *p, qc_error *error) {
    bool bounded = !t->contract.complete;
    int8_rows rows = {ranges, units->norms.data, bounded ? norm_error(t, c) : 0, bounded};
    return int8_answer(&rows, false, p, error);
}

static qc_status answer_linear_int8(const target *t, const check_case *c, problem *p,
                                    qc_error *error) {
    return answer_from_ranges(t, c, expect_product, p, error);
}

/* With exact norms and these, no order of the epilogue rounds, so a diagnosis can match any. */
static void make_weight_tidy(rng *r, const qc_call *call) {
    const qc_tensor *bias = qc_input(call, "bias");
    int32_t values[16];
    for (int side = 0; side < 2; side++) {
        fill_spread_table(r, 127, values, 16);
        store_table(values, 1, qc_input(call, side ? "w_table" : "a_table"));
        *(double *)qc_input(call, side ? "w_scale" : "a_scale")->data =
            power_of_two_between(r, -8, -6);
    }
    for (int64_t n = 0; n < call->n; n++) {
        tensor_set_float(qc_input(call, "row_scale"), n, power_of_two_between(r, -3, 0));
        if (bias->data) {
            tensor_set_float(bias, n, (float)rng_between(r, -32, 32) / 16);
        }
    }
}

static qc_status fill_linear_int8(const target *t, const check_case *c, problem *p,
                                  qc_error *error) {
    rng r = rng_seeded(case_seed(t->suite, c, 1), 0);
    TRY(fill_realistic_weight(t, &r, &p->call, error));
    if (c->probe == DATA_SPARSE_X) {
        make_weight_tidy(&r, &p->call);
    }
    fill_w_int8(&p->call);
    return fill_quantizer(t, c, p, error);
}

static const checked_op linear_int8 = {
    .uses = USES_M | USES_N | USES_DTYPE | USES_SCALE_DTYPE | USES_STRIDE,
    .grouping = BLOCKS,
    .k_multiple = 2,
    .probes = ROW_QUANTIZER_PROBES,
    .variants = {WITH_BIAS, WITH_W_INT8, WITH_BIAS | WITH_W_INT8, WITH_LARGE_EPS},
    .serves = layer_is_w4a4,
    .layer_options = WITH_W_INT8,
    .has_case = fits_accumulator,
    .describe = describe_linear_int8,
    .fill = fill_linear_int8,
    .answer = answer_linear_int8,
};

const check_suite orbit_row_suites[] = {
    {OPERATION_SUITE("orbit", rotate)},
    {OPERATION_SUITE("orbit", norm)},
    {OPERATION_SUITE("orbit", quantize_weight), .judge = judge_quantize_weight},
    {OPERATION_SUITE("orbit", quantize_activation)},
    {OPERATION_SUITE("orbit", linear_int8)},
    {0},
};
