/* Quantized activations and experts against the reference. Every sum is exact in f32. */
#include "kernels/host/derived.h"
#include "formats/activations.h"
#include "formats/call.h"
#include "formats/experts.h"
#include "tests/cpu/layers.h"

enum {
    EXPERTS = 4,
    SLOTS = 2,
    TALL = PART_ROWS + 3
};

static const char *const WORDS[] = {
    "int8/32",   "int8/row", "int8/tensor", "uint8/5", "uint8/tensor", "e4m3/128", "e4m3/tensor",
    "uint8/row", "mxfp8",    "mxfp4",       "nvfp4",   "q8_0",         "q8_1",     "q8_k"};

static activation_scheme scheme_of(const char *word) {
    qc_error error;
    activation_scheme scheme;
    ASSERT_OK(activation_scheme_parse(word, &scheme, &error));
    return scheme;
}

static qc_call quantizer(const char *word, qc_tensor x) {
    qc_call call = {.format = "dense", .op = "quantize_activations"};
    qc_set_text(&call, "activations", word);
    qc_set_input(&call, "x", x);
    return call;
}

static qc_call any_quantizer(const char *word, qc_tensor x) {
    static const char *const scale_dtypes[] = {"f32", "f16", "bf16", "e8m0"};
    activation_scheme scheme = scheme_of(word);
    qc_call call = quantizer(word, x);
    qc_set_text(&call, "ties", rng_bool(&generator) ? "even" : "away");
    if (!scheme.is_fixed) {
        qc_set_text(&call, "x_scale_dtype", PICK(scale_dtypes));
        qc_set_real(&call, "divisor", rng_bool(&generator) ? scheme.divisor : 15);
    } else if (scheme.scale_dtype == QC_E8M0 && rng_bool(&generator)) {
        qc_set_text(&call, "scale_rule", "up");
    }
    return call;
}

static qc_tensor scaled(qc_tensor values, int exponent) {
    for (int64_t i = 0; i < qc_tensor_count(&values); i++) {
        tensor_set_float(&values, i, ldexpf(tensor_float(&values, i), exponent));
    }
    return values;
}

/* Whole numbers up to twice a divisor make ties, and the tiny ones make scales vanish. */
BACKEND_TEST(every_word_quantizes_as_on_the_reference) {
    for (size_t i = 0; i < LENGTH(WORDS); i++, free_tensors()) {
        activation_scheme scheme = scheme_of(WORDS[i]);
        int64_t k = round_up(261, activation_k_multiple(&scheme));
        int64_t peak = 2 * (int64_t)scheme.divisor;
        const qc_tensor inputs[] = {
            gaussian(PICK(float_dtypes), 3, k),   integers(QC_F32, 8, k, -peak, peak),
            integers(QC_BF16, 2, k, -30, 30),     integers(QC_F16, 2, k, 0, 30),
            integers(QC_F16, 1, k, 0, 0),         scaled(gaussian(QC_F32, 2, k), -125),
            scaled(gaussian(QC_F32, 2, k), -147), gaussian(QC_F32, 0, k)};
        for (size_t j = 0; j < 2 * LENGTH(inputs); j++) {
            expect_same(any_quantizer(WORDS[i], inputs[j / 2]));
        }
    }
    expect_same(quantizer("int8/32", gaussian(QC_BF16, 70, 1000)));
}

BACKEND_TEST(a_static_scale_is_used_and_clamps) {
    static const char *const words[] = {"int8/tensor", "uint8/tensor", "e4m3/tensor", "nvfp4"};
    for (size_t i = 0; i < 2 * LENGTH(words); i++) {
        activation_scheme scheme = scheme_of(words[i / 2]);
        qc_call call = any_quantizer(words[i / 2], integers(QC_F32, 3, 48, -1000, 1000));
        qc_tensor scale = integers(QC_F32, 1, scheme.has_tensor_scale ? -1 : 1, 2, 2);
        qc_set_input(&call, scheme.has_tensor_scale ? "x_tensor_scale" : "x_scales",
                     scaled(scale, i % 2 ? -130 : 0));
        if (activation_has_zeros(&scheme)) {
            qc_set_input(&call, "x_zeros", random_bits(QC_U8, 1, 1));
        }
        expect_same(call);
        tensor_set_float(&scale, 0, 0);
        expect_refusal(call, QC_ERROR_VALUE, "positive");
    }
}

