/* Targets for the packed layouts. An input's first bytes choose parameters and shapes, and the rest
 * fills the tensors, over and over if it is short; so almost every input reaches the kernels. */
#include "fuzz/fuzz.h"

#include "runtime/layer.h"

enum {
    CHOICE_BYTES = 12,
    MAX_TENSORS = 16
};

typedef struct reader {
    const uint8_t *data;
    size_t size, choices, filled;
    int64_t damage; /* counts down to the one tensor, if any, that gets a wrong length */
    qc_tensor made[MAX_TENSORS];
    int made_count;
} reader;

static int64_t choose(reader *in, int64_t count) {
    size_t at = in->choices++;
    return at < in->size ? in->data[at] % count : 0;
}

static qc_dtype choose_dtype(reader *in) {
    return (qc_dtype)(QC_F32 + choose(in, 3));
}

static qc_tensor fill(reader *in, qc_tensor tensor) {
    if (in->damage-- == 0) {
        tensor.shape[in->filled % tensor.rank] += in->size % 2 ? 1 : -1;
    }
    for (int axis = 0; axis < tensor.rank; axis++) {
        tensor.shape[axis] = max_i64(tensor.shape[axis], 0);
    }
    REQUIRE(in->made_count < MAX_TENSORS && qc_tensor_allocate(&tensor, NULL) == QC_OK, "no room");
    size_t size = qc_tensor_bytes(&tensor);
    size_t supply = in->size > CHOICE_BYTES ? in->size - CHOICE_BYTES : 0;
    memset(tensor.data, 0, size);
    for (size_t done = 0; supply > 0 && done < size;) {
        size_t from = in->filled % supply;
        size_t run = (size_t)min_i64((int64_t)(supply - from), (int64_t)(size - done));
        memcpy((char *)tensor.data + done, in->data + CHOICE_BYTES + from, run);
        done += run;
        in->filled += run;
    }
    return in->made[in->made_count++] = tensor;
}

static qc_tensor fill_matrix(reader *in, qc_dtype dtype, int64_t rows, int64_t columns) {
    return fill(in, matrix_view(NULL, dtype, rows, columns));
}

static qc_tensor fill_vector(reader *in, qc_dtype dtype, int64_t count) {
    return fill(in, vector_view(NULL, dtype, count));
}

static qc_call call_of(const qc_call *weights, const char *op) {
    return call_for(weights, weights->format, op);
}

static bool try_op(const qc_call *weights, const char *op) {
    qc_call call = call_of(weights, op);
    bool ran = run_everywhere(&call);
    qc_free_outputs(&call);
    return ran;
}

/* Unpacks, packs the result, and requires the same bytes. */
static void require_round_trip(const qc_call *weights) {
    qc_call unpack = call_of(weights, "unpack");
    if (!run_everywhere(&unpack)) {
        return;
    }
    qc_call pack = call_of(weights, "pack");
    memcpy(pack.inputs, unpack.outputs, sizeof unpack.outputs);
    REQUIRE(run_everywhere(&pack), "%s cannot pack what it unpacked", weights->format);
    for (int i = 0; i < QC_MAX_OUTPUTS && pack.outputs[i].name; i++) {
        const qc_tensor *before = qc_input(weights, pack.outputs[i].name);
        const qc_tensor *after = &pack.outputs[i].tensor;
        REQUIRE(tensor_same_shape(before, after) &&
                    memcmp(before->data, after->data, qc_tensor_bytes(before)) == 0,
                "%s: packing after unpacking changed %s", weights->format, pack.outputs[i].name);
    }
    qc_free_outputs(&pack);
    qc_free_outputs(&unpack);
}

