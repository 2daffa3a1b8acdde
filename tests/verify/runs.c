/* Whole runs in this process: which cases a kernel gets, and when a run stops. */
#include "base/sizes.h"
#include "tests/support/tensors.h"
#include "tests/verify/product.h"
#include "verify/groupwise/groupwise.h"
#include "verify/kernel_run.h"
#include "verify/plan/plan.h"
#include "verify/unpacked.h"

#include <stdlib.h>

static int calls;

static qc_status sound(const qc_call *call, qc_error *error) {
    (void)error;
    calls++;
    sym4_product(call);
    return QC_OK;
}

typedef struct listing {
    qc_kernel kernel;
    qc_backend backend;
    qc_verify_options options;
    target target;
    case_list list;
} listing;

static const listing *list_cases(qc_kernel kernel, qc_verify_options options) {
    static listing l;
    subject_close(l.target.subject);
    case_list_free(&l.list);
    l = (listing){kernel, {QC_ABI_VERSION, "test", "cpu", &l.kernel, 1}, options};
    l.kernel.run = sound;
    l.options.backend = &l.backend;
    qc_error error;
    subject *s = NULL;
    ASSERT_OK(subject_open(&l.options, &s, &error));
    ck_assert(target_for(s, 0, &l.options, &l.target));
    ck_assert_ptr_nonnull(l.target.suite);
    ASSERT_OK(plan_cases(&l.target, &l.list, &error));
    return &l;
}

typedef struct reach {
    int64_t cases, layers, largest_n, largest_k;
    uint32_t probes, scenarios, options;
    double largest[3]; /* N * K, M * K and M * N */
} reach;

/* Of the cases that the kernel takes. */
static reach reach_of(const listing *l) {
    reach r = {0};
    case_list layers = {0};
    for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
        if (case_is_taken(&l->target, c)) {
            case_list_add(&layers, &(check_case){.n = c->n, .k = c->k, .group_size = c->group_size},
                          NULL);
            r.cases++;
            r.probes |= QC_BIT(c->probe);
            r.scenarios |= QC_BIT(c->scenario);
            r.options |= c->options;
            r.largest_n = max_i64(r.largest_n, c->n);
            r.largest_k = max_i64(r.largest_k, c->k);
            r.largest[0] = fmax(r.largest[0], (double)(c->n * c->k));
            r.largest[1] = fmax(r.largest[1], (double)(c->m * c->k));
            r.largest[2] = fmax(r.largest[2], (double)(c->m * c->n));
        }
    }
    r.layers = (int64_t)layers.count;
    case_list_free(&layers);
    return r;
}

static bool like_marlin(const qc_call *call) {
    return call->n % 256 == 0 && call->k % 128 == 0 && call->group_size == 128;
}

static bool one_row(const qc_call *call) {
    return call->m == 1;
}

static bool whole_tiles(const qc_call *call) {
    return call->m % 16 == 0 && call->n % 64 == 0 && call->k % 64 == 0 && call->group_size == 32;
}

START_TEST(picky_kernels_still_meet_every_probe_on_a_dozen_layers) {
    bool (*const predicates[])(const qc_call *) = {NULL, like_marlin, one_row, whole_tiles};
    for (size_t i = 0; i < LENGTH(predicates); i++) {
        qc_kernel kernel = {"gptq_v2", "gemm", {QC_BIT(4), QC_BIT(QC_F16)}, predicates[i]};
        reach r = reach_of(list_cases(kernel, (qc_verify_options){.quick = true}));
        ck_assert_uint_eq(r.probes, (QC_BIT(PLAIN_PROBE_COUNT) - 1) &
                                        ~(QC_BIT(PROBE_BITS_ZERO) | QC_BIT(PROBE_BITS_TABLE)));
        uint32_t impossible = predicates[i] == one_row ? QC_BIT(SCENARIO_BATCH) : 0;
        ck_assert_uint_eq(r.scenarios, (QC_BIT(SCENARIO_COUNT) - 1) & ~impossible);
        ck_assert_uint_eq(r.options, QC_BIT(OPTION_SHARD + 1) - 1);
        ck_assert_int_ge(r.layers, 8);
        ck_assert_int_le(r.layers, 12);
        ck_assert_int_gt(r.largest_n, 65536);
        ck_assert_int_gt(r.largest_k, 8192);
    }
}
END_TEST

START_TEST(a_contract_narrows_what_is_offered) {
    qc_kernel kernel = {"gptq",
                        "gemm",
                        {QC_BIT(3), QC_BIT(QC_BF16), .group_sizes = {64, -1},
                         .symmetric = QC_ALWAYS, .act_order = QC_NEVER, .bias = QC_NEVER}};
    const listing *l = list_cases(kernel, (qc_verify_options){0});
    reach r = reach_of(l);
    ck_assert_int_eq(r.cases, (int64_t)l->list.count);
    ck_assert_uint_eq(r.options, 0);
}
END_TEST

