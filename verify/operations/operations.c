#include "verify/operations/operations.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "base/text.h"
#include "verify/attempt.h"
#include "verify/operations/codecs.h"
#include "verify/operations/layer.h"
#include "verify/x_quantizer/x_quantizer.h"

#include <stdlib.h>

const char *const operation_probes[] = {
    [DATA_CODES] = "codes",
    [DATA_TIES] = "ties",
    [DATA_NEAR_TIES] = "near-ties",
    [DATA_INTEGERS] = "integers",
    [DATA_EDGES] = "edges",
    [DATA_SPARSE_X] = "sparse-x",
    [DATA_SPARSE_W] = "sparse-w",
    [DATA_DENSE] = "dense",
    [DATA_DENSE_TOP] = "dense-top",
    [DATA_BITS_X] = "bits-x",
    [DATA_BITS_SCALE] = "bits-scale",
    [DATA_BITS_TABLE] = "bits-table",
    [DATA_BITS_BIAS] = "bits-bias",
    [DATA_LOW_X] = "range-low-x",
    [DATA_LOW_SCALE] = "range-low-scale",
    [DATA_HIGH_X] = "range-high-x",
    [DATA_HIGH_SCALE] = "range-high-scale",
    [DATA_ISOLATION] = "isolation",
    [DATA_REALISTIC] = "realistic",
    [DATA_BAD_NAN] = "bad-nan",
    [DATA_BAD_INFINITY] = "bad-infinity",
    [DATA_BAD_LARGE] = "bad-large",
    [DATA_BAD_SMALL] = "bad-small",
    [DATA_BAD_CODE] = "bad-code",
    [DATA_BAD_ZERO] = "bad-zero",
    [DATA_OUTLIERS] = "outliers",
    [DATA_GAUSSIAN_X] = "gaussian-x",
    [DATA_COUNT] = NULL,
};

/* In the order of their masks. */
const char *const operation_options[] = {
    "bias",      "asymmetric",       "act-order",   "shard",
    "inverse",   "original-basis",   "w_int8",      "acc",
    "no-codes",  "dequantized",      "no-g_idx",    "other-scale-rule",
    "large-eps", "third-scale-rule", "given-scale", "e8m0",
    NULL,
};

const check_suite *operation_suite_at(size_t index) {
    static const check_suite *const tables[] = {
        orbit_code_suites,
        orbit_row_suites,
        table_product_suites,
    };
    for (size_t i = 0; i < LENGTH(tables); i++) {
        for (const check_suite *suite = tables[i]; suite->format; suite++) {
            if (index-- == 0) {
                return suite;
            }
        }
    }
    return codec_suite_at(index);
}

uint32_t offered_options(const checked_op *op) {
    uint32_t offered = 0;
    for (size_t i = 0; i < LENGTH(op->variants); i++) {
        offered |= op->variants[i];
    }
    return offered;
}

uint32_t options_within_contract(const target *t, uint32_t options) {
    const qc_contract *contract = &t->contract;
    uint32_t required = (contract->bias == QC_ALWAYS ? WITH_BIAS : 0) |
                        (contract->symmetric == QC_NEVER ? WITH_ASYMMETRY : 0) |
                        (contract->act_order == QC_ALWAYS ? WITH_ACT_ORDER : 0);
    uint32_t barred = (contract->bias == QC_NEVER ? WITH_BIAS : 0) |
                      (contract->symmetric == QC_ALWAYS ? WITH_ASYMMETRY : 0) |
                      (contract->act_order == QC_NEVER ? WITH_ACT_ORDER | WITH_SHARD : 0) |
                      (contract->complete ? 0 : FOR_COMPLETE_KERNELS);
    return (options | (required & offered_options(t->suite->context))) & ~barred;
}

