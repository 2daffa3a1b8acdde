#include "base/json.h"
#include "tests/diagnosis/harness.h"
#include "verify/diagnosis/axis.h"
#include "verify/diagnosis/steps.h"

#include <stdlib.h>
#include <unistd.h>

static const qc_contract plain_f32 = {.dtypes = QC_BIT(QC_F32)};

/* What the kernel writes at one place of y, given the right value and the old one. */
static float (*spoil)(const qc_call *call, int64_t m, int64_t n, float right, float old);

static void write_spoiled(const qc_call *done, const qc_call *given) {
    const qc_tensor *y = qc_output(given, "y");
    for (int64_t i = 0; i < given->m * given->n; i++) {
        float value = spoil(given, i / given->n, i % given->n,
                            tensor_float(qc_output(done, "y"), i), tensor_float(y, i));
        tensor_set_float(y, i, value);
    }
}

#define SPOIL(name, expression)                                                                    \
    static float name(const qc_call *call, int64_t m, int64_t n, float right, float old) {         \
        (void)call, (void)m, (void)n, (void)old;                                                   \
        return expression;                                                                         \
    }

static qc_kernel spoiled(float (*how)(const qc_call *, int64_t, int64_t, float, float)) {
    static tampering writer = {.after = write_spoiled};
    spoil = how;
    return (qc_kernel){"dense", "gemm", plain_f32, .context = &writer};
}

static int calls;

SPOIL(skip_column_tail, n >= call->n / 64 * 64 ? old : right)
SPOIL(break_past_16_rows, call->m > 16 && call->m % 16 && m >= call->m / 16 * 16 ? NAN : right)
SPOIL(negate_every_eighth, n % 8 == 3 ? -right : right)
SPOIL(break_one_row_only, call->m == 1 ? right + 1 : right)
SPOIL(break_by_value, fmodf(fabsf(right) * 128, 7) == 3 ? right + 1 : right)
SPOIL(break_now_and_then, m + n == 0 && ++calls % 37 == 0 ? right + 1 : right)
SPOIL(break_once, m + n == 0 && ++calls == 5 ? right + 1 : right)
SPOIL(break_misaligned, (uintptr_t)qc_input(call, "x")->data % 64 ? right + 1 : right)
SPOIL(break_16_bit_types, call->dtype == QC_F32 ? right : NAN)
SPOIL(add_workspace, right + *(const float *)call->workspace)
SPOIL(drop_bias_past_32, n >= 32 && qc_input(call, "bias")->data
                             ? right - tensor_float(qc_input(call, "bias"), n)
                             : right)

START_TEST(an_unwritten_tail_is_found_with_its_tile) {
    diagnosis d = diagnose_kernel(spoiled(skip_column_tail));
    ASSERT_PATTERN(d, "unwritten");
    ASSERT_CONTAINS(pattern_of(&d, "n-not-multiple"), "multiple of 64");
    ASSERT_CONTAINS(pattern_of(&d, "column-tail"), "last N mod 64 columns");
    ck_assert_int_eq(d.smallest.m * d.smallest.n * d.smallest.k, 1);
    ck_assert_int_eq(d.samples[0].actual_bits, 0xffffffff);
    ck_assert_int_eq(d.map.lines[0][0], '.');
    ck_assert_int_eq(d.map.lines[0][strlen(d.map.lines[0]) - 1], '#');
    ck_assert_ptr_null(d.cause.id);
}
END_TEST

START_TEST(a_threshold_in_m_is_found) {
    diagnosis d = diagnose_kernel(spoiled(break_past_16_rows));
    ck_assert_int_eq(d.smallest.m, 17);
    ASSERT_CONTAINS(pattern_of(&d, "m-above"), "17 fails");
    ASSERT_CONTAINS(pattern_of(&d, "m-not-multiple"), "multiple of 16");
    ASSERT_PATTERN(d, "row-tail");
    ASSERT_PATTERN(d, "nan");
    d = diagnose_kernel(spoiled(break_one_row_only));
    ASSERT_CONTAINS(pattern_of(&d, "m-below"), "M < 2");
}
END_TEST

START_TEST(a_period_and_a_factor_are_found) {
    diagnosis d = diagnose_kernel(spoiled(negate_every_eighth));
    ASSERT_CONTAINS(pattern_of(&d, "column-period"), "mod 8 is 3 are");
    ASSERT_CONTAINS(pattern_of(&d, "proportional"), "-1");
    ASSERT_CAUSE(d, "none");
}
END_TEST

