/* `gemm_quantized` and `gemm_experts` on CUDA against the reference, where nothing rounds. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/activations.h"
#include "formats/call.h"
#include "formats/experts.h"
#include "tests/cuda/exact.h"

#include <dlfcn.h>

#define FUSED_PATHS "gemv-mma gemv-f32 general wgmma"

static const qc_dtype DTYPES[] = {QC_F16, QC_BF16, QC_F32};

static void add_if_present(qc_call *call, const char *name, qc_tensor *tensor) {
    if (tensor_present(tensor)) {
        *tensor = add_input(call, name, *tensor);
    }
}

/* Levels and zero points are whole numbers up to 3, and scales are `unit` or twice that. */
static void add_quantized_x(qc_call *call, const char *word, int64_t m, int64_t k, float unit) {
    activation_scheme scheme;
    ASSERT_OK(activation_scheme_parse(word, &scheme, &error));
    qc_set_text(call, "activations", word);
    quantized_x x = quantized_x_lay_out(&scheme, m, k);
    add_if_present(call, "x", &x.codes);
    add_if_present(call, "x_scales", &x.scales);
    add_if_present(call, "x_zeros", &x.zeros);
    add_if_present(call, "x_tensor_scale", &x.tensor_scale);
    for (int64_t i = 0; i < m * k; i++) {
        float level = (float)rng_between(&generator, -3, 3);
        quantized_x_set_code(&x, i / k, i % k, activation_nearest_code(&scheme, level, TIES_EVEN));
    }
    for (int64_t i = 0; i < qc_tensor_count(&x.scales); i++) {
        quantized_x_set_scale(&x, i, unit * (float)rng_between(&generator, 1, 2));
        if (x.zeros.data) {
            ((uint8_t *)x.zeros.data)[i] = (uint8_t)rng_between(&generator, 0, 3);
        }
    }
    if (x.tensor_scale.data) {
        tensor_set_float(&x.tensor_scale, 0, 0.5f);
    }
}

static qc_call quantized_call(const weight_format *format, const layer_case *c, const char *word,
                              float unit) {
    layer_dims dims = dims_of(c, usual_width(format));
    dims.has_group_index = rng_bool(&generator);
    packed_layer layer = exact_layer(format, dims);
    qc_call call = call_with_layer(&layer, "gemm_quantized");
    qc_set_text(&call, "dtype", qc_dtype_name(c->dtype));
    add_quantized_x(&call, word, c->m, layer.layout.dims.k, unit);
    add_whole_input(&call, "bias",
                    vector_view(NULL, packed_layer_bias_dtype(&layer), layer.layout.dims.n));
    return call;
}

START_TEST(every_word_meets_every_format) {
    const char *const words[] = {"int8/32", "uint8/row", "e4m3/tensor", "e4m3/100", "uint8/6",
                                 "mxfp8",   "mxfp4",     "nvfp4",       "q8_1",     "q8_k"};
    const int64_t heights[] = {1, 12, 70};
    open_cuda();
    FOR_EACH_GROUPWISE(format) {
        for (size_t i = 0; i < LENGTH(words); i++) {
            const layer_case c = {DTYPES[rng_below(&generator, LENGTH(DTYPES))],
                                  heights[rng_below(&generator, LENGTH(heights))], 40, 256,
                                  i % 3 ? 64 : 8};
            assert_matches_reference(quantized_call(format, &c, words[i], 1),
                                     FUSED_PATHS " expand-cublas fp8-wgmma");
        }
    }
}
END_TEST

/* The bias is left out, since it would hide the small sums. */
START_TEST(x_beyond_the_range_of_f16_survives) {
    open_cuda();
    for (int64_t m = 2; m <= 100; m *= 7) {
        const layer_case c = {QC_F16, m, 40, 203, 32};
        qc_call call = quantized_call(format_find("fp8"), &c, "int8/row", 0x1p-27f);
        const qc_tensor *bias = qc_input(&call, "bias");
        memset(bias->data, 0, qc_tensor_bytes(bias));
        assert_matches_reference(call, "gemv-mma wgmma expand-cublas");

        call = quantized_call(format_find("fp8"), &c, "int8/row", 0x1p20f);
        const qc_tensor *scales = qc_input(&call, "scales");
        for (int64_t i = 0; i < qc_tensor_count(scales); i++) {
            tensor_set_float(scales, i, tensor_float(scales, i) * 0x1p-20f);
        }
        assert_matches_reference(call, "gemv-mma wgmma expand-cublas");
    }
}
END_TEST

