/* The planner: the covering array, the seed's sizes, parts, and the problems of large cases. */
#include "verify/plan/plan.h"
#include "base/sizes.h"
#include "dispatch/formats.h"
#include "formats/format.h"
#include "tests/support/tensors.h"
#include "tests/verify/queue_device.h"
#include "verify/kernel_run.h"

#include <stdlib.h>

static qc_status never_run(const qc_call *call, qc_error *error) {
    (void)call;
    return QC_FAIL(error, QC_ERROR_STATE, "planning ran a case");
}

typedef struct listing {
    qc_kernel kernel;
    qc_backend backend;
    qc_verify_options options;
    target target;
    case_list list;
} listing;

static listing *open_target(qc_kernel kernel, qc_verify_options options) {
    listing *l = calloc(1, sizeof *l);
    ck_assert_ptr_nonnull(l);
    const char *device = options.device ? "cuda" : "cpu";
    *l = (listing){kernel, {QC_ABI_VERSION, "test", device, &l->kernel, 1}, options};
    l->kernel.run = never_run;
    l->options.backend = &l->backend;
    qc_error error;
    subject *s = NULL;
    ASSERT_OK(subject_open(&l->options, &s, &error));
    ck_assert(target_for(s, 0, &l->options, &l->target));
    return l;
}

static listing *list_cases(qc_kernel kernel, qc_verify_options options) {
    listing *l = open_target(kernel, options);
    qc_error error;
    ASSERT_OK(plan_cases(&l->target, &l->list, &error));
    return l;
}

static void listing_free(listing *l) {
    subject_close(l->target.subject);
    case_list_free(&l->list);
    free(l);
}

/* The classes as the manual states them. A range runs from above one edge up to the next. */
typedef enum size_name {
    SIZE_M,
    SIZE_N,
    SIZE_K,
    SIZE_COUNT
} size_name;

static const int64_t edges[SIZE_COUNT][8] = {
    [SIZE_M] = {0, 1, 8, 64, 384, 2048, 32768, INT64_MAX},
    [SIZE_N] = {0, 32, 1024, 8192, 32768, INT64_MAX},
    [SIZE_K] = {0, 128, 1024, 2048, 12288, INT64_MAX},
};

typedef struct condition {
    size_name size;
    int range;
    bool ragged;
} condition;

static int64_t size_of(const check_case *c, size_name size) {
    const int64_t sizes[] = {c->m, c->n, c->k};
    return sizes[size];
}

static bool meets(const check_case *c, condition wanted) {
    int64_t size = size_of(c, wanted.size);
    int64_t top = edges[wanted.size][wanted.range + 1];
    int64_t tile = min_i64(top, wanted.size == SIZE_K ? 64 : 128);
    bool kind = wanted.ragged ? size % min_i64(tile, 16) != 0 : size % tile == 0;
    return size > edges[wanted.size][wanted.range] && size <= top && (kind || top == 1);
}

static int list_conditions(size_name size, condition *conditions) {
    int count = 0;
    for (int range = 0; edges[size][range] != INT64_MAX; range++) {
        conditions[count++] = (condition){size, range, false};
        conditions[count++] = (condition){size, range, true};
    }
    return count;
}

/* `group_size` is 0 for any. */
static void assert_met(const listing *l, condition a, condition b, int64_t group_size) {
    for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
        bool has_group = !group_size || c->group_size == (group_size < 0 ? c->k : group_size);
        if (has_group && meets(c, a) && meets(c, b) && c->scenario == SCENARIO_PLAIN) {
            return;
        }
    }
    ck_abort_msg("%s.%s, seed %llu: size %d, range %d, ragged %d never meets %d, %d, %d; group %d",
                 l->kernel.format, l->kernel.op, (unsigned long long)l->options.seed, a.size,
                 a.range, a.ragged, b.size, b.range, b.ragged, (int)group_size);
}

static void assert_pairs_met(const listing *l, size_name first, size_name second) {
    condition a[16];
    condition b[16];
    for (int i = 0, a_count = list_conditions(first, a); i < a_count; i++) {
        for (int j = 0, b_count = list_conditions(second, b); j < b_count; j++) {
            if ((edges[first][a[i].range] + 1) * (edges[second][b[j].range] + 1) <= 1 << 26) {
                assert_met(l, a[i], b[j], 0);
            }
        }
    }
}

