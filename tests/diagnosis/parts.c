/* Mistakes that keep to a part of W or x, and those that only the surroundings of a call show. Each
 * kernel tampers with a sound one, and so shares nothing with the code that is to name it. */
#include "tests/diagnosis/harness.h"
#include "verify/plan/plan.h"

#define F16 QC_BIT(QC_F16)

static const qc_contract half_gptq = {QC_BIT(4), F16, .group_sizes = {32}, .act_order = QC_NEVER};

static bool is_moderate(const qc_call *call) {
    return call->m * call->n * call->k <= 1 << 19;
}

static diagnosis diagnose_at(qc_shape shape, qc_contract contract, tampering how) {
    bench *b = bench_open((qc_kernel){"gptq_v2", "gemm", contract, is_moderate, .context = &how});
    b->options.shapes = &shape;
    b->options.shape_count = 1;
    return bench_diagnose(b);
}

static diagnosis diagnose_edit(void (*edit)(qc_call *call, const qc_call *given)) {
    return diagnose_at((qc_shape){8, 64, 256}, half_gptq, (tampering){edit});
}

/* The third word of every eighth column holds inputs 16 to 23. */
static void edit_some_words(qc_call *call, uint32_t (*edit)(uint32_t word)) {
    uint32_t *words = qc_input(call, "qweight")->data;
    for (int64_t n = 3; call->k >= 24 && n < call->n; n += 8) {
        words[2 * call->n + n] = edit(words[2 * call->n + n]);
    }
}

static uint32_t without_top_bits(uint32_t word) {
    return word & 0x77777777;
}

static uint32_t rotated_by_three_codes(uint32_t word) {
    return word << 12 | word >> 20;
}

static uint32_t with_scrambled_codes(uint32_t word) {
    return word ^ (word >> 1 & 0x33333333) ^ 0x11111111;
}

static void mask_some_words(qc_call *call, const qc_call *given) {
    (void)given;
    edit_some_words(call, without_top_bits);
}

static void rotate_some_words(qc_call *call, const qc_call *given) {
    (void)given;
    edit_some_words(call, rotated_by_three_codes);
}

static void scramble_some_words(qc_call *call, const qc_call *given) {
    (void)given;
    edit_some_words(call, with_scrambled_codes);
}

START_TEST(a_known_mistake_in_a_few_words_is_named_with_its_place) {
    diagnosis d = diagnose_edit(mask_some_words);
    ASSERT_CAUSE(d, "code-mask");
    ASSERT_CONTAINS(d.cause.text, "inputs 16 to 23");
    d = diagnose_edit(rotate_some_words);
    ASSERT_CAUSE(d, "code-order");
}
END_TEST

START_TEST(an_unknown_mistake_gets_what_its_weights_have_in_common) {
    diagnosis d = diagnose_edit(scramble_some_words);
    ASSERT_CAUSE(d, "none");
    ASSERT_CONTAINS(pattern_of(&d, "weights-in-common"), "inputs 16 to 23");
    ASSERT_CONTAINS(pattern_of(&d, "weights-in-common"), "another code");
}
END_TEST

static void give_group_4_the_scales_of_group_1(qc_call *call, const qc_call *given) {
    const qc_tensor *scales = qc_input(call, "scales");
    for (int64_t n = 0; scales->shape[0] > 4 && n < given->n; n++) {
        tensor_set_float(scales, 4 * given->n + n, tensor_float(scales, given->n + n));
    }
}

static void start_row_7_with_row_2(qc_call *call, const qc_call *given) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t k = 0; given->m > 7 && k < given->k / 2; k++) {
        tensor_set_float(x, 7 * given->k + k, tensor_float(x, 2 * given->k + k));
    }
}

START_TEST(an_index_that_follows_no_rule_is_traced_to_its_source) {
    diagnosis d = diagnose_edit(give_group_4_the_scales_of_group_1);
    ASSERT_CAUSE(d, "group-index");
    ASSERT_CONTAINS(d.cause.text, "inputs 128 to");
    d = diagnose_edit(start_row_7_with_row_2);
    ASSERT_CAUSE(d, "row-index");
    ASSERT_CONTAINS(d.cause.text, "row 7 gets that of row 2");
}
END_TEST

