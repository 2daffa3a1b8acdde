/* Kernels that try to pass without being right: by declining, by remembering, by ignoring a view,
 * or by declaring what is not so. */
#include "base/sizes.h"
#include "tests/support/tensors.h"
#include "tests/verify/product.h"
#include "verify/report/report.h"

#include <stdlib.h>

static qc_status sound(const qc_call *call, qc_error *error) {
    (void)error;
    sym4_product(call);
    return QC_OK;
}

static qc_report *last_report;

/* The verdicts of the run's findings, between spaces; or "passed". */
static const char *verdicts_of(qc_kernel *kernels, size_t count, qc_verify_options options) {
    static qc_error text;
    for (qc_kernel *kernel = kernels; kernel < kernels + count; kernel++) {
        kernel->format = kernel->format ? kernel->format : "sym4";
        kernel->op = kernel->op ? kernel->op : "gemm";
        kernel->run = kernel->run ? kernel->run : sound;
    }
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", kernels, count};
    options.backend = &backend;
    options.seed = test_seed();
    qc_error error;
    qc_report_free(last_report);
    ASSERT_OK(qc_verify(&options, &last_report, &error));
    qc_describe(&text, "%s", qc_report_passed(last_report) ? "passed" : "");
    const cJSON *finding = NULL;
    cJSON_ArrayForEach(finding, json_member(last_report->root, "findings")) {
        error_append(&text, "%s%s", *text.message ? " " : "", json_text(finding, "verdict"));
    }
    return text.message;
}

static const char *verdicts(qc_kernel kernel, qc_verify_options options) {
    return verdicts_of(&kernel, 1, options);
}

static void assert_report_says(const char *words) {
    char *text = qc_report_render(last_report, QC_REPORT_TEXT);
    ASSERT_CONTAINS(text, words);
    qc_free(text);
}

static const qc_shape shapes[] = {{4, 16, 256}, {1, 16, 256}};
static const qc_verify_options on_one_shape = {.shapes = shapes, .shape_count = 1};
static const qc_verify_options on_both_shapes = {.shapes = shapes, .shape_count = 2};

/* A failing kernel that takes only small calls is diagnosed quickly. */
static bool is_small(const qc_call *call) {
    return call->m * call->n * call->k <= 1 << 15;
}

/* Declining */

static qc_status decline(const qc_call *call, qc_error *error) {
    (void)call;
    return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "not today");
}

static qc_status decline_nan(const qc_call *call, qc_error *error) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t i = 0; i < qc_tensor_count(x); i++) {
        if (isnan(tensor_float(x, i))) {
            return decline(call, error);
        }
    }
    return sound(call, error);
}

static qc_status decline_whole_numbers(const qc_call *call, qc_error *error) {
    float first = tensor_float(qc_input(call, "x"), 0);
    return first == rintf(first) ? decline(call, error) : sound(call, error);
}

START_TEST(a_kernel_may_not_decline_because_of_its_data) {
    ck_assert_str_eq(verdicts((qc_kernel){.run = decline_nan}, on_one_shape), "declined-data");
    assert_report_says("/isolation/");
    assert_report_says("not today");
    ck_assert_str_eq(verdicts((qc_kernel){.run = decline_whole_numbers}, on_one_shape),
                     "declined-data");
}
END_TEST

static bool takes_nothing(const qc_call *call) {
    (void)call;
    return false;
}

static bool takes_one_row(const qc_call *call) {
    return call->m == 1 && is_small(call);
}

static qc_status run_one_row(const qc_call *call, qc_error *error) {
    return call->m == 1 ? sound(call, error) : decline(call, error);
}

START_TEST(a_kernel_that_declines_everything_fails_beside_one_that_passes) {
    qc_kernel idle[] = {{"gptq", .run = decline},
                        {"gptq", .supports = takes_nothing},
                        {.supports = takes_nothing},
                        {.contract.dtypes = QC_BIT(QC_F16)}};
    for (size_t i = 0; i < LENGTH(idle); i++) {
        qc_kernel table[] = {{.supports = is_small}, idle[i]};
        table[1].contract.bits = QC_BIT(4);
        table[1].supports = table[1].supports ? table[1].supports : is_small;
        ck_assert_str_eq(verdicts_of(table, 2, (qc_verify_options){.quick = true}), "untested");
    }
}
END_TEST