static void assert_within_limit(const listing *l) {
    for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
        if (max_i64(max_i64(c->m * c->n, c->m * c->k), c->n * c->k) > 1 << 26) {
            ck_abort_msg("%lld x %lld x %lld", (long long)c->m, (long long)c->n, (long long)c->k);
        }
    }
}

START_TEST(every_pair_of_classes_meets_in_every_product) {
    const char *const products[][2] = {{"gptq", "gemm"},
                                       {"sym4", "linear"},
                                       {"dashq", "gemm"},
                                       {"orbit", "gemm_int8"},
                                       {"dense", "gemm"}};
    for (size_t i = 0; i < 3 * LENGTH(products); i++) {
        qc_kernel kernel = {products[i / 3][0], products[i / 3][1], {.dtypes = QC_BIT(QC_F16)}};
        kernel.contract.bits = strcmp(kernel.format, "dense") == 0 ? 0 : QC_BIT(4);
        listing *l = list_cases(kernel, (qc_verify_options){.seed = test_seed() + i});
        assert_pairs_met(l, SIZE_M, SIZE_N);
        assert_pairs_met(l, SIZE_M, SIZE_K);
        assert_pairs_met(l, SIZE_N, SIZE_K);
        assert_within_limit(l);
        listing_free(l);
    }
}
END_TEST

static bool is_in_range(const check_case *c, size_name size, int range) {
    return size_of(c, size) > edges[size][range] && size_of(c, size) <= edges[size][range + 1];
}

static void assert_ranges_have_probe(const listing *l, size_name first, size_name second,
                                     const char *probe) {
    const char *const *names = check_suite_find(l->kernel.format, l->kernel.op)->probes;
    for (int i = 0; edges[first][i] != INT64_MAX; i++) {
        for (int j = 0; edges[second][j] != INT64_MAX; j++) {
            bool met = (edges[first][i] + 1) * (edges[second][j] + 1) > 1 << 26;
            for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
                met |= is_in_range(c, first, i) && is_in_range(c, second, j) &&
                       strcmp(names[c->probe], probe) == 0;
            }
            ck_assert_msg(met, "%s, seed %llu: no %s for size %d, range %d with size %d, range %d",
                          l->kernel.format, (unsigned long long)l->options.seed, probe, first, i,
                          second, j);
        }
    }
}

START_TEST(every_pair_of_ranges_gets_a_full_significand_in_x_and_in_the_scales) {
    const char *const formats[] = {"gptq", "dashq"};
    for (size_t i = 0; i < 6 * LENGTH(formats); i++) {
        qc_kernel kernel = {formats[i / 6], "gemm", {QC_BIT(4), QC_BIT(QC_F16)}};
        kernel.contract.accumulate = i % 2 ? QC_F16 : QC_F32;
        listing *l = list_cases(kernel, (qc_verify_options){.seed = test_seed() + i});
        for (size_name first = SIZE_M; first < SIZE_COUNT; first++) {
            for (size_name second = first + 1; second < SIZE_COUNT; second++) {
                assert_ranges_have_probe(l, first, second, "bits-scale");
                assert_ranges_have_probe(l, first, second, i % 2 ? "bits-x" : "dense-wide");
            }
        }
        listing_free(l);
    }
}
END_TEST

START_TEST(every_pair_of_classes_meets_in_the_other_operations) {
    qc_verify_options options = {.seed = test_seed()};
    listing *l = list_cases((qc_kernel){"gptq", "dequantize", {QC_BIT(4)}}, options);
    assert_pairs_met(l, SIZE_N, SIZE_K);
    listing_free(l);
    l = list_cases((qc_kernel){"orbit", "quantize_activation"}, options);
    assert_pairs_met(l, SIZE_M, SIZE_K);
    listing_free(l);
}
END_TEST

START_TEST(each_common_group_size_meets_every_class) {
    const int64_t group_sizes[] = {16, 32, 64, 128, 256, -1};
    listing *l = list_cases((qc_kernel){"gptq", "gemm", {QC_BIT(4), QC_BIT(QC_F16)}},
                            (qc_verify_options){.seed = test_seed()});
    for (size_name size = 0; size < SIZE_COUNT; size++) {
        condition classes[16];
        for (int i = 0, count = list_conditions(size, classes); i < count; i++) {
            for (size_t j = 0; j < LENGTH(group_sizes); j++) {
                assert_met(l, classes[i], classes[i], group_sizes[j]);
            }
        }
    }
    listing_free(l);
}
END_TEST

