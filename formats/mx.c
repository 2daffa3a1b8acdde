#include "formats/mx.h"

#include "base/tensor.h"
#include "formats/format.h"

static void lay_out_scales(layer_layout *layout, qc_tensor *tensors) {
    layout->fields[ROLE_SCALE] = e8m0_field(MX_GROUP_SIZE);
    tensors[MX_SCALES] = matrix_view(NULL, QC_E8M0, layout->dims.n, layout->dims.row_groups);
}

static void lay_out_mxfp4(layer_layout *layout, qc_tensor *tensors) {
    set_level_table(layout, E2M1_LEVELS);
    tensors[MX_CODES] = matrix_view(NULL, QC_U8, layout->dims.n, layout->dims.k / 2);
    lay_out_scales(layout, tensors);
}

static void lay_out_mxfp8(layer_layout *layout, qc_tensor *tensors) {
    set_e4m3_levels(layout);
    tensors[MX_CODES] = matrix_view(NULL, QC_E4M3, layout->dims.n, layout->dims.k);
    lay_out_scales(layout, tensors);
}

#define MX_MEMBERS                                                                                 \
    .params = {{"dtype", DIM_DTYPE}}, .serving_dtype = QC_BF16, .grouping = WHOLE_GROUPS,          \
    .least_group_size = MX_GROUP_SIZE, .greatest_group_size = MX_GROUP_SIZE,                       \
    .usual_scale_dtype = QC_E8M0, .scale_dtype_rule = SCALES_FIXED, .bias = BIAS_LIKE_X,           \
    .products = {{.op = "gemm", .has_bias = true}}

const weight_format mxfp4_format = {
    MX_MEMBERS,
    .name = "mxfp4",
    .widths = QC_BIT(4),
    .scale_rules = {"floor", "up", "even"},
    .tensors = {[MX_CODES] = "packed", [MX_SCALES] = "scales"},
    .lay_out = lay_out_mxfp4,
    .locate = mxfp4_locate,
};

const weight_format mxfp8_format = {
    MX_MEMBERS,
    .name = "mxfp8",
    .widths = QC_BIT(8),
    .scale_rules = {"floor", "up"},
    .tensors = {[MX_CODES] = "codes", [MX_SCALES] = "scales"},
    .lay_out = lay_out_mxfp8,
    .locate = mxfp8_locate,
};