START_TEST(a_named_shape_may_be_left_only_to_a_sibling) {
    ck_assert_str_eq(verdicts((qc_kernel){.supports = takes_one_row}, on_both_shapes), "untested");
    assert_report_says("4,16,256");
    ck_assert_str_eq(verdicts((qc_kernel){.run = run_one_row}, on_both_shapes), "untested");
    qc_kernel table[] = {{.supports = takes_one_row}, {0}};
    ck_assert_str_eq(verdicts_of(table, 2, on_both_shapes), "passed");
    /* A call goes to the first kernel whose `supports` takes it. */
    table[0] = (qc_kernel){.run = run_one_row};
    ck_assert_str_eq(verdicts_of(table, 2, on_both_shapes), "untested");
}
END_TEST

START_TEST(a_part_with_only_declined_cases_does_not_blame_the_kernel) {
    for (uint32_t part = 1; part <= 12; part++) {
        qc_verify_options options = {.quick = true, .part = part, .part_count = 12};
        const char *seen = verdicts((qc_kernel){.supports = takes_one_row}, options);
        ck_assert_msg(!strstr(seen, "untested"), "part %u", part);
    }
}
END_TEST

/* Requirements */

static qc_status run_reference(const qc_call *call, qc_error *error) {
    qc_call copy = *call;
    TRY(qc_run(qc_reference(), &copy, NULL, error));
    memcpy(qc_output(call, "y")->data, qc_output(&copy, "y")->data,
           qc_tensor_bytes(qc_output(call, "y")));
    qc_free_outputs(&copy);
    return QC_OK;
}

static const char *under_requirement(qc_contract contract, bool (*supports)(const qc_call *),
                                     const char *text) {
    static const qc_shape tiny[] = {{1, 8, 64}, {2, 8, 64}};
    const char *const texts[] = {text, NULL};
    contract.bits = contract.bits ? contract.bits : QC_BIT(4);
    contract.dtypes = contract.dtypes ? contract.dtypes : QC_BIT(QC_F16);
    return verdicts((qc_kernel){"gptq", "gemm", contract, supports, .run = run_reference},
                    (qc_verify_options){.shapes = tiny, .shape_count = 2, .requirements = texts});
}

START_TEST(a_contract_with_more_liberty_or_less_reach_than_required_fails) {
    const struct {
        const char *text;
        qc_contract meets, breaks;
    } facts[] = {
        {"accumulate=f32", {0}, {.accumulate = QC_F16}},
        {"accumulate=f16", {0}, {.accumulate = QC_BF16}},
        {"deterministic=true", {0}, {.nondeterministic = true}},
        {"nondeterministic=false", {0}, {.nondeterministic = true}},
        {"alignment=16", {.alignment = 8}, {.alignment = 32}},
        {"zeroed_workspace=false", {0}, {.zeroed_workspace = true}},
        {"strided=True", {.strided = true}, {0}},
        {"batch-invariant=true", {.batch_invariant = true}, {0}},
        {"bits=4,8", {.bits = QC_BIT(4) | QC_BIT(8)}, {0}},
        {"dtype=bf16", {.dtypes = QC_BIT(QC_BF16)}, {0}},
        {"group_sizes=32", {0}, {.group_sizes = {64}}},
        {"bias=true", {0}, {.bias = QC_NEVER}},
        {"bias=either", {0}, {.bias = QC_ALWAYS}},
        {"act_order=true", {0}, {.act_order = QC_NEVER}},
        {"symmetric=false", {0}, {.symmetric = QC_ALWAYS}},
        {"zero_rule=v1_add", {.zero_rule = "v1_add"}, {0}},
        {"scale_dtype=f16", {0}, {.scale_dtype = QC_F32}},
    };
    for (size_t i = 0; i < LENGTH(facts); i++) {
        const char *text = facts[i].text;
        ck_assert_msg(strcmp(under_requirement(facts[i].meets, NULL, text), "passed") == 0, "%s",
                      text);
        ck_assert_msg(strcmp(under_requirement(facts[i].breaks, NULL, text), "unmet") == 0, "%s",
                      text);
    }
}
END_TEST

static bool takes_no_bias(const qc_call *call) {
    return !tensor_present(qc_input(call, "bias"));
}

static bool takes_bias_on_one_row(const qc_call *call) {
    return call->m == 1 || takes_no_bias(call);
}