static bool has_layer_of(const case_list *list, const check_case *c) {
    for (const check_case *other = list->cases; other < list->cases + list->count; other++) {
        if (other->n == c->n && other->k == c->k && other->group_size == c->group_size) {
            return true;
        }
    }
    return false;
}

static const qc_kernel usual_kernel = {"gptq", "gemm", {QC_BIT(4), QC_BIT(QC_F16)}};

START_TEST(a_seed_draws_its_own_sizes_and_always_the_same) {
    listing *first = list_cases(usual_kernel, (qc_verify_options){.seed = test_seed()});
    listing *again = list_cases(usual_kernel, (qc_verify_options){.seed = test_seed()});
    listing *other = list_cases(usual_kernel, (qc_verify_options){.seed = test_seed() + 1});
    ck_assert_uint_eq(first->list.count, again->list.count);
    size_t on_new_layers = 0;
    for (size_t i = 0; i < first->list.count; i++) {
        ck_assert(case_equal(&first->list.cases[i], &again->list.cases[i]));
        on_new_layers += !has_layer_of(&other->list, &first->list.cases[i]);
    }
    ck_assert_uint_gt(on_new_layers, 300);
    listing_free(first);
    listing_free(again);
    listing_free(other);
}
END_TEST

static bool like_marlin(const qc_call *call) {
    return call->n % 256 == 0 && call->k % 128 == 0 && call->group_size == 128;
}

START_TEST(parts_share_out_the_run_by_layer) {
    enum {
        PARTS = 3
    };
    qc_kernel kernel = usual_kernel;
    kernel.supports = like_marlin;
    qc_verify_options options = {.seed = test_seed()};
    listing *whole = list_cases(kernel, options);
    listing *parts[PARTS];
    size_t total = 0;
    for (uint32_t i = 0; i < PARTS; i++) {
        options.part = i + 1;
        options.part_count = PARTS;
        parts[i] = list_cases(kernel, options);
        total += parts[i]->list.count;
    }
    ck_assert_uint_eq(total, whole->list.count);
    for (size_t i = 0; i < whole->list.count; i++) {
        int with_case = 0;
        int with_layer = 0;
        for (int j = 0; j < PARTS; j++) {
            with_case += case_list_has(&parts[j]->list, &whole->list.cases[i]);
            with_layer += has_layer_of(&parts[j]->list, &whole->list.cases[i]);
        }
        ck_assert(with_case == 1 && with_layer == 1);
    }
    for (int j = 0; j < PARTS; j++) {
        listing_free(parts[j]);
    }
    listing_free(whole);
}
END_TEST

START_TEST(a_picky_kernel_still_meets_many_rows_on_wide_layers_with_tails) {
    qc_kernel kernel = usual_kernel;
    kernel.supports = like_marlin;
    listing *l = list_cases(kernel, (qc_verify_options){.seed = test_seed()});
    bool seen = false;
    for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
        seen |= c->m > 2048 && c->m % 2 && c->n > 8192 && c->n % 512 && c->k > c->group_size &&
                case_is_taken(&l->target, c);
    }
    ck_assert(seen);
    listing_free(l);
}
END_TEST

START_TEST(real_layers_get_decode_and_prefill) {
    listing *l = list_cases(usual_kernel, (qc_verify_options){0});
    const int64_t layers[][2] = {{4096, 4096}, {14336, 4096}, {4096, 14336}, {576, 1536}};
    for (size_t i = 0; i < LENGTH(layers); i++) {
        bool decode = false;
        bool prefill = false;
        for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
            decode |= c->n == layers[i][0] && c->k == layers[i][1] && c->m == 1;
            prefill |= c->n == layers[i][0] && c->k == layers[i][1] && c->m > 64;
        }
        ck_assert(decode && prefill);
    }
    listing_free(l);
}
END_TEST

START_TEST(a_large_layer_on_a_gpu_gets_repeats_a_stream_and_a_graph_at_several_m) {
    const scenario wanted[] = {SCENARIO_SOAK, SCENARIO_STREAM, SCENARIO_GRAPH};
    listing *l = list_cases(usual_kernel, (qc_verify_options){.device = queue_device()});
    const int64_t *rows = edges[SIZE_M];
    for (size_t i = 0; i < LENGTH(wanted); i++) {
        for (int range = 0; rows[range] <= 2048; range++) {
            bool seen = false;
            for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
                seen |= c->scenario == wanted[i] && c->n * c->k >= 1 << 24 && c->m > rows[range] &&
                        c->m <= rows[range + 1];
            }
            ck_assert_msg(seen, "scenario %d, above %d rows", wanted[i], (int)rows[range]);
        }
    }
    listing_free(l);
}
END_TEST

