/* Loading a model from a checkpoint, and saving one. */
#include "base/float_mode.h"
#include "runtime/gptq.h"
#include "runtime/orbit.h"

#include <stdlib.h>

static bool is_variant(const qc_stored_layer *info, const char *variant) {
    return strcmp(info->variant, variant) == 0;
}

/* Gives each parameter that the kind has, and that a checkpoint can state, its stored value. */
static void load_params(const layer_kind *kind, const qc_loaded_layer *loaded,
                        qc_call *description) {
    const qc_stored_layer *info = &loaded->info;
    const qc_param stored[] = {INT_SETTING("bits", info->bits),
                               INT_SETTING("nbits", info->bits),
                               INT_SETTING("group_size", info->group_size),
                               INT_SETTING("n", info->out_features),
                               INT_SETTING("out_features", info->out_features),
                               INT_SETTING("k", info->in_features),
                               INT_SETTING("quant_in_features", info->in_features),
                               TEXT_SETTING("linear_dtype", qc_dtype_name(info->dtype)),
                               INT_SETTING("activation_bits", info->activation_bits),
                               INT_SETTING("block", info->block),
                               REAL_SETTING("eps", info->eps),
                               TEXT_SETTING("runtime_mode", info->runtime_mode)};
    for (int i = 0; i < QC_MAX_PARAMS && kind->params[i].name; i++) {
        description->params[i] = kind->params[i];
        for (size_t j = 0; j < LENGTH(stored); j++) {
            if (strcmp(stored[j].name, kind->params[i].name) == 0) {
                description->params[i] = stored[j];
            }
        }
    }
}

static qc_status add_loaded(qc_model *model, const qc_stored_layer *stored,
                            const qc_loaded_layer *loaded, qc_error *error) {
    const layer_kind *kind = &adaln_layer;
    if (!is_variant(&loaded->info, "adaln")) {
        TRY(layer_kind_find(loaded->info.format, &kind, error));
    }
    qc_call description = {.format = kind->format};
    load_params(kind, loaded, &description);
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

static qc_status check_can_save_gptq(const layer *self, qc_error *error) {
    const qc_format_info *format = NULL;
    TRY(qc_format_find(self->kind->format, &format, error));
    const char *rule = qc_parameter(&self->description, "zero_rule")->text;
    if (strcmp(rule, format->zero_rule) != 0) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "a %s checkpoint cannot say that its zero rule is %s; repack it as gptq_v2",
                       format->name, rule);
    }
    int64_t group_size = layer_int(self, "group_size");
    int64_t groups = group_size < 1 ? 1 : ceil_div(self->description.k, group_size);
    if (layer_tensor(self, "scales")->shape[0] != groups) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "its scales do not have one row for each group of its inputs, as in a row "
                       "shard of an act-order layer; save the whole layer, and shard it after "
                       "loading");
    }
    return QC_OK;
}

/* `first` is the model's first layer of this kind. */
static qc_status check_can_save_orbit(const layer *self, const layer *first, qc_error *error) {
    if (orbit_mode_of(self) != orbit_mode_of(first)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "an artifact holds one runtime mode, and this layer's is not the first "
                       "layer's; give them all one mode before saving");
    }
    if (has_input(&self->description, "packed") && has_input(&self->description, "weight")) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "an artifact holds a layer's codes or its unquantized weight, not both; add "
                       "the layer with only the one to keep");
    }
    if (layer_int(self, "activation_bits") == 0) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "an artifact cannot say that activation_bits is 0; give the layer a width, "
                       "and a debug mode to leave x unquantized");
    }
    if (!has_input(&self->description, "packed") && !orbit_mode_is_debug(orbit_mode_of(self))) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "an artifact holds an unquantized weight only in a debug mode; set one");
    }
    return QC_OK;
}

/* Refuses a layer that would not load and run again. */
static qc_status check_can_save(const qc_module *module, const layer **first_orbit,
                                qc_error *error) {
    const layer *self = module->layer;
    if (self->released) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "its kernel is built and its tensors are released, so the checkpoint would "
                       "be incomplete; load the model again, and save before building");
    }
    if (self->kind == &w4a4_layer) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "no checkpoint format holds an engine's layer; save before adopting it");
    }
    if (self->kind == &orbit_layer) {
        *first_orbit = *first_orbit ? *first_orbit : self;
        return check_can_save_orbit(self, *first_orbit, error);
    }
    return module_is_gptq(module) ? check_can_save_gptq(self, error) : QC_OK;
}

static qc_dtype stored_dtype(const layer *self) {
    const qc_param *linear_dtype = qc_parameter(&self->description, "linear_dtype");
    if (linear_dtype->name) {
        return qc_dtype_from_name(linear_dtype->text);
    }
    if (self->kind == &orbit_layer || self->kind == &adaln_layer) {
        return QC_F32;
    }
    return layer_tensor(self, has_input(&self->description, "scales") ? "scales" : "weight")->dtype;
}

static qc_loaded_layer to_stored(const qc_module *module) {
    const layer *self = module->layer;
    const qc_call *description = &self->description;
    int64_t bits = layer_int(self, "bits") + layer_int(self, "nbits"); /* no format has both */
    int64_t group_size = layer_int(self, "group_size");
    qc_loaded_layer stored = {
        .info = {.name = module->name,
                 .format = self->kind == &adaln_layer ? orbit_layer.format : self->kind->format,
                 .variant = self->kind == &adaln_layer ? "adaln" : "",
                 .bits = bits ? (int32_t)bits : 4,
                 .in_features = description->k,
                 .out_features = description->n,
                 .group_size = group_size < 0 ? description->k : group_size,
                 .dtype = stored_dtype(self),
                 .has_bias = has_input(description, "bias"),
                 .codebook_version = 2,
                 .activation_bits = (int32_t)layer_int(self, "activation_bits"),
                 .block = layer_int(self, "block"),
                 .eps = qc_parameter(description, "eps")->real,
                 .runtime_mode = qc_parameter(description, "runtime_mode")->text}};
    if (module->stored) {
        stored.info.transposed = module->stored->transposed && self->kind == &dense_layer;
        stored.info.rotation_seed = module->stored->rotation_seed;
        stored.info.codebook_version = module->stored->codebook_version;
    }
    if (self->kind == &orbit_layer) {
        stored.info.variant = has_input(description, "packed") ? "" : "debug";
        stored.info.block =
            stored.info.block ? stored.info.block : description->k & -description->k;
    }
    memcpy(stored.tensors, description->inputs, sizeof stored.tensors);
    return stored;
}

qc_status qc_model_save(const qc_model *model, const char *path, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    qc_save_contents contents = {.source = model->source};
    const layer *first_orbit = NULL;
    FOR_EACH_MODULE(module, model->root) {
        if (module->layer) {
            TRY(BLAME(module, check_can_save(module, &first_orbit, error), error));
            contents.layer_count++;
        }
    }
    qc_loaded_layer *layers = calloc(contents.layer_count + 1, sizeof *layers);
    if (!layers) {
        return OUT_OF_MEMORY(error);
    }
    size_t count = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (module->layer) {
            layers[count++] = to_stored(module);
        }
    }
    contents.layers = layers;
    qc_status status = qc_checkpoint_save(&contents, &(qc_destination){.path = path}, error);
    free(layers);
    return status;
}
