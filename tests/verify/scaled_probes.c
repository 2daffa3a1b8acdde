/* The scaled probes, against kernels that are correct in many ways and kernels that are not. */
#include "base/sizes.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "tests/support/tensors.h"
#include "tests/verify/model_kernel.h"
#include "verify/groupwise/groupwise.h"
#include "verify/kernel_run.h"
#include "verify/leeway.h"
#include "verify/plan/plan.h"
#include "verify/probes/scaled/scaled.h"
#include "verify/unpacked.h"

#include <stdlib.h>

enum {
    MOST_TERMS = 1 << 21 /* of a case that the model computes */
};

static const qc_dtype FLOATS[] = {QC_F32, QC_F16, QC_BF16};
static const char *const WORDS[] = {
    "int8/32", "int8/row", "int8/tensor", "uint8/row", "e4m3/128", "e4m3/row", "e4m3/tensor",
    "mxfp8",   "mxfp4",    "nvfp4",       "q8_0",      "q8_1",     "q8_k",     "uint8/20"};

/* A kernel that takes every type and a bias, with those facts. The target lasts until the next. */
static target target_of(const char *format, const char *op, qc_contract facts) {
    static subject *opened;
    static qc_kernel kernel;
    static qc_backend backend = {QC_ABI_VERSION, "model", "cpu", &kernel, 1};
    static qc_verify_options options;
    subject_close(opened);
    kernel = (qc_kernel){format, op, facts, .run = qc_reference()->kernels[0].run};
    if (!facts.dtypes) {
        kernel.contract.dtypes = QC_BIT(QC_F32) | QC_BIT(QC_F16) | QC_BIT(QC_BF16);
    }
    kernel.contract.bias = QC_ALWAYS;
    options = (qc_verify_options){.backend = &backend, .quick = true, .seed = test_seed()};
    qc_error error;
    ASSERT_OK(subject_open(&options, &opened, &error));
    target t;
    ck_assert(target_for(opened, 0, &options, &t));
    return t;
}

static judgement judge_model(const model_kernel *kernel, const problem *p) {
    qc_tensor y = *qc_output(&p->call, "y");
    y.data = malloc(qc_tensor_bytes(&y));
    model_product(kernel, &p->call, &y);
    judgement j;
    qc_status status = judge_outputs(p, &y, &j, NULL);
    j.wrong += status != QC_OK;
    free(j.mask);
    j.mask = NULL;
    free(y.data);
    return j;
}

static bool takes_route(const target *t, const check_case *c, weight_route route) {
    const layer_layout *sample = &product_of(t)->sample;
    bool has_f32_sums = t->contract.accumulate == QC_F32;
    /* The slack of an approximate scale is for sums of codes that are scaled once. */
    if (t->contract.approximate) {
        return route == SCALED_BLOCKS || route == SCALED_OUTPUT;
    }
    if (route <= FOLDED_OFFSETS) {
        return !t->contract.f32_scales;
    }
    if (route == CARRIED_CONSTANT) {
        return has_f32_sums && sample->levels == LEVELS_WHOLE && c->dtype != QC_F32 &&
               (!t->contract.activations || t->contract.may_skip);
    }
    return has_f32_sums || (route < OFFSETS_APART && !layout_stores(sample, ROLE_MIN));
}

static model_kernel draw_sound_kernel(const target *t, const problem *p, weight_route route,
                                      rng *random) {
    const qc_contract *contract = &t->contract;
    model_kernel kernel = {.contract = *contract, .route = route};
    kernel.truncates = rng_bool(random);
    kernel.slices = rng_between(random, 1, 3);
    kernel.adds_bias_after_rounding = rng_bool(random);
    kernel.decodes_x = !contract->f32_scales && !contract->approximate && rng_bool(random);
    kernel.multiplies_by_reciprocal = rng_bool(random);
    kernel.adds_epsilon =
        contract->accumulate == QC_F32 && !contract->x_scale_dtype && rng_bool(random);
    kernel.rounds_exponent_up = rng_bool(random);
    kernel.stops_at_127 = rng_bool(random);
    kernel.misses_by_a_step = contract->approximate && !kernel.adds_epsilon;
    kernel.skips_quantizer = contract->may_skip && rng_bool(random);
    kernel.ties = contract->ties ? AWAY_FROM_ZERO : (tie_habit)rng_below(random, HABIT_COUNT);
    activation_facts facts;
    activation_facts_of(contract, &facts, NULL);
    packed_layer layer;
    packed_layer_of(&p->call, &layer, NULL);
    running_sum sum = running_sum_of(contract, &facts.scheme, &layer.layout);
    if (sum.bits < 24 && route == SCALED_BLOCKS && contract->accumulate == QC_F32 &&
        !kernel.skips_quantizer && activation_is_float(&facts.scheme) &&
        !weight_traits_of(&layer.layout).has_long_levels) {
        kernel.decodes_x = false;
        kernel.sum_bits = sum.bits;
        kernel.sum_span = sum.span;
    }
    return kernel;
}

