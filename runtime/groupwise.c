#include "runtime/groupwise.h"

#include "formats/call.h"

/* The product that takes every layer of the format and every type of x, or NULL. */
static const char *general_product(const weight_format *format) {
    for (int i = 0; i < MAX_PRODUCTS && format->products[i].op; i++) {
        const format_product *product = &format->products[i];
        if (product->has_bias && !product->widths && !product->dtypes && !product->group_multiple &&
            !product->declare_scratch) {
            return product->op;
        }
    }
    return NULL;
}

/* The variant that a name of the format stands for. */
static const char *named_variant(const weight_format *format, const char *name) {
    for (int i = 0; i < MAX_FORMAT_VARIANTS; i++) {
        const format_variant *variant = &format->variants[i];
        if (variant->format_name && strcmp(variant->format_name, name) == 0) {
            return variant->name;
        }
    }
    return format->variants[0].name;
}

qc_status groupwise_set_defaults(layer *self, qc_error *error) {
    const weight_format *format = self->groupwise;
    qc_call *description = &self->description;
    if (!general_product(format)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "%s has no product that takes every layer and type of x, and a bias",
                       format->name);
    }
    const qc_op_info *product = NULL;
    TRY(qc_op_find(format->name, general_product(format), &product, error));
    for (int i = 0; i < QC_MAX_PARAMS; i++) {
        qc_param *param = &description->params[i];
        *param = product->params[i].value;
        param->text = param->text ? param->text : "";
    }
    const char *variant_param = format_param_name(format, DIM_VARIANT);
    if (variant_param) {
        qc_set_text(description, variant_param, named_variant(format, description->format));
    }
    return QC_OK;
}

qc_call groupwise_product_call(const qc_call *description, qc_dtype dtype) {
    const char *op = general_product(format_find(description->format));
    qc_call call = call_for(description, description->format, op);
    qc_set_input(&call, "x", matrix_view(NULL, dtype, 1, description->k));
    return call;
}

qc_status groupwise_check(qc_call *description, qc_error *error) {
    /* `dequantize` has no x, so it is the one that can find K. The product may then still refuse
     * the type of the scales. Every kind of layer has its bias checked elsewhere. */
    TRY(check_as(description, call_for(description, description->format, "dequantize"), error));
    qc_call product = groupwise_product_call(description, QC_F32);
    qc_set_input(&product, "bias", (qc_tensor){0});
    return qc_plan(&product, error);
}

static qc_status make_product(forward_context *context, device_cache *made, qc_error *error) {
    const layer *self = context->layer;
    qc_call call = groupwise_product_call(&self->description, context->dtype);
    if (self->groupwise->scale_dtype_rule == SCALES_FIXED_IN_PRODUCTS) {
        /* Such a product takes only one type of bias too. */
        bool like_x = self->groupwise->bias == BIAS_LIKE_X;
        qc_dtype dtype = like_x ? context->dtype : self->groupwise->usual_scale_dtype;
        TRY(context_set_bias(context, &call, dtype, error));
    }
    return context_prepare(context, &call, made, error);
}

qc_status groupwise_forward(forward_context *context, qc_error *error) {
    return context_run_product(context, SLOT_PRODUCT, context->dtype, make_product, error);
}

qc_status groupwise_load(const qc_loaded_layer *loaded, qc_call *description, qc_error *error) {
    const char *op = general_product(format_find(loaded->info.format));
    return qc_loaded_layer_call(loaded, op, description, error);
}

static qc_status layout_of(const layer *self, layer_layout *layout, qc_error *error) {
    qc_call call = call_for(&self->description, self->description.format, "dequantize");
    packed_layer packed;
    TRY(qc_plan(&call, error));
    TRY(packed_layer_of(&call, &packed, error));
    *layout = packed.layout;
    return QC_OK;
}

static bool names_select_variants(const weight_format *format) {
    bool found = false;
    for (int i = 0; i < MAX_FORMAT_VARIANTS; i++) {
        found |= format->variants[i].format_name != NULL;
    }
    return found;
}

/* A checkpoint states a variant through the name of its format, or else as the layer's own. */
static qc_status state_variant(const layer *self, qc_stored_layer *info, qc_error *error) {
    const char *param = format_param_name(self->groupwise, DIM_VARIANT);
    if (!param) {
        return QC_OK;
    }
    const char *variant = qc_parameter(&self->description, param)->text;
    const char *stated = named_variant(self->groupwise, self->description.format);
    if (strcmp(variant, stated) == 0) {
        return QC_OK;
    }
    info->variant = variant;
    if (names_select_variants(self->groupwise)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "a %s checkpoint cannot say that its %s is %s; repack it with %s",
                       self->description.format, param, variant, stated);
    }
    return QC_OK;
}

qc_status groupwise_store(const layer *self, qc_stored_layer *info, qc_error *error) {
    layer_layout layout;
    TRY(state_variant(self, info, error));
    TRY(layout_of(self, &layout, error));
    const layer_dims *dims = &layout.dims;
    if (dims->row_groups != ceil_div(dims->k, dims->group_size)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "its scales do not have one row for each group of its inputs, as in a row "
                       "shard of an act-order layer; save the whole layer, and shard it after "
                       "loading");
    }
    /* Planning cuts a group that is longer than a row down to K, but a config states one size for
     * layers of every K. */
    const char *group_param = format_param_name(self->groupwise, DIM_GROUP_SIZE);
    info->group_size = max_i64(dims->group_size, group_param ? layer_int(self, group_param) : 0);
    info->block_rows = format_param_name(self->groupwise, DIM_BLOCK_ROWS) ? dims->block_rows : 0;
    info->bits = dims->bits;
    info->dtype = layout.weight_dtype;
    return QC_OK;
}

const layer_kind groupwise_layer = {.check = groupwise_check,
                                    .forward = groupwise_forward,
                                    .load = groupwise_load,
                                    .store = groupwise_store};
