#include "formats/awq.h"

#include "base/tensor.h"
#include "formats/format.h"

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    int64_t words = dims->n / AWQ_OUTPUTS_PER_WORD;
    layout->n_multiple = AWQ_OUTPUTS_PER_WORD;
    layout->weight_dtype = dims->scale_dtype;
    layout->fields[ROLE_ZERO] = integer_field(dims->bits, dims->group_size);
    layout->fields[ROLE_SCALE] = float_field(dims->scale_dtype, dims->group_size);
    tensors[AWQ_CODES] = matrix_view(NULL, QC_I32, dims->k, words);
    tensors[AWQ_ZEROS] = matrix_view(NULL, QC_I32, dims->row_groups, words);
    tensors[AWQ_SCALES] = matrix_view(NULL, dims->scale_dtype, dims->row_groups, dims->n);
}

/* A group's range has to be finite in f16. */
static quantizer_grid grid(const layer_dims *dims) {
    return (quantizer_grid){.steps = (1 << dims->bits) - 1,
                            .scale_dtype = QC_F16,
                            .most = HALF_RANGE_OF_F16,
                            .least_range = 1e-5f,
                            .range_may_omit_zero = true,
                            .rounds_each_step = true,
                            .clamps_zero = true};
}

const weight_format awq_format = {
    .name = "awq",
    .widths = QC_BIT(4),
    .params = {{"group_size", DIM_GROUP_SIZE}},
    .serving_dtype = QC_F16,
    .tensors = {[AWQ_CODES] = "qweight", [AWQ_ZEROS] = "qzeros", [AWQ_SCALES] = "scales"},
    .grouping = WHOLE_GROUPS,
    .spells_whole_rows = true,
    .zeros = ALWAYS_STORED,
    .products = {{.op = "gemm", .has_bias = true}},
    .grid = grid,
    .lay_out = lay_out,
    .locate = awq_locate,
};