typedef struct tally {
    int64_t cases, without_values, all_zero;
} tally;

static bool is_all_zero(const problem *p) {
    const qc_tensor *bias = qc_input(&p->call, "bias");
    for (int64_t i = 0; i < p->call.m * p->call.n; i++) {
        if (tensor_value(&p->expected[0], i) != tensor_value(bias, i % p->call.n)) {
            return false;
        }
    }
    return true;
}

static void check_sound_kernels(const target *t, const check_case *c, rng *random, tally *seen) {
    char name[CASE_NAME_SIZE];
    problem p;
    qc_error error;
    qc_status status = problem_build(t, c, &p, &error);
    seen->cases++;
    seen->without_values += status == QC_ERROR_SHAPE;
    if (status != QC_OK && status != QC_ERROR_SHAPE) {
        ck_abort_msg("%s: %s", case_name(t, c, name), error.message);
    }
    seen->all_zero += status == QC_OK && c->probe != PROBE_BITS_BIAS && is_all_zero(&p);
    for (weight_route route = 0; status == QC_OK && route < ROUTE_COUNT; route++) {
        if (!takes_route(t, c, route)) {
            continue;
        }
        model_kernel kernel = draw_sound_kernel(t, &p, route, random);
        judgement j = judge_model(&kernel, &p);
        if (judgement_failed(&j)) {
            ck_abort_msg("%s, with %s and sums in %s, fails route %d at element %d",
                         case_name(t, c, name),
                         t->contract.activations ? t->contract.activations : "a float x",
                         qc_dtype_name(t->contract.accumulate), route, (int)j.first);
        }
    }
    problem_free(&p);
}

/* Each probe once, on a shape, a width, a type and options of its own. */
static void check_each_probe(const target *t, rng *random, tally *seen) {
    static const check_case shapes[] = {{.m = 3, .n = 4, .k = 256, .group_size = 32},
                                        {.m = 2, .n = 3, .k = 8, .group_size = 8},
                                        {.m = 4, .n = 3, .k = 201, .group_size = 20},
                                        {.m = 5, .n = 2, .k = 384, .group_size = 128},
                                        {.m = 2, .n = 2, .k = 1024, .group_size = -1},
                                        {.m = 1, .n = 2, .k = 12288, .group_size = 128}};
    case_space space;
    t->suite->describe_space(t, &space);
    for (int32_t probe = 0; probe < PROBE_COUNT; probe++) {
        bool is_long = rng_below(random, 16) == 0;
        check_case c =
            shapes[is_long ? LENGTH(shapes) - 1 : (size_t)rng_below(random, LENGTH(shapes) - 1)];
        c.probe = probe;
        c.seed = rng_next(random) % 1000;
        c.dtype = FLOATS[rng_below(random, LENGTH(FLOATS))];
        do {
            c.bits = (int32_t)rng_between(random, 1, BYTE_BITS);
        } while (!(space.widths & QC_BIT(c.bits)));
        c.options =
            t->suite->draw_options(t, space.required_options, random) & ~QC_BIT(OPTION_BATCHED);
        t->suite->fit(t, &c);
        qc_call call;
        if (case_plan(t, &c, &call, NULL) == QC_OK) {
            check_sound_kernels(t, &c, random, seen);
        }
    }
}

static void expect_real_cases(const tally *seen, int64_t least) {
    ck_assert_int_gt(seen->cases, least);
    ck_assert_int_lt(seen->without_values, seen->cases / 50);
    ck_assert_int_lt(seen->all_zero, seen->cases / 20);
}

