#include "formats/int.h"

#include "base/tensor.h"
#include "formats/format.h"

/* A field is its signed value plus 2^(bits-1), which is just what the planes hold. */
static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    layout->fields[ROLE_SCALE] = float_field(dims->scale_dtype, dims->group_size);
    tensors[INT_CODES] = matrix_view(NULL, QC_I32, dims->n, int_words_for(dims, dims->k));
    tensors[INT_SCALES] = matrix_view(NULL, dims->scale_dtype, dims->n, dims->row_groups);
    if (dims->has_zeros) {
        layout->fields[ROLE_ZERO] = integer_field(dims->bits, dims->group_size);
        tensors[INT_ZEROS] =
            matrix_view(NULL, QC_I32, int_words_for(dims, dims->n), dims->row_groups);
    }
}

/* An asymmetric group's range has to be finite in the weight's own type. */
static quantizer_grid grid(const layer_dims *dims) {
    return (quantizer_grid){.steps = (1 << dims->bits) - 1,
                            .symmetric = !dims->has_zeros,
                            .scale_dtype = dims->dtype,
                            .most = dims->has_zeros ? largest_float(dims->dtype) / 2 : INFINITY,
                            .empty_scale = ldexpf(1, 1 - significand_bits(dims->dtype)),
                            .rounds_each_step = true,
                            .clamps_zero = true,
                            .adds_zero_first = true};
}

const weight_format int_format = {
    .name = "int",
    .widths = QC_BIT(4) | QC_BIT(8),
    .params = {{"bits", DIM_BITS},
               {"group_size", DIM_GROUP_SIZE},
               {"k", DIM_K},
               {"dtype", DIM_DTYPE},
               {"sym", DIM_SYMMETRIC}},
    .serving_dtype = QC_F16,
    .tensors = {[INT_CODES] = "packed",
                [INT_SCALES] = "scales",
                [INT_ZEROS] = "packed_zeros",
                [INT_GROUP_INDEX] = "g_idx"},
    .grouping = WHOLE_GROUPS,
    .spells_whole_rows = true,
    .zeros = STORED_IF_NEEDED,
    .group_index = STORED_IF_NEEDED,
    .products = {{.op = "gemm", .has_bias = true}},
    .plain = {.is_signed = true, .zeros_by_output = true},
    .grid = grid,
    .lay_out = lay_out,
    .locate = int_locate,
};
