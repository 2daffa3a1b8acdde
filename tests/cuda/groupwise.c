/* Each path of the CUDA products of affine formats against the reference, on inputs where nothing
 * rounds. */
#include "base/status.h"
#include "base/tensor.h"
#include "tests/cuda/exact.h"

/* Defines `format` for the statement that follows. */
#define FOR_EACH_AFFINE(format)                                                                    \
    FOR_EACH_GROUPWISE(format)                                                                     \
    if (is_plainly_affine(format))

/* The product that takes every type of x, and a bias. */
static const char *usual_product(const weight_format *format) {
    return format_fullest_product(format)->op;
}

static bool can_choose(presence rule) {
    return rule == STORED_IF_NEEDED || rule == USUALLY_STORED;
}

/* At every width, with and without each tensor that the format may leave out. */
static void check_case(const weight_format *format, const layer_case *c) {
    for (int32_t bits = 1; bits <= BYTE_BITS; bits++) {
        if (!(format->widths & QC_BIT(bits))) {
            continue;
        }
        for (int zeros = 0; zeros <= can_choose(format->zeros); zeros++) {
            for (int index = 0; index <= can_choose(format->group_index); index++) {
                layer_dims dims = dims_of(c, bits);
                dims.has_zeros = zeros;
                dims.has_group_index = index;
                assert_matches_reference(exact_call(format, usual_product(format), c->m, dims),
                                         c->paths);
            }
        }
    }
}

START_TEST(each_kind_of_layer_takes_its_path) {
    const layer_case cases[] = {
        {QC_F16, 1, 136, 1152, 128, "gemv-mma"},
        {QC_BF16, 13, 160, 640, 128, "wgmma gemv-mma"},
        {QC_F32, 3, 48, 336, 48, "gemv-f32"}, /* its groups are padded */
        {QC_BF16, 40, 264, 1216, 64, "wgmma gemv-mma"},
        {QC_F16, 300, 136, 256, 32, "wgmma expand-cublas"},
        {QC_F16, 16, 8, 8192, 128, "wgmma gemv-mma"},       /* refills its ring */
        {QC_F16, 300, 36, 100, 100, "wgmma expand-cublas"}, /* x's rows are not aligned */
        {QC_F16, 5, 40, 200, 8, "general"},
        {QC_BF16, 11, 37, 35, 5, "general"},
        {QC_F32, 70, 40, 200, 8, "expand-cublas"}};
    open_cuda();
    FOR_EACH_AFFINE(format) {
        for (size_t i = 0; i < LENGTH(cases); i++) {
            check_case(format, &cases[i]);
        }
    }
}
END_TEST

/* On 132 multiprocessors, the first layer splits K among blocks and the second between two ways.
 * The third has several waves of tiles, and the last panels of some heights get a launch of their
 * own. */
START_TEST(tiles_of_every_height_are_right) {
    const int64_t heights[] = {16,  31,  48,  63,  96,  103, 111, 128,
                               136, 143, 160, 175, 192, 257, 385};
    const int64_t sizes[][2] = {{136, 2048}, {16496, 1152}, {14336, 4096}};
    open_cuda();
    FOR_EACH_AFFINE(format) {
        for (size_t i = 0; format->widths & QC_BIT(4) && i < LENGTH(heights) * LENGTH(sizes); i++) {
            const int64_t m = heights[i / LENGTH(sizes)], *size = sizes[i % LENGTH(sizes)];
            const layer_case c = {i % 2 ? QC_BF16 : QC_F16, m, size[0], size[1], 128};
            /* The wide layers take long to make, so only some cases get them. */
            const bool is_chosen = format == format_find("gptq") || rng_below(&generator, 8) == 0;
            if (size == sizes[0] || (is_chosen && (size == sizes[1] || m > 256))) {
                assert_matches_blas(exact_call(format, usual_product(format), m, dims_of(&c, 4)),
                                    "wgmma gemv-mma expand-cublas");
            }
        }
    }
}
END_TEST

START_TEST(groups_may_be_short_or_cross_rows) {
    const layer_case short_groups[] = {{QC_BF16, 13, 160, 576, 128, "wgmma gemv-mma"},
                                       {QC_BF16, 40, 264, 1160, 64, "wgmma gemv-mma"}};
    const layer_case crossing_groups[] = {{QC_BF16, 2, 66, 576, 128, "gemv-mma"},
                                          {QC_F32, 2, 66, 576, 128, "gemv-f32"},
                                          {QC_F16, 2, 64, 37, 64, "general"}};
    open_cuda();
    FOR_EACH_AFFINE(format) {
        for (size_t i = 0; format->grouping == RAGGED_GROUPS && i < LENGTH(short_groups); i++) {
            check_case(format, &short_groups[i]);
        }
        for (size_t i = 0; format->grouping == FLAT_GROUPS && i < LENGTH(crossing_groups); i++) {
            check_case(format, &crossing_groups[i]);
        }
    }
}
END_TEST

