/* Loading a model from a checkpoint, and saving one. */
#include "base/float_mode.h"
#include "runtime/model.h"

#include <stdlib.h>

enum {
    CODEBOOK_VERSION = 2 /* that of a rotated layer which came from no checkpoint */
};

static qc_status add_loaded(qc_model *model, const qc_stored_layer *stored,
                            const qc_loaded_layer *loaded, qc_error *error) {
    bool is_adaln = strcmp(loaded->info.variant, "adaln") == 0;
    qc_call description = {.format = is_adaln ? adaln_layer.format : loaded->info.format};
    const layer_kind *kind = NULL;
    TRY(layer_kind_find(description.format, &kind, error));
    if (kind->load) {
        TRY(blame_name(loaded->info.name, kind->load(loaded, &description, error), error));
    }
    memcpy(description.inputs, loaded->tensors, sizeof loaded->tensors);
    qc_module *module = NULL;
    TRY(qc_model_add_layer(model, loaded->info.name, &description, &module, error));
    module->stored = stored;
    return QC_OK;
}

/* Quantized layers leave the model's own type in the tensors that stayed dense. */
static void vote_for_dtype(qc_model *model, qc_dtype dtype, int64_t bytes, int64_t *most_bytes) {
    if (is_float_dtype(dtype) && bytes > *most_bytes) {
        model->dtype = dtype;
        *most_bytes = bytes;
    }
}

static qc_status load_contents(qc_model *model, qc_error *error) {
    int64_t most_bytes = 0;
    const qc_stored_layer *info = NULL;
    for (size_t i = 0; (info = qc_checkpoint_layer_at(model->source, i)); i++) {
        qc_loaded_layer loaded;
        TRY(qc_checkpoint_load_layer(model->source, i, &loaded, error));
        qc_status status = add_loaded(model, info, &loaded, error);
        qc_loaded_layer_free(&loaded);
        TRY(status);
        if (strcmp(info->format, dense_layer.format) == 0) {
            vote_for_dtype(model, info->dtype, info->bytes, &most_bytes);
        }
    }
    const qc_stored_tensor *tensor = NULL;
    for (size_t i = 0; (tensor = qc_checkpoint_tensor_at(model->source, i)); i++) {
        if (!tensor->in_layer && tensor->dtype != QC_NONE && tensor->rank <= QC_MAX_RANK) {
            qc_module *module = NULL;
            TRY(blame_name(tensor->name, model_reach(model, tensor->name, &module, error), error));
            TRY(qc_checkpoint_load_tensor(model->source, tensor->name, &module->tensor, error));
            vote_for_dtype(model, tensor->dtype, tensor->bytes, &most_bytes);
        }
    }
    return qc_checkpoint_check_unchanged(model->source, error);
}

qc_status qc_model_load(const char *path, const qc_placement *placement, qc_model **model,
                        qc_error *error) {
    return qc_model_load_as(path, NULL, placement, model, error);
}

qc_status qc_model_load_as(const char *path, const char *format, const qc_placement *placement,
                           qc_model **model, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    qc_model *made = NULL;
    TRY(qc_model_create(placement, &made, error));
    qc_status status = qc_checkpoint_open_as(path, format, &made->source, error);
    if (status == QC_OK) {
        status = load_contents(made, error);
    }
    if (status != QC_OK) {
        qc_model_free(made);
        return status;
    }
    *model = made;
    return QC_OK;
}

/* Refuses a layer that would not load and run the same again. */
static qc_status store_layer(const qc_module *module, qc_loaded_layer *stored, qc_error *error) {
    const layer *self = module->layer;
    const qc_call *description = &self->description;
    if (self->released) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "its kernel is built and its tensors are released, so the checkpoint would "
                       "be incomplete; load the model again, and save before building");
    }
    if (!self->kind->store) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "no checkpoint format holds an engine's layer; save before adopting it");
    }
    *stored = (qc_loaded_layer){.info = {.name = module->name,
                                         .format = description->format,
                                         .variant = "",
                                         .in_features = description->k,
                                         .out_features = description->n,
                                         .has_bias = has_input(description, "bias"),
                                         .codebook_version = CODEBOOK_VERSION,
                                         .runtime_mode = ""}};
    if (module->stored) {
        stored->info.transposed = module->stored->transposed && self->kind == &dense_layer;
        stored->info.rotation_seed = module->stored->rotation_seed;
        stored->info.codebook_version = module->stored->codebook_version;
        stored->info.dense_dtype = module->stored->dense_dtype;
        stored->info.stack = module->stored->stack;
        stored->info.expert = module->stored->expert;
        stored->info.experts = module->stored->experts;
    }
    memcpy(stored->tensors, description->inputs, sizeof stored->tensors);
    return self->kind->store(self, &stored->info, error);
}

/* `layers` has room for all the model's layers. */
static qc_status store_layers(const qc_model *model, qc_loaded_layer *layers, size_t *count,
                              qc_error *error) {
    const char *model_mode = NULL;
    FOR_EACH_MODULE(module, model->root) {
        if (!module->layer) {
            continue;
        }
        qc_loaded_layer *stored = &layers[(*count)++];
        TRY(BLAME(module, store_layer(module, stored, error), error));
        const char *mode = stored->info.runtime_mode;
        if (mode[0] && !model_mode) {
            model_mode = mode;
        } else if (mode[0] && strcmp(mode, model_mode) != 0) {
            return REFUSE(module, error, QC_ERROR_UNSUPPORTED,
                          "an artifact holds one runtime mode, and this layer's is not the first "
                          "layer's; give them all one mode before saving");
        }
    }
    return QC_OK;
}

qc_status qc_model_save(const qc_model *model, const char *path, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    qc_loaded_layer *layers = calloc(model->module_count + 1, sizeof *layers);
    if (!layers) {
        return OUT_OF_MEMORY(error);
    }
    qc_save_contents contents = {.layers = layers, .source = model->source};
    qc_status status = store_layers(model, layers, &contents.layer_count, error);
    if (status == QC_OK) {
        status = qc_checkpoint_save(&contents, &(qc_destination){.path = path}, error);
    }
    free(layers);
    return status;
}
