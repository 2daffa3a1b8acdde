/* Modules by dotted name. */
#include "runtime/model.h"

#include <stdlib.h>

enum {
    LEAST_BUCKETS = 63
};

static qc_module **bucket_of(const qc_model *model, const char *name, size_t length) {
    uint64_t hash = 0xcbf29ce484222325u; /* FNV-1a */
    for (size_t i = 0; i < length; i++) {
        hash = (hash ^ (uint8_t)name[i]) * 0x100000001b3u;
    }
    return &model->buckets[hash % model->bucket_count];
}

static qc_module *find_prefix(const qc_model *model, const char *name, size_t length) {
    if (length == 0) {
        return model->root;
    }
    qc_module *module = model->bucket_count ? *bucket_of(model, name, length) : NULL;
    while (module && (strncmp(module->name, name, length) != 0 || module->name[length] != '\0')) {
        module = module->next_in_bucket;
    }
    return module;
}

qc_module *qc_model_find(const qc_model *model, const char *name) {
    return find_prefix(model, name, strlen(name));
}

qc_module *qc_module_next(const qc_module *module, const qc_module *top) {
    if (module->first_child) {
        return module->first_child;
    }
    while (module != top && !module->sibling) {
        module = module->parent;
    }
    return module == top ? NULL : module->sibling;
}

static void index_module(qc_model *model, qc_module *module) {
    qc_module **bucket = bucket_of(model, module->name, strlen(module->name));
    module->next_in_bucket = *bucket;
    *bucket = module;
}

static qc_status grow_index(qc_model *model, qc_error *error) {
    if (model->module_count < model->bucket_count) {
        return QC_OK;
    }
    size_t count = 2 * model->module_count + LEAST_BUCKETS;
    qc_module **buckets = (qc_module **)calloc(count, sizeof(qc_module *));
    if (!buckets) {
        return OUT_OF_MEMORY(error);
    }
    free((void *)model->buckets);
    model->buckets = buckets;
    model->bucket_count = count;
    FOR_EACH_MODULE(module, model->root) {
        index_module(model, module);
    }
    return QC_OK;
}

static void link_module(qc_module *parent, qc_module *module) {
    module->model = parent->model;
    module->parent = parent;
    module->placement = parent->placement;
    *(parent->last_child ? &parent->last_child->sibling : &parent->first_child) = module;
    parent->last_child = module;
    index_module(parent->model, module);
    parent->model->module_count++;
}

static size_t parent_length(const char *name, size_t length) {
    do {
        length--;
    } while (length > 0 && name[length] != '.');
    return length;
}

static void free_chain(qc_module *module) {
    while (module) {
        qc_module *child = module->first_child;
        free(module);
        module = child;
    }
}

qc_status model_reach(qc_model *model, const char *name, qc_module **module, qc_error *error) {
    size_t length = strlen(name);
    if (length > QC_MAX_MODULE_NAME) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the name has %zu bytes; the most is %d", length,
                       QC_MAX_MODULE_NAME);
    }
    TRY(grow_index(model, error));
    /* The missing modules are chained from the top down, and join the tree once all exist. */
    qc_module *missing = NULL;
    qc_module *found = find_prefix(model, name, length);
    while (!found) {
        qc_module *made = calloc(1, sizeof *made + length + 1);
        if (!made) {
            free_chain(missing);
            return OUT_OF_MEMORY(error);
        }
        snprintf(made->name, length + 1, "%s", name);
        made->first_child = missing;
        missing = made;
        length = parent_length(name, length);
        found = find_prefix(model, name, length);
    }
    while (missing) {
        link_module(found, missing);
        found = missing;
        missing = found->first_child;
    }
    *module = found;
    return QC_OK;
}

static qc_status reach_vacant(qc_model *model, const char *name, qc_module **module,
                              qc_error *error) {
    size_t length = strlen(name);
    if (length == 0 || name[0] == '.' || name[length - 1] == '.' || strstr(name, "..")) {
        return QC_FAIL(error, QC_ERROR_VALUE, "a layer's name is non-empty parts joined by dots");
    }
    TRY(model_reach(model, name, module, error));
    if ((*module)->layer) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the model already has a layer of this name; choose another, or change it "
                       "with qc_module_set_tensor");
    }
    return QC_OK;
}

qc_status model_attach(qc_model *model, const char *name, layer *made, qc_module **module,
                       qc_error *error) {
    qc_module *vacant = NULL;
    qc_status status = reach_vacant(model, name, &vacant, error);
    if (status != QC_OK) {
        layer_free(made);
        return status;
    }
    vacant->layer = made;
    if (module) {
        *module = vacant;
    }
    return QC_OK;
}
