/* Every plain probe against every correct way of computing a product, at every width and type. */
#include "base/sizes.h"
#include "formats/call.h"
#include "tests/support/tensors.h"
#include "verify/groupwise/groupwise.h"
#include "verify/kernel_run.h"
#include "verify/unpacked.h"

#include <stdlib.h>

typedef enum method {
    DEQUANTIZE_FIRST,
    SCALE_AFTERWARDS,
    FOLDED_ZERO,
    SUBTRACT_ZERO_SUM, /* these need f32 sums */
    OFFSET_CODES,      /* and this a 16-bit x too */
    METHOD_COUNT
} method;

typedef struct variant {
    method method;
    qc_dtype accumulate;
    bool truncates;
    bool backwards;
    int64_t slices;
    int bias_place; /* first in the accumulator, before the last rounding, or after it */
} variant;

static float keep(const variant *v, double exact) {
    float value = round_double(v->accumulate, exact);
    if (v->truncates && fabs((double)value) > fabs(exact)) {
        value = nextafterf(value, 0);
    }
    return fabsf(value) < 0x1p-126f ? 0 : value;
}

static float weight_of(const variant *v, const planes *layer, float code, int64_t group) {
    qc_dtype type = layer->layout.dims.dtype;
    float scale = round_float(type, layer->values[ROLE_SCALE][group]);
    if (v->method == DEQUANTIZE_FIRST) {
        return round_float(type, round_float(type, code - layer->values[ROLE_ZERO][group]) * scale);
    }
    float folded = round_float(type, layer->values[ROLE_ZERO][group] * scale);
    return round_float(type, round_float(type, code * scale) - folded);
}

/* Adds the terms of [from, to), which share a group. */
static float add_run(const variant *v, const planes *layer, const float *x, int64_t n, int64_t from,
                     int64_t to, float total) {
    int64_t group = planes_index(layer, ROLE_SCALE, n, from);
    double scale = (double)layer->values[ROLE_SCALE][group];
    double zero = (double)layer->values[ROLE_ZERO][group];
    double usual_offset = layer->layout.dims.dtype == QC_F16 ? 1024 : 128;
    double offset = v->method == OFFSET_CODES ? usual_offset : 0;
    float codes = 0;
    float inputs = 0;
    for (int64_t i = from; i < to; i++) {
        int64_t k = v->backwards ? to - 1 - (i - from) : i;
        double code = layer->codes[n * layer->layout.dims.k + k];
        double value = (double)x[k];
        if (v->method == DEQUANTIZE_FIRST || v->method == FOLDED_ZERO) {
            total =
                keep(v, (double)total + value * (double)weight_of(v, layer, (float)code, group));
        } else {
            double factor = v->method == SCALE_AFTERWARDS ? code - zero : code + offset;
            codes = keep(v, (double)codes + value * factor);
            inputs = keep(v, (double)inputs + value);
        }
    }
    total = keep(v, (double)total + scale * (double)codes);
    if (v->method >= SUBTRACT_ZERO_SUM) {
        total = keep(v, (double)total - (double)keep(v, scale * (zero + offset)) * (double)inputs);
    }
    return total;
}

typedef struct built {
    problem problem;
    planes layer;
    qc_tensor x, y;
} built;

static float output_of(const variant *v, const built *b, const float *x, int64_t n) {
    const planes *layer = &b->layer;
    const qc_tensor *biases = qc_input(&b->problem.call, "bias");
    float bias = tensor_present(biases) ? tensor_float(biases, n) : 0;
    float total = v->bias_place == 0 ? keep(v, (double)bias) : 0;
    for (int64_t slice = 0; slice < v->slices; slice++) {
        int64_t end = layer->layout.dims.k * (slice + 1) / v->slices;
        float part = 0;
        for (int64_t k = layer->layout.dims.k * slice / v->slices, next = 0; k < end; k = next) {
            next = min_i64(planes_run_end(layer, n, k), end);
            part = add_run(v, layer, x, n, k, next, part);
        }
        total = keep(v, (double)total + (double)part);
    }
    total = v->bias_place == 2 ? round_float(layer->layout.dims.dtype, total) : total;
    return v->bias_place == 0 ? total : total + bias;
}

