/* The exact probes on the products with tables: they pass every correct way of computing one, and
 * each shows the fault that it is there for. */
#include "tests/support/tensors.h"
#include "verify/kernel_run.h"
#include "verify/operations/orbit.h"

#include <float.h>
#include <stdlib.h>

/* y[m, n] = sum of (x_level * x_norm) * (w_level * w_norm) + bias. A dense operand has a norm of 1.
 */
typedef struct factors {
    float x_level, x_norm, w_level, w_norm;
} factors;

typedef struct method {
    qc_dtype accumulate;
    bool scales_afterwards;
    bool bias_first;
    void (*fault)(factors *f);
} method;

static float level_at(const code_matrix *codes, const qc_tensor *table, int64_t row, int64_t k) {
    return tensor_float(table, code_get(codes, row, k));
}

static factors factors_at(const qc_call *call, int64_t m, int64_t n, int64_t k) {
    code_matrix x = activation_codes(call);
    code_matrix w = weight_codes(call);
    factors f = {.x_norm = 1, .w_norm = 1};
    if (x.data) {
        f.x_level = level_at(&x, qc_input(call, "a_centroids"), m, k);
        f.x_norm = tensor_float(qc_input(call, "token_norms"), m);
    } else {
        f.x_level = tensor_float(qc_input(call, "x"), m * call->k + k);
    }
    if (w.data) {
        f.w_level = level_at(&w, qc_input(call, x.data ? "w_centroids" : "centroids"), n, k);
        f.w_norm = tensor_float(qc_input(call, x.data ? "row_scale" : "row_norms"), n);
    } else {
        f.w_level = tensor_float(qc_input(call, "weight"), n * call->k + k);
    }
    return f;
}

static float keep(qc_dtype dtype, double exact) {
    float value = round_double(dtype, exact);
    return fabsf(value) < FLT_MIN ? 0 : value;
}

static float output_of(const method *how, const qc_call *call, qc_dtype dtype, int64_t m,
                       int64_t n) {
    const qc_tensor *biases = qc_input(call, "bias");
    float bias = tensor_present(biases) ? tensor_float(biases, n) : 0;
    float sum = how->bias_first ? keep(how->accumulate, bias) : 0;
    factors f = {0};
    for (int64_t k = 0; k < call->k; k++) {
        f = factors_at(call, m, n, k);
        if (how->fault) {
            how->fault(&f);
        }
        double x = keep(dtype, how->scales_afterwards ? f.x_level : f.x_level * f.x_norm);
        double w = keep(dtype, how->scales_afterwards ? f.w_level : f.w_level * f.w_norm);
        sum = keep(how->accumulate, sum + x * w);
    }
    if (how->scales_afterwards) {
        sum = keep(QC_F32, sum * keep(QC_F32, f.x_norm * f.w_norm));
    }
    return how->bias_first ? sum : keep(dtype, sum) + bias;
}

static bool passes(const method *how, const problem *p) {
    const qc_call *call = &p->call;
    qc_tensor y = *qc_output(call, "y");
    qc_error error;
    ASSERT_OK(qc_tensor_allocate(&y, &error));
    for (int64_t i = 0; i < call->m * call->n; i++) {
        tensor_set_float(&y, i, output_of(how, call, y.dtype, i / call->n, i % call->n));
    }
    judgement j;
    ASSERT_OK(judge_outputs(p, &y, &j, &error));
    free(j.mask);
    qc_tensor_free(&y);
    return !judgement_failed(&j);
}

static const char *const products[][2] = {
    {"orbit", "gemm_lut"}, {"orbit", "gemm_packed"}, {"dense", "gemm"}};

static target target_of(size_t index) {
    target t = {.suite = check_suite_find(products[index][0], products[index][1]),
                .contract.accumulate = QC_F32};
    qc_error error;
    ASSERT_OK(qc_format_find(products[index][0], &t.format, &error));
    return t;
}

static check_case case_of(const target *t, int32_t probe, qc_dtype dtype, int32_t bits) {
    const checked_op *op = t->suite->context;
    return (check_case){.probe = probe,
                        .options = WITH_BIAS,
                        .m = 5,
                        .n = 4,
                        .k = 150,
                        .bits = op->uses & USES_BITS ? bits : 0,
                        .dtype = dtype,
                        .scale_dtype = dtype,
                        .seed = test_seed()};
}

