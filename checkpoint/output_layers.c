/* Writing a layer: choosing its layout, and giving each of its parts a name and a shape. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/output.h"

enum {
    BIAS = MAX_PARTS /* an index after those of the parts */
};

/* Whether the stack's tensors are NAME and its like, not NAME.weight. */
static bool has_bare_name(const output *to, const checkpoint_format *format,
                          const qc_stored_layer *layer) {
    bool is_possible = false;
    for (const stored_layout *const *kind = format->layouts; *kind; kind++) {
        is_possible |= (*kind)->stacking == ALWAYS_STACKED;
    }
    return layer->stack && is_possible &&
           !(to->source &&
             has_tensor_under(to->source, layer->stack, strlen(layer->stack), ".weight"));
}

/* NULL if the output's method has no layout for the layer. */
static const stored_layout *layout_to_write(const output *to, const qc_stored_layer *layer) {
    const stored_layout *usual = NULL;
    if (layout_find(layer, &usual, NULL) != QC_OK || !usual->method || !to->method) {
        return usual;
    }
    const checkpoint_format *format = checkpoint_format_named(layer->format);
    bool is_bare = has_bare_name(to, format, layer);
    const stored_layout *const *kind = format->layouts;
    while (*kind &&
           ((*kind)->method != to->method || ((*kind)->stacking == ALWAYS_STACKED) != is_bare)) {
        kind++;
    }
    return *kind;
}

/* The first layer that the output's method cannot hold, or NULL. */
static const qc_loaded_layer *first_misfit(const output *to, const qc_loaded_layer *layers,
                                           size_t count) {
    const qc_stored_layer *first = NULL;
    for (size_t i = 0; i < count; i++) {
        const stored_layout *kind = layout_to_write(to, &layers[i].info);
        first = first || is_dense(&layers[i].info) ? first : &layers[i].info;
        if (!kind || (kind->holds && !kind->holds(&layers[i], first))) {
            return &layers[i];
        }
    }
    return NULL;
}

qc_status output_choose_method(output *to, const qc_loaded_layer *layers, size_t count,
                               qc_error *error) {
    to->method = stored_methods[0];
    const qc_loaded_layer *misfit = first_misfit(to, layers, count);
    if (!misfit) {
        return QC_OK;
    }
    for (const stored_method *const *method = stored_methods + 1; *method; method++) {
        to->method = *method;
        if (!first_misfit(to, layers, count)) {
            return QC_OK;
        }
    }
    return QC_FAIL(error, QC_ERROR_VALUE,
                   "%.300s: no kind of checkpoint holds this %s layer exactly, together with the "
                   "others; save it apart from them",
                   misfit->info.name, misfit->info.format);
}

void output_expect_layer(output *to, const qc_stored_layer *layer) {
    if (to->block.rows == 0 && strcmp(layer->format, "fp8") == 0 && !has_whole_rows(layer)) {
        to->block = (block_shape){max_i64(layer->block_rows, 1), layer->group_size};
    }
}

const qc_stored_layer *first_quantized_layer(const output *to) {
    const qc_stored_layer *layer = to->layers.items;
    while (is_dense(layer)) {
        layer++;
    }
    return layer;
}

/* The result may point into `buffer`. */
static qc_tensor part_to_write(const output *to, const stored_layout *kind,
                               const qc_loaded_layer *layer, int index, part_buffer *buffer) {
    if (index == BIAS) {
        return *qc_loaded_tensor(layer, "bias");
    }
    if (kind->part_to_write) {
        return kind->part_to_write(to, layer, index, buffer);
    }
    if (!(kind->parts[index].flags & PART_SIZES)) {
        return *qc_loaded_tensor(layer, kind->parts[index].argument);
    }
    buffer->sizes[0] = layer->info.out_features;
    buffer->sizes[1] = layer->info.in_features;
    return vector_view(buffer->sizes, QC_I64, 2);
}

int64_t output_layer_bytes(const output *to, const qc_loaded_layer *layer) {
    const stored_layout *kind = layout_to_write(to, &layer->info);
    int64_t bytes = 0;
    for (int i = 0; i < MAX_PARTS && kind->parts[i].suffix; i++) {
        part_buffer buffer;
        qc_tensor tensor = part_to_write(to, kind, layer, i, &buffer);
        bytes += (int64_t)qc_tensor_bytes(&tensor);
    }
    return bytes;
}

