/* Names the formats that we do not read, so that their files are not called corrupt. */
#include "base/file.h"
#include "base/status.h"
#include "checkpoint/format.h"
#include "checkpoint/roles.h"

#include <strings.h>

static const struct {
    const char *suffix;
    const char *format;
    bool is_read; /* if the config describes it */
} signs[] = {
    {"_scale_inv", "block-scaled FP8", true},
    {".weight_scale", "scaled FP8, INT8 or FP4", true},
    {"_proj_weight_scale", "ModelOpt's stacked experts, of which only FP8 is read", true},
    {".weight.absmax", "bitsandbytes (4-bit)", true},
    {"_proj_blocks", "MXFP4", true},
    {"_weight.blocks", "MXFP4 in gpt-oss's original layout", false},
    {"pre_quant_scale", "ModelOpt with a pre_quant_scale (AWQ or SmoothQuant)", false},
    {".SCB", "bitsandbytes (8-bit, LLM.int8)", false},
    {".q_invperm", "EXL2", false},
    {".trellis", "EXL3", false},
    {".W_q", "HQQ", false},
    {".weight._data", "Quanto", false},
};

/* Suffixes that other models use too, and so count only as a pair. */
static const struct {
    const char *integers, *partner;
    const char *format;
} pairs[] = {{".B", "s", "marlin"},
             {".weight", "biases", "MLX"},
             {".qweight", "zeros", "GPTQ from before groups (float zeros and scales of [N, 1])"}};

void refuse_foreign_method(const settings *config, const char *method) {
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        if ((*format)->method && strcasecmp((*format)->method, method) == 0) {
            return;
        }
    }
    for (const stored_method *const *known = stored_methods; *known; known++) {
        if (strcasecmp((*known)->name, method) == 0) {
            return;
        }
    }
    log_problem(config->log, &unsupported_format, config->file, "",
                "the quant_method \"%.200s\" is not supported", method);
}

bool refuse_small_floats(qc_checkpoint *checkpoint, const stored_tensor *codes) {
    return log_problem(&checkpoint->log, &unsupported_format, codes->info.file, codes->info.name,
                       "its dtype is %s, which is not supported; the only FP8 that is read is "
                       "F8_E4M3, and FP4 must be packed in U8",
                       codes->info.dtype_name);
}

static const char *format_by_pair(const qc_checkpoint *checkpoint, const stored_tensor *tensor) {
    const char *name = tensor->info.name;
    bool words = tensor->info.dtype == QC_I32 || strcmp(tensor->info.dtype_name, "U32") == 0;
    for (size_t i = 0; words && i < LENGTH(pairs); i++) {
        if (has_suffix(name, pairs[i].integers) &&
            has_tensor_under(checkpoint, name, strlen(name) - strlen(pairs[i].integers) + 1,
                             pairs[i].partner)) {
            return pairs[i].format;
        }
    }
    return NULL;
}

static void refuse_by_suffix(qc_checkpoint *checkpoint, const stored_tensor *tensor,
                             bool layers_are_claimed) {
    const qc_stored_tensor *info = &tensor->info;
    size_t i = 0;
    while (i < LENGTH(signs) && !has_suffix(info->name, signs[i].suffix)) {
        i++;
    }
    const char *format = i < LENGTH(signs) ? signs[i].format : format_by_pair(checkpoint, tensor);
    bool is_read = i < LENGTH(signs) && signs[i].is_read;
    if (format && (layers_are_claimed || !is_read)) {
        log_problem(&checkpoint->log, &unsupported_format, info->file, info->name,
                    "this tensor belongs to the format %s, %s", format,
                    is_read ? "but no config that is read describes its layer so"
                            : "which is not supported");
    }
}

/* Without a config, nothing says whether such weights have a scale, or what it means. */
static void refuse_by_dtype(qc_checkpoint *checkpoint, const stored_tensor *tensor) {
    const qc_stored_tensor *info = &tensor->info;
    if (!is_small_float(tensor) || !is_parameter(info)) {
        return;
    }
    if (info->dtype != QC_E4M3) {
        refuse_small_floats(checkpoint, tensor);
        return;
    }
    bool has_blocks = has_tensor_under(checkpoint, info->name, strlen(info->name), "_scale_inv");
    log_problem(&checkpoint->log, &unsupported_format, info->file, info->name,
                "it holds %sFP8 (F8_E4M3), but no config that is read describes its layer so",
                has_blocks ? "block-scaled " : "");
}

void refuse_foreign_tensors(qc_checkpoint *checkpoint, bool layers_are_claimed) {
    const tensor_list *tensors = &checkpoint->header.tensors;
    for (size_t i = 0; i < tensors->count && !checkpoint->log.foreign; i++) {
        const stored_tensor *tensor = &tensors->items[i];
        if (!tensor->info.in_layer) {
            refuse_by_suffix(checkpoint, tensor, layers_are_claimed);
        }
        if (!tensor->info.in_layer && layers_are_claimed && !checkpoint->log.foreign) {
            refuse_by_dtype(checkpoint, tensor);
        }
    }
}