START_TEST(declining_does_not_get_around_a_requirement) {
    ck_assert_str_eq(under_requirement((qc_contract){0}, takes_no_bias, "bias=false"), "passed");
    ck_assert_str_eq(under_requirement((qc_contract){0}, takes_no_bias, "bias=true"), "unmet");
    ck_assert_str_eq(under_requirement((qc_contract){0}, takes_bias_on_one_row, "bias=true"),
                     "unmet");
}
END_TEST

START_TEST(a_requirement_that_makes_no_sense_is_refused) {
    const char *const wrong[][2] = {
        {"speed=high", "the facts are"},       {"accumulate", "FACT=VALUE"},
        {"accumulate=f8", "f32, f16 or bf16"}, {"alignment=24", "power of two"},
        {"zero_rule=v3", "v1_wrap"},           {"zero_rule=v2", "no operation that was checked"}};
    qc_kernel kernel = {"sym4", "gemm", .run = sound};
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    for (size_t i = 0; i < LENGTH(wrong); i++) {
        qc_verify_options options = on_one_shape;
        options.backend = &backend;
        options.requirements = (const char *const[]){wrong[i][0], NULL};
        qc_report *report = NULL;
        qc_error error;
        ASSERT_STATUS(qc_verify(&options, &report, &error), QC_ERROR_VALUE);
        ASSERT_CONTAINS(error.message, wrong[i][1]);
    }
}
END_TEST

/* State */

typedef struct memory {
    int calls;
    float y[4 * 16];
    float first_x;
} memory;

static qc_status start_memory(const qc_call *call, void **state, qc_error *error) {
    (void)call, (void)error;
    *state = calloc(1, sizeof(memory));
    return QC_OK;
}

/* Works when `works` says so, and otherwise gives its last answer. */
static qc_status run_or_recall(const qc_call *call, bool works) {
    memory *kept = call->state;
    const qc_tensor *y = qc_output(call, "y");
    size_t bytes = qc_tensor_bytes(y);
    if (works || bytes != sizeof kept->y) {
        sym4_product(call);
        memcpy(kept->y, y->data, bytes == sizeof kept->y ? bytes : 0);
    } else {
        memcpy(y->data, kept->y, bytes);
    }
    return QC_OK;
}

static int working_calls;

static qc_status stop_after_warm_up(const qc_call *call, qc_error *error) {
    (void)error;
    return run_or_recall(call, call->m != shapes[0].m ||
                                   ((memory *)call->state)->calls++ < working_calls);
}

START_TEST(a_kernel_that_stops_working_after_any_warm_up_fails) {
    SKIP_IF_INSTRUMENTED();
    qc_verify_options options = {.only_case = "sym4.gemm/0/dense/4x16x256/b4/g128/f32/new-x/seed1"};
    qc_kernel kernel = {
        .supports = is_small, .prepare = start_memory, .run = stop_after_warm_up, .release = free};
    for (working_calls = 1; working_calls <= 10; working_calls++) {
        const char *seen = verdicts(kernel, options);
        ck_assert_msg(strstr("wrong stale unrepeatable", seen) && *seen, "%d: %s", working_calls,
                      seen);
        kernel.contract.nondeterministic = !kernel.contract.nondeterministic;
    }
    ck_assert_str_eq(verdicts(kernel, options), "passed");
}
END_TEST

static qc_status recall_by_first_value(const qc_call *call, qc_error *error) {
    (void)error;
    memory *kept = call->state;
    float first = tensor_float(qc_input(call, "x"), 0);
    bool works = kept->calls++ == 0 || call->m != shapes[0].m || first != kept->first_x;
    kept->first_x = call->m == shapes[0].m ? first : NAN;
    return run_or_recall(call, works);
}

START_TEST(so_does_one_that_knows_x_by_a_sample) {
    qc_kernel kernel = {.supports = is_small,
                        .prepare = start_memory,
                        .run = recall_by_first_value,
                        .release = free};
    qc_verify_options options = {.only_case = "sym4.gemm/0/dense/4x16x256/b4/g128/f32/new-x/seed1"};
    ck_assert_str_eq(verdicts(kernel, options), "wrong");
}
END_TEST

/* Batches */

/* Sums one row in f64, as a GEMV with another order of summing would in effect. */
static qc_status sum_one_row_otherwise(const qc_call *call, qc_error *error) {
    return call->m == 1 ? run_reference(call, error) : sound(call, error);
}