/* sym4 has no packing of its own: with scales of 1 the weights are the codes. */
static void require_sym4_codes(reader *in, qc_call weights) {
    const qc_tensor *words = qc_input(&weights, "q_weight");
    qc_tensor ones = fill(in, *qc_input(&weights, "scales"));
    for (int64_t i = 0; i < qc_tensor_count(&ones); i++) {
        tensor_set_float(&ones, i, 1);
    }
    qc_set_input(&weights, "scales", ones);
    qc_call call = call_of(&weights, "dequantize");
    bool ran = run_everywhere(&call);
    for (int64_t word = 0; ran && word < qc_tensor_count(words); word++) {
        uint32_t packed = 0;
        for (int i = 0; i < 8; i++) {
            int code = (int)tensor_float(qc_output(&call, "weight"), 8 * word + i);
            REQUIRE(code >= -8 && code <= 7, "a code is %d", code);
            packed |= ((uint32_t)code & 15) << 4 * i;
        }
        REQUIRE(packed == tensor_element_bits(words, word), "sym4 loses a word's codes");
    }
    qc_free_outputs(&call);
}

static bool sym4(reader *in) {
    int64_t n = choose(in, 10);
    int64_t group_size = choose(in, 2) ? 8 << choose(in, 5) : choose(in, 25);
    int64_t k = (1 + choose(in, 3)) * (group_size % 8 ? 8 * group_size : group_size);
    qc_call weights = {.format = "sym4"};
    qc_set_int(&weights, "group_size", group_size);
    qc_set_text(&weights, "scale_rule", choose(in, 2) ? "divide" : "reciprocal");
    qc_set_input(&weights, "q_weight", fill_matrix(in, QC_I32, n, k / 8));
    qc_set_input(&weights, "scales", fill_matrix(in, QC_F32, n, k / max_i64(group_size, 1)));
    qc_dtype dtype = choose_dtype(in);
    qc_set_input(&weights, "weight", fill_matrix(in, dtype, n, k));
    qc_set_input(&weights, "x", fill_matrix(in, dtype, choose(in, 3), k));
    require_sym4_codes(in, weights);
    try_op(&weights, "quantize");
    try_op(&weights, "linear");
    return try_op(&weights, "dequantize");
}

static bool gptq(reader *in) {
    static const char *const rules[] = {"v1_wrap", "v1_add", "v1_word", "v2"};
    static const int64_t widths[] = {4, 2, 3, 8, 4, 2, 3, 8, 5};
    int64_t bits = widths[choose(in, LENGTH(widths))];
    int64_t unit = bits % 2 ? 32 : 32 / bits;
    int64_t n = unit * (1 + choose(in, 2));
    int64_t k = unit * (1 + choose(in, 128 / unit));
    int64_t group_size = choose(in, 132) - 2;
    int64_t groups = group_size > 0 ? ceil_div(k, group_size) : 1;
    qc_call weights = {.format = "gptq"};
    qc_set_int(&weights, "bits", bits);
    qc_set_int(&weights, "group_size", group_size);
    qc_set_text(&weights, "zero_rule", rules[choose(in, LENGTH(rules))]);
    qc_set_input(&weights, "qzeros", fill_matrix(in, QC_I32, groups, n * bits / 32));
    qc_set_input(&weights, "scales", fill_matrix(in, choose_dtype(in), groups, n));
    qc_set_input(&weights, "qweight", fill_matrix(in, QC_I32, k * bits / 32, n));
    int64_t order = choose(in, 4); /* none, any numbers, any groups, even groups */
    if (order > 0) {
        qc_tensor g_idx = fill_vector(in, QC_I32, k);
        uint32_t *values = g_idx.data;
        for (int64_t i = 0; order > 1 && i < g_idx.shape[0]; i++) {
            values[i] =
                order == 2 ? values[i] % groups : (k - 1 - i) / (group_size > 0 ? group_size : k);
        }
        qc_set_input(&weights, "g_idx", g_idx);
    }
    qc_set_input(&weights, "x", fill_matrix(in, QC_F16, choose(in, 3), k));
    require_round_trip(&weights);
    try_op(&weights, "make_sequential");
    try_op(&weights, "gemm");
    return try_op(&weights, "dequantize");
}

