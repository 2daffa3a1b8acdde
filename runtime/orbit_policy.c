/* OrbitQuant's decisions over a whole model: modes, caches, the compute dtype and offloading. */
#include "base/float_mode.h"
#include "runtime/orbit.h"

#include <stdlib.h>

/* All zeros for a module that these calls pass over. */
static qc_module_info traits_of(const qc_module *module) {
    qc_module_info info = qc_module_describe(module);
    return info.weight_bits && info.activation_bits ? info : (qc_module_info){0};
}

static void set_mode(layer *self, orbit_mode mode) {
    if (orbit_mode_of(self) != mode) {
        qc_set_text(&self->description, "runtime_mode", qc_runtime_mode_at(mode));
        layer_drop(self, QC_BIT(SLOT_PRODUCT) | QC_BIT(SLOT_QUANTIZER));
    }
}

qc_status qc_module_set_runtime_mode(qc_module *module, const char *mode, qc_error *error) {
    orbit_mode wanted = MODE_AUTO_FUSED;
    TRY(BLAME(module, orbit_mode_find(mode, &wanted, error), error));
    if (!qc_module_describe(module).runtime_mode) {
        return REFUSE(
            module, error, QC_ERROR_STATE,
            "it has no runtime mode to set; only an orbit layer without fixed_mode has one");
    }
    set_mode(module->layer, wanted);
    return QC_OK;
}

qc_status qc_set_quantized_runtime_mode(qc_model *model, const char *mode, int64_t *count,
                                        qc_error *error) {
    orbit_mode wanted = MODE_AUTO_FUSED;
    TRY(orbit_mode_find(mode, &wanted, error));
    int64_t layers = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (traits_of(module).runtime_mode) {
            set_mode(module->layer, wanted);
            layers++;
        }
    }
    report_count(count, layers);
    return QC_OK;
}

static bool takes_int8_cache(const qc_module *module) {
    qc_module_info traits = traits_of(module);
    return traits.weight_bits == W4A4_BITS && traits.activation_bits == W4A4_BITS &&
           traits.has_int8_cache;
}

qc_status qc_enable_w4a4_int8_weight_cache(qc_model *model, int64_t *count, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    qc_status status = QC_OK;
    FOR_EACH_MODULE(module, model->root) {
        if (status == QC_OK && takes_int8_cache(module)) {
            status = orbit_stage_int8_weights(module, error);
        }
    }
    TRY(model_commit_staged(model, status));
    int64_t layers = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (takes_int8_cache(module)) {
            module->layer->int8_cache_enabled = true;
            layers++;
        }
    }
    report_count(count, layers);
    return QC_OK;
}

int64_t qc_disable_w4a4_int8_weight_cache(qc_model *model) {
    int64_t layers = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (traits_of(module).int8_cache_enabled) {
            module->layer->int8_cache_enabled = false;
            layer_drop(module->layer, QC_BIT(SLOT_INT8_WEIGHTS));
            layers++;
        }
    }
    return layers;
}

qc_status qc_validate_native_w4_compute_dtype(const qc_model *model, qc_compute_report *report,
                                              qc_error *error) {
    qc_compute_report found = {.model_dtype = model->dtype};
    unsigned modes = 0;
    FOR_EACH_MODULE(module, model->root) {
        const char *name = traits_of(module).runtime_mode;
        if (!name) {
            continue;
        }
        orbit_mode mode = orbit_mode_of(module->layer);
        if (mode != MODE_DEQUANT && !is_half_dtype(model->dtype)) {
            return REFUSE(module, error, QC_ERROR_DTYPE,
                          "the mode %s needs a model that computes in f16 or bf16, and this one's "
                          "dtype is %s; change that, or use dequant_bf16",
                          name, qc_dtype_name(model->dtype));
        }
        modes |= QC_BIT(mode);
        found.quantized_modules++;
        found.native_modules += mode != MODE_DEQUANT;
    }
    for (size_t mode = 0; mode < QC_RUNTIME_MODES; mode++) {
        if (modes & QC_BIT(mode)) {
            found.runtime_modes[found.runtime_mode_count++] = qc_runtime_mode_at(mode);
        }
    }
    *report = found;
    return QC_OK;
}

static qc_status stage_hint(qc_module *module, const char *execution_device, qc_error *error) {
    FOR_EACH_MODULE(below, module) {
        TRY(check_may_reside(below, (residence){.offloaded = true}, error));
    }
    if (!module->hook) {
        qc_hook hint = {.offload = true, .execution_device = execution_device};
        return hook_copy(module->model, &hint, &module->staged_hint, error);
    }
    if (!hook_offloads(module->hook)) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "it has a hook that does not offload, which a hint would have to replace; "
                       "remove the hook, or make it offload");
    }
    return QC_OK;
}

qc_status qc_disable_dequantized_weight_cache(qc_model *model, const char *execution_device,
                                              int64_t *count, qc_error *error) {
    model_placement *where = NULL;
    TRY(model_find_placement(model, execution_device, &where, error));
    qc_status status = QC_OK;
    FOR_EACH_MODULE(module, model->root) {
        if (status == QC_OK && traits_of(module).has_dequantized_cache) {
            status = BLAME(module, stage_hint(module, where->name, error), error);
        }
    }
    int64_t layers = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (status != QC_OK) {
            free(module->staged_hint);
        } else if (traits_of(module).has_dequantized_cache) {
            module->hook = module->hook ? module->hook : module->staged_hint;
            layer_drop(module->layer, ALL_SLOTS);
            layers++;
        }
        module->staged_hint = NULL;
    }
    TRY(status);
    module_settle(model->root);
    report_count(count, layers);
    return QC_OK;
}