/* Of 136 indices, `runs` runs each find one wrong, from `first` to `last` in turn. */
static diagnosis place_of(int64_t first, int64_t last, int runs) {
    static const axis_words words = {"Only", "columns", "",      "tail",
                                     "last", "first",   "range", "period"};
    diagnosis d = {0};
    diagnosis_run run = {.diagnosis = &d};
    axis_tally tally;
    ck_assert(axis_open(&run, &tally, 136));
    for (int turn = 0; turn < runs; turn++) {
        axis_mark(&tally, first + turn % (last - first + 1), turn + 1);
    }
    axis_report(&run, &tally, DIMENSION_N, &words);
    axis_free(&tally);
    return d;
}

START_TEST(a_few_errors_do_not_end_a_range_just_short_of_the_edge) {
    diagnosis d = place_of(128, 134, 9);
    ASSERT_CONTAINS(pattern_of(&d, "last"), "128 to 135 of 136");
    d = place_of(1, 7, 9);
    ASSERT_CONTAINS(pattern_of(&d, "first"), "0 to 7 of 136");
    d = place_of(128, 134, 100);
    ASSERT_CONTAINS(pattern_of(&d, "range"), "128 to 134 of 136");
}
END_TEST

START_TEST(errors_that_follow_the_data_get_no_place) {
    diagnosis d = diagnose_kernel(spoiled(break_by_value));
    for (int i = 0; i < d.pattern_count; i++) {
        ck_assert_msg(strncmp(d.patterns[i].id, "weights-", 8) == 0, "%s", text_of(&d));
    }
    ASSERT_CAUSE(d, "none");
}
END_TEST

START_TEST(a_mistake_in_some_columns_is_named_for_those) {
    diagnosis d = diagnose_kernel(spoiled(drop_bias_past_32));
    ASSERT_CONTAINS(pattern_of(&d, "last-columns"), "columns 32 to");
    ASSERT_CAUSE(d, "bias-missing");
    ASSERT_CONTAINS(d.cause.text, "in the rows and columns that are wrong");
}
END_TEST

START_TEST(a_rare_failure_is_shrunk_with_its_repeats) {
    diagnosis d = diagnose_kernel(spoiled(break_now_and_then));
    ck_assert(d.recurred);
    ck_assert_int_eq(d.smallest.scenario, SCENARIO_SOAK);
    ck_assert_int_eq(d.smallest.n, 1);
    ASSERT_PATTERN(d, "differs-between-calls");
    ck_assert_ptr_null(d.cause.id);
    ck_assert_ptr_null(d.declaration.id);
}
END_TEST

START_TEST(a_failure_that_does_not_recur_is_said_to) {
    calls = 0;
    diagnosis d = diagnose_kernel(spoiled(break_once));
    ck_assert(!d.recurred);
    ASSERT_PATTERN(d, "did-not-recur");
}
END_TEST

START_TEST(a_step_of_the_search_runs_only_so_many_soaks_that_pass) {
    diagnosis d = {0};
    diagnosis_run run;
    bench *b = bench_open(spoiled(negate_every_eighth));
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    check_case *quiet = &b->failure.c;
    quiet->m = quiet->n = quiet->k = 1;
    quiet->scenario = SCENARIO_SOAK;
    diagnosis_run_open(&run, &b->failure, &d, NULL);
    ck_assert_int_eq(diagnosis_run_ask_often(&run, quiet, 16), ANSWER_PASSES);
    ck_assert_int_eq(diagnosis_run_ask(&run, quiet), ANSWER_NONE);
    diagnosis_run_allow(&run, 1);
    ck_assert_int_eq(diagnosis_run_ask(&run, quiet), ANSWER_PASSES);
    diagnosis_run_close(&run);
    bench_close(b);
}
END_TEST