static const char *product_name(const weight_format *format) {
    return format_fullest_product(format)->op;
}

START_TEST(sound_kernels_pass_in_every_format) {
    SKIP_IF_INSTRUMENTED();
    static const qc_contract contracts[] = {
        {.accumulate = QC_F32}, {.accumulate = QC_F16}, {.accumulate = QC_BF16},
        {.f32_scales = true},   {.scale_spread = 3},    {.scale_range = {-10, 4}},
    };
    rng random = rng_seeded(test_seed(), 0);
    tally seen = {0};
    for (size_t f = 0; format_at(f); f++) {
        for (size_t i = 0; format_is_groupwise(format_at(f)) && i < LENGTH(contracts); i++) {
            target t = target_of(format_at(f)->name, product_name(format_at(f)), contracts[i]);
            if (uses_scaled_probes(&t, &(check_case){0})) {
                check_each_probe(&t, &random, &seen);
            }
        }
    }
    expect_real_cases(&seen, 2000);
}
END_TEST

static const weight_format *draw_format(rng *random) {
    const weight_format *format = NULL;
    while (!format_is_groupwise(format)) {
        format = format_at((size_t)rng_below(random, 32));
    }
    return format;
}

START_TEST(sound_kernels_pass_with_every_kind_of_activations) {
    rng random = rng_seeded(test_seed(), 1);
    tally seen = {0};
    for (size_t i = 0; i < 6 * LENGTH(WORDS); i++) {
        const weight_format *format = draw_format(&random);
        qc_contract facts = {.activations = WORDS[i % LENGTH(WORDS)]};
        facts.accumulate = rng_below(&random, 6) ? QC_F32 : FLOATS[rng_between(&random, 1, 2)];
        facts.f32_scales = facts.accumulate == QC_F32 && rng_below(&random, 4) == 0;
        bool takes_codes = rng_below(&random, 3) == 0;
        target t =
            target_of(format->name, takes_codes ? "gemm_quantized" : product_name(format), facts);
        check_each_probe(&t, &random, &seen);
    }
    expect_real_cases(&seen, 1000);
}
END_TEST

START_TEST(sound_kernels_pass_with_every_fact_of_a_quantizer) {
    static const qc_contract contracts[] = {
        {.activations = "int8/row", .divisor = 127.5f},
        {.activations = "int8/32", .divisor = 7},
        {.activations = "uint8/row", .divisor = 15},
        {.activations = "e4m3/128", .divisor = 240},
        {.activations = "int8/32", .may_skip = true},
        {.activations = "int8/64", .may_skip = true, .divisor = 127.5f},
        {.activations = "e4m3/128", .may_skip = true},
        {.activations = "int8/row", .approximate = true, .act_order = QC_NEVER},
        {.activations = "e4m3/128", .approximate = true, .act_order = QC_NEVER, .sum_span = 128},
        {.activations = "q8_0", .ties = "away"},
        {.activations = "int8/row", .x_scale_dtype = QC_BF16},
        {.activations = "uint8/32", .x_scale_dtype = QC_F16},
        {.activations = "e4m3/128", .x_scale_dtype = QC_E8M0},
        {.activations = "int8/tensor", .quantizes = "static"},
        {.activations = "uint8/tensor", .quantizes = "static"},
        {.activations = "e4m3/tensor", .quantizes = "static", .sum_bits = 12, .sum_span = 64},
        {.activations = "nvfp4", .quantizes = "static"},
        {.activations = "e4m3/row", .scale_spread = 11},
    };
    rng random = rng_seeded(test_seed(), 2);
    tally seen = {0};
    for (size_t i = 0; i < 3 * LENGTH(contracts); i++) {
        const weight_format *format = draw_format(&random);
        target t = target_of(format->name, product_name(format), contracts[i % LENGTH(contracts)]);
        check_each_probe(&t, &random, &seen);
    }
    expect_real_cases(&seen, 600);
}
END_TEST

