/* Every codec and OrbitQuant kernel against the reference, on each side of its dispatch edges. */
#include "base/status.h"
#include "base/tensor.h"
#include "tests/cuda/calls.h"
#include "tests/cuda/gpu.h"
#include "tests/cuda/layers.h"

#include <inttypes.h>

#define PICK(random, ...)                                                                          \
    (((const int64_t[]){__VA_ARGS__})[rng_below(random, LENGTH(((int64_t[]){__VA_ARGS__})))])

enum {
    ROUNDS = 60,
    POISON = 0xa5
};

static qc_status allocate_poisoned(const qc_device *self, size_t bytes, void **memory,
                                   qc_error *error) {
    const qc_device *gpu = self->context;
    TRY(gpu->allocate(gpu, bytes, memory, error));
    return gpu->fill(gpu, *memory, POISON, bytes, NULL, error);
}

/* Runs the kernel in its context once more, with no optional output but the codes: a kernel may
 * then take a shorter way. */
static qc_status run_with_codes_alone(const qc_call *call, qc_error *error) {
    const qc_kernel *kernel = call->context;
    const qc_tensor *codes = qc_output(call, "codes");
    qc_call fewer = *call;
    qc_set_output_data(&fewer, "dequantized", NULL);
    TRY(kernel->run(call, error));
    TRY(call->device->fill(call->device, codes->data, POISON, qc_tensor_bytes(codes), call->stream,
                           error));
    return kernel->run(&fewer, error);
}

static qc_status run_on_gpu(qc_call *call, bool option, qc_error *error) {
    qc_device device = *require_gpu();
    device.context = (void *)require_gpu();
    device.allocate = allocate_poisoned;
    const qc_backend *cuda = NULL;
    TRY(qc_backend_open("cuda", &cuda, error));
    TRY(qc_plan(call, error));
    const qc_kernel *found = qc_kernel_find(cuda, call);
    qc_kernel kernel = *found;
    if (option && strcmp(call->op, "quantize_activation") == 0) {
        kernel.run = run_with_codes_alone;
        kernel.context = (void *)found;
    }
    return qc_run_kernel(cuda, &kernel, &device, call, NULL, error);
}

/* Returns whether the format took the data. */
static bool check_call(qc_call call, const sample *wish) {
    qc_error error;
    qc_call expected = call;
    qc_status status = qc_run(qc_reference(), &expected, NULL, &error);
    ck_assert_msg(status == QC_OK || status == QC_ERROR_VALUE, "%s: %s", call.op, error.message);
    ASSERT_STATUS(run_on_gpu(&call, wish->option, &error), status);
    for (int i = 0; status == QC_OK && call.outputs[i].name; i++) {
        const qc_tensor *got = &call.outputs[i].tensor, *wanted = &expected.outputs[i].tensor;
        int64_t count = qc_tensor_count(got), at = 0;
        while (at < count && tensor_elements_match(got, wanted, at)) {
            at++;
        }
        ck_assert_msg(at == count,
                      "%s %s: %s[%" PRId64 "] is %a, not %a (m %" PRId64 ", n %" PRId64
                      ", k %" PRId64 ", group %" PRId64 ", %d bits, %s, option %d, extreme %d)",
                      call.format, call.op, call.outputs[i].name, at, tensor_value(got, at),
                      tensor_value(wanted, at), wish->m, wish->n, wish->k, wish->group_size,
                      wish->bits, qc_dtype_name(wish->dtype), wish->option, wish->extreme);
    }
    qc_free_outputs(&call);
    qc_free_outputs(&expected);
    free_inputs(&call);
    return status == QC_OK;
}

static void matrix_shape(sample *wish) {
    wish->m = PICK(&wish->random, 1, 5);
    wish->n = PICK(&wish->random, 1, 3, 32, 45, 144);
    wish->k = PICK(&wish->random, 1, 6, 32, 100, 256, 530, 1024);
}

static void row_shape(sample *wish) {
    wish->m = wish->n = PICK(&wish->random, 1, 2, 3, 4, 7);
    wish->k = PICK(&wish->random, 1, 7, 24, 96, 576, 1001, 1024, 1032, 2048, 3072, 4096, 8192,
                   12288, 16384, 32768, 32769, 65536);
}

static void product_shape(sample *wish) {
    wish->m = PICK(&wish->random, 1, 3, 16, 17, 33, 65, 129, 260);
    wish->n = PICK(&wish->random, 1, 7, 12, 128, 136, 256);
    wish->k = PICK(&wish->random, 2, 30, 128, 136, 576, 1100);
}

/* Enough tiles that blocks stay for several, of each width, and go round their ring of stages. */
static void large_product_shape(sample *wish) {
    static const int64_t shapes[][3] = {
        {2304, 2048, 8}, {380, 12280, 130}, {1025, 2176, 640}, {4096, 4096, 2}, {500, 3072, 640}};
    const int64_t *shape = shapes[wish->round % LENGTH(shapes)];
    wish->m = shape[0];
    wish->n = shape[1];
    wish->k = shape[2];
    wish->dtype = wish->option ? QC_F16 : QC_BF16;
}

