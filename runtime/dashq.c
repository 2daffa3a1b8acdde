/* DASH-Q layers: swapping them in, and building their kernels. */
#include "base/float_mode.h"
#include "runtime/forward_context.h"

#include <stdlib.h>

static qc_dtype linear_dtype(const qc_call *description) {
    return qc_dtype_from_name(qc_parameter(description, "linear_dtype")->text);
}

static qc_status check(qc_call *description, qc_error *error) {
    if (!is_float_dtype(linear_dtype(description))) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "linear_dtype must be f32, f16 or bf16");
    }
    return check_as(description, call_for(description, "dashq", "dequantize"), error);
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

const layer_kind dashq_layer = {.format = "dashq",
                                .tensors = {"W_q_packed", "scale", "zero"},
                                .params = {INT_SETTING("nbits", 4), INT_SETTING("group_size", 128),
                                           INT_SETTING("out_features", 0),
                                           INT_SETTING("quant_in_features", 0),
                                           TEXT_SETTING("linear_dtype", "f16")},
                                .check = check,
                                .output_dtype = output_dtype,
                                .forward = forward};

static qc_status check_config(const qc_dashq_module *config, int64_t k, int64_t *codes,
                              qc_error *error) {
    if (config->nbits < 1 || config->nbits > 8 || config->group_size < 1) {
        return QC_FAIL(error, QC_ERROR_VALUE, "nbits must be 1 to 8, and group_size positive");
    }
    if (config->out_features < 1 || k < 1 || !size_multiply(config->out_features, k, codes) ||
        *codes % config->group_size != 0) {
        return QC_FAIL(
            error, QC_ERROR_SHAPE, "%lld x %lld weights do not make whole groups of %lld",
            (long long)config->out_features, (long long)k, (long long)config->group_size);
    }
    return QC_OK;
}

static qc_status make_zeroed(const qc_dashq_module *config, const qc_tensor *bias, layer **made,
                             qc_error *error) {
    int64_t k = config->quant_in_features ? config->quant_in_features : config->in_features;
    int64_t codes = 0;
    TRY(check_config(config, k, &codes, error));
    qc_dtype dtype = config->linear_dtype == QC_NONE ? QC_F16 : config->linear_dtype;
    int64_t words = ceil_div(codes, 32 / config->nbits);
    int64_t groups = codes / config->group_size;
    /* One block is the source of all three tensors: none has more elements, or wider ones. */
    int64_t longest = max_i64(words, groups);
    void *zeros = calloc((size_t)longest, sizeof(double));
    if (!zeros) {
        return OUT_OF_MEMORY(error);
    }
    qc_call description = {0};
    qc_set_int(&description, "nbits", config->nbits);
    qc_set_int(&description, "group_size", config->group_size);
    qc_set_int(&description, "out_features", config->out_features);
    qc_set_int(&description, "quant_in_features", k);
    qc_set_text(&description, "linear_dtype", qc_dtype_name(dtype));
    qc_set_input(&description, "W_q_packed", vector_view(zeros, QC_I32, words));
    qc_set_input(&description, "scale", matrix_view(zeros, QC_F16, groups, 1));
    qc_set_input(&description, "zero", matrix_view(zeros, QC_F16, groups, 1));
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
    qc_call call = call_for(&self->description, "dashq", "gemm");
    qc_set_input(&call, "x", context_sample(&context, dtype));
    device_cache *kernel = &self->staged[SLOT_PRODUCT];
    kernel->key = dtype;
    qc_status status = context_prepare_on_backend(&context, &call, kernel, error);
    return status == QC_ERROR_UNSUPPORTED ? QC_OK : BLAME(module, status, error);
}

/* Returns whether the layer is built. */
static bool release_if_built(layer *self) {
    if (!self->released && self->held[SLOT_PRODUCT].prepared) {
        for (const char *const *name = dashq_layer.tensors; *name; name++) {
            layer_release_tensor(self, *name);
        }
        self->released = true;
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