/* The limit on the rms error is tight only over many rows. */
START_TEST(sound_kernels_keep_to_the_rms_limit) {
    SKIP_IF_INSTRUMENTED();
    static const product_probe probes[] = {PROBE_REALISTIC, PROBE_REALISTIC_FEW, PROBE_REALISTIC_X};
    rng random = rng_seeded(test_seed(), 3);
    tally seen = {0};
    for (size_t i = 0; i < 4 * LENGTH(probes); i++) {
        const weight_format *format = draw_format(&random);
        check_case c = {.probe = (int32_t)probes[i % LENGTH(probes)],
                        .options = QC_BIT(OPTION_BIAS),
                        .m = 400,
                        .n = 2,
                        .k = 256,
                        .group_size = 128,
                        .bits = __builtin_ctz(format->widths),
                        .seed = i};
        c.dtype = FLOATS[rng_below(&random, LENGTH(FLOATS))];
        qc_contract facts = {.scale_range = {-100, 100}};
        facts.accumulate = rng_below(&random, 4) ? QC_F32 : FLOATS[rng_between(&random, 1, 2)];
        if (c.probe != PROBE_REALISTIC_X && rng_bool(&random)) {
            facts.activations = WORDS[rng_below(&random, LENGTH(WORDS))];
        }
        target t = target_of(format->name, product_name(format), facts);
        t.suite->fit(&t, &c);
        check_sound_kernels(&t, &c, &random, &seen);
    }
    ck_assert_int_eq(seen.without_values, 0);
}
END_TEST

/* Runs the kernel on the quick plan's cases of one probe, and stops at the first that it fails. */
static bool fails_probe(const target *t, const model_kernel *kernel, const char *probe,
                        observation *seen) {
    case_list list = {0};
    qc_error error;
    ASSERT_OK(plan_cases(t, &list, &error));
    bool fails = false;
    int64_t tried = 0;
    for (const check_case *c = list.cases; c < list.cases + list.count && !fails; c++) {
        problem p;
        if (c->probe != (int32_t)product_probe_find(probe) || c->scenario != SCENARIO_PLAIN ||
            c->m * c->n * c->k > MOST_TERMS) {
            continue;
        }
        ASSERT_OK(problem_build(t, c, &p, &error));
        judgement j = judge_model(kernel, &p);
        observation_add(seen, &j.seen);
        fails = judgement_failed(&j);
        tried++;
        problem_free(&p);
    }
    case_list_free(&list);
    ck_assert_msg(tried > 0, "%s has no case of %s", t->format->name, probe);
    return fails;
}

