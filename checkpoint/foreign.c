/* Names the formats that we do not read, so that their files are not called corrupt. */
#include "base/file.h"
#include "base/status.h"
#include "checkpoint/format.h"

#include <strings.h>

static const struct {
    const char *suffix;
    const char *format;
} signs[] = {
    {".weight_scale_inv", "block-scaled FP8"},
    {".weight_scale", "scaled FP8, INT8 or FP4 (with no config that is read)"},
    {".weight.absmax", "bitsandbytes (4-bit)"},
    {".SCB", "bitsandbytes (8-bit)"},
    {".q_invperm", "EXL2"},
    {".trellis", "EXL3"},
    {".W_q", "HQQ"},
    {".weight._data", "Quanto"},
    {"_proj_blocks", "MXFP4"},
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
    log_problem(config->log, &unsupported_format, config->file, "",
                "the quant_method \"%.200s\" is not supported", method);
}

static const char *foreign_format(qc_checkpoint *checkpoint, const stored_tensor *tensor,
                                  bool layers_are_claimed) {
    const char *name = tensor->info.name;
    for (size_t i = 0; i < LENGTH(signs); i++) {
        if (has_suffix(name, signs[i].suffix) &&
            (layers_are_claimed || !is_part_of_any_layout(name, 0))) {
            return signs[i].format;
        }
    }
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

void refuse_foreign_tensors(qc_checkpoint *checkpoint, bool layers_are_claimed) {
    const tensor_list *tensors = &checkpoint->header.tensors;
    for (size_t i = 0; i < tensors->count && !checkpoint->log.foreign; i++) {
        const stored_tensor *tensor = &tensors->items[i];
        const char *format =
            tensor->info.in_layer ? NULL : foreign_format(checkpoint, tensor, layers_are_claimed);
        if (format) {
            log_problem(&checkpoint->log, &unsupported_format, tensor->info.file, tensor->info.name,
                        "this tensor belongs to the format %s, which is not supported", format);
        }
    }
}
