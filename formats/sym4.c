#include "formats/sym4.h"

#include "base/tensor.h"
#include "formats/format.h"

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    layout->k_multiple = codes_in_whole_words(dims->bits);
    layout->fields[ROLE_CODE].addend = 1 << (dims->bits - 1);
    layout->fields[ROLE_CODE].wraps = true;
    layout->fields[ROLE_SCALE] = float_field(dims->scale_dtype, dims->group_size);
    layout->fields[ROLE_SCALE].is_whole_tensor = true;
    tensors[SYM4_CODES] = matrix_view(NULL, QC_I32, dims->n, dims->k / layout->k_multiple);
    tensors[SYM4_SCALES] = matrix_view(NULL, dims->scale_dtype, dims->n, dims->row_groups);
}

static quantizer_grid grid(const layer_dims *dims) {
    /* The largest magnitude gets the code 7 or -7, so -8 is never used. */
    return (quantizer_grid){.steps = (1 << dims->bits) - 2,
                            .symmetric = true,
                            .scale_dtype = QC_F32,
                            .most = INFINITY,
                            .least_range = 2e-9f};
}

const weight_format sym4_format = {
    .name = "sym4",
    .widths = QC_BIT(4),
    .params = {{"group_size", DIM_GROUP_SIZE}},
    .scale_rules = {"divide", "reciprocal"},
    .serving_dtype = QC_F16,
    .tensors = {[SYM4_CODES] = "q_weight", [SYM4_SCALES] = "scales"},
    .grouping = WHOLE_GROUPS,
    .usual_scale_dtype = QC_F32,
    .scale_dtype_rule = SCALES_FIXED_IN_PRODUCTS,
    .products = {{.op = "gemm", .dtypes = QC_BIT(QC_F32)},
                 {.op = "linear", .has_bias = true, .takes_batch_axes = true}},
    .plain = {.is_signed = true},
    .grid = grid,
    .lay_out = lay_out,
    .locate = sym4_locate,
};
