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
static qc_status rotated_input(pass *run, bool through_unit_rows, qc_tensor *x, qc_error *error) {
    qc_tensor wide;
    qc_tensor norms = {0};
    TRY(pass_input_on_host(run, QC_F32, &wide, error));
    float *values = wide.data;
    if (through_unit_rows) {
        qc_call norm = {.format = "orbit", .op = "norm", .inputs = {{"x", wide}}};
        TRY(pass_run_reference(run, &norm, error));
        norms = *qc_output(&norm, "norms");
        float eps = (float)qc_parameter(&run->layer->description, "eps")->real;
        for (int64_t i = 0; i < run->m * run->k; i++) {
            values[i] /= tensor_float(&norms, i / run->k) + eps;
        }
    }
    qc_call rotation = call_for(&run->layer->description, "orbit", "rotate");
    qc_set_input(&rotation, "x", wide);
    TRY(pass_run_reference(run, &rotation, error));
    wide = *qc_output(&rotation, "y");
    values = wide.data;
    for (int64_t i = 0; through_unit_rows && i < run->m * run->k; i++) {
        values[i] *= tensor_float(&norms, i / run->k);
    }
    return pass_upload(run, &wide, run->dtype, x, error);
}

static qc_status make_quantizer(pass *run, resident *made, qc_error *error) {
    if (!has_input(&run->layer->description, "a_centroids")) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "it has no codebook for activations; use a debug mode, or add the layer "
                       "with a_centroids and a_boundaries");
    }
    qc_call call = quantizer_call(&run->layer->description, pass_sample(run, run->dtype));
    return pass_prepare(run, &call, made, error);
}

/* x as the mode has it, in the rotated basis. */
static qc_status mode_input(pass *run, orbit_mode mode, qc_tensor *x, qc_error *error) {
    if (orbit_mode_is_debug(mode) || layer_int(run->layer, "activation_bits") == 0) {
        return rotated_input(run, mode == MODE_DEBUG_NO_ACTIVATION_QUANT, x, error);
    }
    const resident *quantizer = NULL;
    TRY(pass_hold(run, SLOT_QUANTIZER, run->dtype, make_quantizer, &quantizer, error));
    qc_call call = {.inputs = {{.name = "x"}}};
    qc_argument outputs[3] = {{"dequantized", matrix_view(NULL, run->dtype, run->m, run->k)},
                              {"norms", vector_view(NULL, QC_F32, run->m)}};
    TRY(pass_input(run, run->dtype, &call.inputs[0].tensor, error));
    TRY(pass_allocate(run, &outputs[0].tensor, error));
    TRY(pass_allocate(run, &outputs[1].tensor, error));
    TRY(pass_watch_input(run, error));
    *x = outputs[0].tensor;
    return pass_run(run, quantizer, &call, outputs, error);
}

static qc_status make_dequantized(pass *run, resident *made, qc_error *error) {
    const qc_call *description = &run->layer->description;
    made->transient = !layer_int(run->layer, "dequantized_cache");
    if (made->key & KEY_UNQUANTIZED) {
        return prepare_dense(run, qc_input(description, "weight"), run->dtype, made, error);
    }
    qc_call call = dequantize_call(description, description->n, description->k);
    return prepare_dequantized(run, &call, run->dtype, made, error);
}

static qc_status make_packed(pass *run, resident *made, qc_error *error) {
    qc_call call = call_for(&run->layer->description, "orbit", "gemm_packed");
    qc_set_input(&call, "x", pass_sample(run, run->dtype));
    return pass_prepare(run, &call, made, error);
}

qc_status orbit_native_weights(pass *run, qc_tensor *native, qc_error *error) {
    qc_call call = call_for(&run->layer->description, "orbit", "to_gemm_layout");
    qc_set_int(&call, "n", run->layer->description.n);
    qc_set_int(&call, "k", run->k);
    TRY(pass_run_backend(run, &call, error));
    *native = *qc_output(&call, "native");
    return QC_OK;
}

static qc_status set_surrogate(pass *run, const qc_tensor *centroids, const char *table_name,
                               const char *scale_name, qc_call *call, qc_error *error) {
    qc_call surrogate = {
        .format = "orbit", .op = "int8_surrogate", .inputs = {{"centroids", *centroids}}};
    TRY(pass_run_reference(run, &surrogate, error));
    qc_set_input(call, table_name, *qc_output(&surrogate, "codes"));
    qc_set_input(call, scale_name, *qc_output(&surrogate, "scale"));
    return QC_OK;
}

qc_status orbit_set_int8_tables(pass *run, const qc_tensor *a_centroids,
                                const qc_tensor *w_centroids, qc_call *call, qc_error *error) {
    TRY(set_surrogate(run, a_centroids, "a_table", "a_scale", call, error));
    return set_surrogate(run, w_centroids, "w_table", "w_scale", call, error);
}

