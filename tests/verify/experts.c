/* `gemm_experts`: the checker's cases, and the validation of each call's routing. */
#include "verify/experts/experts.h"

#include "tests/support/tensors.h"
#include "tests/verify/queue_device.h"
#include "verify/kernel_run.h"

#include <stdlib.h>

/* A kernel of experts, and a case of it by name. */
typedef struct fixture {
    qc_kernel kernel;
    qc_backend backend;
    qc_verify_options options;
    subject *subject;
    target t;
    check_case c;
    problem p;
    routing r;
} fixture;

static qc_status run_reference(const qc_call *call, qc_error *error) {
    return qc_kernel_find(qc_reference(), call)->run(call, error);
}

static void open_kernel(fixture *b, qc_kernel kernel, const qc_device *device) {
    qc_error error;
    *b = (fixture){.kernel = kernel};
    b->kernel.op = EXPERTS_OP;
    b->kernel.run = kernel.run ? kernel.run : run_reference;
    b->backend = (qc_backend){QC_ABI_VERSION, "test", device ? "cuda" : "cpu", &b->kernel, 1};
    b->options = (qc_verify_options){.backend = &b->backend, .device = device};
    ASSERT_OK(subject_open(&b->options, &b->subject, &error));
    ck_assert(target_for(b->subject, 0, &b->options, &b->t) && b->t.suite);
}

static void forget_case(fixture *b) {
    problem_free(&b->p);
    routing_free(&b->r);
}

static void close_kernel(fixture *b) {
    forget_case(b);
    subject_close(b->subject);
}

/* `rest` is the part of a GPTQ case's name after the shape. */
static void name_case(fixture *b, int64_t m, const char *rest, uint64_t seed) {
    qc_error error;
    qc_error name;
    qc_describe(&name, "gptq.gemm_experts/0/sparse-w/%dx8x16/b4/g8/f32/%s", (int)m, rest);
    ASSERT_OK(case_parse(&b->t, name.message, &b->c, &error));
    b->c.seed = test_seed() + seed;
}

static void build_case(fixture *b, int64_t m, const char *rest, uint64_t seed) {
    qc_error error;
    forget_case(b);
    name_case(b, m, rest, seed);
    ASSERT_OK(problem_build(&b->t, &b->c, &b->p, &error));
    ASSERT_OK(qc_check_tables(&b->p.call, &error));
    ASSERT_OK(routing_read(&b->p.call, &b->r, &error));
}

static verdict verdict_of(const fixture *b) {
    qc_error error;
    attempt a;
    ASSERT_OK(attempt_run(&b->t, &b->c, &a, &error));
    attempt_free(&a);
    return a.outcome.verdict;
}

static void assert_reference_passes(fixture *b, check_case c) {
    char name[CASE_NAME_SIZE];
    b->t.suite->fit(&b->t, &c);
    b->c = c;
    ck_assert_msg(verdict_of(b) == VERDICT_PASSED, "%s", case_name(&b->t, &c, name));
}

/* The formats take turns with the contracts, so that each contract meets several. */
START_TEST(the_answers_are_those_of_the_reference) {
    static const qc_contract contracts[] = {
        {.experts = "top-k", .unrouted_slots = true},
        {.experts = "counts", .expert_alignment = 4},
        {.experts = "top-k", .activations = "int8/32"},
        {.experts = "masked"},
        {.experts = "counts", .activations = "e4m3/tensor"},
    };
    static const int32_t probes[] = {PROBE_SPARSE_W, PROBE_DENSE, PROBE_REALISTIC};
    rng random = {test_seed()};
    for (size_t i = 0; experts_suite_at(i); i++) {
        const char *format = experts_suite_at(i)->format;
        fixture b;
        open_kernel(
            &b, (qc_kernel){format, .contract = contracts[(i + test_seed()) % LENGTH(contracts)]},
            NULL);
        for (size_t j = 0; j < LENGTH(probes); j++) {
            check_case c = {probes[j],
                            b.t.suite->draw_options(&b.t, 0, &random),
                            7,
                            5,
                            72,
                            32,
                            31 - __builtin_clz(b.t.contract.bits),
                            QC_F32,
                            .seed = rng_next(&random),
                            .experts = 4};
            assert_reference_passes(&b, c);
        }
        close_kernel(&b);
    }
}
END_TEST