static built build(const target *t, const check_case *c) {
    built b = {.y = matrix_view(NULL, c->dtype, c->m, c->n)};
    qc_error error;
    ASSERT_OK(problem_build(t, c, &b.problem, &error));
    packed_layer packed;
    ASSERT_OK(packed_layer_of(&b.problem.call, &packed, &error));
    ASSERT_OK(planes_read(&packed, &b.layer, &error));
    ASSERT_OK(qc_tensor_convert(qc_input(&b.problem.call, "x"), QC_F32, &b.x, &error));
    ASSERT_OK(qc_tensor_allocate(&b.y, &error));
    return b;
}

static void release(built *b) {
    problem_free(&b->problem);
    planes_free(&b->layer);
    qc_tensor_free(&b->x);
    qc_tensor_free(&b->y);
}

static judgement judged(const built *b, const qc_tensor *y) {
    judgement j;
    qc_status status = judge_outputs(&b->problem, y, &j, NULL);
    free(j.mask);
    j.mask = NULL;
    j.wrong += status != QC_OK;
    return j;
}

static judgement compute(const built *b, const variant *v) {
    for (int64_t i = 0; i < qc_tensor_count(&b->y); i++) {
        const float *x =
            (const float *)b->x.data + i / b->layer.layout.dims.n * b->layer.layout.dims.k;
        tensor_set_float(&b->y, i, output_of(v, b, x, i % b->layer.layout.dims.n));
    }
    return judged(b, &b->y);
}

static void expect_pass(const target *t, const check_case *c, judgement j, int how) {
    char name[CASE_NAME_SIZE];
    if (judgement_failed(&j)) {
        ck_abort_msg("%s, with sums in %s, fails method %d at element %d", case_name(t, c, name),
                     qc_dtype_name(t->contract.accumulate), how, (int)j.first);
    }
}

static void check_variants(const target *t, const check_case *c, rng *random) {
    built b = build(t, c);
    qc_dtype accumulate = t->contract.accumulate;
    int with_f32_sums = c->dtype == QC_F32 ? OFFSET_CODES : METHOD_COUNT;
    int methods = accumulate == QC_F32 ? with_f32_sums : SUBTRACT_ZERO_SUM;
    for (int how = 0; how < methods; how++) {
        variant v = {(method)how,
                     accumulate,
                     accumulate == QC_F32 && rng_bool(random),
                     rng_bool(random),
                     rng_between(random, 1, 3),
                     (int)rng_below(random, 3)};
        expect_pass(t, c, compute(&b, &v), how);
    }
    release(&b);
}

static void check_reference(const target *t, const check_case *c, rng *random) {
    (void)random;
    built b = build(t, c);
    qc_call call = b.problem.call;
    bool ran = qc_run(qc_reference(), &call, NULL, NULL) == QC_OK;
    expect_pass(t, c, ran ? judged(&b, qc_output(&call, "y")) : (judgement){.wrong = 1}, -1);
    qc_free_outputs(&call);
    release(&b);
}

static const qc_dtype floats[] = {QC_F32, QC_F16, QC_BF16};

static target reference_target(const char *format, const char *op) {
    static subject *reference;
    static qc_verify_options options;
    options = (qc_verify_options){.format = format, .op = op};
    qc_error error;
    if (!reference) {
        ASSERT_OK(subject_open(&options, &reference, &error));
    }
    target t;
    for (size_t row = 0; !target_for(reference, row, &options, &t); row++) {
    }
    return t;
}

typedef void checker(const target *t, const check_case *c, rng *random);

static int64_t each_probe(const target *t, check_case c, checker *check, rng *random) {
    const groupwise_product *product = product_of(t);
    int64_t count = 0;
    t->suite->fit(t, &c);
    for (c.probe = 0; c.probe < PLAIN_PROBE_COUNT; c.probe++) {
        c.seed = rng_next(random);
        c.options =
            (uint32_t)rng_next(random) & (QC_BIT(OPTION_ACT_ORDER) | product->variant_options);
        c.options |= QC_BIT(OPTION_BIAS);
        c.options |=
            rng_below(random, 4) || c.probe == PROBE_BITS_ZERO ? QC_BIT(OPTION_ASYMMETRIC) : 0;
        c.options &= product->options | product->complete_options;
        qc_call call;
        if (case_plan(t, &c, &call, NULL) == QC_OK) {
            check(t, &c, random);
            count++;
        }
    }
    return count;
}

/* The first of the format's products that takes every width and type. */
static target general_target(const weight_format *format) {
    const format_product *product = format->products;
    while (product->widths || product->dtypes) {
        product++;
    }
    return reference_target(format->name, product->op);
}

