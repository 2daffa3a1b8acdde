/* These kernels make their mistakes on a sound kernel's inputs and outputs, and so share nothing
 * with the models that are to name them. */
#include "tests/diagnosis/harness.h"
#include "verify/diagnosis/steps.h"

#define F16 QC_BIT(QC_F16)

/* It keeps the larger cases of a diagnosis quick. */
static bool is_small(const qc_call *call) {
    return max_i64(call->m, 1) * call->n * call->k <= 1 << 13;
}

/* For a mistake that needs the built-in shapes, the least of which are past is_small. */
static bool is_moderate(const qc_call *call) {
    return call->m * call->n * call->k <= 1 << 16;
}

static diagnosis expect(const char *format, const char *op, qc_contract contract, tampering how,
                        const char *cause) {
    static const qc_shape ragged = {2, 16, 208};
    bench *b = bench_open((qc_kernel){format, op, contract, is_small, .context = &how});
    b->options.shapes = &ragged;
    b->options.shape_count = 1;
    diagnosis d = bench_diagnose(b);
    ASSERT_CAUSE(d, cause);
    return d;
}

static diagnosis expect_of_gptq(tampering how, const char *cause) {
    return expect("gptq_v2", "gemm", (qc_contract){QC_BIT(4), F16}, how, cause);
}

/* The input that the next function edits. */
static const char *victim;

static void swap_nibbles_of(const qc_tensor *tensor) {
    uint8_t *bytes = tensor->data;
    for (size_t i = 0; i < qc_tensor_bytes(tensor); i++) {
        bytes[i] = (uint8_t)(bytes[i] << 4 | bytes[i] >> 4);
    }
}

static void swap_nibbles(qc_call *call, const qc_call *given) {
    (void)given;
    swap_nibbles_of(qc_input(call, victim));
}

static void swap_output_nibbles(const qc_call *done, const qc_call *given) {
    swap_nibbles_of(&done->outputs[0].tensor);
    copy_outputs(done, given);
}

static float (*edit)(float value, int64_t index, const qc_call *call);

static void edit_values(qc_call *call, const qc_call *given) {
    const qc_tensor *tensor = qc_input(call, victim);
    for (int64_t i = 0; tensor->data && i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, edit(tensor_float(tensor, i), i, given));
    }
}

#define EDIT(name, expression)                                                                     \
    static float name(float value, int64_t index, const qc_call *call) {                           \
        (void)value, (void)index, (void)call;                                                      \
        return expression;                                                                         \
    }

EDIT(doubled, 2 * value)
EDIT(one, 1)
EDIT(whole, rintf(value))
EDIT(through_bf16, round_float(QC_BF16, value))
EDIT(flushed, fabsf(value) < 0x1p-14f ? 0 : value)
EDIT(without_term_77, index % call->k == 77 ? 0 : value)
EDIT(without_tail, index % call->k >= call->k / 32 * 32 ? 0 : value)
EDIT(of_first_group, tensor_float(qc_input(call, "scales"), index % call->n))
EDIT(just_below, nextafterf(value, -INFINITY))
EDIT(tripled_at_odd_places, index % 2 ? 3 * value : value)

static tampering editing(const char *input, float (*how)(float, int64_t, const qc_call *)) {
    victim = input;
    edit = how;
    return (tampering){edit_values};
}

START_TEST(swapped_nibbles_are_named_in_every_layout) {
    victim = "qweight";
    diagnosis d = expect_of_gptq((tampering){swap_nibbles}, "code-order");
    ASSERT_CONTAINS(d.cause.text, "as 1 0 3 2 5 4 7 6, and the format as 0 1 2 3 4 5 6 7");
    ASSERT_PATTERN(d, "weights-wrong");
    victim = "w_native";
    expect("orbit", "gemm_lut", (qc_contract){.dtypes = F16}, (tampering){swap_nibbles},
           "code-order");
    victim = "W_q_packed";
    expect("dashq", "unpack", (qc_contract){QC_BIT(4)}, (tampering){swap_nibbles}, "code-order");
    tampering written = {.after = swap_output_nibbles};
    d = expect("gptq", "pack", (qc_contract){QC_BIT(4)}, written, "code-order");
    ASSERT_CONTAINS(text_of(&d), "codes of qweight");
    expect("sym4", "quantize", (qc_contract){0}, written, "code-order");
}
END_TEST