/* A case may come from a name that the user typed. */
static bool is_in_range(const checked_op *op, const check_case *c) {
    bool has_groups = op->grouping != NO_GROUPS && op->grouping != BLOCKS;
    int64_t elements = 0;
    return (op->probes & QC_BIT(c->probe)) && !(c->options & ~offered_options(op)) &&
           (op->uses & USES_M ? c->m > 0 : c->m == 0) &&
           (op->uses & USES_N ? c->n > 0 : c->n == 0) && c->k > 0 &&
           c->k % max_i64(op->k_multiple, 1) == 0 &&
           size_multiply(max_i64(max_i64(c->m, c->n), 1), c->k, &elements) &&
           elements < TENSOR_MAX_COUNT && (!has_groups || c->group_size > 0) &&
           (op->uses & USES_BITS ? c->bits >= 1 && c->bits <= 8 : c->bits == 0) &&
           (!c->strided || (op->uses & USES_STRIDE));
}

qc_status operation_describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    const checked_op *op = t->suite->context;
    if (!is_in_range(op, c) || options_within_contract(t, c->options) != c->options ||
        (op->has_case && !op->has_case(t, c))) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "%s %s cannot have these sizes, or this probe with these options",
                       t->suite->format, t->suite->op);
    }
    check_case fitted = *c;
    if (t->layer && !(fit_case_to_layer(t, &fitted) && case_equal(c, &fitted))) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "the case does not fit the layer %s; give the checkpoint that the report "
                       "was made with",
                       escaped(t->layer->info.name).text);
    }
    if (op->check_sizes) {
        TRY(op->check_sizes(t, c, error));
    }
    op->describe(t, c, call);
    return QC_OK;
}

qc_status operation_fill(const target *t, const check_case *c, problem *p, qc_error *error) {
    const checked_op *op = t->suite->context;
    return op->fill(t, c, p, error);
}

void declare_vector(qc_call *call, const char *name, qc_dtype dtype, int64_t count) {
    qc_set_input(call, name, vector_view(NULL, dtype, count));
}

void declare_matrix(qc_call *call, const char *name, qc_dtype dtype, int64_t rows,
                    int64_t columns) {
    qc_set_input(call, name, matrix_view(NULL, dtype, rows, columns));
}

void declare_bias(const check_case *c, qc_call *call) {
    if (case_has(c, WITH_BIAS)) {
        declare_vector(call, "bias", c->scale_dtype, c->n);
    }
}

void omit_output(problem *p, int output) {
    qc_tensor_free(&p->expected[output]);
    p->expected[output] = (qc_tensor){0};
}

qc_status answer_from_reference(const check_case *c, problem *p, qc_error *error) {
    qc_call call = p->call;
    qc_status status = qc_run(qc_reference(), &call, NULL, error);
    if (status == QC_ERROR_VALUE && probe_is_refusal(c->probe)) {
        p->refusal = status;
        return QC_OK;
    }
    TRY(status);
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        p->expected[i] = call.outputs[i].tensor;
    }
    return QC_OK;
}

static qc_status judge_with_allowance(const check_suite *suite, const qc_tensor *outputs,
                                      problem *p, bool *within, qc_error *error) {
    const checked_op *op = suite->context;
    const qc_call *call = &p->call;
    target t = {.suite = suite, .contract.accumulate = QC_F32};
    check_case c = {DATA_REALISTIC,     WITH_ACC | WITH_DEQUANTIZED, call->m, call->n, call->k,
                    .bits = call->bits, .dtype = call->dtype};
    TRY(op ? op->answer(&t, &c, p, error) : x_quantizer_answer(&t.contract, p, error));
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (tensor_present(&p->expected[i]) && !outputs[i].data) {
            omit_output(p, i);
        }
    }
    judgement j = {0};
    qc_status status = (suite->judge ? suite->judge : judge_outputs)(p, outputs, &j, error);
    *within = status == QC_OK && !judgement_failed(&j);
    free(j.mask);
    return status;
}

qc_status operation_within_allowance(const qc_call *call, const qc_tensor *actual_outputs,
                                     bool *within, qc_error *error) {
    const check_suite *suite = check_suite_find(call->format, call->op);
    *within = false;
    bool has_answer =
        suite && suite->fill == operation_fill && ((const checked_op *)suite->context)->answer;
    if (!has_answer && suite != x_quantizer_suite_at(0)) {
        return QC_OK;
    }
    problem p = {.call = *call};
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        p.call.outputs[i].tensor.data = NULL;
    }
    qc_status status = judge_with_allowance(suite, actual_outputs, &p, within, error);
    p.call = (qc_call){0};
    problem_free(&p);
    return status;
}
