/* How x is quantized: the meaning of an `activations` word, and of the facts that go with it. Valid
 * as C and as CUDA. The reference reads the same words by itself.
 *
 *     x[m, k] = (level[code] - zero) * (scale * tensor_scale), each step rounded to f32 */
#ifndef FORMATS_ACTIVATIONS_H
#define FORMATS_ACTIVATIONS_H

#include "formats/layout.h"

QC_BEGIN_DECLS

typedef enum activation_element {
    ELEMENT_NONE, /* x is not quantized */
    ELEMENT_INT8,
    ELEMENT_UINT8, /* each scale has a zero point */
    ELEMENT_E4M3,
    ELEMENT_E2M1 /* two to a byte, the first in the low nibble */
} activation_element;

/* What shares a scale. */
typedef enum scale_extent {
    EXTENT_BLOCK,
    EXTENT_ROW,
    EXTENT_TENSOR
} scale_extent;

typedef enum tie_rule {
    TIES_EITHER,
    TIES_EVEN,
    TIES_AWAY
} tie_rule;

/* All that the word says. It holds no pointer, so it can be passed to a GPU kernel. */
typedef struct activation_scheme {
    activation_element element;
    scale_extent extent;
    int32_t block; /* with EXTENT_BLOCK, the consecutive values of a row that share a scale */
    /* The word names a published format, such as "mxfp4" or "q8_0". K is then a multiple of the
     * block, and the scales have no type but `scale_dtype`. Otherwise a row's last block may be
     * short, and its scales may be f32, f16, bf16 or e8m0. */
    bool is_fixed;
    qc_dtype scale_dtype;
    bool has_tensor_scale; /* one f32 multiplies all the scales */
    /* A kernel may keep the sum of each block's values as an f16, and multiply W's minima by it. */
    bool has_f16_sums;
    bool has_signed_scales; /* the value of the largest magnitude gets the code -divisor */
    /* The codes come from the scale before it is rounded to `scale_dtype`. */
    bool rounds_scale_last;
    float divisor; /* the usual one */
    tie_rule ties; /* the reference quantizer's */
} activation_scheme;

#define ACTIVATION_CHOICES                                                                         \
    "int8/B, uint8/B or e4m3/B, where B is row, tensor or a block length from 2 to 65536; or "     \
    "mxfp8, mxfp4, nvfp4, q8_0, q8_1 or q8_k"

/* QC_ERROR_VALUE lists the words. */
qc_status activation_scheme_parse(const char *word, activation_scheme *scheme, qc_error *error);
/* The words whose schemes are fixed. Enumeration ends with NULL. */
const char *activation_fixed_word_at(size_t index);
/* The word that most kernels for a weight format use; "int8/row" where it has no custom. */
const char *activation_usual_word(const char *format);

static inline bool activation_rows_share_a_scale(const activation_scheme *scheme) {
    return scheme->extent == EXTENT_TENSOR || scheme->has_tensor_scale;
}

/* The divisors that a contract may declare, the usual one first. Enumeration ends with 0. */
float activation_divisor_at(const activation_scheme *scheme, int index);

/* What a contract says of x, with every default filled in. */
typedef struct activation_facts {
    /* Its element is ELEMENT_NONE without `activations`. Under quantizes="asymmetric", an int8 word
     * has become its uint8 twin. `scale_dtype` and `divisor` are the declared ones. */
    activation_scheme scheme;
    tie_rule ties;
    /* The kernel is given the scale of the whole tensor: "x_tensor_scale" f32 [1] if the scheme has
     * one, and otherwise "x_scales" f32 [1, 1], with "x_zeros" u8 [1, 1] for uint8. */
    bool is_static;
    bool may_skip, approximate;
} activation_facts;

/* Refuses facts that contradict the word, or that need one. */
qc_status activation_facts_of(const qc_contract *contract, activation_facts *facts,
                              qc_error *error);

/* The narrowest running sum that a contract allows a product with this layer. */
typedef struct running_sum {
    int32_t bits;
    int64_t span; /* the most consecutive terms that it takes before f32 does; at most K */
} running_sum;

running_sum running_sum_of(const qc_contract *contract, const activation_scheme *scheme,
                           const layer_layout *layout);