START_TEST(one_row_meets_a_narrow_layer_at_every_length) {
    const qc_kernel kernel = {"dashq", "gemm", {QC_BIT(4), QC_BIT(QC_BF16)}};
    for (uint64_t seed = 0; seed < 10; seed++) {
        listing *l = list_cases(kernel, (qc_verify_options){.seed = test_seed() + seed});
        const int64_t *lengths = edges[SIZE_K];
        for (int range = 0; lengths[range] != INT64_MAX; range++) {
            bool seen = false;
            for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
                seen |=
                    c->m == 1 && c->n < 8 && c->k > lengths[range] && c->k <= lengths[range + 1];
            }
            ck_assert_msg(seen, "seed %d, K above %d", (int)seed, (int)lengths[range]);
        }
        listing_free(l);
    }
}
END_TEST

/* The x86 and BLAS kernels share no code with the checker's repetition of rows and columns. */
static void assert_answer_is_right(const target *t, check_case c) {
    qc_error error;
    const qc_backend *blas = NULL;
    problem p;
    t->suite->fit(t, &c);
    ASSERT_OK(qc_backend_open("blas", &blas, &error));
    ASSERT_OK(problem_build(t, &c, &p, &error));
    qc_call call = p.call;
    ASSERT_OK(qc_run(blas, &call, NULL, &error));
    qc_tensor outputs[QC_MAX_OUTPUTS];
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        outputs[i] = call.outputs[i].tensor;
    }
    judgement j;
    ASSERT_OK((t->suite->judge ? t->suite->judge : judge_outputs)(&p, outputs, &j, &error));
    char name[CASE_NAME_SIZE];
    ck_assert_msg(j.total > 0 && !judgement_failed(&j), "%s", case_name(t, &c, name));
    qc_free_outputs(&call);
    problem_free(&p);
}

static bool takes_only_single_rows(const qc_call *call) {
    return qc_parameter(call, "block_n")->integer == 1;
}

START_TEST(every_height_of_blocks_is_tried_and_one_stands_in_for_the_others) {
    listing *l = list_cases((qc_kernel){"fp8", "gemm", .supports = takes_only_single_rows},
                            (qc_verify_options){.quick = true});
    int tensors = 0;
    int ragged_tiles = 0;
    for (const check_case *c = l->list.cases; c < l->list.cases + l->list.count; c++) {
        check_case twin = *c;
        twin.block_rows = 1;
        twin.placement = case_placement(&l->target, &twin);
        char name[CASE_NAME_SIZE];
        check_case parsed;
        case_parse(&l->target, case_name(&l->target, c, name), &parsed, NULL);
        /* A block of all the rows is one row high in a layer of one row. */
        if (!case_equal(c, &parsed) || !(case_list_has(&l->list, &twin) || c->n == 1)) {
            ck_abort_msg("%s", name);
        }
        tensors += c->block_rows == -1 && c->group_size == c->k;
        ragged_tiles += c->block_rows == 128 && c->group_size == 128 && c->n > 128 && c->n % 128;
    }
    ck_assert(tensors > 0 && ragged_tiles > 0);
    listing_free(l);
}
END_TEST

enum {
    SAMPLED_KERNELS = 40
};

START_TEST(a_large_problem_has_the_right_answer_in_every_operation) {
    SKIP_IF_INSTRUMENTED();
    const qc_backend *reference = qc_reference();
    rng random = rng_seeded(test_seed(), 0);
    int operations = 0;
    for (size_t row = 0; row < reference->kernel_count; row++) {
        qc_kernel kernel = {reference->kernels[row].format, reference->kernels[row].op};
        /* A sample keeps the time fixed. It always has the format whose blocks span rows. */
        bool has_block_rows = format_param_name(format_find(kernel.format), DIM_BLOCK_ROWS);
        if (rng_below(&random, (int64_t)reference->kernel_count) >= SAMPLED_KERNELS &&
            !has_block_rows) {
            continue;
        }
        kernel.contract.complete = format_has_parameter(kernel.format, kernel.op, "activations");
        listing *l = open_target(kernel, (qc_verify_options){0});
        const target *t = &l->target;
        case_space space = {0};
        if (t->suite) {
            t->suite->describe_space(t, &space);
            operations++;
        }
        /* Three bits straddle words, or leave some of each word spare. */
        int32_t bits = space.widths & QC_BIT(3) ? 3 : __builtin_ctz(space.widths | QC_BIT(8));
        for (int turn = 0; t->suite && turn < 2; turn++) {
            check_case c = {turn ? space.realistic_probe : space.bias_probe,
                            t->suite->draw_options(t, space.bias_option, &random),
                            .m = space.has_m * (space.has_n ? 601 : 30001),
                            .n = space.has_n * (space.has_m ? 2203 : 30003),
                            .k = space.has_m || space.has_n ? 71 : 2000003,
                            .group_size = 24,
                            .bits = bits,
                            .dtype = (qc_dtype)__builtin_ctz(space.dtypes),
                            .seed = rng_next(&random)};
            assert_answer_is_right(t, c);
        }
        listing_free(l);
    }
    ck_assert_int_gt(operations, SAMPLED_KERNELS / 2);
}
END_TEST