static bool is_hopper(void) {
    const layer_case c = {QC_F16, 64, 8, 128, 128};
    qc_call call = exact_call(format_find("gptq"), "gemm", c.m, dims_of(&c, NIBBLE_BITS));
    qc_route route;
    ASSERT_OK(qc_run(cuda, &call, &route, &error));
    qc_free_outputs(&call);
    free_inputs(&call);
    return strcmp(route.path, "wgmma") == 0;
}

/* Terms are at most 45, so a block of 128 fits the 14 bits that the tensor cores keep. */
START_TEST(fp8_operands_take_the_8_bit_tensor_cores) {
    const struct {
        layer_case c;
        int64_t block_rows;
        const char *word;
        bool has_bias;
    } cases[] = {
        {{QC_BF16, 1, 384, 1024, 128, "fp8-wgmma"}, 128, "e4m3/128", false},
        {{QC_F16, 16, 130, 2176, 128, "fp8-wgmma"}, 1, "e4m3/row", true},
        {{QC_BF16, 29, 37, 203, 203, "fp8-wgmma"}, 37, "e4m3/tensor", true}, /* x is realigned */
        {{QC_BF16, 70, 260, 1200, 256, "fp8-wgmma"}, 24, "e4m3/384", true},
        {{QC_BF16, 200, 17000, 256, 128, "fp8-wgmma"}, 128, "e4m3/128", false},
        {{QC_BF16, 256, 256, 640, 128, "fp8-wgmma fp8-cublas"}, 128, "e4m3/128", true},
        {{QC_BF16, 71, 144, 384, 384, "fp8-cublas"}, 1, "e4m3/row", true},
        {{QC_BF16, 40, 1, 128, 128, "fp8-wgmma"}, 1, "e4m3/row", false}, /* y is not aligned */
        {{QC_BF16, 64, 1, 256, 256, "fp8-wgmma"}, 1, "e4m3/tensor", false},
        {{QC_F16, 48, 12, 256, 256, "fp8-wgmma"}, 1, "e4m3/row", false},
        {{QC_F16, 48, 8, 256, 256, "fp8-wgmma fp8-cublas"}, 1, "e4m3/row", false},
        {{QC_F16, 71, 144, 384, 384, "fp8-cublas"}, 144, "e4m3/tensor", true},
        {{QC_F16, 71, 144, 384, 384, "fp8-wgmma"}, 1, "e4m3/tensor", false},
        {{QC_BF16, 256, 256, 640, 128, "fp8-cublas"}, 128, "e4m3/128", false},
        {{QC_F16, 515, 384, 896, 128, "fp8-cublas"}, 128, "e4m3/128", false},
        {{QC_BF16, 5, 128, 256, 64, "gemv-mma"}, 128, "e4m3/128", false},
        {{QC_BF16, 5, 128, 256, 128, "gemv-mma"}, 128, "e4m3/64", false}};
    open_cuda();
    if (!is_hopper()) {
        SKIP_TEST("the GPU has no wgmma");
    }
    for (size_t i = 0; i < LENGTH(cases); i++) {
        const layer_case *c = &cases[i].c;
        layer_dims dims = dims_of(c, BYTE_BITS);
        dims.block_rows = cases[i].block_rows;
        packed_layer layer = exact_layer(format_find("fp8"), dims);
        qc_call call = call_with_layer(&layer, "gemm_quantized");
        qc_set_text(&call, "dtype", qc_dtype_name(c->dtype));
        add_quantized_x(&call, cases[i].word, c->m, c->k, 1);
        if (cases[i].has_bias) {
            add_whole_input(&call, "bias", vector_view(NULL, c->dtype, c->n));
        }
        /* Before version 12.9, cuBLAS takes only one scale for each operand. */
        const bool may_be_old = dlopen("libcublasLt.so.12", RTLD_LAZY | RTLD_NOLOAD) != NULL;
        const bool may_differ = may_be_old && strcmp(c->paths, "fp8-cublas") == 0;
        assert_matches_blas(call, may_differ ? "fp8-cublas fp8-wgmma" : c->paths);
    }
}
END_TEST