START_TEST(a_large_case_is_not_soaked_past_the_budget) {
    diagnosis d = {0};
    diagnosis_run run;
    bench *b = bench_open(spoiled(negate_every_eighth));
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    failure *f = &b->failure;
    f->c.m = f->c.n = f->c.k = 256;
    b->results[f->result_count++] = (case_result){f->c, VERDICT_WRONG, f->budget_seconds / 100};
    check_case soak = f->c;
    soak.scenario = SCENARIO_SOAK;
    diagnosis_run_open(&run, f, &d, NULL);
    ck_assert_int_eq(diagnosis_run_ask(&run, &f->c), ANSWER_FAILS);
    ck_assert_int_eq(diagnosis_run_ask(&run, &soak), ANSWER_NONE);
    diagnosis_run_close(&run);
    bench_close(b);
}
END_TEST

static bool is_tiny(const qc_call *call) {
    return call->m * call->n * call->k <= 8;
}

static diagnosis conditions_of(const failure *f) {
    diagnosis d = {0};
    diagnosis_run run;
    diagnosis_run_open(&run, f, &d, NULL);
    find_conditions(&run, &f->c, &f->c);
    diagnosis_run_close(&run);
    return d;
}

/* The kernel fails in both 16-bit types. The run had tried the first `tried` of f32, f16 and bf16.
 */
static diagnosis conditions_of_f16_failure(uint32_t declared_dtypes, size_t tried) {
    qc_kernel kernel = spoiled(break_16_bit_types);
    kernel.contract.dtypes = declared_dtypes;
    kernel.supports = is_tiny;
    bench *b = bench_open(kernel);
    failure *f = &b->failure;
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    const qc_dtype dtypes[] = {QC_F32, QC_F16, QC_BF16};
    for (size_t i = 0; i < LENGTH(dtypes); i++) {
        b->results[i] = (case_result){f->c, i == 0 ? VERDICT_PASSED : VERDICT_WRONG};
        b->results[i].c.dtype = b->results[i].c.scale_dtype = dtypes[i];
    }
    f->c = b->results[1].c;
    f->result_count = tried;
    diagnosis d = conditions_of(f);
    bench_close(b);
    return d;
}

START_TEST(a_type_is_blamed_only_if_no_other_fails) {
    diagnosis d = conditions_of_f16_failure(QC_BIT(QC_F32) | QC_BIT(QC_F16), 2);
    ASSERT_CONTAINS(pattern_of(&d, "only-dtype"), "only in f16");
    d = conditions_of_f16_failure(0, 2);
    ASSERT_NO_PATTERN(d, "only-dtype");
    d = conditions_of_f16_failure(0, 3);
    ASSERT_NO_PATTERN(d, "only-dtype");
}
END_TEST

static size_t one_float(const qc_call *call) {
    (void)call;
    return sizeof(float);
}

START_TEST(needs_of_memory_are_found_with_their_declarations) {
    diagnosis d = diagnose_kernel(spoiled(break_misaligned));
    ASSERT_PATTERN(d, "only-misaligned");
    ASSERT_CONTAINS(d.declaration.text, ".alignment = 64");
    qc_kernel dirty = spoiled(add_workspace);
    dirty.workspace_bytes = one_float;
    d = diagnose_kernel(dirty);
    ASSERT_PATTERN(d, "reads-workspace");
    ck_assert_str_eq(d.declaration.id, "zeroed_workspace");
}
END_TEST

static bool takes_tiles(const qc_call *call) {
    return call->n % 64 == 0 && call->k % 128 == 0;
}

START_TEST(shrinking_keeps_to_the_shapes_that_the_kernel_takes) {
    qc_kernel picky = spoiled(negate_every_eighth);
    picky.supports = takes_tiles;
    diagnosis d = diagnose_kernel(picky);
    ck_assert_int_eq(d.smallest.m, 1);
    ck_assert_int_eq(d.smallest.n, 64);
    ck_assert_int_eq(d.smallest.k, 128);
}
END_TEST

START_TEST(a_kernel_that_compiles_slowly_keeps_its_shape) {
    qc_error error;
    diagnosis d;
    bench *b = bench_open(spoiled(negate_every_eighth));
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    b->results[0].seconds = 2 * b->failure.budget_seconds;
    ASSERT_OK(diagnose(&b->failure, &d, &error));
    ck_assert_int_eq(d.smallest.m, 1);
    ck_assert_int_eq(d.smallest.n, b->failure.c.n);
    ck_assert_int_eq(d.smallest.k, b->failure.c.k);
    bench_close(b);
}
END_TEST