static void read_as_v1_add(qc_call *call, const qc_call *given) {
    (void)given;
    qc_set_text(call, "zero_rule", "v1_add");
}

START_TEST(another_zero_rule_is_named_with_its_declaration) {
    diagnosis d = expect("gptq_v2", "dequantize", (qc_contract){QC_BIT(4), F16},
                         (tampering){read_as_v1_add}, "zero-off-by-one");
    ASSERT_CONTAINS(d.declaration.text, ".zero_rule = \"v1_add\"");
    d = expect("gptq", "gemm", (qc_contract){QC_BIT(4), F16}, (tampering){read_as_v1_add},
               "zero-wraps");
    ASSERT_CONTAINS(d.cause.text, "0 becomes 2^bits");
    ASSERT_PATTERN(d, "only-asymmetric");
}
END_TEST

static void drop_g_idx(qc_call *call, const qc_call *given) {
    int32_t *g_idx = qc_input(call, "g_idx")->data;
    for (int64_t k = 0; k < given->k; k++) {
        g_idx[k] = (int32_t)(k / given->group_size);
    }
}

START_TEST(mistaken_groups_are_named) {
    tampering how = {drop_g_idx};
    diagnosis d = diagnose_kernel(
        (qc_kernel){"gptq_v2", "gemm", {QC_BIT(4), F16}, is_moderate, .context = &how});
    ASSERT_CAUSE(d, "g-idx-ignored");
    ASSERT_PATTERN(d, "only-act-order");
    d = expect_of_gptq(editing("scales", of_first_group), "group-index");
    ASSERT_CONTAINS(d.cause.text, "the scale is taken from the first one");
    expect("dashq", "dequantize", (qc_contract){QC_BIT(3), F16}, editing("zero", whole),
           "zero-rounded");
}
END_TEST

START_TEST(lost_terms_are_named) {
    diagnosis d = expect_of_gptq(editing("x", without_term_77), "term-lost");
    ASSERT_CONTAINS(d.cause.text, "k = 77");
    d = expect_of_gptq(editing("x", without_tail), "k-tail-lost");
    ASSERT_CONTAINS(d.cause.text, "K mod 32");
    ASSERT_CONTAINS(pattern_of(&d, "k-not-multiple"), "multiple of 32");
    ASSERT_PATTERN(d, "input-tail");
}
END_TEST

START_TEST(a_doubled_bias_is_named_and_the_weights_cleared) {
    diagnosis d = expect_of_gptq(editing("bias", doubled), "bias-repeated");
    ASSERT_CONTAINS(d.cause.text, "2 times");
    ASSERT_PATTERN(d, "only-with-bias");
    ASSERT_PATTERN(d, "weights-right");
    ck_assert_ptr_null(d.declaration.id);
}
END_TEST

START_TEST(lost_precision_is_named) {
    diagnosis d = expect_of_gptq(editing("x", through_bf16), "detour");
    ASSERT_CONTAINS(d.cause.text, "Each x is rounded to bf16");
    d = expect_of_gptq(editing("scales", flushed), "flush-to-zero");
    ASSERT_CONTAINS(d.cause.text, "Each scale");
}
END_TEST

static void add_to_output(const qc_call *done, const qc_call *given) {
    const qc_tensor *y = qc_output(given, "y");
    for (int64_t i = 0; i < qc_tensor_count(y); i++) {
        tensor_set_float(y, i, tensor_float(y, i) + tensor_float(qc_output(done, "y"), i));
    }
}

START_TEST(an_accumulated_output_is_not_taken_for_an_unwritten_one) {
    diagnosis d = expect_of_gptq((tampering){.after = add_to_output}, "output-accumulated");
    ASSERT_PATTERN(d, "reads-output");
    ASSERT_NO_PATTERN(d, "unwritten");
}
END_TEST