static size_t largest_allocation;

static qc_status allocate_and_record(const qc_device *self, size_t bytes, void **memory,
                                     qc_error *failure) {
    const qc_device *gpu = self->context;
    largest_allocation = bytes > largest_allocation ? bytes : largest_allocation;
    return gpu->allocate(gpu, bytes, memory, failure);
}

/* The fastest kernels read 16-bit scales and 4-bit zero points. Wider ones would still give right
 * answers, but they would show in the size of the prepared layer, the call's largest allocation. */
START_TEST(narrow_scales_and_whole_zeros_stay_narrow) {
    const layer_case c = {QC_F16, 1, 1024, 1024, 32, NULL};
    const int64_t groups = c.n * c.k / c.group_size;
    const int64_t codes = c.n * c.k / 2, scales = groups * 2, zeros = groups / 2, bias = c.n * 4;
    open_cuda();
    qc_device device = *require_gpu();
    device.context = (void *)require_gpu();
    device.allocate = allocate_and_record;
    FOR_EACH_AFFINE(format) {
        layer_dims dims = dims_of(&c, 4);
        dims.has_zeros = true;
        packed_layer layer;
        if (format_lay_out(format, &dims, &layer, NULL) != QC_OK ||
            layer.layout.dims.scale_dtype != c.dtype ||
            layer.layout.fields[ROLE_ZERO].kind != FIELD_INTEGER) {
            continue;
        }
        qc_call call = exact_call(format, usual_product(format), c.m, dims);
        largest_allocation = 0;
        ASSERT_OK(qc_plan(&call, &error));
        ASSERT_OK(qc_run_kernel(cuda, qc_kernel_find(cuda, &call), &device, &call, NULL, &error));
        ck_assert_int_eq(largest_allocation, codes + scales + zeros + bias);
        qc_free_outputs(&call);
        free_inputs(&call);
    }
    ck_assert_uint_gt(largest_allocation, 0);
}
END_TEST

/* Every weight is steps * scale, and each row of x has one value that is not 0. */
typedef struct uniform_case {
    qc_dtype scale_dtype;
    int steps;
    float scale, x;
} uniform_case;

enum {
    UNIFORM_N = 128,
    UNIFORM_K = 256,
    UNIFORM_ZERO = 8
};

/* Makes a call with f16 x. False if the format has no such layer, or its weights are not f32. */
static bool uniform_call(const weight_format *format, const uniform_case *c, int64_t m,
                         int64_t group_size, qc_call *call) {
    const layer_dims dims = {.n = UNIFORM_N,
                             .k = UNIFORM_K,
                             .group_size = group_size,
                             .bits = 4,
                             .dtype = QC_F16,
                             .scale_dtype = c->scale_dtype};
    packed_layer layer;
    if ((format_products_fix_scale_dtype(format) && c->scale_dtype != format->usual_scale_dtype) ||
        format_lay_out(format, &dims, &layer, NULL) != QC_OK ||
        layer.layout.weight_dtype != QC_F32) {
        return false;
    }
    layer = random_layer(format, dims, &generator);
    planes p;
    ASSERT_OK(planes_create(&layer, &p, &error));
    memset(p.codes, UNIFORM_ZERO + c->steps, (size_t)UNIFORM_N * UNIFORM_K);
    for (int64_t i = 0; i < UNIFORM_N * (UNIFORM_K / group_size); i++) {
        p.values[ROLE_ZERO][i] = UNIFORM_ZERO;
        p.values[ROLE_SCALE][i] = c->scale;
    }
    ASSERT_OK(planes_write(&p, &layer, false, &error));
    planes_free(&p);
    *call = call_with_layer(&layer, usual_product(format));
    qc_tensor x = add_input(call, "x", matrix_view(NULL, QC_F16, m, UNIFORM_K));
    for (int64_t row = 0; row < m; row++) {
        tensor_set_float(&x, row * UNIFORM_K + row % UNIFORM_K, c->x);
    }
    return true;
}

START_TEST(weights_beyond_the_range_of_f16_survive_on_every_path) {
    const uniform_case cases[] = {{QC_F32, -8, 10000, 0x1p-10f},
                                  {QC_F16, -8, 10000, 0x1p-10f},
                                  {QC_F32, 1, 0x1p-30f, 0x1p15f}};
    open_cuda();
    int checked = 0;
    FOR_EACH_AFFINE(format) {
        for (size_t i = 0; i < LENGTH(cases); i++) {
            for (int64_t m = 1; m <= 1000; m *= 10) {
                for (int64_t group_size = 8; group_size <= 128; group_size *= 16) {
                    qc_call call;
                    if (uniform_call(format, &cases[i], m, group_size, &call)) {
                        assert_matches_reference(call, "gemv-mma wgmma general expand-cublas");
                        checked++;
                    }
                }
            }
        }
    }
    ck_assert_int_gt(checked, 0);
}
END_TEST