FORMAT_FUNCTION bool activation_is_float(const activation_scheme *scheme) {
    return scheme->element == ELEMENT_E4M3 || scheme->element == ELEMENT_E2M1;
}

FORMAT_FUNCTION bool activation_has_zeros(const activation_scheme *scheme) {
    return scheme->element == ELEMENT_UINT8;
}

/* The values of a row of `k` that share a scale. */
FORMAT_FUNCTION int64_t activation_block_length(const activation_scheme *scheme, int64_t k) {
    return scheme->extent == EXTENT_BLOCK ? scheme->block : k;
}

FORMAT_FUNCTION int64_t activation_row_blocks(const activation_scheme *scheme, int64_t k) {
    return scheme->extent == EXTENT_BLOCK ? (k + scheme->block - 1) / scheme->block : 1;
}

/* K must be a multiple of this. */
FORMAT_FUNCTION int64_t activation_k_multiple(const activation_scheme *scheme) {
    return scheme->is_fixed ? scheme->block : 1;
}

/* The element of "x_scales" and "x_zeros" that belongs to x[m, column], in rows of `k`. */
FORMAT_FUNCTION int64_t activation_scale_index(const activation_scheme *scheme, int64_t k,
                                               int64_t m, int64_t column) {
    if (scheme->extent != EXTENT_BLOCK) {
        return scheme->extent == EXTENT_ROW ? m : 0;
    }
    return m * activation_row_blocks(scheme, k) + column / scheme->block;
}

/* `row` points at the first byte of a row of codes. */
FORMAT_FUNCTION uint8_t activation_code_at(const activation_scheme *scheme, const uint8_t *row,
                                           int64_t column) {
    if (scheme->element == ELEMENT_E2M1) {
        return row[column / 2] >> column % 2 * NIBBLE_BITS & (TABLE_LEVELS - 1);
    }
    return row[column];
}

FORMAT_FUNCTION float activation_level(const activation_scheme *scheme, uint8_t code) {
    if (scheme->element == ELEMENT_E2M1) {
        /* The eight magnitudes, in halves, one to a nibble. */
        const uint32_t halves = 0xc8643210, sign = TABLE_LEVELS / 2;
        float magnitude = (float)(halves >> code % sign * NIBBLE_BITS & (TABLE_LEVELS - 1)) / 2;
        return code & sign ? -magnitude : magnitude;
    }
    if (scheme->element == ELEMENT_E4M3) {
        return e4m3_to_f32(code);
    }
    return scheme->element == ELEMENT_INT8 ? (float)(int8_t)code : (float)code;
}

/* The rest runs on the host. */

float activation_least_level(const activation_scheme *scheme);
float activation_largest_level(const activation_scheme *scheme);
/* The code whose level is nearest to `value`, which is not a NaN. It stops at both ends, and
 * TIES_EITHER counts as TIES_EVEN. */
uint8_t activation_nearest_code(const activation_scheme *scheme, float value, tie_rule ties);

/* A quantized x. It does not own the data of its tensors. */
typedef struct quantized_x {
    activation_scheme scheme;
    int64_t m, k;
    /* The inputs "x", "x_scales", "x_zeros" and "x_tensor_scale" of `gemm_quantized`. Only the
     * codes may have a row stride. One that the scheme lacks has the dtype QC_NONE. */
    qc_tensor codes, scales, zeros, tensor_scale;
} quantized_x;

/* Gives the tensors no data. `k` is a multiple of activation_k_multiple. */
quantized_x quantized_x_lay_out(const activation_scheme *scheme, int64_t m, int64_t k);
/* The x of a planned `gemm_quantized`. It reads no data. */
qc_status quantized_x_of(const qc_call *call, quantized_x *x, qc_error *error);

/* The scale of x[m, column], times the tensor's. */
float quantized_x_scale(const quantized_x *x, int64_t m, int64_t column);
/* Writes the k values of row `m`. */
void quantized_x_read_row(const quantized_x *x, int64_t m, float *row);
void quantized_x_set_code(const quantized_x *x, int64_t m, int64_t column, uint8_t code);
/* `scale` must be a value of the scales' type. `index` is an activation_scale_index. */
void quantized_x_set_scale(const quantized_x *x, int64_t index, float scale);

QC_END_DECLS
#endif