static void check_rounds(const char *format, const char *op, void (*shape)(sample *), int rounds) {
    require_gpu();
    int taken = 0;
    for (int round = 0; round < rounds; round++) {
        sample wish = {
            .round = round, .random = rng_seeded(test_seed(), round), .extreme = round % 2 == 1};
        wish.group_size = PICK(&wish.random, 1, 5, 8, 16, 24, 32, 128, 512, 1024);
        wish.bits = (int)rng_between(&wish.random, 1, 8);
        wish.dtype = (qc_dtype)PICK(&wish.random, QC_F32, QC_F16, QC_BF16);
        wish.option = rng_bool(&wish.random);
        shape(&wish);
        taken += check_call(random_call(format, op, &wish), &wish);
    }
    ck_assert_int_ge(taken, rounds / 2);
}

static void check(const char *format, const char *op, void (*shape)(sample *)) {
    check_rounds(format, op, shape, ROUNDS);
}

START_TEST(quantizers_match) {
    check("sym4", "quantize", matrix_shape);
    check("gptq", "quantize", matrix_shape);
    check("dashq", "quantize", matrix_shape);
    check("orbit", "adaln_quantize", matrix_shape);
}
END_TEST

START_TEST(activation_quantizers_match) {
    check_rounds("dense", "quantize_activations", matrix_shape, 5 * ROUNDS);
    check_rounds("dense", "quantize_activations", row_shape, 2 * ROUNDS);
}
END_TEST

START_TEST(dequantizers_match) {
    FOR_EACH_GROUPWISE(format) {
        check(format->name, "dequantize", matrix_shape);
    }
    check("orbit", "adaln_dequantize", matrix_shape);
}
END_TEST

START_TEST(packers_and_unpackers_match) {
    const char *const formats[] = {"gptq", "dashq", "orbit"};
    for (size_t i = 0; i < LENGTH(formats); i++) {
        check(formats[i], "pack", matrix_shape);
        check(formats[i], "unpack", matrix_shape);
    }
}
END_TEST

START_TEST(layout_changes_match) {
    check("gptq", "make_sequential", matrix_shape);
    check("orbit", "to_gemm_layout", matrix_shape);
    check("orbit", "expand_int8", matrix_shape);
}
END_TEST

START_TEST(rotations_match) {
    check("orbit", "rotate", row_shape);
    check("orbit", "dequantize", row_shape);
}
END_TEST

START_TEST(rotating_quantizers_match) {
    check("orbit", "norm", row_shape);
    check("orbit", "quantize_weight", row_shape);
    check("orbit", "quantize_activation", row_shape);
}
END_TEST

START_TEST(int8_products_match) {
    check("orbit", "gemm_int8", product_shape);
    check("orbit", "linear_int8", product_shape);
    check("orbit", "linear_int8", row_shape);
}
END_TEST

START_TEST(large_int8_products_match) {
    check_rounds("orbit", "linear_int8", large_product_shape, 5);
}
END_TEST

START_TEST(float_products_match_where_nothing_rounds) {
    check("orbit", "gemm_lut", product_shape);
    check("orbit", "gemm_packed", product_shape);
}
END_TEST

/* Row 0 has the norm 1 + 2^-24 exactly, a midpoint. Row 1 has a little more, which no f64 sum
 * keeps. Both are scaled, and spread over a row wide enough for several warps. */
START_TEST(norms_next_to_a_tie_round_once) {
    require_gpu();
    const char *const ops[] = {"norm", "quantize_activation"};
    for (int round = 0; round < 12; round++) {
        sample wish = {.m = 2, .k = round % 3 ? 3072 : 40000, .bits = 4, .dtype = QC_F32};
        qc_call call = random_call("orbit", ops[round % 2], &wish);
        float *x = qc_input(&call, "x")->data;
        ck_assert_ptr_nonnull(x);
        memset(x, 0, qc_tensor_bytes(qc_input(&call, "x")));
        const int exponents[] = {0, -12, -12, -24, -60};
        for (int64_t i = 0; i < 9; i++) {
            x[(i >= 4) * wish.k + i * 300] =
                ldexpf(1, exponents[i < 4 ? i : i - 4] + 15 * round - 80);
        }
        ck_assert(check_call(call, &wish));
    }
}
END_TEST

