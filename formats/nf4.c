#include "formats/nf4.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/format.h"

enum {
    VARIANT_NF4,
    VARIANT_FP4
};

/* The second table is not E2M1, and both of its zeros are positive. */
static const float LEVELS[][TABLE_LEVELS] = {
    [VARIANT_NF4] = {-1, -0.696192801f, -0.525073051f, -0.394917488f, -0.284441382f, -0.18477343f,
                     -0.0910500363f, 0, 0.0795802996f, 0.160930201f, 0.246112302f, 0.337915242f,
                     0.440709829f, 0.562617004f, 0.722956836f, 1},
    [VARIANT_FP4] = {0, 0.0625f / 12, 8.0f / 12, 1, 4.0f / 12, 0.5f, 2.0f / 12, 0.25f, 0,
                     -0.0625f / 12, -8.0f / 12, -1, -4.0f / 12, -0.5f, -2.0f / 12, -0.25f},
};

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    int64_t count = dims->n * dims->k;
    set_level_table(layout, LEVELS[dims->variant]);
    /* With an odd K, every other row starts in the middle of a byte. */
    layout->row_period = 1 + dims->k % 2;
    layout->fields[ROLE_SCALE] = float_field(QC_F32, dims->group_size);
    layout->fields[ROLE_SCALE].is_whole_tensor = true;
    tensors[NF4_CODES] = vector_view(NULL, QC_U8, ceil_div(count, 2));
    tensors[NF4_ABSMAX] = vector_view(NULL, QC_F32, ceil_div(count, dims->group_size));
}

const weight_format nf4_format = {
    .name = "nf4",
    .widths = QC_BIT(4),
    .params = {{"quant_type", DIM_VARIANT},
               {"block_size", DIM_GROUP_SIZE},
               {"n", DIM_N},
               {"k", DIM_K},
               {"dtype", DIM_DTYPE}},
    .variants = {[VARIANT_NF4] = {"nf4"}, [VARIANT_FP4] = {"fp4"}},
    .serving_dtype = QC_BF16,
    .tensors = {[NF4_CODES] = "packed", [NF4_ABSMAX] = "absmax"},
    .grouping = RAGGED_FLAT_GROUPS,
    .least_group_size = 32,
    .greatest_group_size = 4096,
    .usual_group_size = 64,
    .usual_scale_dtype = QC_F32,
    .scale_dtype_rule = SCALES_FIXED,
    .bias = BIAS_LIKE_X,
    .products = {{.op = "gemm", .has_bias = true}},
    .lay_out = lay_out,
    .locate = nf4_locate,
};