BACKEND_TEST(what_no_scale_can_hold_is_refused) {
    qc_tensor x = gaussian(QC_F32, 2, 64);
    tensor_set_float(&x, 100, 1e30f);
    expect_refusal(quantizer("q8_0", x), QC_ERROR_VALUE, "x[1, 32]");
    tensor_set_float(&x, 100, NAN);
    expect_refusal(quantizer("int8/32", x), QC_ERROR_VALUE, "finite");
    expect_refusal(quantizer("nvfp4", x), QC_ERROR_VALUE, "finite");
}

static layer_dims small_dims(const weight_format *format, int64_t k_multiple) {
    layer_dims dims = draw_dims(format, PICK(float_dtypes));
    dims.n = rng_between(&generator, 1, 4);
    dims.k = rng_between(&generator, 1, 64);
    dims.group_size = k_multiple > 1 ? 32 : dims.group_size;
    dims.k = round_up(dims.k, k_multiple);
    format_fit(format, &dims);
    return dims;
}

static qc_tensor with_data(qc_tensor tensor) {
    if (tensor_present(&tensor)) {
        tensor.data = integers(tensor.dtype, qc_tensor_count(&tensor), -1, 1, 2).data;
    }
    return tensor;
}

static void set_quantized_x(qc_call *call, const char *word, int64_t m, int64_t k) {
    activation_scheme scheme = scheme_of(word);
    quantized_x x = quantized_x_lay_out(&scheme, m, k);
    x.codes = with_data(x.codes);
    x.scales = with_data(x.scales);
    for (int64_t i = 0; i < m * k; i++) {
        float level = (float)rng_between(&generator, -2, 2);
        quantized_x_set_code(&x, i / k, i % k, activation_nearest_code(&scheme, level, TIES_EVEN));
    }
    for (int64_t i = 0; i < qc_tensor_count(&x.scales); i++) {
        quantized_x_set_scale(&x, i, (float)rng_between(&generator, 1, 2));
    }
    qc_set_text(call, "activations", word);
    qc_set_input(call, "x", x.codes);
    qc_set_input(call, "x_scales", x.scales);
    qc_set_input(call, "x_zeros", with_data(x.zeros));
    qc_set_input(call, "x_tensor_scale", with_data(x.tensor_scale));
}

BACKEND_TEST(every_format_takes_a_quantized_x) {
    for (size_t i = 0; groupwise_format_at(i); i++, free_tensors()) {
        const char *word = WORDS[i % LENGTH(WORDS)];
        activation_scheme scheme = scheme_of(word);
        layer_dims dims = small_dims(groupwise_format_at(i), activation_k_multiple(&scheme));
        packed_layer layer = random_layer(groupwise_format_at(i), dims);
        make_weights_whole(&layer);
        qc_call call = call_on(&layer, "gemm_quantized");
        qc_set_text(&call, "dtype", qc_dtype_name(dims.dtype));
        set_quantized_x(&call, word, i % 8 ? 3 : TALL, dims.k);
        qc_set_input(&call, "bias", integers(packed_layer_bias_dtype(&layer), dims.n, -1, -9, 9));
        expect_same(call);
    }
}

static qc_tensor stack_like(qc_tensor part) {
    qc_tensor stack = new_tensor(part.dtype, EXPERTS * qc_tensor_count(&part), -1);
    stack.rank = part.rank + 1;
    stack.shape[0] = EXPERTS;
    memcpy(stack.shape + 1, part.shape, (size_t)part.rank * sizeof *part.shape);
    return stack;
}