START_TEST(each_fault_fails_the_probe_that_is_meant_for_it) {
    static const struct {
        model_fault fault;
        const char *probe, *format, *activations;
        qc_contract facts;
        bool takes_codes;
    } faults[] = {
        {ONE_LEVEL_WRONG, "codes", "nf4"},
        {ONE_LEVEL_WRONG, "codes", "iq4_nl", "int8/64", {.divisor = 127.5f, .may_skip = true}},
        {SUBNORMAL_CODES_FLUSHED, "codes", "fp8"},
        {SUBNORMAL_CODES_FLUSHED, "codes", "mxfp8", "mxfp8"},
        {ONE_SCALE_BYTE_WRONG, "codes", "nvfp4"},
        {ONE_SCALE_BYTE_WRONG, "codes", "mxfp4"},
        {ONE_SCALE_BYTE_WRONG, "codes", "q3_k", "q8_k"},
        {SUBNORMAL_SCALES_FLUSHED, "range-low-scale", "q4_0", "q8_0"},
        {SUBNORMAL_SCALES_FLUSHED,
         "range-low-scale",
         "gptq",
         "int8/32",
         {.dtypes = QC_BIT(QC_F16)}},
        {SCALE_THROUGH_BF16, "bits-scale", "nvfp4"},
        {SCALE_THROUGH_BF16, "bits-scale", "q6_k", "q8_k"},
        {SCALE_THROUGH_BF16, "bits-scale", "awq", "int8/row", {.divisor = 127.5f}},
        {SCALE_THROUGH_BF16,
         "bits-scale",
         "dashq",
         "int8/32",
         {.dtypes = QC_BIT(QC_F16), .may_skip = true}},
        {SCALE_THROUGH_X_TYPE, "bits-wide", "fp8", "e4m3/128", {.f32_scales = true}, true},
        {MIN_THROUGH_BF16, "bits-zero", "q4_1", "q8_1"},
        {SUPER_SCALE_FOR_SUPER_MIN, "sparse-x", "q4_k"},
        {FIRST_BLOCK_ROW_ONLY, "sparse-x", "fp8", NULL, {.block_n = {16}}},
        {UNSCALED_SUM_THROUGH_F16, "range-high-x", "fp8", NULL, {.dtypes = QC_BIT(QC_F16)}},
        {LAST_TERM_LOST, "dense", "iq4_nl", "q8_0"},
        {LAST_TERM_LOST, "sparse-w", "mxfp4", "e4m3/128", {.accumulate = QC_BF16}},
        {TOP_ZERO_POINT_WRAPS, "dense", "gptq", "int8/32", {.zero_rule = "v1_add"}},
        {PAIRS_SATURATE, "dense-top", "int", "int8/row", {.bits = QC_BIT(8)}},
        {X_SCALE_THROUGH_BF16, "bits-x", "fp8", "e4m3/row", {0}, true},
        {X_SCALE_THROUGH_BF16, "scale", "fp8", "e4m3/row", {.dtypes = QC_BIT(QC_BF16)}},
        {X_SCALE_THROUGH_BF16, "scale", "int", "uint8/row", {.dtypes = QC_BIT(QC_BF16)}},
        {X_SCALE_THROUGH_BF16, "scale", "q8_0", "q8_0", {.dtypes = QC_BIT(QC_F32)}},
        {X_SCALE_IS_A_POWER, "scale", "int", "int8/row", {.x_scale_dtype = QC_BF16}},
        {MAXIMUM_SKIPS_A_LANE, "pins", "gptq", "int8/row"},
        {MAXIMUM_SKIPS_A_LANE, "pins", "int", "int8/row", {.divisor = 127.5f}},
        {MAXIMUM_WITHOUT_ABS, "pins", "mxfp4", "mxfp4"},
        {MAXIMUM_OF_EACH_ROW, "pins", "int", "int8/tensor"},
        {SCALE_OF_TWO_BLOCKS, "neighbours", "fp8", "e4m3/128"},
        {HIGH_FLOOR, "range-low-x", "q4_0", "int8/32", {.dtypes = QC_BIT(QC_F32)}},
        {ZERO_BLOCK_DIVIDES, "neighbours", "q4_k", "q8_k"},
        {CODES_TRUNCATED, "rounding", "iq4_xs", "q8_k"},
        {CODES_TRUNCATED, "rounding", "nvfp4", "nvfp4"},
        {CODES_TRUNCATED, "rounding", "int", "uint8/row", {.may_skip = true}},
        {SUBNORMAL_X_FLUSHED, "rounding", "gptq", "e4m3/128", {.bits = QC_BIT(4)}},
        {NO_CLAMP, "clamp", "fp8", "e4m3/tensor", {.quantizes = "static"}},
        {NO_CLAMP, "clamp", "mxfp8", "mxfp8"},
    };
    for (size_t i = 0; i < LENGTH(faults); i++) {
        qc_contract facts = faults[i].facts;
        facts.activations = faults[i].activations;
        target t =
            target_of(faults[i].format, faults[i].takes_codes ? "gemm_quantized" : "gemm", facts);
        model_kernel kernel = {t.contract, SCALED_BLOCKS, .slices = 1, .fault = faults[i].fault};
        observation seen = {0};
        ck_assert_msg(fails_probe(&t, &kernel, faults[i].probe, &seen), "fault %zu passes %s", i,
                      faults[i].probe);
    }
}
END_TEST

/* Each code and scale that is a factor of some term, other than 0, in the quick plan's `codes`. */
static void collect_factors(const problem *p, bool *has_code, float *scales, int *scale_count) {
    packed_layer packed;
    planes layer;
    qc_error error;
    ASSERT_OK(packed_layer_of(&p->call, &packed, &error));
    ASSERT_OK(planes_read(&packed, &layer, &error));
    for (int64_t i = 0; i < p->call.m * p->call.k; i++) {
        for (int64_t n = 0; tensor_float(qc_input(&p->call, "x"), i) != 0 && n < p->call.n; n++) {
            int64_t k = i % p->call.k;
            float scale = layer.values[ROLE_SCALE][planes_index(&layer, ROLE_SCALE, n, k)];
            int index = 0;
            while (index < *scale_count && scales[index] != scale) {
                index++;
            }
            bool shows = tensor_value(&p->expected[0], i / p->call.k * p->call.n + n) != 0;
            scales[index] = scale;
            *scale_count += index == *scale_count && (shows || scale == 0);
            has_code[layer.codes[n * p->call.k + k]] |= scale != 0;
        }
    }
    planes_free(&layer);
}

