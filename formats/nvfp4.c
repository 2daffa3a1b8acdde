#include "formats/nvfp4.h"

#include "base/tensor.h"
#include "formats/format.h"

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    set_level_table(layout, E2M1_LEVELS);
    layout->fields[ROLE_SCALE] = float_field(QC_E4M3, NVFP4_GROUP_SIZE);
    layout->fields[ROLE_SUPER_SCALE] = float_field(QC_F32, dims->k);
    layout->fields[ROLE_SUPER_SCALE].block_rows = dims->n;
    tensors[NVFP4_CODES] = matrix_view(NULL, QC_U8, dims->n, dims->k / 2);
    tensors[NVFP4_SCALES] = matrix_view(NULL, QC_E4M3, dims->n, dims->row_groups);
    tensors[NVFP4_TENSOR_SCALE] = vector_view(NULL, QC_F32, 1);
}

const weight_format nvfp4_format = {
    .name = "nvfp4",
    .widths = QC_BIT(4),
    .params = {{"dtype", DIM_DTYPE}},
    .serving_dtype = QC_BF16,
    .tensors = {[NVFP4_CODES] = "packed",
                [NVFP4_SCALES] = "scales",
                [NVFP4_TENSOR_SCALE] = "tensor_scale"},
    .grouping = WHOLE_GROUPS,
    .least_group_size = NVFP4_GROUP_SIZE,
    .greatest_group_size = NVFP4_GROUP_SIZE,
    .usual_scale_dtype = QC_E4M3,
    .scale_dtype_rule = SCALES_FIXED,
    .bias = BIAS_LIKE_X,
    .products = {{.op = "gemm", .has_bias = true}},
    .lay_out = lay_out,
    .locate = nvfp4_locate,
};
