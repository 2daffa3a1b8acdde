/* What DASH-Q adds to a groupwise layer: it dequantizes at every call until its kernel is built,
 * and it can be swapped in empty. */
#include "base/float_mode.h"
#include "formats/call.h"
#include "runtime/groupwise.h"

#include <stdlib.h>

static qc_dtype linear_dtype(const qc_call *description) {
    return qc_dtype_from_name(qc_parameter(description, "linear_dtype")->text);
}

static qc_status check(qc_call *description, qc_error *error) {
    if (!is_float_dtype(linear_dtype(description))) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "linear_dtype must be f32, f16 or bf16");
    }
    return groupwise_check(description, error);
}

static qc_dtype output_dtype(const layer *self, qc_dtype x) {
    return self->released ? linear_dtype(&self->description) : x;
}

static qc_status make_dequantized(forward_context *context, device_cache *made, qc_error *error) {
    qc_call call = call_for(&context->layer->description, "dashq", "dequantize");
    made->transient = true;
    return prepare_dequantized(context, &call, context->dtype, made, error);
}

/* A built layer holds its product for good, so only an unbuilt one gets to make another. */
static qc_status forward(forward_context *context, qc_error *error) {
    return context_run_product(context, SLOT_PRODUCT, output_dtype(context->layer, context->dtype),
                               make_dequantized, error);
}

static qc_status load(const qc_loaded_layer *loaded, qc_call *description, qc_error *error) {
    TRY(groupwise_load(loaded, description, error));
    qc_set_text(description, "linear_dtype", qc_dtype_name(loaded->info.dtype));
    return QC_OK;
}

static qc_status store(const layer *self, qc_stored_layer *info, qc_error *error) {
    TRY(groupwise_store(self, info, error));
    info->dtype = linear_dtype(&self->description);
    return QC_OK;
}

const layer_kind dashq_layer = {.format = "dashq",
                                .params = {TEXT_SETTING("linear_dtype", "f16")},
                                .check = check,
                                .output_dtype = output_dtype,
                                .forward = forward,
                                .load = load,
                                .store = store};

static qc_status lay_out_module(const qc_dashq_module *config, packed_layer *packed,
                                qc_error *error) {
    if (config->nbits < 1 || config->nbits > BYTE_BITS || config->group_size < 1) {
        return QC_FAIL(error, QC_ERROR_VALUE, "nbits must be 1 to 8, and group_size positive");
    }
    layer_dims dims = {.n = config->out_features,
                       .group_size = config->group_size,
                       .bits = (int32_t)config->nbits};
    dims.k = config->quant_in_features ? config->quant_in_features : config->in_features;
    dims.dtype = config->linear_dtype == QC_NONE ? QC_F16 : config->linear_dtype;
    return format_lay_out(format_find(dashq_layer.format), &dims, packed, error);
}

static qc_status make_zeroed(const qc_dashq_module *config, const qc_tensor *bias, layer **made,
                             qc_error *error) {
    packed_layer packed;
    const qc_op_info *product = NULL;
    TRY(lay_out_module(config, &packed, error));
    TRY(qc_op_find(dashq_layer.format, "gemm", &product, error));
    /* The layer copies its tensors, so all of them can be read from one block of zeros. */
    int64_t most_bytes = 1;
    for (int32_t i = 0; i < format_tensor_count(packed.format); i++) {
        most_bytes = max_i64(most_bytes, (int64_t)qc_tensor_bytes(&packed.tensors[i]));
    }
    void *zeros = calloc((size_t)most_bytes, 1);
    if (!zeros) {
        return OUT_OF_MEMORY(error);
    }
    for (int32_t i = 0; i < format_tensor_count(packed.format); i++) {
        packed.tensors[i].data = zeros;
    }
    qc_dtype dtype = packed.layout.dims.dtype;
    qc_call description = {0};
    packed_layer_set_call(&packed, product, &description);
    qc_set_text(&description, "linear_dtype", qc_dtype_name(dtype));
    qc_tensor kept_bias = {0};
    qc_status status = QC_OK;
    if (bias && is_float_dtype(dtype)) {
        status = qc_tensor_convert(bias, dtype, &kept_bias, error);
        qc_set_input(&description, "bias", kept_bias);
    }
    if (status == QC_OK) {
        status = layer_create(&dashq_layer, &description, made, error);
    }
    qc_tensor_free(&kept_bias);
    free(zeros);
    return status;
}

qc_status qc_swap_dashq_modules(qc_model *model, const qc_dashq_module *modules,
                                size_t module_count, int64_t *count, qc_error *error) {
    qc_status status = QC_OK;
    for (size_t i = 0; i < module_count && status == QC_OK; i++) {
        qc_module *module = qc_model_find(model, modules[i].name);
        if (module && module != model->root && !module->replacement &&
            !module_is(module, &dashq_layer)) {
            const qc_tensor *bias = qc_module_tensor(module, "bias");
            status =
                BLAME(module, make_zeroed(&modules[i], bias, &module->replacement, error), error);
        }
    }
    return model_commit_replacements(model, status, count);
}

/* Stages the kernel if the layer can have one. */
static qc_status stage_kernel(const qc_module *module, qc_error *error) {
    layer *self = module->layer;
    qc_dtype dtype = linear_dtype(&self->description);
    forward_context context = context_without_rows(module, dtype);
    int64_t group_size = layer_int(self, "group_size");
    if (self->released || group_size < 2 || context_settings(&context)->backend == qc_reference() ||
        context.k % group_size != 0 || group_size % 2 != 0 || context.home.offloaded) {
        return QC_OK;
    }
    qc_call call = groupwise_product_call(&self->description, dtype);
    device_cache *kernel = &self->staged[SLOT_PRODUCT];
    kernel->key = dtype;
    qc_status status = context_prepare_on_backend(&context, &call, kernel, error);
    return status == QC_ERROR_UNSUPPORTED ? QC_OK : BLAME(module, status, error);
}

/* Returns whether the layer is built. */
static bool release_if_built(layer *self) {
    if (!self->released && self->held[SLOT_PRODUCT].prepared) {
        layer_release_weights(self);
    }
    return self->released;
}

qc_status qc_build_dashq_kernel(qc_module *module, bool *built, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    if (!module_is(module, &dashq_layer)) {
        return REFUSE(module, error, QC_ERROR_STATE,
                      "it is not a DASH-Q layer; qc_swap_dashq_modules makes one");
    }
    qc_status status = stage_kernel(module, error);
    layer_commit(module->layer, module_residence(module).placement, status == QC_OK);
    TRY(status);
    *built = release_if_built(module->layer);
    return QC_OK;
}

qc_status qc_build_dashq_kernels(qc_model *model, int64_t *built, int64_t *total, qc_error *error) {
    USE_DEFAULT_FLOAT_MODE();
    qc_status status = QC_OK;
    FOR_EACH_MODULE(module, model->root) {
        if (status == QC_OK && module_is(module, &dashq_layer)) {
            status = stage_kernel(module, error);
        }
    }
    TRY(model_commit_staged(model, status));
    int64_t layers = 0;
    int64_t kernels = 0;
    FOR_EACH_MODULE(module, model->root) {
        if (module_is(module, &dashq_layer)) {
            layers++;
            kernels += release_if_built(module->layer);
        }
    }
    report_count(built, kernels);
    report_count(total, layers);
    return QC_OK;
}