/* Writers clear the bits of a stream that hold no code, and readers ignore them. */
static void clear_spare_bits(const qc_tensor *packed, int64_t count, int64_t bits,
                             int64_t used_of_32) {
    uint8_t *stream = packed->data;
    for (int64_t bit = 0; bit < 8 * (int64_t)qc_tensor_bytes(packed); bit++) {
        if (bit % 32 >= used_of_32 || bit / 32 * used_of_32 + bit % 32 >= count * bits) {
            stream[bit / 8] &= (uint8_t) ~(1u << bit % 8);
        }
    }
}

static bool dashq(reader *in) {
    int64_t bits = 1 + choose(in, 9);
    int64_t n = 1 + choose(in, 9);
    int64_t k = 1 + choose(in, 128);
    int64_t group_size = 1 + choose(in, 255);
    while (n * k % group_size != 0) {
        group_size--;
    }
    qc_dtype dtype = choose_dtype(in);
    qc_dtype stored = choose_dtype(in);
    qc_call weights = {.format = "dashq"};
    qc_set_int(&weights, "nbits", bits);
    qc_set_int(&weights, "group_size", group_size);
    qc_set_int(&weights, "out_features", n);
    qc_set_int(&weights, "quant_in_features", k);
    qc_set_int(&weights, "numel", n * k);
    qc_set_text(&weights, "dtype", qc_dtype_name(dtype));
    qc_set_input(&weights, "W_q_packed", fill_vector(in, QC_I32, ceil_div(n * k, 32 / bits)));
    qc_set_input(&weights, "scale", fill_matrix(in, stored, n * k / group_size, 1));
    qc_set_input(&weights, "zero", fill_matrix(in, stored, n * k / group_size, 1));
    qc_set_input(&weights, "weight", fill_matrix(in, dtype, n, k));
    qc_set_input(&weights, "x", fill_matrix(in, dtype, choose(in, 3), k));
    bool valid = try_op(&weights, "dequantize");
    try_op(&weights, "quantize");
    try_op(&weights, "gemm");
    clear_spare_bits(qc_input(&weights, "W_q_packed"), n * k, bits, 32 / bits * bits);
    require_round_trip(&weights);
    return valid;
}

/* Turns raw bytes into a permutation, signs and ascending boundaries. */
static void mend_tables(const qc_call *weights) {
    int32_t *perm = qc_input(weights, "perm")->data;
    int8_t *signs = qc_input(weights, "signs")->data;
    const qc_tensor *boundaries = qc_input(weights, "boundaries");
    for (int32_t i = 0; i < qc_input(weights, "perm")->shape[0]; i++) {
        uint32_t other = (uint32_t)perm[i] % (uint32_t)(i + 1);
        perm[i] = perm[other];
        perm[other] = i;
    }
    for (int64_t i = 0; i < qc_input(weights, "signs")->shape[0]; i++) {
        signs[i] = signs[i] & 1 ? 1 : -1;
    }
    for (int64_t i = 0, count = boundaries->shape[0]; i < count; i++) {
        tensor_set_float(boundaries, i, (float)(2 * i + 1 - count) / (float)(2 * count + 2));
    }
}

static bool orbit(reader *in) {
    static const int64_t widths[] = {4, 2, 3, 6, 8, 4, 2, 3, 6, 8, 5};
    int64_t bits = widths[choose(in, LENGTH(widths))];
    int64_t n = 1 + choose(in, 9);
    int64_t k = 1 + choose(in, 128);
    qc_dtype dtype = choose_dtype(in);
    int64_t block = choose(in, 16);
    qc_call weights = {.format = "orbit"};
    qc_set_int(&weights, "bits", bits);
    qc_set_int(&weights, "n", n);
    qc_set_int(&weights, "k", k);
    qc_set_int(&weights, "count", n * k);
    qc_set_int(&weights, "block", block < 8 ? block : 0);
    qc_set_text(&weights, "dtype", qc_dtype_name(dtype));
    qc_set_text(&weights, "basis", choose(in, 2) ? "original" : "rotated");
    qc_set_input(&weights, "packed", fill_vector(in, QC_U8, ceil_div(n * k * bits, 8)));
    qc_set_input(&weights, "row_norms", fill_vector(in, QC_BF16, n));
    qc_set_input(&weights, "centroids", fill_vector(in, QC_F32, 1 << bits));
    qc_set_input(&weights, "boundaries", fill_vector(in, QC_F32, (1 << bits) - 1));
    qc_set_input(&weights, "perm", fill_vector(in, QC_I32, k));
    qc_set_input(&weights, "signs", fill_vector(in, QC_I8, k));
    qc_set_input(&weights, "x", fill_matrix(in, dtype, choose(in, 3), k));
    qc_set_input(&weights, "weight", *qc_input(&weights, "x"));
    if (choose(in, 8) < 7) {
        mend_tables(&weights);
    }
    bool valid = try_op(&weights, "dequantize");
    try_op(&weights, "to_gemm_layout");
    try_op(&weights, "quantize_weight");
    try_op(&weights, "quantize_activation");
    try_op(&weights, "gemm_packed");
    clear_spare_bits(qc_input(&weights, "packed"), n * k, bits, 32);
    require_round_trip(&weights);
    return valid;
}