static void ignore_stride(qc_call *call, const qc_call *given) {
    const qc_tensor *x = qc_input(call, "x");
    memcpy(x->data, qc_input(given, "x")->data, qc_tensor_bytes(x));
}

START_TEST(an_ignored_stride_is_named) {
    tampering how = {ignore_stride};
    diagnosis d = diagnose_kernel((qc_kernel){
        "dense", "gemm", {.dtypes = F16, .strided = true}, is_moderate, .context = &how});
    ASSERT_CAUSE(d, "stride-ignored");
    ASSERT_PATTERN(d, "only-strided");
    ck_assert_int_eq(d.smallest.m, 2);
}
END_TEST

static void swap_tables(qc_call *call, const qc_call *given) {
    memcpy(qc_input(call, "a_table")->data, qc_input(given, "w_table")->data, 16);
    memcpy(qc_input(call, "w_table")->data, qc_input(given, "a_table")->data, 16);
}

static void drop_signs(qc_call *call, const qc_call *given) {
    memset(qc_input(call, "signs")->data, 1, (size_t)given->k);
}

static void invert_permutation(qc_call *call, const qc_call *given) {
    const int32_t *perm = qc_input(given, "perm")->data;
    for (int32_t i = 0; i < given->k; i++) {
        ((int32_t *)qc_input(call, "perm")->data)[perm[i]] = i;
    }
}

START_TEST(mistakes_of_w4a4_are_named) {
    qc_contract half = {QC_BIT(4), F16};
    expect("orbit", "gemm_int8", half, (tampering){swap_tables}, "tables-swapped");
    diagnosis d =
        expect("orbit", "gemm_lut", half, editing("token_norms", one), "scale-misapplied");
    ASSERT_CONTAINS(d.cause.text, "norm is not applied");
    expect("orbit", "linear_int8", half, (tampering){drop_signs}, "signs-missing");
    expect("orbit", "rotate", (qc_contract){0}, (tampering){invert_permutation},
           "permutation-inverted");
    /* It takes a row of zeros to show this one, which a single shape may lack. */
    tampering how = editing("boundaries", just_below);
    d = diagnose_kernel((qc_kernel){"orbit", "quantize_activation", half, .context = &how});
    ASSERT_CAUSE(d, "boundary-side");
}
END_TEST

static bool rounds_away, multiplies;

static qc_status quantize_sym4(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *weight = qc_input(call, "weight");
    uint32_t *words = qc_output(call, "q_weight")->data;
    float *scales = qc_output(call, "scales")->data;
    memset(words, 0, (size_t)(call->n * call->k / 2));
    for (int64_t start = 0; start < call->n * call->k; start += call->group_size) {
        float peak = 1e-9f;
        for (int64_t i = start; i < start + call->group_size; i++) {
            peak = fmaxf(peak, fabsf(tensor_float(weight, i)));
        }
        float scale = scales[start / call->group_size] =
            rounds_away || multiplies ? peak / 7 : peak * (1.0f / 7);
        for (int64_t i = start; i < start + call->group_size; i++) {
            float steps = multiplies ? tensor_float(weight, i) * (1 / scale)
                                     : tensor_float(weight, i) / scale;
            words[i / 8] |= ((uint32_t)(int32_t)(rounds_away ? roundf(steps) : rintf(steps)) & 15)
                            << i % 8 * 4;
        }
    }
    return QC_OK;
}

START_TEST(mistakes_of_a_quantizer_are_named) {
    qc_kernel kernel = {"sym4", "quantize", .supports = is_small, .run = quantize_sym4};
    diagnosis d = diagnose_kernel(kernel);
    ASSERT_CAUSE(d, "scale-rule");
    ASSERT_CONTAINS(d.declaration.text, ".scale_rule = \"reciprocal\"");
    multiplies = true;
    d = diagnose_kernel(kernel);
    ASSERT_CAUSE(d, "reciprocal");
    multiplies = false;
    rounds_away = true;
    d = diagnose_kernel(kernel);
    ASSERT_CAUSE(d, "tie-rule");
    ASSERT_CONTAINS(d.cause.text, "away from zero");
}
END_TEST

