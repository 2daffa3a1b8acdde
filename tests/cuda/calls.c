#include "tests/cuda/calls.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/activations.h"
#include "tests/cuda/layers.h"

#include <stdlib.h>

/* A negative row count makes a vector. */
static qc_tensor add(qc_call *call, const char *name, qc_dtype dtype, int64_t rows,
                     int64_t columns) {
    qc_tensor tensor =
        rows < 0 ? vector_view(NULL, dtype, columns) : matrix_view(NULL, dtype, rows, columns);
    if (qc_tensor_allocate(&tensor, NULL) != QC_OK) {
        abort();
    }
    qc_set_input(call, name, tensor);
    return tensor;
}

static void fill_bytes(qc_tensor tensor, int bits, sample *wish) {
    size_t bytes = qc_tensor_bytes(&tensor);
    for (size_t i = 0; i < bytes; i++) {
        ((uint8_t *)tensor.data)[i] = (uint8_t)(rng_next(&wish->random) >> (64 - bits));
    }
}

static void fill_integers(qc_tensor tensor, int reach, sample *wish) {
    int64_t count = qc_tensor_count(&tensor);
    for (int64_t i = 0; i < count; i++) {
        tensor_set_float(&tensor, i, (float)rng_between(&wish->random, -reach, reach));
    }
}

/* The kinds of rows. An extreme row of any later kind is Gaussian, at a random magnitude. */
enum {
    GAUSSIAN = -1,
    HALVES, /* of whole numbers */
    ZEROS,
    SOME_TINY, /* Gaussian, with scattered values below the normal range */
    EXTREME_KINDS = 5
};

static void fill_floats(qc_tensor tensor, sample *wish) {
    int64_t count = qc_tensor_count(&tensor), width = tensor.shape[tensor.rank - 1];
    int lowest = min_exponent(tensor.dtype), highest = tensor.dtype == QC_F16 ? 10 : 100;
    for (int64_t first = 0; first < count; first += width) {
        int64_t kind = wish->extreme ? rng_below(&wish->random, EXTREME_KINDS) : GAUSSIAN;
        int exponent = kind > SOME_TINY ? (int)rng_between(&wish->random, lowest, highest) : 0;
        for (int64_t i = first; i < first + width; i++) {
            float value = -0.0f;
            if (kind == HALVES) {
                value = (float)rng_between(&wish->random, -14, 14) / 2;
            } else if (kind != ZEROS) {
                value = rng_gaussian(&wish->random);
            }
            bool tiny = kind == SOME_TINY && rng_bool(&wish->random);
            tensor_set_float(&tensor, i, ldexpf(value, tiny ? lowest - 3 : exponent));
        }
    }
}