static qc_call experts_call(const weight_format *format, layer_dims dims) {
    packed_layer stacks = random_layer(format, dims);
    qc_tensor bias = integers(packed_layer_bias_dtype(&stacks), EXPERTS, dims.n, -9, 9);
    for (int expert = 0; expert < EXPERTS; expert++) {
        packed_layer layer = random_layer(format, dims);
        make_weights_whole(&layer);
        for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
            const qc_tensor *part = &layer.tensors[i];
            if (tensor_present(part)) {
                stacks.tensors[i] = expert ? stacks.tensors[i] : stack_like(*part);
                memcpy(expert_part(&stacks.tensors[i], expert).data, part->data,
                       qc_tensor_bytes(part));
            }
        }
    }
    qc_call call = call_on(&stacks, EXPERTS_OP);
    qc_set_input(&call, "bias", bias);
    return call;
}

/* Expert 0 gets a slot of every row but the last, which has no expert at all. */
static void route_top_k(qc_call *call, int64_t m) {
    qc_tensor ids = integers(QC_I32, m, SLOTS, 1, EXPERTS - 1);
    int32_t *slots = ids.data;
    for (int64_t row = 0; row < m; row++) {
        slots[row * SLOTS + row % SLOTS] = 0;
    }
    slots[m * SLOTS - 2] = slots[m * SLOTS - 1] = NO_EXPERT;
    qc_set_bool(call, "unrouted_slots", true);
    qc_set_input(call, "expert_ids", ids);
    qc_set_input(call, "expert_weights", scaled(integers(QC_F32, m, SLOTS, -2, 2), -1));
}

/* The reference has NaN in the padding rows, and the backend has zeros. */
static void expect_same_routed_rows(qc_call call) {
    qc_error error;
    qc_call truth = call;
    ASSERT_OK(qc_run(qc_reference(), &truth, NULL, &error));
    ASSERT_OK(run_on_backend(&call, &error));
    int64_t differences = 0;
    for (int64_t i = 0; i < call.m * call.n; i++) {
        double expected = tensor_value(qc_output(&truth, "y"), i);
        differences += tensor_value(qc_output(&call, "y"), i) != (isnan(expected) ? 0 : expected);
    }
    ck_assert_msg(differences == 0, "%s, %s", call.format, qc_parameter(&call, "experts")->text);
    qc_free_outputs(&call);
    qc_free_outputs(&truth);
}

static void expect_same_experts(const weight_format *format, routing_kind routing, int64_t rows) {
    layer_dims dims = small_dims(format, 1);
    qc_call call = experts_call(format, dims);
    qc_set_text(&call, "experts", routing_names[routing]);
    qc_tensor x =
        integers(dims.dtype, routing == ROUTING_TOP_K ? rows : EXPERTS * rows, dims.k, -2, 2);
    if (routing == ROUTING_TOP_K) {
        route_top_k(&call, rows);
    } else {
        qc_tensor counts = integers(QC_I32, EXPERTS, -1, 0, 3);
        ((int32_t *)counts.data)[rng_below(&generator, EXPERTS)] = (int32_t)rows;
        qc_set_input(&call, "expert_counts", counts);
        qc_set_int(&call, "expert_alignment", routing == ROUTING_COUNTS ? 2 : 1);
    }
    if (routing == ROUTING_MASKED) {
        x = (qc_tensor){x.data, x.dtype, 3, {EXPERTS, rows, dims.k}};
    }
    qc_set_input(&call, "x", x);
    expect_same_routed_rows(call);
}

BACKEND_TEST(every_format_takes_every_routing) {
    for (size_t i = 0; groupwise_format_at(i); i++, free_tensors()) {
        for (int routing = 0; routing < ROUTING_KINDS; routing++) {
            expect_same_experts(groupwise_format_at(i), (routing_kind)routing, i % 8 ? 5 : TALL);
        }
    }
}

int main(void) {
    return RUN_TESTS(
        ON_EACH(every_word_quantizes_as_on_the_reference),
        ON_EACH(a_static_scale_is_used_and_clamps), ON_EACH(what_no_scale_can_hold_is_refused),
        ON_EACH(every_format_takes_a_quantized_x), ON_EACH(every_format_takes_every_routing));
}