static qc_tensor stacked_view(qc_tensor part, int64_t experts) {
    qc_tensor all = {.dtype = part.dtype, .rank = part.rank + 1, .shape = {experts}};
    memcpy(all.shape + 1, part.shape, (size_t)part.rank * sizeof *part.shape);
    return all;
}

/* The call has weights and a bias. `dims` becomes that of one expert. */
static qc_call stack_call(const weight_format *format, layer_dims *dims, int64_t experts) {
    packed_layer stack = {0};
    for (int64_t expert = 0; expert < experts; expert++) {
        packed_layer layer = exact_layer(format, *dims);
        stack.format = format;
        stack.layout = layer.layout;
        for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
            if (!tensor_present(&layer.tensors[i])) {
                continue;
            }
            if (expert == 0) {
                stack.tensors[i] = stacked_view(layer.tensors[i], experts);
                ASSERT_OK(qc_tensor_allocate(&stack.tensors[i], &error));
            }
            memcpy(expert_part(&stack.tensors[i], expert).data, layer.tensors[i].data,
                   qc_tensor_bytes(&layer.tensors[i]));
            qc_tensor_free(&layer.tensors[i]);
        }
    }
    *dims = stack.layout.dims;
    qc_call call = call_with_layer(&stack, EXPERTS_OP);
    add_whole_input(&call, "bias",
                    matrix_view(NULL, packed_layer_bias_dtype(&stack), experts, dims->n));
    return call;
}

/* Each expert has up to `most` rows, and every third has none. */
static void route_by_counts(qc_call *call, const layer_dims *dims, int64_t experts, int64_t most,
                            routing_kind routing) {
    const int64_t alignment = routing == ROUTING_COUNTS ? rng_between(&generator, 1, 4) : 1;
    int32_t *counts = add_input(call, "expert_counts", vector_view(NULL, QC_I32, experts)).data;
    int64_t rows = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        counts[expert] = expert % 3 ? (int32_t)rng_between(&generator, 1, most) : 0;
        rows += round_up(counts[expert], alignment);
    }
    qc_set_int(call, "expert_alignment", alignment);
    qc_tensor x = matrix_view(NULL, dims->dtype, routing == ROUTING_MASKED ? most : rows, dims->k);
    add_whole_input(call, "x", routing == ROUTING_MASKED ? stacked_view(x, experts) : x);
}

static void route_top_k(qc_call *call, const layer_dims *dims, int64_t experts, int64_t m) {
    const int64_t slots = 3;
    int32_t *ids = add_input(call, "expert_ids", matrix_view(NULL, QC_I32, m, slots)).data;
    for (int64_t row = 0; row < m; row++) {
        const int64_t last = slots + rng_below(&generator, experts);
        for (int64_t slot = 0; slot < slots; slot++) {
            bool is_unrouted = slot > 0 && rng_below(&generator, 4) == 0;
            ids[row * slots + slot] = is_unrouted ? NO_EXPERT : (int32_t)((last - slot) % experts);
        }
    }
    qc_set_bool(call, "unrouted_slots", true);
    add_whole_input(call, "expert_weights", matrix_view(NULL, QC_F32, m, slots));
    add_whole_input(call, "x", matrix_view(NULL, dims->dtype, m, dims->k));
}

static qc_call experts_call(const weight_format *format, const layer_case *c, int64_t experts,
                            routing_kind routing) {
    layer_dims dims = dims_of(c, usual_width(format));
    dims.has_zeros = rng_bool(&generator);
    dims.has_group_index = rng_bool(&generator);
    qc_call call = stack_call(format, &dims, experts);
    qc_set_text(&call, "experts", routing_names[routing]);
    if (routing == ROUTING_TOP_K) {
        route_top_k(&call, &dims, experts, c->m);
    } else {
        route_by_counts(&call, &dims, experts, c->m, routing);
    }
    return call;
}