static int64_t used_experts(const routing *r) {
    int64_t used = 0;
    for (int32_t expert = 0; expert < r->experts; expert++) {
        used += r->counts[expert] > 0;
    }
    return used;
}

START_TEST(each_routing_is_what_its_name_says) {
    fixture b;
    open_kernel(&b, (qc_kernel){.format = "gptq"}, NULL);
    bool has_large_edge = false;
    for (uint64_t seed = 0; seed < 8; seed++) {
        build_case(&b, 60, "e6", seed);
        ck_assert(b.r.counts[0] == 10 && b.r.counts[5] == 10);
        build_case(&b, 60, "e6/one-expert", seed);
        ck_assert_int_eq(used_experts(&b.r), 1);
        build_case(&b, 60, "e6/empty-first", seed);
        ck_assert(b.r.counts[0] == 0 && b.r.counts[5] > 0);
        build_case(&b, 60, "e6/empty-last", seed);
        ck_assert(b.r.counts[0] > 0 && b.r.counts[5] == 0);
        build_case(&b, 60, "e6/empty-run", seed);
        ck_assert(b.r.counts[0] > 0 && b.r.counts[2] + b.r.counts[3] == 0 && b.r.counts[5] > 0);
        build_case(&b, 600, "e3/tile-edges", seed);
        int edges = 0;
        for (int expert = 0; expert < 3; expert++) {
            int64_t count = b.r.counts[expert];
            edges += is_power_of_two(count + 1) || is_power_of_two(count - 1);
            has_large_edge |= count == 129 || count == 257;
        }
        ck_assert_int_ge(edges, 2);
        ck_assert_int_eq(b.r.counts[0] + b.r.counts[1] + b.r.counts[2], 600);
    }
    ck_assert(has_large_edge);
    close_kernel(&b);
}
END_TEST

START_TEST(what_no_row_uses_is_nan) {
    fixture b;
    open_kernel(&b, (qc_kernel){"gptq", .contract.experts = "masked"}, NULL);
    build_case(&b, 5, "e3/one-row", 0);
    ck_assert_int_eq(b.r.counts[0] + b.r.counts[1] + b.r.counts[2], 1);
    for (int64_t row = 0; row < b.r.rows; row++) {
        ck_assert(!isnan(tensor_float(qc_input(&b.p.call, "x"), row * b.c.k)) ==
                  !is_padding_row(&b.r, row));
    }
    for (int32_t expert = 0; expert < b.r.experts; expert++) {
        qc_tensor scales = expert_part(qc_input(&b.p.call, "scales"), expert);
        ck_assert(!isnan(tensor_float(&scales, 0)) == (b.r.counts[expert] > 0));
    }
    close_kernel(&b);
}
END_TEST

static int64_t count_weights(const routing *r, float weight) {
    int64_t count = 0;
    for (int64_t i = 0; i < r->rows * r->slots; i++) {
        count += r->weights[i] == weight;
    }
    return count;
}

START_TEST(top_k_has_unsorted_ids_and_weights_that_round_nothing) {
    fixture b;
    open_kernel(&b, (qc_kernel){"gptq", .contract.experts = "top-k"}, NULL);
    build_case(&b, 40, "e8/top3", 0);
    int64_t descents = 0;
    for (int64_t row = 0; row < b.r.rows; row++) {
        descents += b.r.ids[3 * row] > b.r.ids[3 * row + 1];
    }
    ck_assert(descents > 0 && descents < 40);
    ck_assert(count_weights(&b.r, 0.5f) > 0 && count_weights(&b.r, 1) > 0);
    ck_assert_int_eq(count_weights(&b.r, 0.5f) + count_weights(&b.r, 1), 120);
    build_case(&b, 40, "e8/top3/one-slot", 0);
    ck_assert_int_eq(count_weights(&b.r, 0), 80);

    qc_call call;
    name_case(&b, 40, "e8/top3/unrouted", 0);
    ck_assert_int_eq(case_plan(&b.t, &b.c, &call, NULL), QC_ERROR_VALUE);
    close_kernel(&b);
}
END_TEST

static void multiply(const qc_call *call) {
    run_reference(call, NULL);
}

static qc_status reads_counts_when_it_runs(const qc_call *call, qc_error *error) {
    (void)error;
    queue_launch(call->stream, multiply, call);
    return QC_OK;
}