/* Crosses the formats, widths, types of x and of the scales, accumulators and probes. */
static int64_t each_case(check_case c, size_t accumulators, size_t scale_types, checker *check) {
    rng random = rng_seeded(test_seed(), 0);
    int64_t count = 0;
    for (size_t f = 0; format_at(f); f++) {
        const weight_format *format = format_at(f);
        if (!format_is_groupwise(format)) {
            continue;
        }
        target t = general_target(format);
        if (uses_scaled_probes(&t, &c)) {
            continue; /* see scaled_probes.c */
        }
        int64_t before = count;
        for (size_t i = 0; i < 3 * accumulators * scale_types; i++) {
            c.dtype = floats[i % 3];
            t.contract.accumulate = floats[i / 3 % accumulators];
            c.scale_dtype = format_products_fix_scale_dtype(format)
                                ? format->usual_scale_dtype
                                : floats[(i + i / 3 / accumulators) % 3];
            for (c.bits = 1; c.bits <= 8; c.bits++) {
                count += t.format->bits & QC_BIT(c.bits) ? each_probe(&t, c, check, &random) : 0;
            }
        }
        ck_assert_msg(count - before > 3 * (int64_t)PLAIN_PROBE_COUNT / 2, "%s", format->name);
    }
    return count;
}

START_TEST(every_correct_variant_passes_every_probe) {
    SKIP_IF_INSTRUMENTED();
    check_case c = {.m = 4, .n = 2, .k = 72, .group_size = 24};
    ck_assert_int_gt(each_case(c, 3, 3, check_variants), 4000);
}
END_TEST

START_TEST(so_it_does_when_groups_run_across_rows) {
    check_case c = {.m = 2, .n = 4, .k = 50, .group_size = 40};
    ck_assert_int_gt(each_case(c, 1, 1, check_variants), 500);
}
END_TEST

START_TEST(the_oracle_agrees_with_the_reference) {
    check_case c = {.m = 5, .n = 4, .k = 100, .group_size = 40};
    ck_assert_int_gt(each_case(c, 1, 3, check_reference), 1500);
}
END_TEST

/* The sum of the terms' sizes bounds every partial sum, in any order. */
static void check_room(const target *t, const check_case *c, rng *random) {
    (void)random;
    if (c->probe > PROBE_DENSE_TOP) {
        return;
    }
    built b = build(t, c);
    bool sparse = c->probe <= PROBE_SPARSE_W;
    int digits = (int)min_i64(significand_bits(c->dtype), significand_bits(t->contract.accumulate));
    float *weights = malloc((size_t)c->k * sizeof *weights);
    planes_weight_row(&b.layer, 0, weights);
    double unit =
        fabs((double)b.layer.values[ROLE_SCALE][0]); /* s, or 2s if the one group drew that */
    for (int64_t m = 0; m < c->m; m++) {
        double inputs = 0;
        double terms = 0;
        int64_t count = 0;
        for (int64_t k = 0; k < c->k; k++) {
            double x = fabs(tensor_value(&b.x, m * c->k + k));
            inputs += x;
            terms += x * fabs((double)weights[k]) / unit;
            count += x * (double)weights[k] != 0;
        }
        double offset = c->dtype == QC_F32 ? 0 : 1024;
        bool fits = 2 * inputs * ((1 << c->bits) + offset) < 0x1p24 && inputs > 0;
        fits = fits && (!sparse || count <= 1 || 2 * terms <= ldexp(1, digits));
        expect_pass(t, c, (judgement){.wrong = !fits}, -1);
    }
    free(weights);
    release(&b);
}

START_TEST(no_partial_sum_can_round_in_a_long_row) {
    check_case c = {.m = 2, .n = 1, .k = 20480, .group_size = 20480};
    ck_assert_int_gt(each_case(c, 1, 1, check_room), 500);
}
END_TEST

static check_case gptq_case(product_probe probe, int64_t m, int64_t n, int64_t k) {
    return (check_case){.probe = (int32_t)probe,
                        .options = QC_BIT(OPTION_ASYMMETRIC),
                        .m = m,
                        .n = n,
                        .k = k,
                        .group_size = 128,
                        .bits = 4,
                        .dtype = QC_F16,
                        .scale_dtype = QC_F16,
                        .seed = test_seed()};
}