static qc_status sum_in_f16(const qc_call *call, qc_error *error) {
    (void)error;
    const qc_tensor *x = qc_input(call, "x");
    const qc_tensor *weight = qc_input(call, "weight");
    for (int64_t i = 0; i < call->m * call->n; i++) {
        float sum = 0;
        for (int64_t k = 0; k < call->k; k++) {
            double term = (double)tensor_float(x, i / call->n * call->k + k) *
                          tensor_float(weight, i % call->n * call->k + k);
            sum = round_double(QC_F16, sum + term);
        }
        tensor_set_float(qc_output(call, "y"), i, sum);
    }
    return QC_OK;
}

START_TEST(a_narrow_accumulator_is_named_with_its_declaration) {
    diagnosis d = diagnose_kernel((qc_kernel){
        "dense", "gemm", {.dtypes = F16, .bias = QC_NEVER}, is_small, .run = sum_in_f16});
    ASSERT_CAUSE(d, "narrow-accumulator");
    ASSERT_CONTAINS(d.cause.text, "running sum is held in f16");
    ASSERT_CONTAINS(d.declaration.text, ".accumulate = QC_F16");
}
END_TEST

static void scale_the_sums(const qc_call *done, const qc_call *given) {
    const qc_tensor *sums = qc_output(done, "y");
    for (int64_t i = 0; i < given->m * given->n; i++) {
        float scale = tensor_float(qc_input(given, "scales"), i % given->n);
        tensor_set_float(qc_output(given, "y"), i, tensor_float(sums, i) * scale);
    }
}

START_TEST(an_overflow_before_scaling_is_offered_no_declaration) {
    qc_contract contract = {QC_BIT(8), F16, .group_sizes = {-1}, .act_order = QC_NEVER,
                            .bias = QC_NEVER};
    tampering how = editing("scales", one);
    how.after = scale_the_sums;
    diagnosis d = expect("gptq_v2", "gemm", contract, how, "early-overflow");
    ck_assert_msg(!d.declaration.id, "%s", text_of(&d));
}
END_TEST

static void double_scales_under_v1_wrap(qc_call *call, const qc_call *given) {
    if (strcmp(qc_parameter(given, "zero_rule")->text, "v1_wrap") == 0) {
        editing("scales", doubled).before(call, given);
    }
}

static void spoil_a_scale_under_divide(const qc_call *done, const qc_call *given) {
    if (strcmp(qc_parameter(given, "scale_rule")->text, "divide") == 0) {
        tensor_set_float(qc_output(done, "scales"), 0, -1);
    }
    copy_outputs(done, given);
}

/* Each kernel reads the rule from the call, and is right under every rule but the declared one. */
START_TEST(another_rule_is_not_offered_to_a_kernel_that_obeys_the_parameter) {
    tampering product = {double_scales_under_v1_wrap};
    tampering quantizer = {.after = spoil_a_scale_under_divide};
    const qc_kernel kernels[] = {{"gptq", "gemm", {QC_BIT(4), F16}, is_small, .context = &product},
                                 {"sym4", "quantize", .supports = is_small, .context = &quantizer}};
    for (size_t i = 0; i < LENGTH(kernels); i++) {
        diagnosis d = diagnose_kernel(kernels[i]);
        ck_assert_msg(!d.declaration.id, "%s", text_of(&d));
    }
}
END_TEST

/* Its cache is keyed on the size alone, so it goes stale whatever the allocator does. */
static void use_cached_scales(qc_call *call, const qc_call *given) {
    static uint8_t cache[1 << 20];
    static size_t cached_bytes;
    const qc_tensor *scales = qc_input(call, "scales");
    size_t bytes = qc_tensor_bytes(scales);
    ck_assert_uint_le(bytes, sizeof cache);
    if (bytes != cached_bytes) {
        memcpy(cache, qc_input(given, "scales")->data, bytes);
    }
    cached_bytes = bytes;
    memcpy(scales->data, cache, bytes);
}