static void take_16_inputs_from_further_back(qc_call *call, const qc_call *given) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t m = 0; given->k > 40 && m < given->m; m++) {
        for (int64_t k = 40; k < min_i64(56, given->k); k++) {
            tensor_set_float(x, m * given->k + k, tensor_float(x, m * given->k + k - 37));
        }
    }
}

START_TEST(x_from_other_inputs_is_traced_to_its_source) {
    diagnosis d = diagnose_edit(take_16_inputs_from_further_back);
    ASSERT_CAUSE(d, "input-index");
    ASSERT_CONTAINS(d.cause.text, "x is taken from another input");
}
END_TEST

/* The first planned case of that scenario and, unless it is NULL, that probe. */
static check_case planned_case(const bench *b, scenario wanted, const char *probe) {
    qc_error error;
    case_list list = {0};
    check_case found = {0};
    ASSERT_OK(plan_cases(&b->target, &list, &error));
    for (size_t i = 0; i < list.count && !found.k; i++) {
        const check_case *c = &list.cases[i];
        if (c->scenario == wanted && case_is_taken(&b->target, c) && c->m * c->n >= 64 &&
            (!probe || strcmp(b->target.suite->probes[c->probe], probe) == 0)) {
            found = *c;
        }
    }
    case_list_free(&list);
    ck_assert_int_gt(found.k, 0);
    return found;
}

/* As `--case` does, with no shrinking. */
static diagnosis diagnose_case(bench *b, check_case c, verdict expected) {
    qc_error error;
    attempt a;
    diagnosis d;
    ASSERT_OK(attempt_run(&b->target, &c, &a, &error));
    ck_assert_int_eq(a.outcome.verdict, expected);
    attempt_free(&a);
    b->failure = (failure){.target = &b->target, .c = c, .verdict = expected};
    ASSERT_OK(diagnose(&b->failure, &d, &error));
    bench_close(b);
    return d;
}

/* After a call whose x had changed in one element only, it takes x to be constant for a call. */
static void trust_x_to_stay(qc_call *call, const qc_call *given) {
    static uint8_t last_x[1 << 18];
    static bool hardly_changed;
    const qc_tensor *x = qc_input(call, "x");
    const uint8_t *given_x = qc_input(given, "x")->data;
    size_t bytes = qc_tensor_bytes(x);
    size_t changes = 0;
    if (bytes > sizeof last_x) {
        return;
    }
    for (size_t i = 0; i < bytes; i++) {
        changes += last_x[i] != given_x[i];
    }
    if (hardly_changed) {
        memcpy(x->data, last_x, bytes);
    }
    hardly_changed = changes > 0 && changes <= qc_dtype_bytes(x->dtype);
    memcpy(last_x, given_x, bytes);
}

START_TEST(a_stale_result_has_its_cause) {
    tampering how = {trust_x_to_stay};
    bench *b = bench_open((qc_kernel){"gptq_v2", "gemm", half_gptq, is_moderate, .context = &how});
    diagnosis d = diagnose_case(b, planned_case(b, SCENARIO_NEW_X, NULL), VERDICT_STALE);
    ASSERT_CAUSE(d, "stale-input");
    ASSERT_CONTAINS(d.cause.text, "An earlier call's result comes back");
}
END_TEST

static problem known_problem;

/* On that one problem, each output is off by most of what its bound allows. */
static void use_most_of_each_bound(const qc_call *done, const qc_call *given) {
    const qc_tensor *known_x = qc_input(&known_problem.call, "x");
    const qc_tensor *y = qc_output(given, "y");
    copy_outputs(done, given);
    if (!tensor_same_shape(known_x, qc_input(given, "x")) || given->n != known_problem.call.n ||
        memcmp(known_x->data, qc_input(given, "x")->data, qc_tensor_bytes(known_x)) != 0) {
        return;
    }
    for (int64_t i = 0; i < qc_tensor_count(y); i++) {
        tensor_set_float(y, i,
                         (float)(tensor_value(&known_problem.expected[0], i) +
                                 0.75 * tensor_value(&known_problem.bound[0], i)));
    }
}

