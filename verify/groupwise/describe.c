/* From a case to its call: the parameters, and the inputs' types and shapes. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/call.h"
#include "formats/packing.h"
#include "verify/block_rows.h"
#include "verify/groupwise/groupwise.h"
#include "verify/probes/scaled/scaled.h"

#include <inttypes.h>

bool groups_suit_product(const format_product *product, const check_case *c) {
    return !product->group_multiple ||
           (c->k % c->group_size == 0 && c->group_size % product->group_multiple == 0);
}

static int32_t variant_of(const target *t, const check_case *c) {
    const groupwise_product *product = product_of(t);
    for (int32_t variant = MAX_FORMAT_VARIANTS - 1; variant > 0; variant--) {
        if (has_option(c, variant_option(product, variant))) {
            return variant;
        }
    }
    const char *declared = format_declared_variant(product->format, &t->contract);
    return (int32_t)max_i64(format_find_variant(product->format, declared), 0);
}

/* A kernel that has not asked for a group size of -1 is told the size of its one group. */
static bool knows_whole_rows(const qc_contract *contract) {
    for (int i = 0; i < QC_MAX_GROUP_SIZES; i++) {
        if (contract->group_sizes[i] == -1) {
            return true;
        }
    }
    return contract->complete;
}

static bool is_wanted(presence rule, bool needed) {
    return needed || rule == USUALLY_STORED;
}

qc_status case_lay_out(const target *t, const check_case *c, packed_layer *layer, qc_error *error) {
    const weight_format *format = product_of(t)->format;
    bool is_shard = has_option(c, OPTION_SHARD);
    layer_dims dims = {
        .n = c->n,
        .k = c->k,
        .group_size = c->group_size,
        .row_groups = is_shard ? ceil_div(SHARD_COUNT * c->k, c->group_size) : 0,
        .bits = c->bits,
        .variant = variant_of(t, c),
        .dtype = c->dtype,
        .scale_dtype = c->scale_dtype,
        .has_zeros = is_wanted(format->zeros, has_option(c, OPTION_ASYMMETRIC)),
        .has_group_index = is_wanted(format->group_index, has_option(c, OPTION_ACT_ORDER)) &&
                           !has_option(c, OPTION_NO_GROUP_INDEX),
        .whole_rows = !is_shard && knows_whole_rows(&t->contract),
    };
    set_block_rows(t, c, &dims);
    return format_lay_out(format, &dims, layer, error);
}

static qc_status check_loaded_layer(const target *t, const check_case *c, qc_error *error) {
    const qc_stored_layer *info = t->layer ? &t->layer->info : NULL;
    if (info && c->n == info->out_features && c->k == info->in_features && c->bits == info->bits &&
        c->group_size == info->group_size) {
        packed_layer layer;
        TRY(loaded_layer_lay_out(t->layer, &layer, error));
        layer_dims dims = {0};
        set_block_rows(t, c, &dims);
        if (max_i64(dims.block_rows, 1) == layer.layout.dims.block_rows &&
            (has_option(c, OPTION_ACT_ORDER) || !packed_layer_has_act_order(&layer))) {
            return QC_OK;
        }
    }
    return QC_FAIL(error, QC_ERROR_SHAPE, "the case does not fit its checkpoint layer");
}

static qc_status check_x_blocks(const target *t, const check_case *c, qc_error *error) {
    scaled_facts facts = facts_of_x(t);
    int64_t multiple = activation_k_multiple(&facts.x.scheme);
    if (c->k % multiple != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "with %s, K must be a multiple of %" PRId64,
                       t->contract.activations, multiple);
    }
    if (facts.x_form == X_QUANTIZED_INSIDE && c->k < LEAST_QUANTIZED_K) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "a kernel that quantizes x is checked from K = %d on",
                       LEAST_QUANTIZED_K);
    }
    return QC_OK;
}

/* A case may come from a name that the user typed. */
static qc_status check_case_exists(const target *t, const check_case *c, qc_error *error) {
    const groupwise_product *product = product_of(t);
    bool has_scale_dtype = product->format->scale_dtype_rule == SCALES_FIXED
                               ? c->scale_dtype == product->format->usual_scale_dtype
                               : is_float_dtype(c->scale_dtype);
    if (c->m < 1 || c->group_size < 1 || !is_float_dtype(c->dtype) || !has_scale_dtype) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "a product needs sizes, a group size and float types");
    }
    if (c->options & ~(product->options | product->complete_options) || !probe_applies(t, c)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the probe or an option does not suit this kernel");
    }
    if (c->options & options_excluded(t) || ~c->options & options_required(t)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the kernel's contract excludes these options");
    }
    if (has_option(c, has_option(c, OPTION_ACT_ORDER) ? OPTION_NO_GROUP_INDEX : OPTION_SHARD)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "a shard needs act-order, and act-order needs g_idx");
    }
    if (!groups_suit_product(product->product, c)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "%s needs equal groups, of a multiple of %" PRId64,
                       product->product->op, product->product->group_multiple);
    }
    if (!c->block_rows != !format_param_name(product->format, DIM_BLOCK_ROWS)) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "a case names the rows that share a scale only where the format lets them");
    }
    TRY(check_x_blocks(t, c, error));
    return c->layer ? check_loaded_layer(t, c, error) : QC_OK;
}

static void set_switches(const groupwise_product *product, const check_case *c, qc_call *call) {
    for (int32_t i = 0; i < product->switch_count; i++) {
        const qc_param *value = &product->product->switches[i].value;
        if (has_option(c, COMMON_OPTION_COUNT + i)) {
            /* Planning turns a whole number into a bool, where the parameter is one. */
            qc_set_int(call, value->name, value->integer);
        }
    }
}

qc_status groupwise_describe(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    const groupwise_product *product = product_of(t);
    TRY(check_case_exists(t, c, error));
    packed_layer layer;
    TRY(case_lay_out(t, c, &layer, error));
    const qc_op_info *op = NULL;
    TRY(qc_op_find(call->format, call->op, &op, error));
    declare_x_inputs(t, c, call);
    packed_layer_set_call(&layer, op, call);
    if (has_option(c, OPTION_BIAS)) {
        qc_set_input(call, "bias", vector_view(NULL, packed_layer_bias_dtype(&layer), c->n));
    }
    set_switches(product, c, call);
    qc_argument scratch[QC_MAX_INPUTS] = {0};
    if (product->product->declare_scratch) {
        product->product->declare_scratch(&layer.layout.dims, c->m, scratch);
    }
    for (int i = 0; i < QC_MAX_INPUTS && scratch[i].name; i++) {
        qc_set_input(call, scratch[i].name, scratch[i].tensor);
    }
    return QC_OK;
}