static qc_status make_int8(pass *run, resident *made, qc_error *error) {
    const layer *self = run->layer;
    qc_call call = call_for(&self->description, "orbit", "linear_int8");
    qc_tensor row_scale;
    qc_tensor native;
    TRY(orbit_set_int8_tables(run, layer_tensor(self, "a_centroids"),
                              layer_tensor(self, "centroids"), &call, error));
    TRY(pass_convert(run, layer_tensor(self, "row_norms"), QC_F32, &row_scale, error));
    TRY(orbit_native_weights(run, &native, error));
    qc_set_input(&call, "x", pass_sample(run, run->dtype));
    qc_set_input(&call, "boundaries", *layer_tensor(self, "a_boundaries"));
    qc_set_input(&call, "row_scale", row_scale);
    qc_set_input(&call, "w_native", native);
    return pass_prepare(run, &call, made, error);
}

static qc_status make_int8_weights(pass *run, resident *made, qc_error *error) {
    qc_call tables = {0};
    qc_tensor native;
    TRY(set_surrogate(run, layer_tensor(run->layer, "centroids"), "w_table", "w_scale", &tables,
                      error));
    TRY(orbit_native_weights(run, &native, error));
    qc_call call = call_for(&tables, "orbit", "expand_int8");
    qc_set_input(&call, "w_native", native);
    TRY(pass_run_backend(run, &call, error));
    return qc_array_create(pass_settings(run)->device, qc_output(&call, "w_int8"), &made->array,
                           error);
}

static bool fits_int8(const layer *self) {
    return layer_int(self, "bits") == 4 && layer_int(self, "activation_bits") == 4 &&
           self->description.k % INT8_K_MULTIPLE == 0 && has_input(&self->description, "packed") &&
           has_input(&self->description, "a_centroids");
}

qc_status orbit_stage_int8_weights(const qc_module *module, qc_error *error) {
    pass run = pass_without_rows(module, QC_NONE);
    const resident *weights = NULL;
    qc_status status = QC_OK;
    if (fits_int8(run.layer) && !run.home.offloaded) {
        status = pass_hold(&run, SLOT_INT8_WEIGHTS, 0, make_int8_weights, &weights, error);
    }
    pass_end(&run);
    return BLAME(module, status, error);
}

static qc_status forward_int8(pass *run, qc_error *error) {
    const resident *product = NULL;
    TRY(pass_hold(run, SLOT_PRODUCT, KEY_INT8 | run->dtype, make_int8, &product, error));
    qc_call call = {.inputs = {{.name = "x"}}};
    if (run->layer->int8_cache_enabled && !run->home.offloaded) {
        const resident *weights = NULL;
        TRY(pass_hold(run, SLOT_INT8_WEIGHTS, 0, make_int8_weights, &weights, error));
        qc_set_input(&call, "w_int8", *qc_array_tensor(weights->array));
    }
    TRY(pass_input(run, run->dtype, &call.inputs[0].tensor, error));
    TRY(pass_watch_input(run, error));
    return pass_finish(run, product, &call, error);
}

static qc_status forward(pass *run, qc_error *error) {
    const qc_call *description = &run->layer->description;
    orbit_mode mode = orbit_mode_of(run->layer);
    if (mode == MODE_AUTO_FUSED) {
        bool fast = pass_settings(run)->backend != qc_reference();
        mode = fast ? MODE_NATIVE_PACKED : MODE_DEQUANT;
    }
    if (mode == MODE_NATIVE_PACKED && fits_int8(run->layer) && is_half_dtype(run->dtype)) {
        return forward_int8(run, error);
    }
    bool unquantized = has_input(description, "weight") &&
                       (mode == MODE_DEBUG_NO_QUANT || !has_input(description, "packed"));
    const resident *product = NULL;
    if ((mode == MODE_NATIVE_PACKED || mode == MODE_TRITON_PACKED) && !unquantized) {
        TRY(pass_hold(run, SLOT_PRODUCT, KEY_PACKED | run->dtype, make_packed, &product, error));
    } else {
        int64_t key = (unquantized ? KEY_UNQUANTIZED : KEY_PACKED) | run->dtype;
        TRY(pass_hold(run, SLOT_DEQUANTIZED, key, make_dequantized, &product, error));
    }
    qc_tensor x;
    TRY(mode_input(run, mode, &x, error));
    return pass_multiply(run, product, &x, error);
}

const layer_kind orbit_layer = {
    .format = "orbit",
    .tensors = {"packed", "row_norms", "centroids", "boundaries", "weight", "perm", "signs",
                "a_centroids", "a_boundaries"},
    .params = {INT_PARAM("bits", 4), INT_PARAM("activation_bits", 4), INT_PARAM("block", 0),
               REAL_PARAM("eps", 1e-10), TEXT_PARAM("runtime_mode", "auto_fused"),
               BOOL_PARAM("fixed_mode", false), BOOL_PARAM("int8_cache", true),
               BOOL_PARAM("dequantized_cache", true)},
    .check = check,
    .forward = forward,
    .describe = describe};
