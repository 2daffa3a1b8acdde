#include "formats/gptq.h"

#include "base/tensor.h"
#include "formats/format.h"

/* Version 1 files store each zero point less one, and their readers add it back in three ways. */
enum {
    ADD_AND_WRAP,
    ADD,
    ADD_TO_THE_WORD,
    AS_STORED
};

static layout_field zero_field(const layer_dims *dims) {
    layout_field field = integer_field(dims->bits, dims->group_size);
    bool fields_fill_words = WORD_BITS % dims->bits == 0;
    if (dims->variant == ADD_TO_THE_WORD && fields_fill_words) {
        /* This has a one in each field: 0x11111111 at 4 bits. */
        field.word_addend = UINT32_MAX / ((1u << dims->bits) - 1);
    } else if (dims->variant != AS_STORED) {
        field.addend = 1;
        field.wraps = dims->variant != ADD;
    }
    return field;
}

static void lay_out(layer_layout *layout, qc_tensor *tensors) {
    const layer_dims *dims = &layout->dims;
    layout->n_multiple = layout->k_multiple = codes_in_whole_words(dims->bits);
    layout->weight_dtype = dims->scale_dtype;
    layout->fields[ROLE_ZERO] = zero_field(dims);
    layout->fields[ROLE_SCALE] = float_field(dims->scale_dtype, dims->group_size);
    tensors[GPTQ_CODES] = matrix_view(NULL, QC_I32, dims->k * dims->bits / WORD_BITS, dims->n);
    tensors[GPTQ_ZEROS] =
        matrix_view(NULL, QC_I32, dims->row_groups, dims->n * dims->bits / WORD_BITS);
    tensors[GPTQ_SCALES] = matrix_view(NULL, dims->scale_dtype, dims->row_groups, dims->n);
}

/* The scale has to be a normal f32 value. */
static quantizer_grid grid(const layer_dims *dims) {
    return (quantizer_grid){.steps = (1 << dims->bits) - 1,
                            .symmetric = !dims->has_zeros,
                            .scale_dtype = QC_F32,
                            .least = 0x1p-117f,
                            .most = 0x1p126f,
                            .empty_range = 2,
                            .keeps_low_end_at_zero = true};
}

static void declare_exllama_scratch(const layer_dims *dims, int64_t m, qc_argument *scratch) {
    scratch[0] = (qc_argument){"temp_dq", vector_view(NULL, QC_F16, dims->k * dims->n)};
    scratch[1] = (qc_argument){"temp_state", matrix_view(NULL, QC_F16, m, dims->k)};
}

const weight_format gptq_format = {
    .name = "gptq",
    .widths = QC_BIT(2) | QC_BIT(3) | QC_BIT(4) | QC_BIT(8),
    .params = {{"bits", DIM_BITS},
               {"group_size", DIM_GROUP_SIZE},
               {"zero_rule", DIM_VARIANT},
               {"sym", DIM_SYMMETRIC}},
    .variants = {[ADD_AND_WRAP] = {"v1_wrap"},
                 [ADD] = {"v1_add"},
                 [ADD_TO_THE_WORD] = {"v1_word"},
                 [AS_STORED] = {"v2", .format_name = "gptq_v2"}},
    .serving_dtype = QC_F16,
    .tensors = {[GPTQ_CODES] = "qweight",
                [GPTQ_ZEROS] = "qzeros",
                [GPTQ_SCALES] = "scales",
                [GPTQ_GROUP_INDEX] = "g_idx"},
    .grouping = RAGGED_GROUPS,
    .spells_whole_rows = true,
    .zeros = ALWAYS_STORED,
    .group_index = USUALLY_STORED,
    .has_shards = true,
    .products = {{.op = "gemm", .has_bias = true},
                 {.op = "exllama",
                  .widths = QC_BIT(4),
                  .dtypes = QC_BIT(QC_F16),
                  .has_bias = true,
                  .group_multiple = 8, /* its groups hold whole words */
                  .switches = {{"always-fused", {"matmul_recons_thd", QC_PARAM_INT, 0}},
                               {"never-fused", {"matmul_recons_thd", QC_PARAM_INT, 1}},
                               {"fused-remap", {"matmul_fused_remap", QC_PARAM_BOOL, true}},
                               {"no-half2", {"matmul_no_half2", QC_PARAM_BOOL, true}}},
                  .declare_scratch = declare_exllama_scratch}},
    .grid = grid,
    .lay_out = lay_out,
    .locate = gptq_locate,
};