START_TEST(sparse_w_touches_every_k_even_with_few_columns) {
    target t = reference_target("gptq", "gemm");
    check_case c = gptq_case(PROBE_SPARSE_W, 1, 8, 4096);
    built b = build(&t, &c);
    int64_t touched = 0;
    for (int64_t k = 0; k < c.k; k++) {
        bool any = false;
        for (int64_t n = 0; n < c.n; n++) {
            any |= (float)b.layer.codes[n * c.k + k] !=
                   b.layer.values[ROLE_ZERO][planes_index(&b.layer, ROLE_SCALE, n, k)];
        }
        touched += any && tensor_value(&b.x, k) != 0;
    }
    ck_assert_int_eq(touched, c.k);
    release(&b);
}
END_TEST

START_TEST(the_dense_probe_shows_a_narrow_accumulator) {
    target t = reference_target("gptq", "gemm");
    check_case c = gptq_case(PROBE_DENSE_WIDE, 2, 8, 256);
    built b = build(&t, &c);
    ck_assert_int_gt(compute(&b, &(variant){DEQUANTIZE_FIRST, QC_F16, .slices = 1}).wrong, 0);
    release(&b);
}
END_TEST

START_TEST(the_bound_holds_for_a_long_sum_in_f16) {
    target t = reference_target("gptq", "gemm");
    t.contract.accumulate = QC_F16;
    check_case c = gptq_case(PROBE_REALISTIC, 8, 8, 8192);
    rng random = rng_seeded(test_seed(), 0);
    check_variants(&t, &c, &random);
}
END_TEST

START_TEST(the_rms_bound_sees_errors_that_no_one_element_shows) {
    target t = reference_target("gptq", "gemm");
    check_case c = gptq_case(PROBE_REALISTIC, 64, 16, 256);
    built b = build(&t, &c);
    for (int64_t i = 0; i < c.m * c.n; i++) {
        double error = tensor_value(&b.problem.bound[0], i) / 2;
        tensor_set_float(&b.y, i, (float)(tensor_value(&b.problem.expected[0], i) + error));
    }
    judgement j = judged(&b, &b.y);
    ck_assert_int_eq(j.wrong, 0);
    ck_assert_double_gt(j.share_of_rms_limit, 1);
    tensor_set_float(&b.y, 7, NAN);
    ck_assert_int_eq(judged(&b, &b.y).first, 7);
    release(&b);
}
END_TEST

START_TEST(a_huge_case_repeats_rows_of_x_with_their_answers) {
    target t = reference_target("gptq", "gemm");
    check_case c = gptq_case(PROBE_DENSE, 2100, 1024, 1024);
    built b = build(&t, &c);
    rng random = rng_seeded(test_seed(), 0);
    for (int i = 0; i < 200; i++) {
        int64_t m = rng_below(&random, c.m);
        int64_t n = rng_below(&random, c.n);
        float y = output_of(&(variant){SCALE_AFTERWARDS, QC_F32, .slices = 1}, &b,
                            (const float *)b.x.data + m * c.k, n);
        ck_assert(round_float(QC_F16, y) == tensor_float(&b.problem.expected[0], m * c.n + n));
    }
    release(&b);
}
END_TEST

/* Builds a case of the format from a description that `damage` has changed. */
static qc_status build_with_damage(const weight_format *format, void (*damage)(weight_format *),
                                   product_probe probe, qc_error *error) {
    target t = general_target(format);
    check_case c = {.probe = (int32_t)probe,
                    .m = 2,
                    .n = 8,
                    .k = 64,
                    .group_size = 32,
                    .bits = 31 - __builtin_clz(format->widths),
                    .dtype = QC_F16,
                    .seed = test_seed()};
    t.suite->fit(&t, &c);
    weight_format damaged = *format;
    damage(&damaged);
    groupwise_product product = *product_of(&t);
    product.format = &damaged;
    check_suite suite = *t.suite;
    suite.context = &product;
    t.suite = &suite;
    attempt a;
    qc_status status = attempt_run(&t, &c, &a, error);
    attempt_free(&a);
    return status;
}

static weight_format sound;

static bit_place locate_swapped_pairs(const layer_dims *dims, plane_role role, int64_t row,
                                      int64_t column) {
    return sound.locate(dims, role, row, role == ROLE_CODE ? column ^ 1 : column);
}

static void swap_pairs_of_codes(weight_format *format) {
    sound = *format;
    format->locate = locate_swapped_pairs;
}