START_TEST(a_long_soak_is_not_taken_for_a_compilation) {
    qc_error error;
    diagnosis d;
    bench *b = bench_open(spoiled(negate_every_eighth));
    failure *f = &b->failure;
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    case_result soak = {b->results[0].c, VERDICT_PASSED, 2 * f->budget_seconds};
    soak.c.scenario = SCENARIO_SOAK;
    b->results[f->result_count++] = soak;
    ASSERT_OK(diagnose(f, &d, &error));
    ck_assert_int_eq(d.smallest.n, 4);
    bench_close(b);
}
END_TEST

static void set_spare_bits(const qc_call *done, const qc_call *given) {
    copy_outputs(done, given);
    *(uint32_t *)given->outputs[0].tensor.data |= 1u << 31;
}

START_TEST(spare_bits_are_told_from_codes) {
    tampering how = {.after = set_spare_bits};
    diagnosis d = diagnose_kernel((qc_kernel){"dashq", "pack", {QC_BIT(3)}, .context = &how});
    ASSERT_PATTERN(d, "spare-bits");
    ck_assert_str_eq(d.unit, "elements");
}
END_TEST

START_TEST(json_has_the_ids_and_the_bits) {
    diagnosis d = diagnose_kernel(spoiled(skip_column_tail));
    cJSON *object = cJSON_CreateObject();
    ck_assert(diagnosis_json(&d, object));
    const cJSON *first = cJSON_GetArrayItem(json_member(object, "samples"), 0);
    ck_assert_str_eq(json_text(first, "actual_bits"), "0xffffffff");
    ck_assert_str_eq(json_text(cJSON_GetArrayItem(json_member(object, "patterns"), 0), "id"),
                     "unwritten");
    ck_assert_str_eq(json_text(json_member(object, "map"), "output"), "y");
    ck_assert(cJSON_IsNull(json_member(object, "cause")));
    cJSON_Delete(object);
}
END_TEST

static float first_value(const qc_checkpoint *file, const char *name, int64_t index) {
    qc_error error;
    qc_tensor tensor;
    ASSERT_OK(qc_checkpoint_load_tensor(file, name, &tensor, &error));
    float value = tensor_float(&tensor, index);
    qc_tensor_free(&tensor);
    return value;
}

START_TEST(a_saved_case_reads_back) {
    qc_error error;
    char path[] = "saved-case-XXXXXX.safetensors";
    char name[CASE_NAME_SIZE];
    close(mkstemps(path, (int)strlen(".safetensors")));
    bench *b = bench_open(spoiled(break_one_row_only));
    const failure *f = &b->failure;
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    ASSERT_OK(diagnosis_save(f->target, &f->c, f->verdict, path, &error));
    qc_checkpoint *file = NULL;
    ASSERT_OK(qc_checkpoint_open(path, &file, &error));
    ck_assert_str_eq(qc_checkpoint_metadata(file, "quantcheck_case_version"), "1");
    ck_assert_str_eq(qc_checkpoint_metadata(file, "case"), case_name(f->target, &f->c, name));
    ck_assert_float_eq(first_value(file, "actual/y", 0), first_value(file, "expected/y", 0) + 1);
    ck_assert(isfinite(first_value(file, "input/x", 0)));
    qc_checkpoint_close(file);
    unlink(path);
    ASSERT_STATUS(diagnosis_save(f->target, &f->c, VERDICT_CRASH, "no/such/folder", &error),
                  QC_ERROR_IO);
    bench_close(b);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        an_unwritten_tail_is_found_with_its_tile, a_threshold_in_m_is_found,
        a_period_and_a_factor_are_found, a_few_errors_do_not_end_a_range_just_short_of_the_edge,
        errors_that_follow_the_data_get_no_place, a_mistake_in_some_columns_is_named_for_those,
        a_rare_failure_is_shrunk_with_its_repeats,
        a_step_of_the_search_runs_only_so_many_soaks_that_pass,
        a_large_case_is_not_soaked_past_the_budget, a_type_is_blamed_only_if_no_other_fails,
        a_long_soak_is_not_taken_for_a_compilation, a_failure_that_does_not_recur_is_said_to,
        needs_of_memory_are_found_with_their_declarations,
        shrinking_keeps_to_the_shapes_that_the_kernel_takes,
        a_kernel_that_compiles_slowly_keeps_its_shape, spare_bits_are_told_from_codes,
        json_has_the_ids_and_the_bits, a_saved_case_reads_back);
}
