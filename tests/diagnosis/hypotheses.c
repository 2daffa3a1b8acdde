/* A hypothesis of each kind is run as a kernel. Its mistake has to be caught, and must never be
 * taken for another's. causes.c holds the models to kernels that share nothing with them. */
#include "base/file.h"
#include "tests/diagnosis/harness.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/steps.h"

#include <stdlib.h>

#define F16 QC_BIT(QC_F16)

static qc_status run_candidate(const qc_call *call, qc_error *error) {
    (void)error;
    const candidate *tried = call->context;
    call_model s;
    ck_assert(model_open(call, &s));
    for (int32_t i = 0; i < QC_MAX_OUTPUTS; i++) {
        const qc_argument *output = &call->outputs[i];
        if (!output->tensor.data) {
            continue;
        }
        memset(output->tensor.data, 0, qc_tensor_bytes(&output->tensor));
        comparison c = {output->name, i, .actual = view_of(call, output->name, &output->tensor)};
        for (int64_t j = 0; j < c.actual.rows * c.actual.columns; j++) {
            int64_t row = j / c.actual.columns;
            int64_t column = j % c.actual.columns;
            view_set(&c.actual, row, column, tried->table->predict(&s, tried, &c, row, column));
        }
    }
    model_free(&s);
    return QC_OK;
}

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

static void assert_named(candidate *tried, qc_kernel kernel, qc_shape shape) {
    diagnosis d = {0};
    diagnosis_run run;
    kernel.run = run_candidate;
    kernel.context = tried;
    bench *b = bench_open(kernel);
    b->options.shapes = &shape;
    b->options.shape_count = 1;
    ck_assert_msg(bench_run(b) == VERDICT_WRONG, "%s passes", tried->hypothesis->id);
    diagnosis_run_open(&run, &b->failure, &d, NULL);
    find_cause(&run, &b->failure.c, &b->failure.c);
    ASSERT_CAUSE(d, tried->hypothesis->id);
    diagnosis_run_close(&run);
    bench_close(b);
}

/* Runs the first hypothesis of each id, which end in NULL, as that kernel. */
static void assert_all_named(const hypothesis_table *t, qc_kernel kernel, qc_shape shape,
                             const char *const *ids) {
    for (; *ids; ids++) {
        const hypothesis *row = t->rows;
        while (row->id && strcmp(row->id, *ids) != 0) {
            row++;
        }
        ck_assert_ptr_nonnull(row->id);
        assert_named(&(candidate){t, row, typical(row->first), typical(row->second), .serial = 1},
                     kernel, shape);
    }
}

#define IDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static const qc_kernel gptq_product = {"gptq",
                                       "gemm",
                                       {QC_BIT(4), F16, .group_sizes = {32}, .symmetric = QC_NEVER,
                                        .act_order = QC_NEVER, .bias = QC_ALWAYS}};
static const qc_kernel int8_product = {"orbit", "gemm_int8", {.dtypes = F16}};
static const qc_shape product_shape = {4, 8, 40};
static const qc_shape layer_shape = {2, 32, 64};

START_TEST(mistakes_with_codes_are_told_apart) {
    assert_all_named(&code_hypotheses, (qc_kernel){"gptq", "unpack", {QC_BIT(3)}}, layer_shape,
                     IDS("code-order", "code-index", "code-sign", "code-mask", "code-value"));
    assert_all_named(&packing_hypotheses, (qc_kernel){"gptq", "unpack", {QC_BIT(3)}}, layer_shape,
                     IDS("straddle"));
    assert_all_named(&packing_hypotheses, (qc_kernel){"dashq", "pack", {QC_BIT(3)}}, layer_shape,
                     IDS("code-layout"));
    assert_all_named(&code_hypotheses, (qc_kernel){"dashq", "pack", {QC_BIT(3)}}, layer_shape,
                     IDS("code-offset"));
    assert_all_named(&code_hypotheses, int8_product, product_shape,
                     IDS("tables-swapped", "table-sign", "table-mirrored"));
}
END_TEST

START_TEST(mistakes_with_parameters_are_told_apart) {
    qc_contract shuffled = {QC_BIT(4), F16, .group_sizes = {32}, .symmetric = QC_NEVER,
                            .act_order = QC_ALWAYS};
    assert_all_named(&parameter_hypotheses, (qc_kernel){"gptq", "dequantize", shuffled},
                     layer_shape,
                     IDS("zero-off-by-one", "zero-wraps", "zero-ignored", "zero-mask",
                         "zero-misapplied", "g-idx-ignored", "group-index", "column-index",
                         "scales-transposed", "scale-misapplied", "scale-type"));
    assert_all_named(&parameter_hypotheses, (qc_kernel){"gptq", "gemm", shuffled}, product_shape,
                     IDS("gather"));
    assert_all_named(&parameter_hypotheses, gptq_product, product_shape,
                     IDS("bias-missing", "bias-repeated", "bias-index", "bias-misapplied"));
    assert_all_named(&parameter_hypotheses, int8_product, product_shape, IDS("norm-index"));
}
END_TEST

