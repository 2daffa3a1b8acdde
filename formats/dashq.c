#include "formats/dashq.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "formats/format.h"

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    int64_t count = dims->n * dims->k;
    int64_t per_word = WORD_BITS / dims->bits;
    bool has_spare_bits = WORD_BITS % dims->bits != 0;
    layout->row_period = has_spare_bits ? per_word / gcd_i64(per_word, dims->k) : 1;
    layout->step_dtype = layout->weight_dtype = dims->dtype;
    layout->fields[ROLE_SCALE] = float_field(dims->scale_dtype, dims->group_size);
    layout->fields[ROLE_ZERO] = float_field(dims->zero_dtype, dims->group_size);
    layout->fields[ROLE_SCALE].is_whole_tensor = layout->fields[ROLE_ZERO].is_whole_tensor = true;
    tensors[DASHQ_CODES] = vector_view(NULL, QC_I32, ceil_div(count, per_word));
    tensors[DASHQ_SCALES] = matrix_view(NULL, dims->scale_dtype, count / dims->group_size, 1);
    tensors[DASHQ_ZEROS] = matrix_view(NULL, dims->zero_dtype, count / dims->group_size, 1);
}

/* The scale, which is the range over the steps, has to be finite in f16. */
static quantizer_grid grid(const layer_dims *dims) {
    float steps = (float)((1 << dims->bits) - 1);
    return (quantizer_grid){.steps = steps,
                            .scale_dtype = QC_F16,
                            .fractional_zero = true,
                            .most = steps * HALF_RANGE_OF_F16,
                            .least_scale = 0x1p-24f,
                            .adds_zero_first = true};
}

const weight_format dashq_format = {
    .name = "dashq",
    .widths = QC_BIT(9) - QC_BIT(1), /* 1 to 8 */
    .params = {{"nbits", DIM_BITS},
               {"group_size", DIM_GROUP_SIZE},
               {"out_features", DIM_N},
               {"quant_in_features", DIM_K},
               {"numel", DIM_COUNT},
               {"dtype", DIM_DTYPE}},
    .serving_dtype = QC_F16,
    .tensors = {[DASHQ_CODES] = "W_q_packed", [DASHQ_SCALES] = "scale", [DASHQ_ZEROS] = "zero"},
    .grouping = FLAT_GROUPS,
    .zeros = ALWAYS_STORED,
    .usual_scale_dtype = QC_F16,
    .scale_dtype_rule = SCALES_USUAL,
    .bias = BIAS_LIKE_X,
    .products = {{.op = "gemm", .has_bias = true}},
    .grid = grid,
    .lay_out = lay_out,
    .locate = dashq_locate,
};
