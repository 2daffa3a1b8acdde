/* FP8, as compressed-tensors, ModelOpt and the quant_method "fp8" store it. Every scale multiplies,
 * whatever its name, and only the config gives the size of a block. */
#include "formats/fp8.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/compressed_tensors.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/floats_write.h"
#include "checkpoint/formats/modelopt.h"
#include "checkpoint/roles.h"

#include <inttypes.h>
#include <strings.h>

static const block_shape whole_tensor = {WHOLE, WHOLE};

typedef struct fp8_config {
    settings file;
    block_shape block;
    bool broken; /* and already reported */
} fp8_config;

static void *read_config(qc_checkpoint *checkpoint) {
    problem_log *log = &checkpoint->log;
    settings file = config_of_method(checkpoint, FP8_METHOD);
    fp8_config *config = file.object ? pool_allocate(&log->memory, 1, sizeof *config) : NULL;
    if (!config) {
        return NULL;
    }
    size_t errors = log->errors;
    *config = (fp8_config){file, setting_block(&file, "weight_block_size", whole_tensor), false};
    const char *type = setting_text(&file, "fmt", "e4m3");
    if (strcasecmp(type, "e4m3") != 0) {
        log_problem(log, &unsupported_format, file.file, "",
                    "the fmt \"%.200s\" of FP8 is not supported; only e4m3 is", type);
    }
    config->broken = log->errors > errors;
    return config;
}

static void check_unclaimed(qc_checkpoint *checkpoint, void *config) {
    claim_scales_of_activations(checkpoint, ((const fp8_config *)config)->file.object);
}

static bool expect_block_scales(qc_checkpoint *checkpoint, layer_entry *layer,
                                const layer_dims *dims) {
    const stored_tensor *scales = layer->parts[FP8_SCALES];
    qc_tensor actual = stored_view(scales);
    qc_tensor wanted = matrix_view(NULL, actual.dtype, ceil_div(dims->n, dims->block_rows),
                                   ceil_div(dims->k, dims->group_size));
    if (actual.dtype != QC_E8M0 && !expect_stored_dtype(checkpoint, scales, QC_NONE)) {
        return false;
    }
    if (actual.rank == 1 && actual.shape[0] == wanted.shape[0] && wanted.shape[1] == 1) {
        return relabel_part(checkpoint, layer, FP8_SCALES, wanted);
    }
    return tensor_same_shape(&actual, &wanted) ||
           log_problem(&checkpoint->log, &config_mismatch, scales->info.file, scales->info.name,
                       "its shape is %s, but N = %" PRId64 ", K = %" PRId64
                       " and blocks of %" PRId64 " x %" PRId64 " call for %s",
                       tensor_shape_text(&actual).text, dims->n, dims->k, dims->block_rows,
                       dims->group_size, tensor_shape_text(&wanted).text);
}

static bool describe(qc_checkpoint *checkpoint, layer_entry *layer, block_shape block) {
    layer_dims dims;
    if (!size_e4m3_codes(checkpoint, layer->parts[FP8_CODES], &dims) ||
        !relabel_bytes_as_e8m0(checkpoint, layer, FP8_SCALES)) {
        return false;
    }
    dims.block_rows = block.rows == WHOLE ? dims.n : block.rows;
    dims.group_size = block.columns == WHOLE ? dims.k : block.columns;
    bool has_scales = block.rows == WHOLE ? expect_lone_scale(checkpoint, layer, FP8_SCALES, 2)
                                          : expect_block_scales(checkpoint, layer, &dims);
    return has_scales &&
           expect_layout(checkpoint, layer, &dims, &config_mismatch, QC_BIT(FP8_SCALES));
}

static qc_status widen_e8m0(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    bool is_e8m0 = layer->parts[FP8_SCALES]->info.dtype == QC_E8M0;
    return is_e8m0 ? layer_convert(loaded, "scales", QC_F32, error) : QC_OK;
}

static bool claims_compressed(qc_checkpoint *checkpoint, void *config, const char *name) {
    return has_codes_or_scale(checkpoint, name) && compressed_gives_format(config, name, "fp8");
}

static bool describe_compressed(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    return describe(checkpoint, layer, compressed_scheme_for(config, layer->info.name)->block);
}

static bool claims_modelopt(qc_checkpoint *checkpoint, void *config, const char *name) {
    return has_codes_or_scale(checkpoint, name) &&
           modelopt_gives_format(checkpoint, config, name, "fp8");
}

static bool claims_modelopt_stack(qc_checkpoint *checkpoint, void *config, const char *name) {
    return modelopt_gives_format(checkpoint, config, name, "fp8");
}

static bool describe_modelopt(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    return describe(checkpoint, layer, whole_tensor);
}

static bool has_somewhere(const qc_checkpoint *checkpoint, const char *name, const char *suffix) {
    return find_tensor(checkpoint, name, suffix) || may_lie_elsewhere(checkpoint, name, suffix);
}

/* vLLM calls the scale weight_scale. */
static bool claims_weight_scale(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    return has_somewhere(checkpoint, name, "weight_scale");
}

