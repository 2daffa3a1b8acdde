/* Targets for OrbitQuant's two layouts, which are not groupwise and so have no description. */
#include "fuzz/layout_input.h"

#include <limits.h>

enum {
    MAX_N = 9,
    MAX_K = 128,
    BLOCK_CHOICES = 8,  /* half of the inputs choose among these, and the rest take the default */
    RAW_TABLE_ODDS = 8, /* one input in so many keeps tables that are noise */
    ADALN_BITS = 4,
    MAX_ADALN_K = 160,
    MAX_ADALN_GROUP = 129
};

/* Writers clear the bits after the last code, and readers ignore them. */
static void require_codes_round_trip(const qc_call *weights, int64_t used_bits) {
    const qc_tensor *packed = qc_input(weights, "packed");
    uint8_t *stream = packed->data;
    for (int64_t bit = used_bits; bit < CHAR_BIT * (int64_t)qc_tensor_bytes(packed); bit++) {
        stream[bit / CHAR_BIT] &= (uint8_t) ~(1u << bit % CHAR_BIT);
    }
    require_round_trip(weights, weights);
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

static bool orbit(layout_input *in) {
    static const int64_t widths[] = {4, 2, 3, 6, 8, 4, 2, 3, 6, 8, 5};
    int64_t bits = widths[choose(in, LENGTH(widths))];
    int64_t n = 1 + choose(in, MAX_N);
    int64_t k = 1 + choose(in, MAX_K);
    qc_dtype dtype = choose_dtype(in);
    int64_t block = choose(in, 2 * (int64_t)BLOCK_CHOICES);
    qc_call weights = {.format = "orbit"};
    qc_set_int(&weights, "bits", bits);
    qc_set_int(&weights, "n", n);
    qc_set_int(&weights, "k", k);
    qc_set_int(&weights, "count", n * k);
    qc_set_int(&weights, "block", block < BLOCK_CHOICES ? block : 0);
    qc_set_text(&weights, "dtype", qc_dtype_name(dtype));
    qc_set_text(&weights, "basis", choose(in, 2) ? "original" : "rotated");
    qc_set_input(&weights, "packed", fill_vector(in, QC_U8, ceil_div(n * k * bits, CHAR_BIT)));
    qc_set_input(&weights, "row_norms", fill_vector(in, QC_BF16, n));
    qc_set_input(&weights, "centroids", fill_vector(in, QC_F32, 1 << bits));
    qc_set_input(&weights, "boundaries", fill_vector(in, QC_F32, (1 << bits) - 1));
    qc_set_input(&weights, "perm", fill_vector(in, QC_I32, k));
    qc_set_input(&weights, "signs", fill_vector(in, QC_I8, k));
    qc_set_input(&weights, "x", fill_matrix(in, dtype, choose(in, MAX_X_ROWS + 1), k));
    qc_set_input(&weights, "weight", *qc_input(&weights, "x"));
    if (choose(in, RAW_TABLE_ODDS) != RAW_TABLE_ODDS - 1) {
        mend_tables(&weights);
    }
    bool valid = try_op(&weights, "dequantize");
    try_op(&weights, "to_gemm_layout");
    try_op(&weights, "quantize_weight");
    try_op(&weights, "quantize_activation");
    try_op(&weights, "gemm_packed");
    require_codes_round_trip(&weights, n * k * bits);
    return valid;
}

static bool adaln(layout_input *in) {
    int64_t n = 1 + choose(in, MAX_N);
    int64_t k = 1 + choose(in, MAX_ADALN_K);
    int64_t group_size = choose(in, MAX_ADALN_GROUP + 1);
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
    require_codes_round_trip(&weights, n * groups * group_size * ADALN_BITS);
    return valid;
}

LAYOUT_TARGET(rotated_layout_target, "orbit_layout", orbit);
LAYOUT_TARGET(adaln_layout_target, "adaln_layout", adaln);