static qc_status reads_counts_at_launch(const qc_call *call, qc_error *error) {
    static int32_t kept[4];
    memcpy(kept, qc_input(call, "expert_counts")->data, sizeof kept);
    qc_call baked = with_input(*call, "expert_counts", vector_view(kept, QC_I32, LENGTH(kept)));
    return reads_counts_when_it_runs(&baked, error);
}

static int count_wrong_replays(qc_status (*run)(const qc_call *, qc_error *)) {
    fixture b;
    open_kernel(&b, (qc_kernel){"gptq", .run = run}, queue_device());
    int wrong = 0;
    for (uint64_t seed = 0; seed < 4; seed++) {
        name_case(&b, 40, "e4/skewed", seed);
        ck_assert_int_eq(verdict_of(&b), VERDICT_PASSED);
        name_case(&b, 40, "e4/skewed/graph", seed);
        wrong += verdict_of(&b) == VERDICT_WRONG;
    }
    close_kernel(&b);
    return wrong;
}

START_TEST(a_graph_is_replayed_with_other_counts) {
    ck_assert_int_eq(count_wrong_replays(reads_counts_when_it_runs), 0);
    ck_assert_int_ge(count_wrong_replays(reads_counts_at_launch), 3);
}
END_TEST

START_TEST(a_prepared_layer_validates_the_routing_of_each_call) {
    qc_error error;
    fixture b;
    open_kernel(&b, (qc_kernel){.format = "gptq"}, NULL);
    build_case(&b, 6, "e3", 0);
    qc_prepared *prepared = NULL;
    ASSERT_OK(qc_prepare(qc_reference(), NULL, &b.p.call, &prepared, &error));
    int32_t counts[] = {2, 2, 2};
    qc_call call = {0};
    qc_set_input(&call, "x", *qc_input(&b.p.call, "x"));
    qc_set_input(&call, "expert_counts", vector_view(counts, QC_I32, 3));
    size_t workspace_bytes = 0;
    ASSERT_OK(qc_prepared_plan(prepared, &call, &workspace_bytes, NULL, &error));
    qc_tensor y = zero_matrix(QC_F32, 6, 8);
    qc_set_output_data(&call, "y", y.data);
    ASSERT_OK(qc_prepared_run(prepared, &call, &error));
    for (int64_t i = 0; i < qc_tensor_count(&y); i++) {
        ck_assert(tensor_value(&y, i) == tensor_value(&b.p.expected[0], i));
    }
    counts[2] = 3;
    ASSERT_STATUS(qc_prepared_run(prepared, &call, &error), QC_ERROR_VALUE);
    ASSERT_CONTAINS(error.message, "expert_counts[2] is 3; expected 0 to 2");
    qc_prepared_free(prepared);
    close_kernel(&b);
}
END_TEST

START_TEST(a_kernel_takes_only_the_routing_that_it_declares) {
    fixture b;
    open_kernel(&b, (qc_kernel){"gptq", .contract = {.experts = "top-k", .unrouted_slots = true}},
                NULL);
    build_case(&b, 4, "e3/top2/unrouted", 0);
    qc_kernel other = b.kernel;
    ck_assert(qc_kernel_takes(&other, &b.p.call));
    other.contract.unrouted_slots = false;
    ck_assert(!qc_kernel_takes(&other, &b.p.call));
    other.contract = (qc_contract){.experts = "masked"};
    ck_assert(!qc_kernel_takes(&other, &b.p.call));
    close_kernel(&b);

    open_kernel(&b, (qc_kernel){"gptq", .contract.expert_alignment = 4}, NULL);
    build_case(&b, 8, "e3", 0);
    other.contract = (qc_contract){0};
    ck_assert(!qc_kernel_takes(&other, &b.p.call));
    other.contract.complete = true;
    ck_assert(qc_kernel_takes(&other, &b.p.call));
    close_kernel(&b);
}
END_TEST

int main(void) {
    return RUN_TESTS(the_answers_are_those_of_the_reference, each_routing_is_what_its_name_says,
                     what_no_row_uses_is_nan, top_k_has_unsorted_ids_and_weights_that_round_nothing,
                     a_graph_is_replayed_with_other_counts,
                     a_prepared_layer_validates_the_routing_of_each_call,
                     a_kernel_takes_only_the_routing_that_it_declares);
}