START_TEST(a_stale_cache_is_named_in_a_case_that_replays) {
    qc_error error;
    diagnosis d;
    tampering how = {use_cached_scales};
    bench *b = bench_open((qc_kernel){"sym4", "dequantize", .context = &how});
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    ASSERT_OK(diagnose(&b->failure, &d, &error));
    ck_assert_int_eq(d.smallest.scenario, SCENARIO_NEW_WEIGHTS);
    ASSERT_CAUSE(d, "stale-weights");
    ASSERT_PATTERN(d, "only-after-other-weights");
    bench_close(b);
}
END_TEST

static void write_nothing(const qc_call *done, const qc_call *given) {
    (void)done, (void)given;
}

/* In this scenario, as on a stream, the output cannot be given another fill. */
START_TEST(poison_alone_is_no_evidence) {
    tampering how = {.after = write_nothing};
    const qc_kernel kernels[] = {{"dense", "gemm", .supports = is_small, .context = &how},
                                 {"gptq", "pack", .context = &how}};
    for (size_t i = 0; i < LENGTH(kernels); i++) {
        qc_error error;
        diagnosis d = {0};
        diagnosis_run run;
        bench *b = bench_open(kernels[i]);
        ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
        b->failure.c.scenario = SCENARIO_NEW_WEIGHTS;
        diagnosis_run_open(&run, &b->failure, &d, &error);
        find_cause(&run, &b->failure.c, &b->failure.c);
        ASSERT_CAUSE(d, "none");
        diagnosis_run_close(&run);
        bench_close(b);
    }
}
END_TEST

START_TEST(a_search_that_could_not_run_does_not_rule_out_known_mistakes) {
    diagnosis d = {0};
    diagnosis_run run;
    tampering how = editing("x", doubled);
    bench *b = bench_open((qc_kernel){"dense", "gemm", .context = &how});
    ck_assert_int_eq(bench_run(b), VERDICT_WRONG);
    b->results[0].seconds = 2 * b->failure.budget_seconds;
    check_case uncompiled = b->failure.c;
    uncompiled.k++;
    diagnosis_run_open(&run, &b->failure, &d, NULL);
    find_cause(&run, &uncompiled, &uncompiled);
    ASSERT_CAUSE(d, "none");
    ASSERT_CONTAINS(d.cause.text, "before every known mistake was tried");
    diagnosis_run_close(&run);
    bench_close(b);
}
END_TEST

static void make_two_mistakes(qc_call *call, const qc_call *given) {
    swap_nibbles_of(qc_input(call, "qweight"));
    read_as_v1_add(call, given);
}

START_TEST(no_cause_is_named_for_an_unknown_mistake) {
    expect_of_gptq(editing("x", tripled_at_odd_places), "none");
    diagnosis d = expect_of_gptq((tampering){make_two_mistakes}, "none");
    ASSERT_CONTAINS(d.cause.text, "No known mistake");
    ck_assert_ptr_null(d.declaration.id);
}
END_TEST

int main(void) {
    return RUN_TESTS(
        swapped_nibbles_are_named_in_every_layout, another_zero_rule_is_named_with_its_declaration,
        mistaken_groups_are_named, lost_terms_are_named,
        a_doubled_bias_is_named_and_the_weights_cleared, lost_precision_is_named,
        an_accumulated_output_is_not_taken_for_an_unwritten_one, an_ignored_stride_is_named,
        mistakes_of_w4a4_are_named, mistakes_of_a_quantizer_are_named,
        a_narrow_accumulator_is_named_with_its_declaration,
        an_overflow_before_scaling_is_offered_no_declaration,
        another_rule_is_not_offered_to_a_kernel_that_obeys_the_parameter,
        a_stale_cache_is_named_in_a_case_that_replays, poison_alone_is_no_evidence,
        a_search_that_could_not_run_does_not_rule_out_known_mistakes,
        no_cause_is_named_for_an_unknown_mistake);
}