static bool adaln(reader *in) {
    int64_t n = 1 + choose(in, 9);
    int64_t k = 1 + choose(in, 160);
    int64_t group_size = choose(in, 130);
    int64_t groups = ceil_div(k, max_i64(group_size, 1));
    qc_dtype dtype = choose_dtype(in);
    qc_call weights = {.format = "orbit"};
    qc_set_int(&weights, "n", n);
    qc_set_int(&weights, "k", k);
    qc_set_int(&weights, "group_size", group_size);
    qc_set_int(&weights, "count", n * groups * group_size);
    qc_set_text(&weights, "dtype", qc_dtype_name(dtype));
    qc_set_input(&weights, "packed", fill_vector(in, QC_U8, ceil_div(n * groups * group_size, 2)));
    qc_set_input(&weights, "scales", fill_matrix(in, QC_BF16, n, groups));
    qc_set_input(&weights, "weight", fill_matrix(in, dtype, n, k));
    bool valid = try_op(&weights, "adaln_dequantize");
    try_op(&weights, "adaln_quantize");
    clear_spare_bits(qc_input(&weights, "packed"), n * groups * group_size, 4, 32);
    require_round_trip(&weights);
    return valid;
}

static bool run_layout(bool (*layout)(reader *), const uint8_t *data, size_t size) {
    reader in = {.data = data, .size = size};
    in.damage = choose(&in, 24);
    bool valid = layout(&in);
    while (in.made_count > 0) {
        qc_tensor_free(&in.made[--in.made_count]);
    }
    return valid;
}

/* Random choices, then noise whose every other byte keeps floats of any width near 1. */
static void seed_layout(bytes_list *seeds) {
    for (uint64_t number = 0; number < 24; number++) {
        rng random = rng_seeded(0, number);
        uint8_t seed[CHOICE_BYTES + 128];
        for (size_t i = 0; i < sizeof seed; i++) {
            seed[i] = (uint8_t)rng_next(&random);
            seed[i] = i >= CHOICE_BYTES && i % 2 && number % 4 ? (seed[i] & 0x83) | 0x3c : seed[i];
        }
        list_add(seeds, bytes_copy(seed, sizeof seed));
    }
}

/* Half of the changes go to the choices, which are few among the bytes. */
static void mutate_layout(mutator *self, byte_string *input) {
    if (input->size >= CHOICE_BYTES && rng_bool(&self->random)) {
        input->data[rng_below(&self->random, CHOICE_BYTES)] = (uint8_t)rng_next(&self->random);
    } else {
        mutate_bytes(self, input);
    }
}

#define TARGET(layout)                                                                             \
    static bool run_##layout(const uint8_t *data, size_t size) {                                   \
        return run_layout(layout, data, size);                                                     \
    }                                                                                              \
    const fuzz_target layout##_layout_target = {#layout "_layout", run_##layout, seed_layout,      \
                                                mutate_layout}

TARGET(sym4);
TARGET(gptq);
TARGET(dashq);
TARGET(orbit);
TARGET(adaln);