static int32_t *shuffled(qc_call *call, const char *name, sample *wish) {
    int32_t *order = add(call, name, QC_I32, -1, wish->k).data;
    for (int32_t i = 0; i < wish->k; i++) {
        int64_t other = rng_below(&wish->random, i + 1);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
    return order;
}

static bool is(const qc_call *call, const char *op) {
    return strcmp(call->op, op) == 0;
}

static void add_weight(qc_call *call, sample *wish) {
    fill_floats(add(call, "weight", wish->dtype, wish->n, wish->k), wish);
}

static qc_call groupwise_dequantize_call(const weight_format *format, sample *wish) {
    static const qc_dtype stored_dtypes[] = {QC_F32, QC_F16, QC_BF16};
    while (!(format->widths & QC_BIT(wish->bits))) {
        wish->bits = wish->bits % BYTE_BITS + 1;
    }
    layer_dims dims = {.n = wish->n,
                       .k = wish->k,
                       .group_size = wish->group_size,
                       .block_rows = rng_between(&wish->random, 1, wish->n),
                       .bits = wish->bits,
                       .dtype = wish->dtype,
                       .has_zeros = rng_bool(&wish->random),
                       .has_group_index = wish->option};
    dims.scale_dtype = stored_dtypes[rng_below(&wish->random, LENGTH(stored_dtypes))];
    do {
        dims.variant = (int32_t)rng_below(&wish->random, MAX_FORMAT_VARIANTS);
    } while (dims.variant && !format->variants[dims.variant].name);
    packed_layer layer = random_layer(format, dims, &wish->random);
    for (int i = 0; i < MAX_LAYER_TENSORS; i++) {
        if (is_float_dtype(layer.tensors[i].dtype)) {
            fill_floats(layer.tensors[i], wish);
        }
    }
    wish->n = layer.layout.dims.n;
    wish->k = layer.layout.dims.k;
    return call_with_layer(&layer, "dequantize");
}

static void sym4_call(qc_call *call, sample *wish) {
    wish->k = round_up(wish->k, wish->group_size * (wish->group_size % 8 ? 8 : 1));
    qc_set_int(call, "group_size", wish->group_size);
    qc_set_text(call, "scale_rule", wish->option ? "reciprocal" : "divide");
    add_weight(call, wish);
}

static void add_gptq_codes(qc_call *call, sample *wish, int64_t groups, int least_zero) {
    fill_bytes(add(call, "q", QC_U8, wish->n, wish->k), wish->bits, wish);
    int32_t *zeros = add(call, "zeros", QC_I32, groups, wish->n).data;
    for (int64_t i = 0; i < groups * wish->n; i++) {
        zeros[i] = least_zero + (int32_t)rng_below(&wish->random, 1 << wish->bits);
    }
}

static void gptq_call(qc_call *call, sample *wish) {
    static const char *const rules[] = {"v1_add", "v1_wrap", "v1_word", "v2"};
    wish->bits = wish->bits > 4 ? 8 : (int)max_i64(wish->bits, 2);
    qc_set_int(call, "bits", wish->bits);
    if (!is(call, "pack") && !is(call, "unpack")) {
        qc_set_int(call, "group_size", wish->group_size);
    }
    if (is(call, "quantize")) {
        qc_set_bool(call, "sym", wish->option);
        add_weight(call, wish);
        return;
    }
    wish->k = round_up(wish->k, wish->bits == 3 ? 32 : 32 / wish->bits);
    wish->n = round_up(wish->n, wish->bits == 3 ? 32 : 32 / wish->bits);
    int64_t groups = ceil_div(wish->k, wish->group_size), rule = rng_below(&wish->random, 4);
    if (is(call, "make_sequential")) {
        fill_floats(add(call, "x", QC_F16, wish->m, wish->k), wish);
    } else {
        qc_set_text(call, "zero_rule", rules[rule]);
    }
    if (is(call, "pack")) {
        add_gptq_codes(call, wish, groups, rule == 0);
        return;
    }
    fill_bytes(add(call, "qweight", QC_I32, wish->k * wish->bits / 32, wish->n), 8, wish);
    if (is(call, "unpack")) {
        fill_bytes(add(call, "qzeros", QC_I32, groups, wish->n * wish->bits / 32), 8, wish);
        return;
    }
    int32_t *g_idx = shuffled(call, "g_idx", wish);
    for (int64_t i = 0; i < wish->k; i++) {
        g_idx[i] /= (int32_t)wish->group_size;
    }
}

static void dashq_call(qc_call *call, sample *wish) {
    qc_set_int(call, "nbits", wish->bits);
    if (is(call, "quantize")) {
        qc_set_int(call, "group_size", wish->group_size);
        while (wish->n * wish->k % wish->group_size != 0) {
            wish->k++;
        }
        add_weight(call, wish);
        return;
    }
    int64_t count = wish->n * wish->k;
    if (is(call, "pack")) {
        fill_bytes(add(call, "codes", QC_U8, -1, count), wish->bits, wish);
    } else {
        fill_bytes(add(call, "W_q_packed", QC_I32, -1, ceil_div(count, 32 / wish->bits)), 8, wish);
        qc_set_int(call, "numel", count);
    }
}

static void add_rotation(qc_call *call, sample *wish) {
    int64_t widest = wish->k & -wish->k;
    qc_set_int(call, "block", wish->extreme ? max_i64(widest >> wish->m % 4, 1) : 0);
    shuffled(call, "perm", wish);
    int8_t *signs = add(call, "signs", QC_I8, -1, wish->k).data;
    for (int64_t i = 0; i < wish->k; i++) {
        signs[i] = rng_bool(&wish->random) ? 1 : -1;
    }
}

/* Evenly spread over a coordinate's range, or for an extreme sample crowded around zero. */
static void add_boundaries(qc_call *call, sample *wish) {
    int half = (1 << wish->bits) / 2 - 1, power = wish->extreme && wish->n % 2 ? 3 : 1;
    float *boundaries = add(call, "boundaries", QC_F32, -1, 2 * half + 1).data;
    for (int i = -half; i <= half; i++) {
        boundaries[half + i] = (float)(2.4 * pow((double)i / half, power) / sqrt((double)wish->k));
    }
}

static void add_stream(qc_call *call, int64_t count, sample *wish) {
    fill_bytes(add(call, "packed", QC_U8, -1, ceil_div(count * wish->bits, 8)), 8, wish);
}

static void set_shape(qc_call *call, const sample *wish) {
    qc_set_int(call, "n", wish->n);
    qc_set_int(call, "k", wish->k);
}

static void adaln_call(qc_call *call, sample *wish) {
    qc_set_int(call, "group_size", wish->group_size);
    if (is(call, "adaln_quantize")) {
        add_weight(call, wish);
        return;
    }
    wish->bits = 4;
    set_shape(call, wish);
    qc_set_text(call, "dtype", qc_dtype_name(wish->dtype));
    add_stream(call, wish->n * round_up(wish->k, wish->group_size), wish);
    fill_floats(add(call, "scales", QC_BF16, wish->n, ceil_div(wish->k, wish->group_size)), wish);
}

/* The operations on 4-bit codes in the GEMM layout. */
static void native_call(qc_call *call, sample *wish) {
    wish->bits = 4;
    wish->k = round_up(wish->k, 2);
    if (is(call, "to_gemm_layout")) {
        set_shape(call, wish);
        add_stream(call, wish->n * wish->k, wish);
        return;
    }
    fill_bytes(add(call, "w_native", QC_U8, wish->k / 2, wish->n), 8, wish);
    if (!is(call, "gemm_lut")) {
        fill_bytes(add(call, "w_table", QC_I8, -1, 16), 8, wish);
    }
    if (is(call, "expand_int8")) {
        return;
    }
    fill_integers(add(call, "row_scale", QC_F32, -1, wish->n), 5, wish);
    if (wish->option) {
        fill_integers(add(call, "bias", wish->dtype, -1, wish->n), 99, wish);
    }
    if (is(call, "linear_int8")) {
        fill_floats(add(call, "x", wish->dtype, wish->m, wish->k), wish);
        add_rotation(call, wish);
        add_boundaries(call, wish);
    } else {
        qc_set_text(call, "dtype", qc_dtype_name(wish->dtype));
        fill_bytes(add(call, "a_packed", QC_U8, wish->m, wish->k / 2), 8, wish);
        fill_integers(add(call, "token_norms", QC_F32, -1, wish->m), 5, wish);
    }
    if (is(call, "gemm_lut")) {
        fill_integers(add(call, "a_centroids", QC_F32, -1, 16), 9, wish);
        fill_integers(add(call, "w_centroids", QC_F32, -1, 16), 9, wish);
        return;
    }
    fill_bytes(add(call, "a_table", QC_I8, -1, 16), 8, wish);
    *(double *)add(call, "a_scale", QC_F64, -1, 1).data = rng_uniform(&wish->random) / 500;
    *(double *)add(call, "w_scale", QC_F64, -1, 1).data = rng_uniform(&wish->random) / 500;
}

static void stored_weight_call(qc_call *call, sample *wish) {
    add_stream(call, wish->n * wish->k, wish);
    qc_tensor norms = add(call, "row_norms", QC_BF16, -1, wish->n);
    qc_tensor centroids = add(call, "centroids", QC_F32, -1, 1 << wish->bits);
    if (is(call, "gemm_packed")) {
        fill_integers(norms, 9, wish);
        fill_integers(centroids, 60, wish);
        fill_integers(add(call, "x", wish->dtype, wish->m, wish->k), 1, wish);
        if (wish->option) {
            fill_integers(add(call, "bias", QC_F32, -1, wish->n), 5000, wish);
        }
        return;
    }
    fill_floats(norms, wish);
    fill_floats(centroids, wish);
    set_shape(call, wish);
    qc_set_text(call, "dtype", qc_dtype_name(wish->dtype));
    if (wish->option) {
        qc_set_text(call, "basis", "original");
        add_rotation(call, wish);
    }
}

static void orbit_width_call(qc_call *call, sample *wish) {
    wish->bits += wish->bits == 1 || wish->bits == 5 || wish->bits == 7;
    qc_set_int(call, "bits", wish->bits);
    if (is(call, "pack")) {
        fill_bytes(add(call, "codes", QC_U8, -1, wish->n * wish->k), wish->bits, wish);
    } else if (is(call, "unpack")) {
        qc_set_int(call, "count", wish->n * wish->k);
        add_stream(call, wish->n * wish->k, wish);
    } else if (is(call, "dequantize") || is(call, "gemm_packed")) {
        stored_weight_call(call, wish);
    } else {
        add_rotation(call, wish);
        add_boundaries(call, wish);
    }
    if (is(call, "quantize_weight")) {
        add_weight(call, wish);
    } else if (is(call, "quantize_activation")) {
        fill_floats(add(call, "x", wish->dtype, wish->m, wish->k), wish);
        fill_floats(add(call, "centroids", QC_F32, -1, 1 << wish->bits), wish);
    }
}

static void orbit_call(qc_call *call, sample *wish) {
    if (strstr(call->op, "adaln")) {
        adaln_call(call, wish);
    } else if (strstr(call->op, "int8") || is(call, "gemm_lut") || is(call, "to_gemm_layout")) {
        native_call(call, wish);
    } else if (is(call, "norm")) {
        fill_floats(add(call, "x", wish->dtype, wish->m, wish->k), wish);
    } else if (is(call, "rotate")) {
        qc_set_bool(call, "inverse", wish->option);
        fill_floats(add(call, "x", QC_F32, wish->m, wish->k), wish);
        add_rotation(call, wish);
    } else {
        orbit_width_call(call, wish);
    }
}

/* The word rotates with the round. The option makes the quantizer static, or changes its rule. */
static void activations_call(qc_call *call, sample *wish) {
    static const char *const words[] = {"int8/32",   "uint8/7",      "e4m3/128",   "int8/row",
                                        "uint8/row", "e4m3/2000",    "mxfp8",      "mxfp4",
                                        "nvfp4",     "q8_0",         "q8_k",       "int8/tensor",
                                        "e4m3/3",    "uint8/tensor", "e4m3/tensor"};
    static const char *const scale_dtypes[] = {"f32", "f16", "bf16", "e8m0"};
    const char *word = words[(size_t)wish->round % LENGTH(words)];
    activation_scheme scheme;
    if (activation_scheme_parse(word, &scheme, NULL) != QC_OK) {
        abort();
    }
    wish->k = round_up(wish->k, activation_k_multiple(&scheme));
    fill_floats(add(call, "x", wish->dtype, wish->m, wish->k), wish);
    qc_set_text(call, "activations", word);
    qc_set_text(call, "ties", rng_bool(&wish->random) ? "even" : "away");
    if (!scheme.is_fixed) {
        qc_set_text(call, "x_scale_dtype",
                    scale_dtypes[rng_below(&wish->random, LENGTH(scale_dtypes))]);
        qc_set_real(call, "divisor", rng_bool(&wish->random) ? scheme.divisor : 7);
    }
    if (!wish->option) {
        return;
    }
    if (scheme.has_tensor_scale) {
        *(float *)add(call, "x_tensor_scale", QC_F32, -1, 1).data = 0x1p-9f;
    } else if (scheme.extent == EXTENT_TENSOR) {
        *(float *)add(call, "x_scales", QC_F32, 1, 1).data = wish->extreme ? 1 : 0.005f;
        if (activation_has_zeros(&scheme)) {
            fill_bytes(add(call, "x_zeros", QC_U8, 1, 1), BYTE_BITS, wish);
        }
    } else if (scheme.scale_dtype == QC_E8M0) {
        bool has_even = scheme.element == ELEMENT_E2M1 && rng_bool(&wish->random);
        qc_set_text(call, "scale_rule", has_even ? "even" : "up");
    }
}

qc_call random_call(const char *format, const char *op, sample *wish) {
    static const struct {
        const char *format;
        void (*build)(qc_call *, sample *);
    } builders[] = {{"sym4", sym4_call},
                    {"gptq", gptq_call},
                    {"dashq", dashq_call},
                    {"orbit", orbit_call},
                    {"dense", activations_call}};
    if (format_is_groupwise(format_find(format)) && strcmp(op, "dequantize") == 0) {
        return groupwise_dequantize_call(format_find(format), wish);
    }
    qc_call call = {.format = format, .op = op};
    for (size_t i = 0; i < LENGTH(builders); i++) {
        if (strcmp(builders[i].format, format) == 0) {
            builders[i].build(&call, wish);
        }
    }
    return call;
}