START_TEST(a_large_output_is_judged_in_every_element) {
    enum {
        COUNT = 300007
    };
    static double expected[COUNT];
    static double bound[COUNT];
    static float actual[COUNT];
    for (int i = 0; i < COUNT; i++) {
        expected[i] = 4;
        bound[i] = 2;
        actual[i] = 5;
    }
    problem p = {.expected = {vector_view(expected, QC_F64, COUNT)},
                 .bound = {vector_view(bound, QC_F64, COUNT)}};
    p.unit = p.bound[0];
    const qc_tensor outputs[QC_MAX_OUTPUTS] = {vector_view(actual, QC_F32, COUNT)};
    judgement j;
    qc_error error;
    ASSERT_OK(judge_outputs(&p, outputs, &j, &error));
    ck_assert(!judgement_failed(&j) && j.accuracy.count == COUNT);
    ck_assert(j.accuracy.relative_rms == 0.25 && j.accuracy.rms == 0.5);
    ck_assert(j.accuracy.max == 0.5 && j.accuracy.share_of_bound == 0.5);
    actual[COUNT / 2] = NAN;
    actual[COUNT - 1] = 7;
    ASSERT_OK(judge_outputs(&p, outputs, &j, &error));
    ck_assert(j.wrong == 2 && j.first == COUNT / 2 && j.mask[COUNT - 1]);
    ck_assert(j.accuracy.count == COUNT - 1 && j.accuracy.share_of_bound == 1.5);
    free(j.mask);
}
END_TEST

START_TEST(no_row_or_column_repeats_at_a_power_of_two) {
    listing *l = open_target((qc_kernel){"dense", "gemm"}, (qc_verify_options){0});
    case_space space = target_whole_space(&l->target);
    check_case c = {space.every_term_probe, .m = 1100, .n = 4200, .k = 64, .dtype = QC_F32,
                    .scale_dtype = QC_F32};
    problem p;
    qc_error error;
    ASSERT_OK(problem_build(&l->target, &c, &p, &error));
    const char *const names[] = {"x", "weight"};
    for (size_t i = 0; i < LENGTH(names); i++) {
        const qc_tensor *rows = qc_input(&p.call, names[i]);
        const float *values = rows->data;
        for (int64_t distance = 1; distance < rows->shape[0]; distance *= 2) {
            for (int64_t row = 0; row + distance < rows->shape[0]; row++) {
                if (memcmp(values + row * c.k, values + (row + distance) * c.k,
                           (size_t)c.k * sizeof *values) == 0) {
                    ck_abort_msg("%s repeats after %d", names[i], (int)distance);
                }
            }
        }
    }
    problem_free(&p);
    listing_free(l);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        every_pair_of_classes_meets_in_every_product,
        every_pair_of_classes_meets_in_the_other_operations,
        every_pair_of_ranges_gets_a_full_significand_in_x_and_in_the_scales,
        each_common_group_size_meets_every_class, a_seed_draws_its_own_sizes_and_always_the_same,
        parts_share_out_the_run_by_layer,
        a_picky_kernel_still_meets_many_rows_on_wide_layers_with_tails,
        real_layers_get_decode_and_prefill,
        a_large_layer_on_a_gpu_gets_repeats_a_stream_and_a_graph_at_several_m,
        one_row_meets_a_narrow_layer_at_every_length, a_large_output_is_judged_in_every_element,
        every_height_of_blocks_is_tried_and_one_stands_in_for_the_others,
        a_large_problem_has_the_right_answer_in_every_operation,
        no_row_or_column_repeats_at_a_power_of_two);
}