START_TEST(errors_that_are_too_large_only_together_are_reported_so) {
    qc_error error;
    tampering how = {.after = use_most_of_each_bound};
    qc_contract contract = half_gptq;
    contract.dtypes = QC_BIT(QC_F32);
    bench *b = bench_open((qc_kernel){"gptq_v2", "gemm", contract, is_moderate, .context = &how});
    check_case c = planned_case(b, SCENARIO_PLAIN, "realistic");
    ASSERT_OK(problem_build(&b->target, &c, &known_problem, &error));
    diagnosis d = diagnose_case(b, c, VERDICT_WRONG);
    ASSERT_PATTERN(d, "rms-only");
    ASSERT_CAUSE(d, "none");
    ck_assert_int_eq(d.wrong, 0);
    problem_free(&known_problem);
}
END_TEST

static void round_x_to_5_bits(qc_call *call, const qc_call *given) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t i = 0; i < given->m * given->k; i++) {
        int exponent = 0;
        float fraction = frexpf(tensor_float(x, i), &exponent);
        tensor_set_float(x, i, ldexpf(rintf(fraction * 32) / 32, exponent));
    }
}

START_TEST(coarse_x_is_named_and_never_excused_by_narrow_sums) {
    diagnosis d = diagnose_edit(round_x_to_5_bits);
    ASSERT_CAUSE(d, "detour");
    ASSERT_CONTAINS(d.cause.text, "x passes through a coarser form");
    ck_assert_ptr_null(d.declaration.id);
}
END_TEST

/* Only the dense probes, which narrow sums go without, have many values of 7 in a row. */
static void lose_a_term_among_sevens(qc_call *call, const qc_call *given) {
    const qc_tensor *x = qc_input(call, "x");
    int64_t sevens = 0;
    for (int64_t k = 0; k < given->k; k++) {
        sevens += fabsf(tensor_float(x, k)) == 7;
    }
    if (sevens > given->k / 16 + 4) {
        tensor_set_float(x, sevens % given->k, 3);
    }
}

START_TEST(narrow_sums_are_not_suggested_for_a_fault_with_no_cause) {
    diagnosis d = diagnose_edit(lose_a_term_among_sevens);
    ASSERT_CAUSE(d, "none");
    ck_assert_ptr_null(d.declaration.id);
}
END_TEST

static void add_next_row_times_zero(qc_call *call, const qc_call *given) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t i = 0; i < (given->m - 1) * given->k; i++) {
        tensor_set_float(x, i, tensor_float(x, i) + 0 * tensor_float(x, i + given->k));
    }
}

START_TEST(a_nan_from_another_row_has_a_cause) {
    tampering how = {add_next_row_times_zero};
    diagnosis d =
        diagnose_kernel((qc_kernel){"gptq_v2", "gemm", half_gptq, is_moderate, .context = &how});
    ASSERT_CAUSE(d, "row-leak");
}
END_TEST

static void add_output_times_zero(const qc_call *done, const qc_call *given) {
    const qc_tensor *y = qc_output(given, "y");
    for (int64_t i = 0; i < qc_tensor_count(y); i++) {
        tensor_set_float(y, i, 0 * tensor_float(y, i) + tensor_float(qc_output(done, "y"), i));
    }
}

START_TEST(an_old_output_times_zero_has_a_cause) {
    diagnosis d =
        diagnose_at((qc_shape){2, 16, 64}, half_gptq, (tampering){.after = add_output_times_zero});
    ASSERT_CAUSE(d, "output-accumulated");
    ASSERT_CONTAINS(d.cause.text, "multiplied by zero");
}
END_TEST

/* The name of the tensor whose strides the next kernel ignores. */
static const char *unstrided;

static int64_t offset_in(const qc_call *call, const qc_tensor *tensor, int64_t row,
                         int64_t column) {
    bool ignores = tensor == qc_input(call, unstrided) || tensor == qc_output(call, unstrided);
    return ignores ? row * tensor->shape[1] + column
                   : row * qc_stride(tensor, 0) + column * qc_stride(tensor, 1);
}