START_TEST(a_wrong_description_ends_the_run_and_blames_no_kernel) {
    for (size_t i = 0; format_at(i); i++) {
        const product_probe probes[] = {PROBE_SPARSE_X, PROBE_REALISTIC};
        for (size_t j = 0; format_is_groupwise(format_at(i)) && j < LENGTH(probes); j++) {
            qc_error error;
            ck_assert_int_eq(
                build_with_damage(format_at(i), swap_pairs_of_codes, probes[j], &error),
                QC_ERROR_STATE);
            ASSERT_CONTAINS(error.message, "internal error");
        }
    }
}
END_TEST

/* It compares the call's packed tensors with what the same planes give over a background of 0. */
static bool has_spare_bits_set(const built *b) {
    packed_layer layer;
    qc_error error;
    ASSERT_OK(packed_layer_of(&b->problem.call, &layer, &error));
    const qc_tensor *codes = &layer.tensors[packed_layer_tensor_of(&layer, ROLE_CODE)];
    const uint32_t *last_word = (const uint32_t *)codes->data + qc_tensor_count(codes) - 1;
    uint32_t before = *last_word;
    ASSERT_OK(planes_write(&b->layer, &layer, false, &error));
    return *last_word != before;
}

START_TEST(some_cases_set_the_spare_bits_and_some_do_not) {
    size_t flat = 0;
    while (format_at(flat)->grouping != FLAT_GROUPS) {
        flat++;
    }
    target t = general_target(format_at(flat));
    check_case c = gptq_case(PROBE_SPARSE_X, 1, 1, 128);
    c.bits = 3;
    int set = 0;
    for (c.seed = 0; c.seed < 32; c.seed++) {
        built b = build(&t, &c);
        set += has_spare_bits_set(&b);
        release(&b);
    }
    ck_assert(set >= 8 && set <= 24);
}
END_TEST

static void expect_same_tensor(const qc_tensor *actual, const qc_tensor *expected) {
    ck_assert(actual->dtype == expected->dtype && tensor_same_shape(actual, expected));
    ck_assert_mem_eq(actual->data, expected->data, qc_tensor_bytes(expected));
}

START_TEST(strangers_get_the_codes_and_zeros_that_unpack_gives) {
    int compared = 0;
    for (size_t i = 0; format_at(i); i++) {
        const qc_op_info *op = NULL;
        if (!format_is_groupwise(format_at(i)) ||
            qc_op_find(format_at(i)->name, "unpack", &op, NULL) != QC_OK) {
            continue;
        }
        target t = general_target(format_at(i));
        check_case c = gptq_case(PROBE_SPARSE_X, 1, 24, 256);
        c.options &= product_of(&t)->options;
        c.scale_dtype = QC_NONE;
        t.suite->fit(&t, &c);
        built b = build(&t, &c);
        qc_error error;
        packed_layer layer;
        ASSERT_OK(packed_layer_of(&b.problem.call, &layer, &error));
        qc_call unpack = {.format = format_at(i)->name, .op = op->name};
        packed_layer_set_call(&layer, op, &unpack);
        ASSERT_OK(qc_run(qc_reference(), &unpack, NULL, &error));
        unpacked_call given;
        ASSERT_OK(unpacked_call_make(&b.problem.call, &given, &error));
        const char *const names[] = {"q", "zeros"};
        for (size_t j = 0; j < LENGTH(names); j++) {
            if (qc_output(&unpack, names[j])->rank == 2) {
                expect_same_tensor(qc_input(&given.call, names[j]), qc_output(&unpack, names[j]));
                compared++;
            }
        }
        unpacked_call_free(&given);
        qc_free_outputs(&unpack);
        release(&b);
    }
    ck_assert_int_ge(compared, 2);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        every_correct_variant_passes_every_probe, so_it_does_when_groups_run_across_rows,
        the_oracle_agrees_with_the_reference, no_partial_sum_can_round_in_a_long_row,
        sparse_w_touches_every_k_even_with_few_columns, the_dense_probe_shows_a_narrow_accumulator,
        the_bound_holds_for_a_long_sum_in_f16, the_rms_bound_sees_errors_that_no_one_element_shows,
        a_huge_case_repeats_rows_of_x_with_their_answers,
        a_wrong_description_ends_the_run_and_blames_no_kernel,
        some_cases_set_the_spare_bits_and_some_do_not,
        strangers_get_the_codes_and_zeros_that_unpack_gives);
}
