/* Where modules run: moves, hooks and offloading. */
#include "runtime/model.h"

#include <stdlib.h>

bool hook_offloads(const qc_hook *hook) {
    bool offloads = hook->offload;
    for (size_t i = 0; i < hook->child_count; i++) {
        offloads |= hook->children[i].offload;
    }
    return offloads;
}

static const char *hook_device(const qc_hook *hook) {
    const char *device = hook->execution_device;
    for (size_t i = 0; i < hook->child_count && !device; i++) {
        device = hook->children[i].execution_device;
    }
    return device;
}

/* Lists a hook's parts breadth first, so that each one's children are neighbours. */
static qc_status flatten(const qc_model *model, qc_hook *parts, size_t *count, qc_error *error) {
    for (size_t i = 0; i < *count; i++) {
        qc_hook *part = &parts[i];
        if (part->execution_device) {
            model_placement *where = NULL;
            TRY(model_find_placement(model, part->execution_device, &where, error));
            part->execution_device = where->name;
        }
        if (part->child_count > QC_MAX_HOOK_PARTS - *count) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "the hook contains itself, or has more than %d parts",
                           QC_MAX_HOOK_PARTS);
        }
        if (part->child_count > 0 && !part->children) {
            return QC_FAIL(error, QC_ERROR_VALUE, "the hook has a child_count but no children");
        }
        for (size_t child = 0; child < part->child_count; child++) {
            parts[(*count)++] = part->children[child];
        }
    }
    return QC_OK;
}

qc_status hook_copy(const qc_model *model, const qc_hook *hook, qc_hook **copy, qc_error *error) {
    qc_hook parts[QC_MAX_HOOK_PARTS] = {*hook};
    size_t count = 1;
    TRY(flatten(model, parts, &count, error));
    qc_hook *made = malloc(count * sizeof *made);
    if (!made) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0, next = 1; i < count; next += parts[i++].child_count) {
        made[i] = parts[i];
        made[i].children = parts[i].child_count ? &made[next] : NULL;
    }
    *copy = made;
    return QC_OK;
}

residence module_residence(const qc_module *module) {
    residence home = {module->placement, false};
    const char *device = NULL;
    for (const qc_module *above = module; above; above = above->parent) {
        if (above->hook) {
            home.offloaded |= hook_offloads(above->hook);
            device = device ? device : hook_device(above->hook);
        }
    }
    if (device) {
        /* hook_copy has checked the name, and placements are never removed. */
        (void)model_find_placement(module->model, device, &home.placement, NULL);
    }
    return home;
}

void module_settle(qc_module *top) {
    FOR_EACH_MODULE(module, top) {
        residence home = module_residence(module);
        if (module->layer && module->layer->placement != home.placement) {
            layer_drop(module->layer, ALL_SLOTS);
        } else if (module->layer && home.offloaded) {
            layer_drop(module->layer, ALL_SLOTS & ~QC_BIT(SLOT_DEQUANTIZED));
        }
    }
}

qc_status check_may_reside(const qc_module *module, residence home, qc_error *error) {
    const layer *self = module->layer;
    if (self && self->released && (home.offloaded || home.placement != self->placement)) {
        return REFUSE(module, error, QC_ERROR_STATE,
                      "its kernel is built and its tensors are released, so it must stay on "
                      "\"%s\"; place it before building",
                      self->placement->name);
    }
    return QC_OK;
}

static qc_status check_residences(qc_module *top, qc_error *error) {
    FOR_EACH_MODULE(module, top) {
        TRY(check_may_reside(module, module_residence(module), error));
    }
    return QC_OK;
}

qc_status qc_module_set_hook(qc_module *module, const qc_hook *hook, qc_error *error) {
    qc_hook *copy = NULL;
    if (hook) {
        TRY(BLAME(module, hook_copy(module->model, hook, &copy, error), error));
    }
    qc_hook *earlier = module->hook;
    module->hook = copy;
    qc_status status = check_residences(module, error);
    if (status != QC_OK) {
        module->hook = earlier;
        free(copy);
        return status;
    }
    free(earlier);
    module_settle(module);
    return QC_OK;
}

const qc_hook *qc_module_hook(const qc_module *module) {
    return module->hook;
}

qc_status qc_module_move(qc_module *module, const char *placement, qc_error *error) {
    model_placement *target = NULL;
    TRY(BLAME(module, model_find_placement(module->model, placement, &target, error), error));
    FOR_EACH_MODULE(below, module) {
        TRY(check_may_reside(below, (residence){target, false}, error));
    }
    FOR_EACH_MODULE(below, module) {
        below->placement = target;
    }
    module_settle(module);
    return QC_OK;
}

void qc_module_release(qc_module *module) {
    FOR_EACH_MODULE(below, module) {
        if (below->layer && !below->layer->released) {
            layer_drop(below->layer, ALL_SLOTS);
        }
    }
}
