/* A model's life, and its placements. */
#include "runtime/model.h"

#include <stdlib.h>

static model_placement *placement_named(const qc_model *model, const char *name) {
    model_placement *where = model->placements;
    while (where && name && strcmp(where->name, name) != 0) {
        where = where->next;
    }
    return where;
}

qc_status model_find_placement(const qc_model *model, const char *name, model_placement **found,
                               qc_error *error) {
    *found = placement_named(model, name);
    if (!*found) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "the model has no placement \"%s\"; its default is \"%s\", and "
                       "qc_model_add_placement adds others",
                       escaped(name).text, model->placements->name);
    }
    return QC_OK;
}

qc_status qc_model_add_placement(qc_model *model, const qc_placement *placement, qc_error *error) {
    qc_placement settings = placement ? *placement : (qc_placement){0};
    if (!settings.backend) {
        settings.backend = qc_reference();
    }
    if (!settings.device) {
        TRY(qc_device_open(settings.backend->device, &settings.device, error));
    }
    const char *name = settings.name ? settings.name : settings.device->name;
    if (strcmp(settings.backend->device, settings.device->name) != 0) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "the backend %s runs on %s, not on %s; leave the device NULL for its own",
                       settings.backend->name, settings.backend->device, settings.device->name);
    }
    if (settings.threads < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "threads is %d; use 0 for all", settings.threads);
    }
    if (placement_named(model, name)) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the model already has a placement \"%s\"; give this one another name",
                       escaped(name).text);
    }
    size_t size = strlen(name) + 1;
    model_placement *made = calloc(1, sizeof *made + size);
    if (!made) {
        return OUT_OF_MEMORY(error);
    }
    made->settings = settings;
    made->settings.name = memcpy(made->name, name, size);
    pthread_mutex_init(&made->scratch_lock, NULL);
    model_placement **end = &model->placements;
    while (*end) {
        end = &(*end)->next;
    }
    *end = made;
    return QC_OK;
}

qc_status qc_model_create(const qc_placement *placement, qc_model **model, qc_error *error) {
    qc_model *made = calloc(1, sizeof *made);
    qc_module *root = calloc(1, sizeof *root + 1);
    qc_status status =
        made && root ? qc_model_add_placement(made, placement, error) : OUT_OF_MEMORY(error);
    if (status != QC_OK) {
        free(made);
        free(root);
        return status;
    }
    root->model = made;
    root->placement = made->placements;
    made->root = root;
    *model = made;
    return QC_OK;
}

/* Children first, and without recursion. */
static void free_tree(qc_module *module) {
    while (module) {
        qc_module *next = module->first_child;
        if (next) {
            module->first_child = next->sibling;
        } else {
            next = module->parent;
            layer_free(module->layer);
            qc_tensor_free(&module->tensor);
            free(module->hook);
            free(module);
        }
        module = next;
    }
}

void qc_model_free(qc_model *model) {
    if (!model) {
        return;
    }
    free_tree(model->root);
    engines_free(model->engines);
    while (model->placements) {
        model_placement *where = model->placements;
        model->placements = where->next;
        qc_array_free(where->scratch.temp_dq);
        qc_array_free(where->scratch.temp_state);
        pthread_mutex_destroy(&where->scratch_lock);
        free(where);
    }
    qc_checkpoint_close(model->source);
    free((void *)model->buckets);
    free(model);
}

qc_dtype qc_model_dtype(const qc_model *model) {
    return model->dtype;
}

qc_status qc_model_set_dtype(qc_model *model, qc_dtype dtype, qc_error *error) {
    if (dtype != QC_NONE && !is_float_dtype(dtype)) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "a model computes in f32, f16 or bf16, not in %s",
                       qc_dtype_name(dtype));
    }
    model->dtype = dtype;
    return QC_OK;
}

const qc_tensor *qc_model_tensor(const qc_model *model, const char *name) {
    const qc_module *module = qc_model_find(model, name);
    return module && module->tensor.dtype != QC_NONE ? &module->tensor : NULL;
}

qc_status qc_model_add_layer(qc_model *model, const char *name, const qc_call *description,
                             qc_module **module, qc_error *error) {
    const layer_kind *kind = NULL;
    layer *made = NULL;
    TRY(blame_name(name, layer_kind_find(description->format, &kind, error), error));
    TRY(blame_name(name, layer_create(kind, description, &made, error), error));
    return blame_name(name, model_attach(model, name, made, module, error), error);
}

qc_status model_commit_replacements(qc_model *model, qc_status status, int64_t *count) {
    int64_t replaced = 0;
    FOR_EACH_MODULE(module, model->root) {
        layer *unwanted = module->replacement;
        if (unwanted && status == QC_OK) {
            unwanted = module->layer;
            module->layer = module->replacement;
            replaced++;
        }
        layer_free(unwanted);
        module->replacement = NULL;
    }
    if (status == QC_OK) {
        report_count(count, replaced);
    }
    return status;
}

qc_status model_commit_staged(qc_model *model, qc_status status) {
    FOR_EACH_MODULE(module, model->root) {
        if (module->layer) {
            layer_commit(module->layer, module_residence(module).placement, status == QC_OK);
        }
    }
    return status;
}
