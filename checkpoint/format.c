#include "checkpoint/format.h"

#include "base/file.h"
#include "base/status.h"
#include "checkpoint/gguf/types.h"
#include "formats/list.h"

#define DECLARE_FORMAT(name) extern const checkpoint_format name##_checkpoint;
#define ADDRESS_OF_FORMAT(name) &name##_checkpoint,

FOR_EACH_SAFETENSORS_FORMAT(DECLARE_FORMAT)
const checkpoint_format *const checkpoint_formats[] = {
    FOR_EACH_SAFETENSORS_FORMAT(ADDRESS_OF_FORMAT) NULL};

extern const stored_method compressed_tensors_method, fp8_method, modelopt_method, gpt_oss_method,
    mxfp8_method;
const stored_method *const stored_methods[] = {&compressed_tensors_method,
                                               &fp8_method,
                                               &modelopt_method,
                                               &gpt_oss_method,
                                               &mxfp8_method,
                                               NULL};

const checkpoint_format *checkpoint_format_named(const char *name) {
    const qc_format_info *info = NULL;
    if (qc_format_find(name, &info, NULL) != QC_OK) {
        return NULL;
    }
    const checkpoint_format *const *format = checkpoint_formats;
    while (*format && strcmp((*format)->family, info->family) != 0) {
        format++;
    }
    return *format;
}

bool format_has_width(const char *name, int64_t bits) {
    const qc_format_info *info = NULL;
    return bits > 0 && bits < 32 && qc_format_find(name, &info, NULL) == QC_OK &&
           (info->bits & QC_BIT(bits));
}

qc_status layout_find(const qc_stored_layer *layer, const stored_layout **found, qc_error *error) {
    const char *variant = layer->variant ? layer->variant : "";
    const checkpoint_format *format = checkpoint_format_named(layer->format);
    *found = is_dense(layer) ? &dense_layout : NULL;
    if (is_gguf_format(layer->format)) {
        *found = &gguf_layout;
    }
    for (size_t i = 0; format && format->layouts[i] && !*found; i++) {
        if (strcmp(format->layouts[i]->variant, variant) == 0) {
            *found = format->layouts[i];
        }
    }
    return *found ? QC_OK
                  : QC_FAIL(error, QC_ERROR_VALUE, "no layer has the format '%s' and variant '%s'",
                            layer->format, variant);
}

const part *layout_part_of(const stored_layout *kind, const char *tensor_name) {
    size_t size = strlen(tensor_name);
    for (const part *each = kind->parts; each < kind->parts + MAX_PARTS && each->suffix; each++) {
        size_t suffix_size = strlen(each->suffix);
        if (suffix_size > 0 && size > suffix_size && has_suffix(tensor_name, each->suffix) &&
            has_prefix(tensor_name + size - suffix_size - 1, suffix_separator(each->suffix))) {
            return each;
        }
    }
    return NULL;
}

bool is_part_of_any_layout(const char *tensor_name, unsigned flags) {
    for (const checkpoint_format *const *format = checkpoint_formats; *format; format++) {
        for (const stored_layout *const *kind = (*format)->layouts; *kind; kind++) {
            const part *found = layout_part_of(*kind, tensor_name);
            if (found && (*kind)->stacking != ALWAYS_STACKED && (found->flags & flags) == flags) {
                return true;
            }
        }
    }
    return false;
}

qc_dtype loaded_dtype(const layer_entry *layer, int index) {
    const stored_tensor *tensor = layer->parts[index];
    bool is_widened = (layer->layout->parts[index].flags & PART_WIDENED) && is_float8(tensor);
    return is_widened ? QC_F16 : tensor->info.dtype;
}
