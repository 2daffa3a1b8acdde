/* OrbitQuant layers, and the kernels that each runtime mode picks. */
#include "runtime/orbit.h"

enum {
    INT8_K_MULTIPLE = 64
};

/* Keys of a slot combine x's dtype with one of these. */
enum {
    KEY_PACKED = 0,
    KEY_INT8 = 1 << 8,
    KEY_UNQUANTIZED = 1 << 9
};

static const char *const mode_names[QC_RUNTIME_MODES] = {
    "auto_fused",   "debug_no_activation_quant", "debug_no_quant",
    "dequant_bf16", "native_packed_matmul",      "triton_packed_matmul"};

const char *qc_runtime_mode_at(size_t index) {
    return index < QC_RUNTIME_MODES ? mode_names[index] : NULL;
}

qc_status orbit_mode_find(const char *name, orbit_mode *mode, qc_error *error) {
    for (int i = 0; i < QC_RUNTIME_MODES; i++) {
        if (strcmp(name, mode_names[i]) == 0) {
            *mode = (orbit_mode)i;
            return QC_OK;
        }
    }
    qc_describe(error, "no runtime mode is named \"%s\"; use one of", escaped(name).text);
    for (int i = 0; i < QC_RUNTIME_MODES; i++) {
        error_append(error, "%s %s", i ? "," : "", mode_names[i]);
    }
    return QC_ERROR_VALUE;
}

orbit_mode orbit_mode_of(const layer *self) {
    orbit_mode mode = MODE_AUTO_FUSED;
    (void)orbit_mode_find(qc_parameter(&self->description, "runtime_mode")->text, &mode, NULL);
    return mode;
}

static qc_call dequantize_call(const qc_call *description, int64_t n, int64_t k) {
    qc_call call = call_for(description, "orbit", "dequantize");
    qc_set_int(&call, "n", n);
    qc_set_int(&call, "k", k);
    return call;
}

static qc_call quantizer_call(const qc_call *description, qc_tensor x) {
    qc_call call = call_for(description, "orbit", "quantize_activation");
    qc_set_int(&call, "bits", qc_parameter(description, "activation_bits")->integer);
    qc_set_input(&call, "x", x);
    qc_set_input(&call, "centroids", *qc_input(description, "a_centroids"));
    qc_set_input(&call, "boundaries", *qc_input(description, "a_boundaries"));
    return call;
}

static qc_status check_weights(qc_call *description, int64_t k, qc_error *error) {
    const qc_tensor *weight = qc_input(description, "weight");
    bool coded = has_input(description, "packed") || !tensor_present(weight);
    int64_t n = (coded ? qc_input(description, "row_norms") : weight)->shape[0];
    if (coded) {
        TRY(check_as(description, dequantize_call(description, n, k), error));
    }
    qc_tensor wanted = matrix_view(NULL, QC_F32, n, k);
    if (tensor_present(weight) && (n < 1 || !tensor_same_shape(weight, &wanted))) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "weight is %s, but must be [N, K] = %s",
                       tensor_shape_text(weight).text, tensor_shape_text(&wanted).text);
    }
    if (tensor_present(weight) && weight->dtype != QC_F32) {
        return QC_FAIL(error, QC_ERROR_DTYPE, "weight is %s; the rotated weight must be f32",
                       qc_dtype_name(weight->dtype));
    }
    description->n = n;
    description->k = k;
    return QC_OK;
}

static qc_status check_activation_codebook(qc_call *description, qc_tensor x, qc_error *error) {
    qc_status status = check_as(description, quantizer_call(description, x), error);
    if (status != QC_OK) {
        error_prefix(error, "quantizing x with activation_bits, a_centroids and a_boundaries");
    }
    return status;
}

static qc_status check(qc_call *description, qc_error *error) {
    orbit_mode mode;
    TRY(orbit_mode_find(qc_parameter(description, "runtime_mode")->text, &mode, error));
    qc_tensor x = matrix_view(NULL, QC_F32, 1, qc_input(description, "perm")->shape[0]);
    qc_call rotation = call_for(description, "orbit", "rotate");
    qc_set_input(&rotation, "x", x);
    TRY(check_as(description, rotation, error));
    if (has_input(description, "a_centroids") || has_input(description, "a_boundaries")) {
        TRY(check_activation_codebook(description, x, error));
    }
    if (has_input(description, "boundaries")) {
        qc_call quantizer = call_for(description, "orbit", "quantize_weight");
        qc_set_input(&quantizer, "weight", x);
        TRY(check_as(description, quantizer, error));
    }
    return check_weights(description, x.shape[1], error);
}

