#include "formats/fp8.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/format.h"

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    set_e4m3_levels(layout);
    layout->fields[ROLE_SCALE] = float_field(dims->scale_dtype, dims->group_size);
    layout->fields[ROLE_SCALE].block_rows = dims->block_rows;
    layout->fields[ROLE_SCALE].is_whole_tensor = true;
    tensors[FP8_CODES] = matrix_view(NULL, QC_E4M3, dims->n, dims->k);
    tensors[FP8_SCALES] =
        matrix_view(NULL, dims->scale_dtype, ceil_div(dims->n, dims->block_rows), dims->row_groups);
}

const weight_format fp8_format = {
    .name = "fp8",
    .widths = QC_BIT(8),
    .params = {{"block_n", DIM_BLOCK_ROWS}, {"block_k", DIM_GROUP_SIZE}, {"dtype", DIM_DTYPE}},
    .serving_dtype = QC_BF16,
    .tensors = {[FP8_CODES] = "codes", [FP8_SCALES] = "scales"},
    .grouping = RAGGED_GROUPS,
    .spells_whole_rows = true,
    .usual_scale_dtype = QC_F32,
    .bias = BIAS_LIKE_X,
    .products = {{.op = "gemm", .has_bias = true}},
    .lay_out = lay_out,
    .locate = fp8_locate,
};
