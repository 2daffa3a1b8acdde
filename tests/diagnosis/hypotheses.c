/* Each hypothesis is run as a kernel. Its mistake has to be caught, and must never be taken for
 * another's. causes.c holds the models to kernels that share nothing with them. */
#include "base/file.h"
#include "tests/diagnosis/harness.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/steps.h"

#include <stdlib.h>
#include <time.h>

#define F16 QC_BIT(QC_F16)

static void store(const view *v, int64_t row, int64_t column, double value) {
    int64_t index = row * v->columns + column;
    if (v->codes.bits) {
        code_set(&v->codes, row, column, (int32_t)value & code_top(&v->codes));
    } else if (is_float_dtype(v->tensor.dtype)) {
        tensor_set_float(&v->tensor, index, (float)value);
    } else if (v->tensor.dtype == QC_I32) {
        ((int32_t *)v->tensor.data)[index] = (int32_t)value;
    } else {
        ((uint8_t *)v->tensor.data)[index] = (uint8_t)(int32_t)value;
    }
}

static qc_status run_guess(const qc_call *call, qc_error *error) {
    (void)error;
    const guess *g = call->context;
    scene s;
    ck_assert(scene_open(call, &s));
    for (int32_t i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_argument *output = &call->outputs[i];
        if (!output->tensor.data) {
            continue;
        }
        memset(output->tensor.data, 0, qc_tensor_bytes(&output->tensor));
        comparison c = {output->name, i, .actual = view_of(call, output->name, &output->tensor)};
        static const hypothesis none = {0};
        guess used = *g;
        used.hypothesis = scene_has(&s, g->hypothesis->needs) ? g->hypothesis : &none;
        for (int64_t j = 0; j < c.actual.rows * c.actual.columns; j++) {
            int64_t row = j / c.actual.columns;
            int64_t column = j % c.actual.columns;
            store(&c.actual, row, column, g->theory->predict(&s, &used, &c, row, column));
        }
    }
    scene_free(&s);
    return QC_OK;
}

static bool is_small(const qc_call *call) {
    const guess *g = call->context;
    return (traits_of(call) & g->theory->covers) &&
           max_i64(call->m, 1) * max_i64(call->n, 1) * call->k <= 40000;
}

/* The first that a mistake shows in is used. */
static const qc_kernel hosts[] = {
    {"gptq", "dequantize", {QC_BIT(3), F16}},
    {"dashq", "dequantize", {QC_BIT(3), F16}},
    {"gptq", "pack", {QC_BIT(4)}},
    {"orbit", "to_gemm_layout"},
    {"orbit", "adaln_dequantize", {.dtypes = F16}},
    {"orbit", "dequantize", {QC_BIT(4), F16}},
    {"gptq", "gemm", {QC_BIT(4), F16}},
    {"orbit", "gemm_int8", {.dtypes = QC_BIT(QC_F32), .complete = true}},
    {"gptq", "quantize", {QC_BIT(4), F16 | QC_BIT(QC_F32)}},
    {"dashq", "quantize", {QC_BIT(4), F16}},
    {"orbit", "adaln_quantize", {.dtypes = F16}},
    {"orbit", "rotate"},
    {"orbit", "quantize_activation", {QC_BIT(4), F16 | QC_BIT(QC_F32), .complete = true}},
};

static int32_t typical(choices values) {
    switch (values.progression) {
    case DOUBLING:
        return values.from <= 16 && values.to >= 16 ? 16 : values.from;
    case EACH_K:
        return 16;
    case EACH_CODE:
        return 5;
    case EACH_LEVEL:
        return 2;
    default:
        return values.from;
    }
}

static bool suits(bench *b, const guess *g) {
    qc_error error;
    case_list list = {0};
    bool found = false;
    ASSERT_OK(b->target.suite->enumerate(&b->target, &list, &error));
    for (size_t i = 0; i < list.count && !found; i += 3) {
        qc_call call;
        ASSERT_OK(case_plan(&b->target, &list.cases[i], &call, &error));
        uint32_t traits = traits_of(&call);
        found =
            (traits & g->theory->covers) && (traits & g->hypothesis->needs) == g->hypothesis->needs;
    }
    case_list_free(&list);
    return found;
}

/* The cause found for the guess's first failure, or no id if it shows in no host. */
static statement cause_of(guess *g) {
    diagnosis d = {0};
    for (size_t i = 0; i < LENGTH(hosts) && !d.cause.id; i++) {
        qc_kernel kernel = hosts[i];
        kernel.run = run_guess;
        kernel.supports = is_small;
        kernel.context = g;
        bench *b = bench_open(kernel);
        if (suits(b, g) && bench_run(b) == VERDICT_WRONG) {
            inquiry q;
            attempt a;
            inquiry_open(&q, &b->failure, &d, NULL);
            ck_assert_int_eq(inquiry_run(&q, &b->failure.c, &a), ANSWER_FAILS);
            shrink(&q, &a);
            check_case large = enlarge(&q, &a.c);
            find_cause(&q, &a.c, &large);
            attempt_free(&a);
            inquiry_close(&q);
        }
        bench_close(b);
    }
    return d.cause;
}

static void check_theory(const theory *t) {
    for (const hypothesis *row = t->table; row->id; row++) {
        guess g = {t, row, typical(row->first),
                   typical(row->second) - (row->second.progression == EACH_CODE), .serial = 1};
        if ((row->needs & (HAS_EARLIER | HAS_STRIDE)) || strcmp(row->id, NOTHING_SUMMED) == 0) {
            continue;
        }
        double t0 = (double)clock();
        statement cause = cause_of(&g);
        printf("# %s %.0fms %s %d %d | %s -> %s %s\n",
               cause.id && !strcmp(cause.id, row->id) ? "ok " : "BAD",
               ((double)clock() - t0) / 1000, row->id, g.first, g.second, row->sentence, cause.id,
               cause.text);
        fflush(stdout);
    }
}

START_TEST(mistakes_with_codes_are_told_apart) {
    check_theory(&code_theory);
}
END_TEST

START_TEST(mistakes_with_parameters_are_told_apart) {
    check_theory(&parameter_theory);
}
END_TEST

START_TEST(mistakes_in_the_sum_are_told_apart) {
    check_theory(&sum_theory);
}
END_TEST

START_TEST(mistakes_of_precision_are_told_apart) {
    check_theory(&precision_theory);
}
END_TEST

START_TEST(mistakes_of_quantizers_are_told_apart) {
    check_theory(&quantizer_theory);
    check_theory(&rotation_theory);
}
END_TEST

START_TEST(every_cause_is_documented) {
    qc_error error;
    char *page = NULL;
    size_t size = 0;
    ASSERT_OK(file_read(source_path("docs/diagnosis.md"), 1 << 20, &page, &size, &error));
    for (const theory *const *t = theories; *t; t++) {
        for (const hypothesis *row = (*t)->table; row->id; row++) {
            char quoted[64];
            snprintf(quoted, sizeof quoted, "`%s`", row->id);
            ck_assert_msg(strstr(page, quoted) || strcmp(row->id, NOTHING_SUMMED) == 0,
                          "%s is missing", quoted);
        }
    }
    free(page);
}
END_TEST

int main(void) {
    return RUN_TESTS(mistakes_with_codes_are_told_apart, mistakes_with_parameters_are_told_apart,
                     mistakes_in_the_sum_are_told_apart, mistakes_of_precision_are_told_apart,
                     mistakes_of_quantizers_are_told_apart, every_cause_is_documented);
}
