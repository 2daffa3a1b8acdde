#include "base/float_mode.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/conversion.h"
#include "checkpoint/gguf/gguf.h"

#define NO_GGUF_OUTPUT "GGUF is only read; llama.cpp writes it"

/* Reading refuses a quantized layer whose scales or bias are not finite. */
static qc_status check_finite_parts(const qc_loaded_layer *layer, const stored_layout *kind,
                                    qc_error *error) {
    bool finite = first_not_finite(qc_loaded_tensor(layer, "bias")) < 0;
    for (const part *each = kind->parts; each < kind->parts + MAX_PARTS; each++) {
        finite &= !(each->flags & PART_FINITE) || (each->flags & PART_NOT_LOADED) ||
                  first_not_finite(qc_loaded_tensor(layer, each->argument)) < 0;
    }
    return finite ? QC_OK : QC_FAIL(error, QC_ERROR_VALUE, "it holds NaN or infinity");
}

/* A caller's layer is checked as an operation on it would be, so that what is saved loads. */
static qc_status check_layer(const qc_loaded_layer *layer, qc_error *error) {
    const stored_layout *kind = NULL;
    TRY(layout_find(&layer->info, &kind, error));
    if (kind == &gguf_layout) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, NO_GGUF_OUTPUT);
    }
    if (layer->info.group_size < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "its group_size is negative; for a whole row, give in_features");
    }
    qc_tensor weight = *qc_loaded_tensor(layer, "weight");
    if (kind->dequantize) {
        qc_call call;
        TRY(qc_loaded_layer_call(layer, kind->dequantize, &call, error));
        TRY(qc_plan(&call, error));
        TRY(qc_check_tables(&call, error));
        weight = *qc_output(&call, "weight");
    }
    const qc_tensor *bias = qc_loaded_tensor(layer, "bias");
    qc_tensor matrix = matrix_view(NULL, QC_F32, layer->info.out_features, layer->info.in_features);
    qc_tensor vector = vector_view(NULL, QC_F32, layer->info.out_features);
    if (!is_float_dtype(weight.dtype) || !tensor_same_shape(&weight, &matrix) ||
        (tensor_present(bias) &&
         (!is_float_dtype(bias->dtype) || !tensor_same_shape(bias, &vector)))) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "its tensors are not those of a %s layer of floats",
                       tensor_shape_text(&matrix).text);
    }
    return kind == &dense_layout ? QC_OK : check_finite_parts(layer, kind, error);
}

static bool is_like(const qc_loaded_layer *a, const qc_loaded_layer *b) {
    bool is_same = strcmp(a->info.format, b->info.format) == 0 &&
                   a->info.group_size == b->info.group_size &&
                   a->info.block_rows == b->info.block_rows;
    for (int i = 0; i < QC_MAX_INPUTS && a->tensors[i].name; i++) {
        const qc_tensor *tensor = &a->tensors[i].tensor;
        const qc_tensor *other = qc_loaded_tensor(b, a->tensors[i].name);
        is_same &= tensor->dtype == other->dtype && tensor_same_shape(tensor, other);
    }
    return is_same;
}

/* `available` counts the layers from the stack's first to the caller's last. */
static qc_status check_stack(const qc_loaded_layer *layers, size_t count, size_t available,
                             qc_error *error) {
    for (size_t i = 0; count > 1 && i < count; i++) {
        const qc_loaded_layer *expert = i < available ? &layers[i] : NULL;
        if (!expert || !expert->info.stack || strcmp(expert->info.stack, layers->info.stack) != 0 ||
            expert->info.expert != (int64_t)i || !is_like(expert, layers) ||
            !is_like(layers, expert)) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "expert %zu of its stack is absent, out of order, or of another format "
                           "or shape",
                           i);
        }
    }
    return QC_OK;
}

static qc_status blame(const qc_loaded_layer *layer, qc_status status, qc_error *error) {
    if (status != QC_OK) {
        error_prefix(error, "%.300s", layer->info.name);
    }
    return status;
}

static qc_status produce_layers(output *to, const qc_loaded_layer *layers, size_t total,
                                qc_error *error) {
    if (!to->writing) {
        for (size_t i = 0; i < total; i++) {
            TRY(blame(&layers[i], check_layer(&layers[i], error), error));
            output_expect_layer(to, &layers[i].info);
        }
        TRY(output_choose_method(to, layers, total, error));
    }
    for (size_t i = 0, count = 0; i < total; i += count) {
        count = layers_written_with(to, &layers[i].info);
        TRY(blame(&layers[i], check_stack(&layers[i], count, total - i, error), error));
        TRY(blame(&layers[i], output_layers(to, &layers[i], count, error), error));
    }
    return QC_OK;
}

static qc_status produce_contents(output *to, void *context, qc_error *error) {
    const qc_save_contents *contents = context;
    TRY(produce_layers(to, contents->layers, contents->layer_count, error));
    name_list given = {0};
    for (size_t i = 0; i < contents->tensor_count; i++) {
        TRY(output_tensor(to, contents->tensors[i].name, &contents->tensors[i].tensor, error));
        LIST_ADD(&to->memory, given, contents->tensors[i].name);
    }
    LIST_SORT(given, compare_names);
    return to->memory.exhausted ? OUT_OF_MEMORY(error) : copy_other_tensors(to, given, error);
}

qc_status qc_checkpoint_save(const qc_save_contents *contents, const qc_destination *destination,
                             qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    if (contents->source && contents->source->is_gguf) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, NO_GGUF_OUTPUT);
    }
    /* The caller may have opened it long ago, and another model's files may be there by now. */
    if (contents->source && qc_checkpoint_check_unchanged(contents->source, error) != QC_OK) {
        error_prefix(error, "the source's other files cannot be copied, so load it again");
        return QC_ERROR_IO;
    }
    output to = {.destination = destination, .source = contents->source};
    qc_save_contents context = *contents;
    qc_status status = output_write(&to, produce_contents, &context, error);
    pool_free(&to.memory);
    return status;
}