static int check_every_probe(const target *t, qc_dtype dtype, int32_t bits) {
    int count = 0;
    for (int32_t probe = 0; t->suite->probes[probe]; probe++) {
        check_case c = case_of(t, probe, dtype, bits);
        qc_call call;
        if (probe == DATA_REALISTIC || case_plan(t, &c, &call, NULL) != QC_OK) {
            continue;
        }
        problem p;
        qc_error error;
        ASSERT_OK(problem_build(t, &c, &p, &error));
        qc_dtype accumulate = t->contract.accumulate;
        const method methods[] = {{accumulate},
                                  {accumulate, .bias_first = true},
                                  {accumulate, .scales_afterwards = true}};
        for (size_t i = 0; i < LENGTH(methods); i++) {
            char name[CASE_NAME_SIZE];
            ck_assert_msg(passes(&methods[i], &p), "%s, with sums in %s, fails method %zu",
                          case_name(t, &c, name), qc_dtype_name(accumulate), i);
        }
        problem_free(&p);
        count++;
    }
    return count;
}

START_TEST(every_correct_method_passes_every_exact_probe) {
    const qc_dtype floats[] = {QC_F32, QC_F16, QC_BF16};
    const int32_t widths[] = {2, 3, 4, 6, 8};
    for (size_t product = 0; product < LENGTH(products); product++) {
        target t = target_of(product);
        for (size_t i = 0; i < LENGTH(floats) * LENGTH(floats); i++) {
            t.contract.accumulate = floats[i / LENGTH(floats)];
            for (size_t j = 0; j < LENGTH(widths); j++) {
                ck_assert_int_ge(check_every_probe(&t, floats[i % LENGTH(floats)], widths[j]), 9);
            }
        }
    }
}
END_TEST

static void narrow_x(factors *f) {
    f->x_level = round_float(QC_BF16, f->x_level);
    f->x_norm = round_float(QC_BF16, f->x_norm);
}

static void narrow_w_norm(factors *f) {
    f->w_norm = ldexpf(1, ilogbf(f->w_norm));
}

static void narrow_tables(factors *f) {
    f->x_level = round_float(QC_BF16, f->x_level);
    f->w_level = round_float(QC_BF16, f->w_level);
}

static void flush_x(factors *f) {
    f->x_level *= fabsf(f->x_level * f->x_norm) < 0x1p-14f ? 0 : 1;
}

static void flush_w(factors *f) {
    f->w_level *= fabsf(f->w_level * f->w_norm) < 0x1p-14f ? 0 : 1;
}

static void halve_large_x(factors *f) {
    f->x_level /= fabsf(f->x_level * f->x_norm) >= 0x1p15f ? 2 : 1;
}

static void halve_large_w(factors *f) {
    f->w_level /= fabsf(f->w_level * f->w_norm) >= 0x1p14f ? 2 : 1;
}

static void drop_nan(factors *f) {
    f->x_level = isnan(f->x_level) ? 0 : f->x_level;
    f->x_norm = isnan(f->x_norm) ? 0 : f->x_norm;
}

START_TEST(each_probe_shows_its_own_fault) {
    const struct {
        data_kind probe;
        size_t product_count; /* the first so many products have what the fault needs */
        method how;
    } faults[] = {
        {DATA_BITS_X, 3, {QC_F32, .fault = narrow_x}},
        {DATA_BITS_SCALE, 2, {QC_F32, .fault = narrow_w_norm}},
        {DATA_BITS_TABLE, 2, {QC_F32, .fault = narrow_tables}},
        {DATA_LOW_X, 3, {QC_F32, .fault = flush_x}},
        {DATA_LOW_SCALE, 3, {QC_F32, .fault = flush_w}},
        {DATA_HIGH_X, 3, {QC_F32, .fault = halve_large_x}},
        {DATA_HIGH_SCALE, 3, {QC_F32, .fault = halve_large_w}},
        {DATA_ISOLATION, 3, {QC_F32, .fault = drop_nan}},
        {DATA_DENSE, 3, {QC_F16}},
        {DATA_DENSE_TOP, 3, {QC_F16}},
    };
    for (size_t i = 0; i < LENGTH(faults); i++) {
        for (size_t product = 0; product < faults[i].product_count; product++) {
            target t = target_of(product);
            check_case c = case_of(&t, (int32_t)faults[i].probe, QC_F16, 4);
            c.n = 16;
            problem p;
            qc_error error;
            ASSERT_OK(problem_build(&t, &c, &p, &error));
            char name[CASE_NAME_SIZE];
            ck_assert_msg(!passes(&faults[i].how, &p), "%s", case_name(&t, &c, name));
            problem_free(&p);
        }
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(every_correct_method_passes_every_exact_probe, each_probe_shows_its_own_fault);
}