START_TEST(only_a_thorough_run_passes_2_to_the_31) {
    qc_kernel kernel = {"sym4", "gemm"};
    reach usual = reach_of(list_cases(kernel, (qc_verify_options){0}));
    reach thorough = reach_of(list_cases(kernel, (qc_verify_options){.thorough = true}));
    for (int i = 0; i < 3; i++) {
        ck_assert_double_le(usual.largest[i], 0x1p26);
        ck_assert_double_gt(thorough.largest[i], 0x1p31);
    }
}
END_TEST

START_TEST(names_round_trip_and_need_no_quotes) {
    qc_kernel kernel = {
        "gptq", "gemm", {QC_BIT(4), .complete = true, .strided = true, .views = true}};
    const listing *l = list_cases(kernel, (qc_verify_options){.seed = UINT64_MAX});
    for (size_t i = 0; i < l->list.count; i++) {
        check_case c = l->list.cases[i];
        c.placement = (placement)(i % PLACEMENT_COUNT);
        c.layer = (int32_t)(i % 3);
        char name[CASE_NAME_SIZE];
        check_case parsed;
        case_name(&l->target, &c, name);
        if (name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_-./")] ||
            case_parse(&l->target, name, &parsed, NULL) != QC_OK || !case_equal(&c, &parsed)) {
            ck_abort_msg("%s", name);
        }
    }
    ck_assert_uint_gt(l->list.count, 300);
}
END_TEST

START_TEST(unpacked_codes_match_the_references) {
    const listing *l = list_cases((qc_kernel){"gptq", "gemm", {QC_BIT(3), QC_BIT(QC_F16)}},
                                  (qc_verify_options){0});
    check_case c = l->list.cases[0];
    c.options = QC_BIT(OPTION_ASYMMETRIC);
    problem p;
    unpacked_call unpacked;
    qc_error error;
    ASSERT_OK(problem_build(&l->target, &c, &p, &error));
    ASSERT_OK(unpacked_call_make(&p.call, &unpacked, &error));
    qc_call unpack = with_int((qc_call){"gptq", "unpack"}, "bits", 3);
    qc_set_input(&unpack, "qweight", *qc_input(&p.call, "qweight"));
    qc_set_input(&unpack, "qzeros", *qc_input(&p.call, "qzeros"));
    run_on_reference(&unpack);
    ASSERT_SAME(qc_input(&unpacked.call, "q"), qc_output(&unpack, "q"));
    ASSERT_SAME(qc_input(&unpacked.call, "zeros"), qc_output(&unpack, "zeros"));
    unpacked_call_free(&unpacked);
    problem_free(&p);
}
END_TEST

START_TEST(both_orbit_layouts_unpack_to_their_codes) {
    rng random = rng_seeded(test_seed(), 0);
    qc_tensor codes = fill_integers(zero_vector(QC_U8, 24), &random, 0, 15);
    qc_call pack = with_input((qc_call){"orbit", "pack"}, "codes", codes);
    run_on_reference(&pack);
    qc_call layout = with_int(with_int((qc_call){"orbit", "to_gemm_layout"}, "n", 3), "k", 8);
    PASS_ON(&pack, &layout, "packed");
    run_on_reference(&layout);
    qc_call products[] = {
        with_input((qc_call){"orbit", "gemm_packed"}, "packed", *qc_output(&pack, "packed")),
        with_input((qc_call){"orbit", "gemm_lut"}, "w_native", *qc_output(&layout, "native"))};
    for (qc_call *call = products; call < products + LENGTH(products); call++) {
        call->n = 3;
        call->k = 8;
        call->bits = 4;
        call->outputs[0] = (qc_argument){"y", matrix_view(NULL, QC_F32, 1, 3)};
        unpacked_call unpacked;
        qc_error error;
        ASSERT_OK(unpacked_call_make(call, &unpacked, &error));
        ck_assert_mem_eq(qc_input(&unpacked.call, "q")->data, codes.data, 24);
        unpacked_call_free(&unpacked);
    }
}
END_TEST

/* The report's text, valid until the next call. */
static const char *text_of_run(qc_kernel kernel, qc_verify_options options, qc_tally *tally) {
    static char *text;
    kernel.format = "sym4";
    kernel.op = "gemm";
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    options.backend = &backend;
    qc_report *report = NULL;
    qc_error error;
    ASSERT_OK(qc_verify(&options, &report, &error));
    *tally = qc_report_tally(report);
    ck_assert(qc_report_passed(report) == (tally->failed == 0 && tally->passed > 0));
    qc_free(text);
    text = qc_report_render(report, QC_REPORT_COLOUR);
    qc_report_free(report);
    return text;
}

static const qc_shape small = {2, 8, 32};
#define ON_SMALL_SHAPE .shapes = &small, .shape_count = 1

static qc_status declines_late(const qc_call *call, qc_error *error) {
    bool takes = call->m == 1 && call->n % 64 == 0 && call->group_size == 64 && call->n < 1024;
    return takes ? sound(call, error) : QC_FAIL(error, QC_ERROR_UNSUPPORTED, "only a GEMV");
}

static bool has_few_columns(const qc_call *call) {
    return call->n < 1024 && call->k < 2048;
}