START_TEST(batch_invariance_is_reported_and_held_to_its_declaration) {
    qc_kernel kernel = {.run = sum_one_row_otherwise};
    ck_assert_str_eq(verdicts(kernel, on_one_shape), "passed");
    assert_report_says("not invariant: a row had other bits at M = 1 than at M = 4");
    kernel.contract.batch_invariant = true;
    ck_assert_str_eq(verdicts(kernel, on_one_shape), "batch-variant");
    kernel.run = sound;
    ck_assert_str_eq(verdicts(kernel, on_one_shape), "passed");
    assert_report_says("invariant: rows kept their bits");
}
END_TEST

/* Views */

static const char *taken_for_contiguous = "";

static int64_t index_of(const qc_call *call, const char *name, int64_t row, int64_t column) {
    const qc_tensor *tensor = *name == 'y' ? qc_output(call, name) : qc_input(call, name);
    if (strcmp(name, taken_for_contiguous) == 0) {
        return row * tensor->shape[1] + column;
    }
    return row * qc_stride(tensor, 0) + column * qc_stride(tensor, 1);
}

static qc_status follow_strides(const qc_call *call, qc_error *error) {
    (void)error;
    const uint32_t *words = qc_input(call, "q_weight")->data;
    for (int64_t i = 0; i < call->m * call->n; i++) {
        int64_t m = i / call->n;
        int64_t n = i % call->n;
        float sum = 0;
        for (int64_t k = 0; k < call->k; k++) {
            int code = (int)(words[index_of(call, "q_weight", n, k / 8)] >> k % 8 * 4 & 15);
            float scale = tensor_float(qc_input(call, "scales"),
                                       index_of(call, "scales", n, k / call->group_size));
            sum += tensor_float(qc_input(call, "x"), index_of(call, "x", m, k)) *
                   ((float)((code ^ 8) - 8) * scale);
        }
        tensor_set_float(qc_output(call, "y"), index_of(call, "y", m, n), sum);
    }
    return QC_OK;
}

static qc_status refuse_views_of_x(const qc_call *call, qc_error *error) {
    return qc_input(call, "x")->strides[0] ? QC_FAIL(error, QC_ERROR_VALUE, "x is a view")
                                           : follow_strides(call, error);
}

START_TEST(each_tensor_comes_as_a_view_under_that_declaration) {
    static const qc_shape shape = {2, 4, 256};
    qc_verify_options options = {.shapes = &shape, .shape_count = 1, .fail_fast = true};
    qc_kernel kernel = {
        .contract = {.strided = true, .views = true}, .supports = is_small, .run = follow_strides};
    ck_assert_str_eq(verdicts(kernel, options), "passed");
    assert_report_says("padded, stepped, transposed");
    kernel.run = refuse_views_of_x;
    ck_assert_str_eq(verdicts(kernel, options), "passed");
    const char *const names[] = {"q_weight", "scales", "y"};
    for (size_t i = 0; i < LENGTH(names); i++) {
        taken_for_contiguous = names[i];
        kernel.contract.views = true;
        ck_assert_str_eq(verdicts(kernel, options), *names[i] == 'y' ? "out-of-bounds" : "wrong");
        kernel.contract.views = false;
        ck_assert_str_eq(verdicts(kernel, options), "passed");
    }
}
END_TEST

START_TEST(a_pass_ends_with_what_it_did_not_cover) {
    qc_kernel kernel = {.contract.accumulate = QC_F16, .supports = is_small};
    ck_assert_str_eq(verdicts(kernel, (qc_verify_options){.quick = true}), "passed");
    const char *const gaps[] = {"This pass does not cover", "quick", "that sym4.gemm declined",
                                "batch", "declared f16 sums"};
    for (size_t i = 0; i < LENGTH(gaps); i++) {
        assert_report_says(gaps[i]);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(
        a_kernel_may_not_decline_because_of_its_data,
        a_kernel_that_declines_everything_fails_beside_one_that_passes,
        a_named_shape_may_be_left_only_to_a_sibling,
        a_part_with_only_declined_cases_does_not_blame_the_kernel,
        a_contract_with_more_liberty_or_less_reach_than_required_fails,
        declining_does_not_get_around_a_requirement, a_requirement_that_makes_no_sense_is_refused,
        a_kernel_that_stops_working_after_any_warm_up_fails, so_does_one_that_knows_x_by_a_sample,
        batch_invariance_is_reported_and_held_to_its_declaration,
        each_tensor_comes_as_a_view_under_that_declaration, a_pass_ends_with_what_it_did_not_cover);
}