START_TEST(every_routing_meets_every_format) {
    const layer_case cases[] = {{QC_F16, 1, 136, 256, 128},
                                {QC_BF16, 35, 40, 288, 32},
                                {QC_F32, 9, 24, 120, 24},
                                {QC_F16, 11, 9, 35, 5}};
    open_cuda();
    FOR_EACH_GROUPWISE(format) {
        for (size_t i = 0; i < LENGTH(cases); i++) {
            for (int routing = 0; routing < ROUTING_KINDS; routing++) {
                assert_matches_reference(experts_call(format, &cases[i], 5, (routing_kind)routing),
                                         FUSED_PATHS);
            }
        }
    }
}
END_TEST

/* Experts get several tiles each, and there are too many for the blocks to find their own. */
START_TEST(long_and_many_experts_are_right) {
    const char *const names[] = {"gptq", "mxfp4", "nvfp4", "q4_k"};
    const layer_case long_experts = {QC_BF16, 400, 260, 512, 128}, many = {QC_F16, 9, 8, 256, 128};
    open_cuda();
    for (size_t i = 0; i < LENGTH(names) * ROUTING_KINDS; i++) {
        const weight_format *format = format_find(names[i / ROUTING_KINDS]);
        const routing_kind routing = (routing_kind)(i % ROUTING_KINDS);
        assert_matches_blas(experts_call(format, &long_experts, 5, routing), FUSED_PATHS);
        assert_matches_blas(experts_call(format, &many, 256 + i % 2, routing), FUSED_PATHS);
    }
}
END_TEST

/* One warp lists the experts' tiles, and one block sorts the slots. */
START_TEST(many_experts_and_slots_are_routed) {
    open_cuda();
    for (int routing = 0; routing < ROUTING_KINDS; routing++) {
        const layer_case c = {QC_BF16, routing == ROUTING_TOP_K ? 700 : 20, 8, 64, 32};
        assert_matches_reference(experts_call(format_find("gptq"), &c, 70, (routing_kind)routing),
                                 "gemv-mma wgmma");
    }
}
END_TEST

static uint8_t spoiled_byte;

/* The host has checked the routing by now, as it has when a graph is replayed with another. */
static qc_status run_with_spoiled_routing(const qc_call *call, qc_error *failure) {
    const qc_kernel *kernel = call->context;
    const qc_tensor *table =
        qc_input(call, routing_of(call) == ROUTING_TOP_K ? "expert_ids" : "expert_counts");
    TRY(call->device->fill(call->device, table->data, spoiled_byte, qc_tensor_bytes(table),
                           call->stream, failure));
    return kernel->run(call, failure);
}

/* The bytes make numbers that are too large and too small, and ids that repeat. */
START_TEST(a_bad_routing_is_refused_on_the_device) {
    const uint8_t bytes[] = {0x7f, 0x80, 0};
    const layer_case c = {QC_F16, 4, 8, 64, 32};
    open_cuda();
    for (int routing = 0; routing < ROUTING_KINDS; routing++) {
        for (size_t i = 0; i < LENGTH(bytes); i++) {
            qc_call call = experts_call(format_find("mxfp4"), &c, 5, (routing_kind)routing);
            ASSERT_OK(qc_plan(&call, &error));
            const qc_kernel *found = qc_kernel_find(cuda, &call);
            qc_kernel kernel = *found;
            kernel.run = run_with_spoiled_routing;
            kernel.context = (void *)found;
            spoiled_byte = bytes[i];
            ASSERT_STATUS(qc_run_kernel(cuda, &kernel, require_gpu(), &call, NULL, &error),
                          bytes[i] || routing == ROUTING_TOP_K ? QC_ERROR_VALUE : QC_OK);
            qc_free_outputs(&call);
            free_inputs(&call);
        }
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(every_word_meets_every_format, x_beyond_the_range_of_f16_survives,
                     fp8_operands_take_the_8_bit_tensor_cores, every_routing_meets_every_format,
                     long_and_many_experts_are_right, many_experts_and_slots_are_routed,
                     a_bad_routing_is_refused_on_the_device);
}