/* The values that a quantizer codes in its first row of f32 data, by the reference's own steps. */
static qc_tensor coded_values(const qc_call *call, bool divides_last) {
    qc_error error;
    qc_tensor row;
    const qc_tensor *rows = qc_input(call, divides_last ? "weight" : "x");
    ASSERT_OK(qc_tensor_convert(rows, QC_F32, &row, &error));
    qc_call norm = {.format = "orbit", .op = "norm"}, rotate = {.format = "orbit", .op = "rotate"};
    qc_set_input(&norm, "x", row);
    ASSERT_OK(qc_run(qc_reference(), &norm, NULL, &error));
    qc_set_input(&rotate, "x", row);
    qc_set_input(&rotate, "perm", *qc_input(call, "perm"));
    qc_set_input(&rotate, "signs", *qc_input(call, "signs"));
    const float divisor = tensor_float(qc_output(&norm, "norms"), 0); /* eps is lost in it */
    for (int64_t i = 0; !divides_last && i < row.shape[1]; i++) {
        ((float *)row.data)[i] /= divisor;
    }
    ASSERT_OK(qc_run(qc_reference(), &rotate, NULL, &error));
    for (int64_t i = 0; i < row.shape[1]; i++) {
        ((float *)row.data)[i] =
            tensor_float(qc_output(&rotate, "y"), i) / (divides_last ? divisor : 1);
    }
    qc_free_outputs(&norm);
    qc_free_outputs(&rotate);
    return row;
}

/* Each boundary of a real codebook moves onto the nearest value, or just below it. */
START_TEST(values_on_a_boundary_get_the_lower_code) {
    require_gpu();
    for (int round = 0; round < 48; round++) {
        qc_error error;
        const bool weights = round % 2, below = round / 2 % 2;
        sample wish = {.m = 1, .n = 1, .dtype = QC_F32, .random = rng_seeded(test_seed(), round)};
        wish.k = PICK(&wish.random, 1536, 2048, 4096, 8192);
        wish.bits = 2 + round % 3;
        qc_call call =
            random_call("orbit", weights ? "quantize_weight" : "quantize_activation", &wish);
        qc_call codebook = {.format = "orbit", .op = "codebook"};
        qc_set_int(&codebook, "dim", wish.k);
        qc_set_int(&codebook, "bits", wish.bits);
        ASSERT_OK(qc_run(qc_reference(), &codebook, NULL, &error));
        qc_tensor values = coded_values(&call, weights);
        for (int j = 0; j < (1 << wish.bits) - 1; j++) {
            float wanted = tensor_float(qc_output(&codebook, "boundaries"), j), nearest = INFINITY;
            for (int64_t i = 0; i < wish.k; i++) {
                float value = tensor_float(&values, i);
                nearest = fabsf(value - wanted) < fabsf(nearest - wanted) ? value : nearest;
            }
            tensor_set_float(qc_input(&call, "boundaries"), j,
                             below ? nextafterf(nearest, -INFINITY) : nearest);
        }
        qc_tensor_free(&values);
        qc_free_outputs(&codebook);
        ck_assert(check_call(call, &wish));
    }
}
END_TEST

START_TEST(uneven_groups_cannot_be_made_sequential) {
    require_gpu();
    for (int64_t group_size = 1; group_size <= 256; group_size *= 4) {
        sample wish = {.m = 1, .n = 8, .k = 2048, .bits = 4, .group_size = group_size};
        qc_call call = random_call("gptq", "make_sequential", &wish);
        int32_t *g_idx = qc_input(&call, "g_idx")->data;
        ck_assert_ptr_nonnull(g_idx);
        g_idx[7] ^= 1;
        ck_assert(!check_call(call, &wish));
    }
}
END_TEST

START_TEST(bad_data_is_refused) {
    require_gpu();
    const char *const ops[][2] = {{"sym4", "quantize"},        {"gptq", "quantize"},
                                  {"dashq", "quantize"},       {"gptq", "pack"},
                                  {"dashq", "pack"},           {"orbit", "pack"},
                                  {"orbit", "norm"},           {"orbit", "quantize_weight"},
                                  {"orbit", "adaln_quantize"}, {"dense", "quantize_activations"}};
    for (size_t round = 0; round < 4 * LENGTH(ops); round++) {
        sample wish = {.m = 8, .n = 8, .k = 192, .bits = 4, .dtype = QC_BF16};
        wish.group_size = round % 2 ? 24 : 64;
        qc_call call = random_call(ops[round / 4][0], ops[round / 4][1], &wish);
        qc_tensor *data = &call.inputs[0].tensor;
        for (int i = 0; data->dtype != QC_U8 && data->dtype != QC_BF16; i++) {
            data = &call.inputs[i].tensor;
        }
        int64_t last = qc_tensor_count(data) - 1;
        if (data->dtype == QC_U8) {
            ((uint8_t *)data->data)[last] = 16;
        } else {
            tensor_set_float(data, last, round % 4 < 2 ? NAN : -INFINITY);
        }
        ck_assert(!check_call(call, &wish));
    }
}
END_TEST

int main(void) {
    return RUN_TESTS(quantizers_match, activation_quantizers_match, dequantizers_match,
                     packers_and_unpackers_match, layout_changes_match, rotations_match,
                     rotating_quantizers_match, int8_products_match, large_int8_products_match,
                     float_products_match_where_nothing_rounds, norms_next_to_a_tie_round_once,
                     values_on_a_boundary_get_the_lower_code,
                     uneven_groups_cannot_be_made_sequential, bad_data_is_refused);
}
