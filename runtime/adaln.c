/* OrbitQuant's modulation layers, which always run in bf16 on their dequantized weights. */
#include "runtime/forward_context.h"

enum {
    ADALN_BITS = 4
};

static qc_status check(qc_call *description, qc_error *error) {
    return check_as(description, call_for(description, "orbit", "adaln_dequantize"), error);
}

static qc_dtype output_dtype(const layer *self, qc_dtype x) {
    (void)self;
    (void)x;
    return QC_BF16;
}

static qc_status make_dequantized(forward_context *context, device_cache *made, qc_error *error) {
    qc_call call = call_for(&context->layer->description, "orbit", "adaln_dequantize");
    return prepare_dequantized(context, &call, QC_BF16, made, error);
}

static qc_status forward(forward_context *context, qc_error *error) {
    return context_run_product(context, SLOT_PRODUCT, QC_BF16, make_dequantized, error);
}

static qc_status load(const qc_loaded_layer *loaded, qc_call *description, qc_error *error) {
    (void)error;
    qc_set_int(description, "n", loaded->info.out_features);
    qc_set_int(description, "k", loaded->info.in_features);
    qc_set_int(description, "group_size", loaded->info.group_size);
    return QC_OK;
}

static qc_status store(const layer *self, qc_stored_layer *info, qc_error *error) {
    (void)error;
    info->format = orbit_layer.format;
    info->variant = "adaln";
    info->bits = ADALN_BITS;
    info->group_size = layer_int(self, "group_size");
    info->dtype = QC_F32;
    return QC_OK;
}

const layer_kind adaln_layer = {
    .format = "orbit_adaln",
    .tensors = {"packed", "scales"},
    .params = {INT_SETTING("n", 0), INT_SETTING("k", 0), INT_SETTING("group_size", 64)},
    .check = check,
    .output_dtype = output_dtype,
    .forward = forward,
    .load = load,
    .store = store};