START_TEST(mistakes_in_the_sum_are_told_apart) {
    assert_all_named(&sum_hypotheses, gptq_product, product_shape,
                     IDS("term-lost", "term-doubled", "sum-overwritten", "row-index", "x-type"));
    assert_all_named(&precision_hypotheses, gptq_product, product_shape,
                     IDS("output-truncated", "output-tie-rule", "detour", "flush-to-zero",
                         "narrow-accumulator", "early-overflow"));
    assert_all_named(&precision_hypotheses, int8_product, product_shape,
                     IDS("int8-saturation", "int8-wraps"));
}
END_TEST

START_TEST(mistakes_of_quantizers_are_told_apart) {
    qc_contract asymmetric = {QC_BIT(4), QC_BIT(QC_F32), .group_sizes = {32},
                              .symmetric = QC_NEVER};
    assert_all_named(
        &quantizer_hypotheses, (qc_kernel){"gptq", "quantize", asymmetric}, layer_shape,
        IDS("tie-rule", "truncation", "reciprocal", "rounding-steps", "detour", "clamp-range",
            "scale-rule", "scale-steps", "group-range", "zero-off-by-one"));
    assert_all_named(&quantizer_hypotheses, (qc_kernel){"dashq", "quantize", asymmetric},
                     layer_shape,
                     IDS("stored-scale", "output-truncated", "zero-rounded", "code-order"));
    assert_all_named(&quantizer_hypotheses, (qc_kernel){"orbit", "adaln_quantize", {.dtypes = F16}},
                     layer_shape, IDS("scale-floor", "flush-to-zero", "code-sign", "padding-code"));
}
END_TEST

START_TEST(mistakes_of_rotations_are_told_apart) {
    assert_all_named(&rotation_hypotheses, (qc_kernel){"orbit", "rotate"}, layer_shape,
                     IDS("signs-missing", "signs-misplaced", "permutation-missing",
                         "rotation-missing", "rotation-direction", "rotation-scale", "butterflies",
                         "rounding-steps"));
    assert_all_named(&rotation_hypotheses,
                     (qc_kernel){"orbit", "quantize_activation", {QC_BIT(4), F16}}, layer_shape,
                     IDS("norm-formula", "term-lost", "narrow-accumulator", "detour",
                         "not-normalized", "code-offset", "clamp-range", "code-order"));
}
END_TEST

/* With no mistake in it, the model is a sound kernel of every operation that it covers. */
START_TEST(each_description_gives_a_model_that_passes_the_checker) {
    static const char *const ops[] = {"gemm", "dequantize", "pack", "unpack", "quantize"};
    static const qc_shape shapes[] = {{2, 32, 96}, {2, 5, 12}, {2, 3, 512}};
    int checked = 0;
    for (size_t i = 0; format_at(i); i++) {
        for (size_t j = 0; format_is_groupwise(format_at(i)) && j < LENGTH(ops); j++) {
            const qc_op_info *info = NULL;
            if (qc_op_find(format_at(i)->name, ops[j], &info, NULL) != QC_OK) {
                continue;
            }
            candidate sound = sound_candidate;
            bool quantizes = strcmp(ops[j], "quantize") == 0;
            if (quantizes && !format_at(i)->grid) {
                continue;
            }
            sound.table = quantizes ? &quantizer_hypotheses : &code_hypotheses;
            bench *b = bench_open(
                (qc_kernel){format_at(i)->name, ops[j], .run = run_candidate, .context = &sound});
            b->most_terms = 1 << 14;
            b->options.shapes = shapes;
            b->options.shape_count = LENGTH(shapes);
            ck_assert_msg(!verdict_is_failure(bench_run(b)) && b->failure.result_count > 0,
                          "%s %s: %s", format_at(i)->name, ops[j],
                          verdict_name(b->failure.verdict));
            bench_close(b);
            checked++;
        }
    }
    ck_assert_int_gt(checked, 0);
}
END_TEST

START_TEST(a_format_with_no_model_is_not_taken_for_another) {
    qc_call call = {.format = "unheard-of", .op = "gemm", .m = 1, .n = 8, .k = 8, .bits = 4};
    int32_t words[8] = {0};
    float values[8] = {0};
    qc_set_input(&call, "x", matrix_view(values, QC_F32, 1, 8));
    qc_set_input(&call, "qweight", matrix_view(words, QC_I32, 1, 8));
    qc_set_input(&call, "packed", matrix_view(words, QC_I32, 8, 1));
    qc_set_input(&call, "scales", matrix_view(values, QC_F32, 1, 8));
    call_model s;
    ck_assert(model_open(&call, &s));
    ck_assert_uint_eq(s.traits, 0);
    ck_assert_int_eq(input_view(&call, "packed").packed.bits, 0);
    model_free(&s);
}
END_TEST

START_TEST(every_cause_is_documented) {
    qc_error error;
    char *page = NULL;
    size_t size = 0;
    ASSERT_OK(file_read(source_path("docs/diagnosis.md"), 1 << 20, &page, &size, &error));
    for (const hypothesis_table *const *t = hypothesis_tables; *t; t++) {
        for (const hypothesis *row = (*t)->rows; row->id; row++) {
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
                     mistakes_in_the_sum_are_told_apart, mistakes_of_rotations_are_told_apart,
                     mistakes_of_quantizers_are_told_apart,
                     each_description_gives_a_model_that_passes_the_checker,
                     a_format_with_no_model_is_not_taken_for_another, every_cause_is_documented);
}