/* DeepSeek-V4 calls it scale, as dense models call other things. */
static bool claims_scale(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    return has_codes_or_scale(checkpoint, name) && has_somewhere(checkpoint, name, "scale");
}

/* Mistral calls it qscale_weight. */
static bool claims_qscale(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    return has_somewhere(checkpoint, name, "qscale_weight");
}

/* If a layer has no scale under any name, this is the one that is reported missing. */
static bool claims_scale_inv(qc_checkpoint *checkpoint, void *config, const char *name) {
    const stored_tensor *weight = find_tensor(checkpoint, name, "weight");
    if (weight && (weight->info.dtype == QC_I8 || weight->info.dtype == QC_U8)) {
        return log_problem(&checkpoint->log, &unsupported_format, weight->info.file, name,
                           "its weight is %s, not FP8. Packed FP4 in an FP8 checkpoint, as in "
                           "experts with the expert_dtype fp4, is not supported",
                           weight->info.dtype_name);
    }
    return find_tensor(checkpoint, name, "weight_scale_inv") ||
           (has_codes_or_scale(checkpoint, name) &&
            !claims_weight_scale(checkpoint, config, name) &&
            !claims_scale(checkpoint, config, name) && !claims_qscale(checkpoint, config, name));
}

static bool claims_stack(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)config;
    const stored_tensor *codes = find_tensor(checkpoint, name, "");
    return strcmp(last_component(name), "weight") != 0 &&
           !(codes && (codes->info.dtype == QC_I8 || codes->info.dtype == QC_U8));
}

static bool describe_plain(qc_checkpoint *checkpoint, void *context, layer_entry *layer) {
    const fp8_config *config = context;
    return !config->broken && describe(checkpoint, layer, config->block);
}

#define FP8_LAYOUT(codes_suffix, scales_suffix)                                                    \
    .variant = "", .product = "gemm", .dequantize = "dequantize",                                  \
    .parts = {[FP8_CODES] = {codes_suffix, "codes", PART_TELLTALE | PART_FINITE},                  \
              [FP8_SCALES] = {scales_suffix, "scales", PART_TELLTALE | PART_POSITIVE_SCALES}},     \
    .needs_config = true, .finish_load = widen_e8m0

static const stored_layout compressed_layout = {
    FP8_LAYOUT("weight", "weight_scale"), .method = &compressed_tensors_method,
    .stacking = STACKED_IF_RANK_3,        .claims = claims_compressed,
    .describe = describe_compressed,      .part_to_write = fp8_compressed_part,
};

static const stored_layout modelopt_layout = {
    FP8_LAYOUT("weight", "weight_scale"), .method = &modelopt_method,
    .stacking = STACKED_IF_RANK_3,        .claims = claims_modelopt,
    .describe = describe_modelopt,        .holds = fp8_holds_lone_scale,
};

#define PLAIN_LAYOUT(scales_suffix)                                                                \
    FP8_LAYOUT("weight", scales_suffix), .method = &fp8_method, .stacking = STACKED_IF_RANK_3,     \
                                         .describe = describe_plain, .holds = fp8_holds_like_first

static const stored_layout scale_inv_layout = {PLAIN_LAYOUT("weight_scale_inv"),
                                               .claims = claims_scale_inv};
static const stored_layout vllm_layout = {PLAIN_LAYOUT("weight_scale"),
                                          .claims = claims_weight_scale};
static const stored_layout deepseek_layout = {PLAIN_LAYOUT("scale"), .claims = claims_scale};
static const stored_layout mistral_layout = {PLAIN_LAYOUT("qscale_weight"),
                                             .claims = claims_qscale};

static const stored_layout stack_layout = {
    FP8_LAYOUT("", "_scale_inv"), .method = &fp8_method,      .stacking = ALWAYS_STACKED,
    .claims = claims_stack,       .describe = describe_plain, .holds = fp8_holds_like_first,
};

static const stored_layout modelopt_stack_layout = {
    FP8_LAYOUT("", "_weight_scale"), .method = &modelopt_method,    .stacking = ALWAYS_STACKED,
    .claims = claims_modelopt_stack, .describe = describe_modelopt, .holds = fp8_holds_lone_scale,
};

const stored_method fp8_method = {
    .name = FP8_METHOD,
    .read_config = read_config,
    .check_unclaimed = check_unclaimed,
    .print_config = fp8_print_config,
};

const checkpoint_format fp8_checkpoint = {
    .family = "fp8",
    .layouts = {&compressed_layout, &modelopt_layout, &scale_inv_layout, &vllm_layout,
                &deepseek_layout, &mistral_layout, &stack_layout, &modelopt_stack_layout},
    .config_file = MODELOPT_CONFIG,
    .options = OPTION_BLOCK_ROWS,
    .ties_weights = true,
    .lives_in_model_config = true,
    .check_options = fp8_check_options,
    .suit_loaders = fp8_suit_loaders,
    .choose = fp8_choose,
    .quantize = quantizer_quantize,
};