static qc_status multiply_views(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *x = qc_input(call, "x");
    const qc_tensor *weight = qc_input(call, "weight");
    const qc_tensor *y = qc_output(call, "y");
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t n = 0; n < call->n; n++) {
            double sum = 0;
            for (int64_t k = 0; k < call->k; k++) {
                sum += (double)tensor_float(x, offset_in(call, x, m, k)) *
                       tensor_float(weight, offset_in(call, weight, n, k));
            }
            tensor_set_float(y, offset_in(call, y, m, n), (float)sum);
        }
    }
    return QC_OK;
}

static bool is_moderate_matrix(const qc_call *call) {
    return is_moderate(call) && qc_input(call, "x")->rank == 2;
}

START_TEST(the_view_whose_strides_are_ignored_is_named) {
    static const char *const names[] = {"weight", "y"};
    qc_contract contract = {.dtypes = QC_BIT(QC_F32), .bias = QC_NEVER, .views = true};
    for (size_t i = 0; i < LENGTH(names); i++) {
        unstrided = names[i];
        diagnosis d = diagnose_kernel(
            (qc_kernel){"dense", "gemm", contract, is_moderate_matrix, .run = multiply_views});
        ASSERT_CAUSE(d, "stride-ignored");
        ck_assert_str_eq(d.smallest.viewed, names[i]);
        ASSERT_CONTAINS(pattern_of(&d, "only-strided"), "transposed");
    }
}
END_TEST

static qc_status decline_large_x(const qc_call *call, qc_error *error) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t i = 0; i < qc_tensor_count(x); i++) {
        if (fabsf(tensor_float(x, i)) > 100) {
            return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "x is too large");
        }
    }
    return run_tampered(call, error);
}

START_TEST(declined_data_gets_no_pattern_and_no_declaration) {
    diagnosis d = diagnose_kernel((qc_kernel){"gptq_v2", "gemm", half_gptq, is_moderate,
                                              .run = decline_large_x, .context = &(tampering){0}});
    ck_assert_int_eq(d.verdict, VERDICT_DECLINED_DATA);
    ck_assert_int_eq(d.smallest.m, 1);
    ck_assert_int_eq(d.pattern_count, 0);
    ck_assert_ptr_null(d.declaration.id);
}
END_TEST

/* Adds the terms from the last to the first when there is one row, as a path for decode may. */
static qc_status sum_by_batch(const qc_call *call, qc_error *error) {
    (void)error;
    for (int64_t i = 0; i < call->m * call->n; i++) {
        float sum = 0;
        for (int64_t step = 0; step < call->k; step++) {
            int64_t k = call->m == 1 ? call->k - 1 - step : step;
            sum += tensor_float(qc_input(call, "x"), i / call->n * call->k + k) *
                   tensor_float(qc_input(call, "weight"), i % call->n * call->k + k);
        }
        tensor_set_float(qc_output(call, "y"), i, sum);
    }
    return QC_OK;
}

START_TEST(a_false_promise_of_batch_invariance_gets_its_declaration) {
    qc_contract contract = {.dtypes = QC_BIT(QC_F32), .bias = QC_NEVER, .batch_invariant = true};
    diagnosis d =
        diagnose_kernel((qc_kernel){"dense", "gemm", contract, is_moderate, .run = sum_by_batch});
    ck_assert_int_eq(d.verdict, VERDICT_BATCH_VARIANT);
    ck_assert_ptr_null(d.cause.id);
    ASSERT_CONTAINS(d.declaration.text, "batch_invariant = false");
}
END_TEST

int main(void) {
    return RUN_TESTS(a_known_mistake_in_a_few_words_is_named_with_its_place,
                     an_unknown_mistake_gets_what_its_weights_have_in_common,
                     an_index_that_follows_no_rule_is_traced_to_its_source,
                     x_from_other_inputs_is_traced_to_its_source, a_stale_result_has_its_cause,
                     errors_that_are_too_large_only_together_are_reported_so,
                     coarse_x_is_named_and_never_excused_by_narrow_sums,
                     narrow_sums_are_not_suggested_for_a_fault_with_no_cause,
                     a_nan_from_another_row_has_a_cause, an_old_output_times_zero_has_a_cause,
                     the_view_whose_strides_are_ignored_is_named,
                     declined_data_gets_no_pattern_and_no_declaration,
                     a_false_promise_of_batch_invariance_gets_its_declaration);
}