static void describe(const layer *self, qc_module_info *info) {
    info->weight_bits = (int32_t)layer_int(self, "bits");
    info->activation_bits = (int32_t)layer_int(self, "activation_bits");
    info->runtime_mode = layer_int(self, "fixed_mode") ? NULL : mode_names[orbit_mode_of(self)];
    info->has_int8_cache = layer_int(self, "int8_cache");
    info->int8_cache_enabled = self->int8_cache_enabled;
    info->has_dequantized_cache = layer_int(self, "dequantized_cache");
}

/* The debug modes' input: x rotated, if `through_unit_rows` in the steps that the quantizer takes.
 * No backend has an operation for it, so it is made on the host. */
static qc_status rotated_input(forward_context *context, bool through_unit_rows, qc_tensor *x,
                               qc_error *error) {
    qc_tensor wide;
    qc_tensor norms = {0};
    TRY(context_input_on_host(context, QC_F32, &wide, error));
    float *values = wide.data;
    if (through_unit_rows) {
        qc_call norm = {.format = "orbit", .op = "norm", .inputs = {{"x", wide}}};
        TRY(context_run_reference(context, &norm, error));
        norms = *qc_output(&norm, "norms");
        float eps = (float)qc_parameter(&context->layer->description, "eps")->real;
        for (int64_t i = 0; i < context->m * context->k; i++) {
            values[i] /= tensor_float(&norms, i / context->k) + eps;
        }
    }
    qc_call rotation = call_for(&context->layer->description, "orbit", "rotate");
    qc_set_input(&rotation, "x", wide);
    TRY(context_run_reference(context, &rotation, error));
    wide = *qc_output(&rotation, "y");
    values = wide.data;
    for (int64_t i = 0; through_unit_rows && i < context->m * context->k; i++) {
        values[i] *= tensor_float(&norms, i / context->k);
    }
    return context_upload(context, &wide, context->dtype, x, error);
}

static qc_status make_quantizer(forward_context *context, device_cache *made, qc_error *error) {
    if (!has_input(&context->layer->description, "a_centroids")) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "it has no codebook for activations; use a debug mode, or add the layer "
                       "with a_centroids and a_boundaries");
    }
    qc_call call =
        quantizer_call(&context->layer->description, context_sample(context, context->dtype));
    return context_prepare(context, &call, made, error);
}

/* x as the mode has it, in the rotated basis. */
static qc_status mode_input(forward_context *context, orbit_mode mode, qc_tensor *x,
                            qc_error *error) {
    if (orbit_mode_is_debug(mode) || layer_int(context->layer, "activation_bits") == 0) {
        return rotated_input(context, mode == MODE_DEBUG_NO_ACTIVATION_QUANT, x, error);
    }
    const device_cache *quantizer = NULL;
    TRY(context_hold(context, SLOT_QUANTIZER, context->dtype, make_quantizer, &quantizer, error));
    qc_call call = {.inputs = {{.name = "x"}}};
    qc_argument outputs[3] = {
        {"dequantized", matrix_view(NULL, context->dtype, context->m, context->k)},
        {"norms", vector_view(NULL, QC_F32, context->m)}};
    TRY(context_input(context, context->dtype, &call.inputs[0].tensor, error));
    TRY(context_allocate(context, &outputs[0].tensor, error));
    TRY(context_allocate(context, &outputs[1].tensor, error));
    TRY(context_watch_input(context, error));
    *x = outputs[0].tensor;
    return context_run(context, quantizer, &call, outputs, error);
}

static qc_status make_dequantized(forward_context *context, device_cache *made, qc_error *error) {
    const qc_call *description = &context->layer->description;
    made->transient = !layer_int(context->layer, "dequantized_cache");
    if (made->key & KEY_UNQUANTIZED) {
        return prepare_dense(context, qc_input(description, "weight"), context->dtype, made, error);
    }
    qc_call call = dequantize_call(description, description->n, description->k);
    return prepare_dequantized(context, &call, context->dtype, made, error);
}