START_TEST(one_case_of_codes_has_every_code_and_every_small_scale) {
    static const struct {
        const char *format;
        qc_dtype dtype;
        qc_contract facts;
        int codes, scales; /* 0 if the scales are too wide to count */
    } layers[] = {
        {"fp8", QC_F16, {0}, 254},
        {"nf4", QC_BF16, {0}, 16},
        {"q8_0", QC_F32, {0}, 256},
        {"nvfp4", QC_BF16, {0}, 16, 127},
        /* Bytes 1 to 254; byte 0 is subnormal in f32, and 255 is NaN. */
        {"mxfp4", QC_BF16, {0}, 16, 254},
        {"mxfp8", QC_F32, {0}, 254, 254},
        {"mxfp4", QC_F32, {.scale_range = {-127, 0}}, 16, 128},
        {"q6_k", QC_F32, {0}, 64, 256},
        {"q4_k", QC_BF16, {0}, 16, 64},
    };
    for (size_t i = 0; i < LENGTH(layers); i++) {
        target t = target_of(layers[i].format, "gemm", layers[i].facts);
        check_case c = {.probe = PROBE_CODES,
                        .options = QC_BIT(OPTION_BIAS),
                        .m = 130,
                        .n = 128,
                        .k = 256,
                        .group_size = 128,
                        .bits = __builtin_ctz(t.contract.bits),
                        .dtype = layers[i].dtype,
                        .seed = test_seed()};
        t.suite->fit(&t, &c);
        problem p;
        qc_error error;
        ASSERT_OK(problem_build(&t, &c, &p, &error));
        bool has_code[MAX_LEVELS] = {0};
        float scales[2 * MAX_LEVELS] = {0};
        int scale_count = 0;
        int code_count = 0;
        collect_factors(&p, has_code, scales, &scale_count);
        for (int code = 0; code < MAX_LEVELS; code++) {
            code_count += has_code[code];
        }
        ck_assert_msg(code_count == layers[i].codes &&
                          (!layers[i].scales || scale_count == layers[i].scales),
                      "%s has %d codes and %d scales", layers[i].format, code_count, scale_count);
        problem_free(&p);
    }
}
END_TEST

static model_kernel reported;

static qc_status run_reported(const qc_call *call, qc_error *error) {
    (void)error;
    model_product(&reported, call, qc_output(call, "y"));
    return QC_OK;
}

/* Diagnosis would try larger shapes, which the model is too slow for. */
static bool is_small(const qc_call *call) {
    return call->m <= 30 && call->n <= 12 && call->k <= 1024;
}

/* The report of one shape, for qc_free. */
static char *report_of(const char *format, model_kernel model, bool *passed) {
    reported = model;
    qc_kernel kernel = {format, "gemm", model.contract, is_small, .run = run_reported};
    kernel.contract.dtypes = QC_BIT(QC_BF16);
    kernel.contract.block_n[0] = 1;
    qc_backend backend = {QC_ABI_VERSION, "model", "cpu", &kernel, 1};
    char name[CASE_NAME_SIZE];
    snprintf(name, sizeof name, "%s.gemm/0/%s/30x12x1024/b8/g1024/rows1/bf16/scales-f32/seed1",
             format, model.sum_bits ? "accumulator" : "rounding");
    qc_report *report = NULL;
    qc_error error;
    ASSERT_OK(
        qc_verify(&(qc_verify_options){.backend = &backend, .only_case = name}, &report, &error));
    *passed = qc_report_passed(report);
    char *text = qc_report_render(report, QC_REPORT_TEXT);
    qc_report_free(report);
    return text;
}

