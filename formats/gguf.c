#include "formats/gguf.h"

#include "base/tensor.h"
#include "formats/format.h"

enum {
    GROUP_SCALE_BITS = 6,
    /* The table is twice E2M1, so the scale is half of what E8M0 would make it. */
    MXFP4_EXPONENT_BIAS = E8M0_BIAS + 1
};

static const float IQ4_LEVELS[TABLE_LEVELS] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};
static const float MXFP4_LEVELS[TABLE_LEVELS] = {0, 1,  2,  3,  4,  6,  8,  12,
                                                 0, -1, -2, -3, -4, -6, -8, -12};

static void set_blocks(layer_layout *layout, qc_tensor *tensors, int64_t weights, size_t bytes) {
    layout->k_multiple = weights;
    tensors[GGUF_BLOCKS] =
        matrix_view(NULL, QC_U8, layout->dims.n, layout->dims.k / weights * (int64_t)bytes);
}

static void set_simple_blocks(layer_layout *layout, qc_tensor *tensors, size_t bytes) {
    set_blocks(layout, tensors, GGUF_BLOCK, bytes);
    layout->fields[ROLE_SCALE] = float_field(QC_F16, GGUF_BLOCK);
}

/* The simple formats add their minimum, where the others subtract theirs. */
static void set_added_min(layer_layout *layout) {
    layout->fields[ROLE_ZERO].constant = 0;
    layout->fields[ROLE_MIN] = float_field(QC_F16, GGUF_BLOCK);
    layout->fields[ROLE_SUPER_MIN].constant = -1;
}

static void set_super_blocks(layer_layout *layout, qc_tensor *tensors, size_t bytes,
                             int32_t scale_bits) {
    set_blocks(layout, tensors, GGUF_SUPER_BLOCK, bytes);
    layout->fields[ROLE_SCALE] = integer_field(scale_bits, layout->dims.group_size);
    layout->fields[ROLE_SUPER_SCALE] = float_field(QC_F16, GGUF_SUPER_BLOCK);
}

/* The minima are stored as the scales are. */
static void set_subtracted_min(layer_layout *layout) {
    layout->fields[ROLE_ZERO].constant = 0;
    layout->fields[ROLE_MIN] = layout->fields[ROLE_SCALE];
    layout->fields[ROLE_SUPER_MIN] = layout->fields[ROLE_SUPER_SCALE];
}

static void centre_scales(layer_layout *layout) {
    layout->fields[ROLE_SCALE].addend = -(1 << (GROUP_SCALE_BITS - 1));
}

static void lay_out_q4_0(layer_layout *layout, qc_tensor *tensors) {
    set_simple_blocks(layout, tensors, sizeof(q4_0_block));
}

static void lay_out_q4_1(layer_layout *layout, qc_tensor *tensors) {
    set_simple_blocks(layout, tensors, sizeof(q4_1_block));
    set_added_min(layout);
}

static void lay_out_q5_0(layer_layout *layout, qc_tensor *tensors) {
    set_simple_blocks(layout, tensors, sizeof(q5_0_block));
}

static void lay_out_q5_1(layer_layout *layout, qc_tensor *tensors) {
    set_simple_blocks(layout, tensors, sizeof(q5_1_block));
    set_added_min(layout);
}

static void lay_out_q8_0(layer_layout *layout, qc_tensor *tensors) {
    set_simple_blocks(layout, tensors, sizeof(q8_0_block));
    layout->fields[ROLE_CODE].addend = 1 << (BYTE_BITS - 1);
    layout->fields[ROLE_CODE].wraps = true;
}

static void lay_out_iq4_nl(layer_layout *layout, qc_tensor *tensors) {
    set_simple_blocks(layout, tensors, sizeof(iq4_nl_block));
    set_level_table(layout, IQ4_LEVELS);
}

static void lay_out_gguf_mxfp4(layer_layout *layout, qc_tensor *tensors) {
    set_blocks(layout, tensors, GGUF_BLOCK, sizeof(gguf_mxfp4_block));
    set_level_table(layout, MXFP4_LEVELS);
    layout->fields[ROLE_SCALE] = integer_field(BYTE_BITS, GGUF_BLOCK);
    layout->fields[ROLE_SCALE].kind = FIELD_POWER_OF_TWO;
    layout->fields[ROLE_SCALE].addend = -MXFP4_EXPONENT_BIAS;
}

static void lay_out_q2_k(layer_layout *layout, qc_tensor *tensors) {
    set_super_blocks(layout, tensors, sizeof(q2_k_block), NIBBLE_BITS);
    set_subtracted_min(layout);
}

static void lay_out_q3_k(layer_layout *layout, qc_tensor *tensors) {
    set_super_blocks(layout, tensors, sizeof(q3_k_block), GROUP_SCALE_BITS);
    centre_scales(layout);
}

static void lay_out_q4_k(layer_layout *layout, qc_tensor *tensors) {
    set_super_blocks(layout, tensors, sizeof(q4_k_block), GROUP_SCALE_BITS);
    set_subtracted_min(layout);
}

static void lay_out_q5_k(layer_layout *layout, qc_tensor *tensors) {
    set_super_blocks(layout, tensors, sizeof(q5_k_block), GROUP_SCALE_BITS);
    set_subtracted_min(layout);
}

static void lay_out_q6_k(layer_layout *layout, qc_tensor *tensors) {
    set_super_blocks(layout, tensors, sizeof(q6_k_block), BYTE_BITS);
    layout->fields[ROLE_SCALE].is_signed = true;
}

static void lay_out_iq4_xs(layer_layout *layout, qc_tensor *tensors) {
    set_super_blocks(layout, tensors, sizeof(iq4_xs_block), GROUP_SCALE_BITS);
    centre_scales(layout);
    set_level_table(layout, IQ4_LEVELS);
}

#define GGUF_FORMAT(format, bits, group_size, scale_dtype)                                         \
    const weight_format format##_format = {                                                        \
        .name = #format,                                                                           \
        .widths = QC_BIT(bits),                                                                    \
        .serving_dtype = QC_F16,                                                                   \
        .tensors = {[GGUF_BLOCKS] = "blocks"},                                                     \
        .grouping = WHOLE_GROUPS,                                                                  \
        .least_group_size = (group_size),                                                          \
        .greatest_group_size = (group_size),                                                       \
        .usual_scale_dtype = (scale_dtype),                                                        \
        .scale_dtype_rule = SCALES_FIXED,                                                          \
        .bias = BIAS_LIKE_X,                                                                       \
        .products = {{.op = "gemm", .has_bias = true, .is_usually_f32 = true}},                    \
        .lay_out = lay_out_##format,                                                               \
        .locate = format##_locate,                                                                 \
    }

GGUF_FORMAT(q4_0, 4, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q4_1, 4, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q5_0, 5, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q5_1, 5, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q8_0, 8, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q2_k, 2, GGUF_HALF_BLOCK, QC_F16);
GGUF_FORMAT(q3_k, 3, GGUF_HALF_BLOCK, QC_F16);
GGUF_FORMAT(q4_k, 4, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q5_k, 5, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(q6_k, 6, GGUF_HALF_BLOCK, QC_F16);
GGUF_FORMAT(iq4_nl, 4, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(iq4_xs, 4, GGUF_BLOCK, QC_F16);
GGUF_FORMAT(gguf_mxfp4, 4, GGUF_BLOCK, QC_E8M0);