static qc_status make_packed(forward_context *context, device_cache *made, qc_error *error) {
    qc_call call = call_for(&context->layer->description, "orbit", "gemm_packed");
    qc_set_input(&call, "x", context_sample(context, context->dtype));
    return context_prepare(context, &call, made, error);
}

qc_status orbit_native_weights(forward_context *context, qc_tensor *native, qc_error *error) {
    qc_call call = call_for(&context->layer->description, "orbit", "to_gemm_layout");
    qc_set_int(&call, "n", context->layer->description.n);
    qc_set_int(&call, "k", context->k);
    TRY(context_run_backend(context, &call, error));
    *native = *qc_output(&call, "native");
    return QC_OK;
}

static qc_status set_surrogate(forward_context *context, const qc_tensor *centroids,
                               const char *table_name, const char *scale_name, qc_call *call,
                               qc_error *error) {
    qc_call surrogate = {
        .format = "orbit", .op = "int8_surrogate", .inputs = {{"centroids", *centroids}}};
    TRY(context_run_reference(context, &surrogate, error));
    qc_set_input(call, table_name, *qc_output(&surrogate, "codes"));
    qc_set_input(call, scale_name, *qc_output(&surrogate, "scale"));
    return QC_OK;
}

qc_status orbit_set_int8_tables(forward_context *context, const qc_tensor *a_centroids,
                                const qc_tensor *w_centroids, qc_call *call, qc_error *error) {
    TRY(set_surrogate(context, a_centroids, "a_table", "a_scale", call, error));
    return set_surrogate(context, w_centroids, "w_table", "w_scale", call, error);
}

static qc_status make_int8(forward_context *context, device_cache *made, qc_error *error) {
    const layer *self = context->layer;
    qc_call call = call_for(&self->description, "orbit", "linear_int8");
    qc_tensor row_scale;
    qc_tensor native;
    TRY(orbit_set_int8_tables(context, layer_tensor(self, "a_centroids"),
                              layer_tensor(self, "centroids"), &call, error));
    TRY(context_convert(context, layer_tensor(self, "row_norms"), QC_F32, &row_scale, error));
    TRY(orbit_native_weights(context, &native, error));
    qc_set_input(&call, "x", context_sample(context, context->dtype));
    qc_set_input(&call, "boundaries", *layer_tensor(self, "a_boundaries"));
    qc_set_input(&call, "row_scale", row_scale);
    qc_set_input(&call, "w_native", native);
    return context_prepare(context, &call, made, error);
}

static qc_status make_int8_weights(forward_context *context, device_cache *made, qc_error *error) {
    qc_call tables = {0};
    qc_tensor native;
    TRY(set_surrogate(context, layer_tensor(context->layer, "centroids"), "w_table", "w_scale",
                      &tables, error));
    TRY(orbit_native_weights(context, &native, error));
    qc_call call = call_for(&tables, "orbit", "expand_int8");
    qc_set_input(&call, "w_native", native);
    TRY(context_run_backend(context, &call, error));
    return qc_array_create(context_settings(context)->device, qc_output(&call, "w_int8"),
                           &made->array, error);
}

static bool fits_int8(const layer *self) {
    return layer_int(self, "bits") == W4A4_BITS &&
           layer_int(self, "activation_bits") == W4A4_BITS &&
           self->description.k % INT8_K_MULTIPLE == 0 && has_input(&self->description, "packed") &&
           has_input(&self->description, "a_centroids");
}

qc_status orbit_stage_int8_weights(const qc_module *module, qc_error *error) {
    forward_context context = context_without_rows(module, QC_NONE);
    const device_cache *weights = NULL;
    qc_status status = QC_OK;
    if (fits_int8(context.layer) && !context.home.offloaded) {
        status = context_hold(&context, SLOT_INT8_WEIGHTS, 0, make_int8_weights, &weights, error);
    }
    context_end(&context);
    return BLAME(module, status, error);
}

