/* MXFP4 and MXFP8 as compressed-tensors and transformers store them, and gpt-oss's stacks. */
#include "formats/mx.h"

#include "base/file.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/compressed_tensors.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/floats_write.h"

static bool describe(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    const stored_tensor *codes = layer->parts[MX_CODES];
    layer_dims dims;
    bool is_fp4 = strcmp(layer->info.format, "mxfp4") == 0;
    if (!(is_fp4 ? size_e2m1_codes : size_e4m3_codes)(checkpoint, codes, &dims)) {
        return false;
    }
    dims.group_size = MX_GROUP_SIZE;
    return relabel_bytes_as_e8m0(checkpoint, layer, MX_SCALES) &&
           expect_layout(checkpoint, layer, &dims, &bad_tensor, 0);
}

static bool claims_mxfp4(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)checkpoint;
    return compressed_gives_format(config, name, "mxfp4");
}

static bool claims_mxfp8(qc_checkpoint *checkpoint, void *config, const char *name) {
    return has_codes_or_scale(checkpoint, name) && compressed_gives_format(config, name, "mxfp8");
}

static bool claims_scale_inv(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    return has_codes_or_scale(checkpoint, name) ||
           find_tensor(checkpoint, name, "weight_scale_inv");
}

/* These two configs say nothing that is needed but their method. */
static void *read_mxfp8_config(qc_checkpoint *checkpoint) {
    return (void *)config_of_method(checkpoint, MXFP8_METHOD).object;
}

static void *read_gpt_oss_config(qc_checkpoint *checkpoint) {
    return (void *)config_of_method(checkpoint, GPT_OSS_METHOD).object;
}

static void check_unclaimed(qc_checkpoint *checkpoint, void *config) {
    claim_scales_of_activations(checkpoint, config);
}

/* Other tensors' names may end in _blocks or _scales too. */
static bool claims_gpt_oss(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    return has_suffix(name, "_proj") ||
           (find_tensor(checkpoint, name, "_blocks") && find_tensor(checkpoint, name, "_scales"));
}

static bool describe_gpt_oss(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    const stored_tensor *blocks = layer->parts[MX_CODES];
    qc_tensor view = stored_view(blocks);
    if (view.rank != 3 || view.shape[2] != MXFP4_BLOCK_BYTES) {
        return log_problem(&checkpoint->log, &bad_tensor, blocks->info.file, blocks->info.name,
                           "an expert's shape is %s, but must be [N, K / %d, %d]",
                           tensor_shape_text(&view).text, MX_GROUP_SIZE, MXFP4_BLOCK_BYTES);
    }
    qc_tensor packed = matrix_view(NULL, QC_U8, view.shape[0], view.shape[1] * MXFP4_BLOCK_BYTES);
    return expect_stored_dtype(checkpoint, blocks, QC_U8) &&
           relabel_part(checkpoint, layer, MX_CODES, packed) && describe(checkpoint, config, layer);
}

#define MX_LAYOUT(codes_suffix, codes, codes_flags, scales_suffix)                                 \
    .variant = "", .product = "gemm", .dequantize = "dequantize",                                  \
    .parts = {[MX_CODES] = {codes_suffix, codes, PART_TELLTALE | (codes_flags)},                   \
              [MX_SCALES] = {scales_suffix, "scales", PART_TELLTALE | PART_FINITE | PART_SCALES}}, \
    .needs_config = true

static const stored_layout mxfp4_layout = {
    MX_LAYOUT("weight_packed", "packed", 0, "weight_scale"),
    .method = &compressed_tensors_method,
    .stacking = STACKED_IF_RANK_3,
    .claims = claims_mxfp4,
    .describe = describe,
    .part_to_write = mx_part_as_bytes,
};

static const stored_layout mxfp8_layout = {
    MX_LAYOUT("weight", "codes", PART_FINITE, "weight_scale"),
    .method = &compressed_tensors_method,
    .stacking = STACKED_IF_RANK_3,
    .claims = claims_mxfp8,
    .describe = describe,
    .part_to_write = mx_part_as_bytes,
};

static const stored_layout scale_inv_layout = {
    MX_LAYOUT("weight", "codes", PART_FINITE, "weight_scale_inv"),
    .method = &mxfp8_method,
    .stacking = STACKED_IF_RANK_3,
    .claims = claims_scale_inv,
    .describe = describe,
};

static const stored_layout gpt_oss_layout = {
    MX_LAYOUT("_blocks", "packed", 0, "_scales"),
    .method = &gpt_oss_method,
    .stacking = ALWAYS_STACKED,
    .dense_is_transposed = true,
    .claims = claims_gpt_oss,
    .describe = describe_gpt_oss,
    .part_to_write = gpt_oss_part,
};

const stored_method mxfp8_method = {
    .name = MXFP8_METHOD,
    .read_config = read_mxfp8_config,
    .check_unclaimed = check_unclaimed,
};

const stored_method gpt_oss_method = {
    .name = GPT_OSS_METHOD,
    .read_config = read_gpt_oss_config,
    .print_config = gpt_oss_print_config,
};

#define MX_MEMBERS                                                                                 \
    .options = OPTION_SCALE_RULE, .ties_weights = true, .lives_in_model_config = true,             \
    .check_options = check_fixed_group_size, .suit_loaders = mx_suit_loaders,                      \
    .choose = choose_fixed_groups, .quantize = quantizer_quantize

const checkpoint_format mxfp4_checkpoint = {
    .family = "mxfp4", .layouts = {&mxfp4_layout, &gpt_oss_layout}, MX_MEMBERS};
const checkpoint_format mxfp8_checkpoint = {
    .family = "mxfp8", .layouts = {&mxfp8_layout, &scale_inv_layout}, MX_MEMBERS};