START_TEST(a_kernel_that_declines_only_when_called_is_still_covered) {
    SKIP_IF_INSTRUMENTED();
    qc_tally tally;
    const char *text = text_of_run((qc_kernel){.run = declines_late, .supports = has_few_columns},
                                   (qc_verify_options){.quick = true}, &tally);
    ck_assert_int_eq(tally.failed, 0);
    ck_assert_int_gt(tally.passed, 60);
    ASSERT_CONTAINS(text, "128x256/g64");
    ASSERT_CONTAINS(text, "64x256/g64"); /* N is aligned for it, and K no further than it must be */
    ASSERT_CONTAINS(text, "only a GEMV");
}
END_TEST

START_TEST(a_run_that_tested_nothing_fails) {
    qc_tally tally;
    const char *text =
        text_of_run((qc_kernel){.run = declines_late}, (qc_verify_options){ON_SMALL_SHAPE}, &tally);
    ck_assert_int_eq(tally.passed, 0);
    ASSERT_CONTAINS(text, "\033[1;31mFAIL\033[0m nothing was tested");
}
END_TEST

START_TEST(a_contract_that_leaves_no_case_is_explained) {
    qc_tally tally;
    qc_verify_options options = {ON_SMALL_SHAPE};
    ASSERT_CONTAINS(
        text_of_run((qc_kernel){.contract.dtypes = QC_BIT(QC_F16), .run = sound}, options, &tally),
        "gemm is f32, but `linear` takes all");
    ASSERT_CONTAINS(
        text_of_run((qc_kernel){.contract.bias = QC_ALWAYS, .run = sound}, options, &tally),
        "requires a bias");
}
END_TEST

static qc_status faults(const qc_call *call, qc_error *error) {
    (void)call;
    calls++;
    return QC_FAIL(error, QC_ERROR_DEVICE, "an illegal\naccess \033[2J");
}

START_TEST(nothing_runs_after_a_device_fault_in_this_process) {
    qc_tally tally;
    qc_verify_options options = {ON_SMALL_SHAPE, .replay_prefix = "go('", .replay_suffix = "')"};
    const char *text = text_of_run((qc_kernel){.run = faults}, options, &tally);
    ck_assert_int_eq(calls, 1);
    ck_assert_int_eq(tally.failed, 1);
    ASSERT_CONTAINS(text, "access \\x1b[2J");
    ASSERT_CONTAINS(text, "go('sym4.gemm/0/sparse-x/2x8x32/b4/g32/f32/");
    ASSERT_CONTAINS(text, "/seed0')");
}
END_TEST

static bool stop_after_five_calls(void *context, int64_t done, int64_t total, const char *what) {
    (void)context, (void)what;
    ck_assert_int_le(done, total);
    return calls < 5;
}

START_TEST(a_cancelled_run_stops_at_once) {
    qc_kernel kernel = {"sym4", "gemm", .run = sound};
    qc_backend backend = {QC_ABI_VERSION, "test", "cpu", &kernel, 1};
    qc_verify_options options = {.backend = &backend, .progress.report = stop_after_five_calls};
    qc_report *report = NULL;
    qc_error error;
    ASSERT_STATUS(qc_verify(&options, &report, &error), QC_ERROR_CANCELLED);
    ck_assert_ptr_null(report);
    ck_assert_int_eq(calls, 5);
}
END_TEST

static size_t a_petabyte(const qc_call *call) {
    (void)call;
    return (size_t)1 << 50;
}

START_TEST(a_case_too_large_for_the_machine_is_skipped_with_the_reason) {
    qc_tally tally;
    qc_shape vast = {1, 1 << 24, 1 << 24};
    const char *text = text_of_run((qc_kernel){.run = sound},
                                   (qc_verify_options){.shapes = &vast, .shape_count = 1}, &tally);
    ck_assert_int_eq(calls, 0);
    ASSERT_CONTAINS(text, "GiB are free");
    text = text_of_run((qc_kernel){.run = sound, .workspace_bytes = a_petabyte},
                       (qc_verify_options){ON_SMALL_SHAPE}, &tally);
    ck_assert_int_eq(calls, 0);
    ASSERT_CONTAINS(text, "the workspace: it needs about");
}
END_TEST

START_TEST(a_brief_run_has_a_few_cases) {
    qc_tally tally;
    text_of_run((qc_kernel){.run = sound}, (qc_verify_options){ON_SMALL_SHAPE, .brief = true},
                &tally);
    ck_assert_int_eq(tally.passed, 3);
    ck_assert_int_eq(calls, 3);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        picky_kernels_still_meet_every_probe_on_a_dozen_layers, a_contract_narrows_what_is_offered,
        only_a_thorough_run_passes_2_to_the_31, names_round_trip_and_need_no_quotes,
        unpacked_codes_match_the_references, both_orbit_layouts_unpack_to_their_codes,
        a_kernel_that_declines_only_when_called_is_still_covered, a_run_that_tested_nothing_fails,
        a_contract_that_leaves_no_case_is_explained,
        nothing_runs_after_a_device_fault_in_this_process, a_cancelled_run_stops_at_once,
        a_case_too_large_for_the_machine_is_skipped_with_the_reason, a_brief_run_has_a_few_cases);
}
