/* NVFP4. ModelOpt stores the tensor's scale, and compressed-tensors its reciprocal. */
#include "formats/nvfp4.h"

#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/compressed_tensors.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/floats_write.h"
#include "checkpoint/formats/modelopt.h"

static bool describe(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    layer_dims dims;
    if (!size_e2m1_codes(checkpoint, layer->parts[NVFP4_CODES], &dims)) {
        return false;
    }
    dims.group_size = NVFP4_GROUP_SIZE;
    return expect_stored_dtype(checkpoint, layer->parts[NVFP4_TENSOR_SCALE], QC_NONE) &&
           expect_lone_scale(checkpoint, layer, NVFP4_TENSOR_SCALE, 1) &&
           expect_layout(checkpoint, layer, &dims, &bad_tensor, QC_BIT(NVFP4_TENSOR_SCALE));
}

static bool claims_compressed(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)checkpoint;
    return compressed_gives_format(config, name, "nvfp4");
}

static bool claims_modelopt(qc_checkpoint *checkpoint, void *config, const char *name) {
    return has_codes_or_scale(checkpoint, name) &&
           modelopt_gives_format(checkpoint, config, name, "nvfp4");
}

static qc_status widen_scale(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    (void)layer;
    return layer_convert(loaded, "tensor_scale", QC_F32, error);
}

static qc_status invert_scale(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    TRY(widen_scale(layer, loaded, error));
    float *scale = qc_loaded_tensor(loaded, "tensor_scale")->data;
    *scale = 1 / *scale;
    return QC_OK;
}

static void check_divisor(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    const stored_tensor *stored = layer->parts[NVFP4_TENSOR_SCALE];
    qc_tensor tensor;
    if (!log_status(log, stored_load(stored, &tensor, &log->error))) {
        return;
    }
    float divisor = tensor_float(&tensor, 0);
    qc_tensor_free(&tensor);
    if (isinf(1 / divisor)) {
        log_problem(log, &not_finite, stored->info.file, stored->info.name,
                    "it is %g, and divides every weight, so none is finite", (double)divisor);
    }
}

#define NVFP4_LAYOUT(codes_suffix, scale_suffix, scale_flags)                                      \
    .variant = "", .product = "gemm", .dequantize = "dequantize",                                  \
    .parts = {[NVFP4_CODES] = {codes_suffix, "packed", PART_TELLTALE},                             \
              [NVFP4_SCALES] = {"weight_scale", "scales", PART_TELLTALE | PART_POSITIVE_SCALES},   \
              [NVFP4_TENSOR_SCALE] = {scale_suffix, "tensor_scale", scale_flags}},                 \
    .needs_config = true, .stacking = STACKED_IF_RANK_3, .describe = describe

static const stored_layout compressed_layout = {
    NVFP4_LAYOUT("weight_packed", "weight_global_scale", PART_FINITE | PART_NOT_NEGATIVE),
    .method = &compressed_tensors_method,
    .claims = claims_compressed,
    .check_values = check_divisor,
    .finish_load = invert_scale,
    .holds = nvfp4_holds_reciprocal,
    .part_to_write = nvfp4_compressed_part,
};

static const stored_layout modelopt_layout = {
    NVFP4_LAYOUT("weight", "weight_scale_2", PART_POSITIVE_SCALES),
    .method = &modelopt_method,
    .claims = claims_modelopt,
    .finish_load = widen_scale,
    .part_to_write = nvfp4_modelopt_part,
};

const checkpoint_format nvfp4_checkpoint = {
    .family = "nvfp4",
    .layouts = {&compressed_layout, &modelopt_layout},
    .ties_weights = true,
    .lives_in_model_config = true,
    .check_options = check_fixed_group_size,
    .suit_loaders = nvfp4_suit_loaders,
    .choose = choose_fixed_groups,
    .quantize = nvfp4_quantize,
};