START_TEST(the_report_gives_the_running_sum_and_the_tie_rule) {
    static const struct {
        int32_t bits, span, declared_bits, declared_span;
        tie_habit ties;
        const char *declared_ties, *sentence;
        bool passes;
    } kernels[] = {
        {14, 128, .sentence = "keeps 14 bits, and goes to f32 every 128 terms", true},
        {14, 1024, .sentence = "keeps 14 bits, over more than 256 terms", true},
        {13, 64, 12, 64, .sentence = "keeps 13 bits, and goes to f32 every 64 terms", true},
        {24, 1024, .sentence = "keeps 24 bits", true},
        {13, 128, .sentence = "keeps 13 bits", false},
        {14, 256, 14, 128, .sentence = "every 256 terms", false},
        {.ties = TO_EVEN, .sentence = "rule is even", true},
        {.ties = AWAY_FROM_ZERO, .sentence = "rule is away", true},
        {.ties = TOWARD_ZERO, .sentence = "rule is toward-zero", true},
        {.ties = AWAY_FROM_ZERO, "even", "wrong", false},
    };
    for (size_t i = 0; i < LENGTH(kernels); i++) {
        model_kernel model = {.contract = {.activations = "e4m3/row",
                                           .ties = kernels[i].declared_ties,
                                           .sum_bits = kernels[i].declared_bits,
                                           .sum_span = kernels[i].declared_span},
                              .route = SCALED_BLOCKS,
                              .slices = 1,
                              .ties = kernels[i].ties,
                              .sum_bits = kernels[i].bits,
                              .sum_span = kernels[i].span};
        bool passed = false;
        char *text = report_of("fp8", model, &passed);
        ASSERT_CONTAINS(text, kernels[i].sentence);
        ck_assert_msg(passed == kernels[i].passes, "%s", text);
        qc_free(text);
    }
}
END_TEST

START_TEST(the_plain_arrays_give_the_weights_of_the_reference) {
    int compared = 0;
    for (size_t f = 0; format_at(f); f++) {
        const weight_format *format = format_at(f);
        if (!format_is_groupwise(format) || format->zeros != NEVER_STORED ||
            format->plain.is_signed) {
            continue;
        }
        target t = target_of(format->name, "gemm", (qc_contract){0});
        check_case c = {.probe = PROBE_REALISTIC,
                        .options = QC_BIT(OPTION_BIAS),
                        .m = 1,
                        .n = 3,
                        .k = 256,
                        .group_size = 64,
                        .bits = __builtin_ctz(format->widths),
                        .dtype = QC_F32};
        t.suite->fit(&t, &c);
        problem p;
        unpacked_call given;
        const operation *op = NULL;
        qc_error error;
        ASSERT_OK(problem_build(&t, &c, &p, &error));
        ASSERT_OK(unpacked_call_make(&p.call, &given, &error));
        ASSERT_OK(operation_find(format->name, "gemm", &op, &error));
        const qc_tensor *scales = qc_input(&given.call, "scales");
        const qc_tensor *mins = qc_input(&given.call, "mins");
        const qc_tensor *tensor_scale = qc_input(&given.call, "tensor_scale");
        float decoded[256];
        op->weight_row(&p.call, c.n - 1, decoded);
        for (int64_t k = 0; k < c.k; k++) {
            int64_t code = (int64_t)tensor_value(qc_input(&given.call, "q"), (c.n - 1) * c.k + k);
            int64_t group = (scales->shape[0] - 1) * scales->shape[1] + k / c.group_size;
            float scale = (float)tensor_value(scales, group) *
                          (tensor_scale->data ? tensor_float(tensor_scale, 0) : 1);
            float weight = tensor_float(qc_input(&given.call, "levels"), code) * scale -
                           (mins->data ? tensor_float(mins, group) : 0);
            compared += weight == decoded[k];
        }
        unpacked_call_free(&given);
        problem_free(&p);
    }
    ck_assert_int_eq(compared, 18 * 256);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        sound_kernels_pass_in_every_format, sound_kernels_pass_with_every_kind_of_activations,
        sound_kernels_pass_with_every_fact_of_a_quantizer, sound_kernels_keep_to_the_rms_limit,
        each_fault_fails_the_probe_that_is_meant_for_it,
        one_case_of_codes_has_every_code_and_every_small_scale,
        the_report_gives_the_running_sum_and_the_tie_rule,
        the_plain_arrays_give_the_weights_of_the_reference);
}