START_TEST(a_bias_brings_an_overflowing_sum_back) {
    const uniform_case c = {QC_F32, 7, 1000, 10};
    open_cuda();
    int checked = 0;
    FOR_EACH_AFFINE(format) {
        for (int64_t group_size = 8; group_size <= 128; group_size *= 16) {
            qc_call call;
            if (!uniform_call(format, &c, 300, group_size, &call)) {
                continue;
            }
            qc_tensor bias = add_input(&call, "bias", vector_view(NULL, QC_F32, UNIFORM_N));
            for (int64_t i = 0; i < UNIFORM_N; i++) {
                tensor_set_float(&bias, i, (float)(-10000 - 32 * i));
            }
            assert_matches_reference(call, "wgmma expand-cublas");
            checked++;
        }
    }
    ck_assert_int_gt(checked, 0);
}
END_TEST

/* Ones in the last `count` columns of each row, and zeros before them. */
static void add_tail(qc_call *call, const char *name, qc_tensor shape, int64_t count) {
    qc_tensor tensor = add_input(call, name, shape);
    const int64_t k = tensor.shape[1];
    for (int64_t end = k; end <= qc_tensor_count(&tensor); end += k) {
        for (int64_t i = end - count; i < end; i++) {
            tensor_set_float(&tensor, i, 1);
        }
    }
}

/* cuBLAS splits a long K when there are few outputs, and only some lengths then lose their end. */
START_TEST(the_last_terms_of_a_long_sum_are_kept) {
    const int64_t tail = 8, step = 64, n = 8;
    open_cuda();
    for (int64_t whole = 8192; whole <= 20480; whole += step) {
        for (int64_t k = whole; k <= whole + tail; k += tail) {
            for (int64_t m = 1; m <= 32; m *= 32) {
                qc_call call = {.format = "dense", .op = "gemm"};
                add_tail(&call, "x", matrix_view(NULL, QC_BF16, m, k), tail);
                add_tail(&call, "weight", matrix_view(NULL, QC_BF16, n, k), tail);
                assert_matches_reference(call, "cublas");
            }
        }
    }
}
END_TEST

/* On Hopper, cuBLAS 13 has no kernel for this that leaves K whole. */
START_TEST(one_long_column_with_a_bias_is_multiplied) {
    const int64_t m = 64, k = 11016, tail = 100;
    open_cuda();
    qc_call call = {.format = "dense", .op = "gemm"};
    add_tail(&call, "x", matrix_view(NULL, QC_F16, m, k), tail);
    add_tail(&call, "weight", matrix_view(NULL, QC_F16, 1, k), k);
    qc_tensor bias = add_input(&call, "bias", vector_view(NULL, QC_F16, 1));
    tensor_set_float(&bias, 0, 3);
    assert_matches_reference(call, "cublas");
}
END_TEST

static qc_call exllama_call(int64_t m, int64_t temp_state_rows, bool fused_remap) {
    const layer_dims dims = {
        .n = 72, .k = 256, .group_size = 64, .bits = 4, .dtype = QC_F16, .has_group_index = true};
    qc_call call = exact_call(format_find("gptq"), "exllama", m, dims);
    qc_set_bool(&call, "matmul_fused_remap", fused_remap);
    add_input(&call, "temp_dq", matrix_view(NULL, QC_F16, dims.k, dims.n));
    if (temp_state_rows) {
        add_input(&call, "temp_state", matrix_view(NULL, QC_F16, temp_state_rows, dims.k));
    }
    return call;
}

START_TEST(exllama_changes_path_at_its_threshold) {
    open_cuda();
    assert_matches_reference(exllama_call(7, 7, false), "gemv-mma");
    assert_matches_reference(exllama_call(8, 8, false), "expand-cublas");
}
END_TEST

START_TEST(only_a_fused_remap_needs_no_temp_state) {
    open_cuda();
    assert_matches_reference(exllama_call(7, 0, true), "gemv-mma");
    qc_call refused[] = {exllama_call(7, 0, false), exllama_call(7, 6, false),
                         exllama_call(8, 0, true)};
    for (size_t i = 0; i < LENGTH(refused); i++) {
        ASSERT_STATUS(qc_run(cuda, &refused[i], NULL, &error), QC_ERROR_STATE);
        ASSERT_CONTAINS(error.message, "temp_state");
        free_inputs(&refused[i]);
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(each_kind_of_layer_takes_its_path, tiles_of_every_height_are_right,
                     groups_may_be_short_or_cross_rows, narrow_scales_and_whole_zeros_stay_narrow,
                     weights_beyond_the_range_of_f16_survive_on_every_path,
                     a_bias_brings_an_overflowing_sum_back, the_last_terms_of_a_long_sum_are_kept,
                     one_long_column_with_a_bias_is_multiplied,
                     exllama_changes_path_at_its_threshold, only_a_fused_remap_needs_no_temp_state);
}