static bool is_written_stacked(const stored_layout *kind, const qc_stored_layer *layer) {
    return layer->stack && kind->stacking != NEVER_STACKED;
}

size_t layers_written_with(const output *to, const qc_stored_layer *layer) {
    bool is_stacked = is_written_stacked(layout_to_write(to, layer), layer);
    return is_stacked ? (size_t)max_i64(layer->experts, 1) : 1;
}

static qc_status output_transposed(output *to, const char *name, const qc_tensor *tensor,
                                   qc_error *error) {
    qc_tensor transposed;
    TRY(tensor_transpose(tensor, &transposed, error));
    qc_status status = output_tensor(to, name, &transposed, error);
    qc_tensor_free(&transposed);
    return status;
}

static qc_status output_part(output *to, const stored_layout *kind, const qc_loaded_layer *layers,
                             size_t count, int index, qc_error *error) {
    part bias = {bias_suffix(kind), "bias", PART_OPTIONAL};
    const part *stored = index == BIAS ? &bias : &kind->parts[index];
    const qc_stored_layer *info = &layers[0].info;
    part_buffer buffer;
    qc_tensor tensor = part_to_write(to, kind, layers, index, &buffer);
    if (!tensor_present(&tensor)) {
        return stored->flags & PART_OPTIONAL
                   ? QC_OK
                   : QC_FAIL(error, QC_ERROR_VALUE, "it lacks the tensor %s", stored->argument);
    }
    bool is_stacked = is_written_stacked(kind, info);
    const char *module = is_stacked ? info->stack : info->name;
    const char *name = to->writing ? ""
                                   : pool_print(&to->memory, "%s%s%s", module,
                                                suffix_separator(stored->suffix), stored->suffix);
    if (!is_stacked) {
        bool transposes = kind == &dense_layout && info->transposed && index != BIAS;
        return (transposes ? output_transposed : output_tensor)(to, name, &tensor, error);
    }
    for (size_t i = 0; i < count; i++) {
        tensor = part_to_write(to, kind, &layers[i], index, &buffer);
        TRY(output_slice(to, name, &tensor, (int64_t)i, (int64_t)count, error));
    }
    return QC_OK;
}

static qc_status plan_layer(output *to, const stored_layout *kind, const qc_stored_layer *layer,
                            qc_error *error) {
    const checkpoint_format *format = checkpoint_format_named(layer->format);
    if (format && !to->format) {
        to->format = format;
        to->method = kind->method;
    }
    if (format && format != to->format && !(kind->method && kind->method == to->method)) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "it is %s, but earlier layers are %s, and such a checkpoint has one format",
                       layer->format, to->format->family);
    }
    LIST_ADD(&to->memory, to->layers, *layer);
    return QC_OK;
}

static qc_status note_layer(output *to, const qc_loaded_layer *layer, qc_error *error) {
    if (to->method) {
        return to->method->note_layer ? to->method->note_layer(to, layer, error) : QC_OK;
    }
    return to->format->note_layer ? to->format->note_layer(to, layer, error) : QC_OK;
}

qc_status output_layers(output *to, const qc_loaded_layer *layers, size_t count, qc_error *error) {
    const stored_layout *kind = NULL;
    TRY(layout_find(&layers[0].info, &kind, error));
    kind = layout_to_write(to, &layers[0].info);
    /* A config knows a stack as one module. */
    qc_loaded_layer module = layers[0];
    module.info.name =
        is_written_stacked(kind, &module.info) ? module.info.stack : module.info.name;
    if (!to->writing) {
        TRY(plan_layer(to, kind, &module.info, error));
    } else if (kind != &dense_layout) {
        TRY(note_layer(to, &module, error));
    }
    for (int i = 0; i < MAX_PARTS && kind->parts[i].suffix; i++) {
        TRY(output_part(to, kind, layers, count, i, error));
    }
    return output_part(to, kind, layers, count, BIAS, error);
}

qc_status output_layer(output *to, const qc_loaded_layer *layer, qc_error *error) {
    return output_layers(to, layer, 1, error);
}