static qc_status forward_int8(forward_context *context, qc_error *error) {
    const device_cache *product = NULL;
    TRY(context_hold(context, SLOT_PRODUCT, KEY_INT8 | context->dtype, make_int8, &product, error));
    qc_call call = {.inputs = {{.name = "x"}}};
    if (context->layer->int8_cache_enabled && !context->home.offloaded) {
        const device_cache *weights = NULL;
        TRY(context_hold(context, SLOT_INT8_WEIGHTS, 0, make_int8_weights, &weights, error));
        qc_set_input(&call, "w_int8", *qc_array_tensor(weights->array));
    }
    TRY(context_input(context, context->dtype, &call.inputs[0].tensor, error));
    TRY(context_watch_input(context, error));
    return context_finish(context, product, &call, error);
}

static qc_status forward(forward_context *context, qc_error *error) {
    const qc_call *description = &context->layer->description;
    orbit_mode mode = orbit_mode_of(context->layer);
    if (mode == MODE_AUTO_FUSED) {
        bool fast = context_settings(context)->backend != qc_reference();
        mode = fast ? MODE_NATIVE_PACKED : MODE_DEQUANT;
    }
    if (mode == MODE_NATIVE_PACKED && fits_int8(context->layer) && is_half_dtype(context->dtype)) {
        return forward_int8(context, error);
    }
    bool unquantized = has_input(description, "weight") &&
                       (mode == MODE_DEBUG_NO_QUANT || !has_input(description, "packed"));
    const device_cache *product = NULL;
    if ((mode == MODE_NATIVE_PACKED || mode == MODE_TRITON_PACKED) && !unquantized) {
        TRY(context_hold(context, SLOT_PRODUCT, KEY_PACKED | context->dtype, make_packed, &product,
                         error));
    } else {
        int64_t key = (unquantized ? KEY_UNQUANTIZED : KEY_PACKED) | context->dtype;
        TRY(context_hold(context, SLOT_DEQUANTIZED, key, make_dequantized, &product, error));
    }
    qc_tensor x;
    TRY(mode_input(context, mode, &x, error));
    return context_multiply(context, product, &x, error);
}

static qc_status load(const qc_loaded_layer *loaded, qc_call *description, qc_error *error) {
    (void)error;
    const qc_stored_layer *info = &loaded->info;
    qc_set_int(description, "bits", info->bits);
    qc_set_int(description, "activation_bits", info->activation_bits);
    qc_set_int(description, "block", info->block);
    qc_set_real(description, "eps", info->eps);
    qc_set_text(description, "runtime_mode", info->runtime_mode);
    return QC_OK;
}

static qc_status check_can_store(const layer *self, qc_error *error) {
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

static qc_status store(const layer *self, qc_stored_layer *info, qc_error *error) {
    TRY(check_can_store(self, error));
    const qc_call *description = &self->description;
    int64_t bits = layer_int(self, "bits");
    int64_t block = layer_int(self, "block");
    info->variant = has_input(description, "packed") ? "" : "debug";
    /* An artifact states a width even for a layer that has no codes. */
    info->bits = bits ? (int32_t)bits : W4A4_BITS;
    info->dtype = QC_F32;
    info->activation_bits = (int32_t)layer_int(self, "activation_bits");
    /* A block of 0 stands for the largest power of two that divides K. */
    info->block = block ? block : description->k & -description->k;
    info->eps = qc_parameter(description, "eps")->real;
    info->runtime_mode = qc_parameter(description, "runtime_mode")->text;
    return QC_OK;
}

const layer_kind orbit_layer = {
    .format = "orbit",
    .tensors = {"packed", "row_norms", "centroids", "boundaries", "weight", "perm", "signs",
                "a_centroids", "a_boundaries"},
    .params = {INT_SETTING("bits", 4), INT_SETTING("activation_bits", 4), INT_SETTING("block", 0),
               REAL_SETTING("eps", 1e-10), TEXT_SETTING("runtime_mode", "auto_fused"),
               BOOL_SETTING("fixed_mode", false), BOOL_SETTING("int8_cache", true),
               BOOL_SETTING("dequantized_cache", true)},
    .check = check,
    .forward = forward,
    .describe = describe,
    .load = load,
    .store = store};
