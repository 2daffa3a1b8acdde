#include "checkpoint/formats/format.h"

const checkpoint_format *const checkpoint_formats[] = {&sym4_checkpoint, &gptq_checkpoint,
                                                       &dashq_checkpoint, &orbit_checkpoint, NULL};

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

qc_status layout_find(const qc_stored_layer *layer, const layout **found, qc_error *error) {
    const char *variant = layer->variant ? layer->variant : "";
    const checkpoint_format *format = checkpoint_format_named(layer->format);
    *found = is_dense(layer) ? &dense_layout : NULL;
    for (size_t i = 0; format && format->layouts[i]; i++) {
        if (strcmp(format->layouts[i]->variant, variant) == 0) {
            *found = format->layouts[i];
        }
    }
    return *found ? QC_OK
                  : QC_FAIL(error, QC_ERROR_VALUE, "no layer has the format '%s' and variant '%s'",
                            layer->format, variant);
}
