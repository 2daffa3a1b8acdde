/* From a case to its call: the parameters, and the inputs' types and shapes. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "formats/call.h"
#include "formats/packing.h"
#include "verify/groupwise/groupwise.h"

#include <inttypes.h>

bool probe_applies(const target *t, const check_case *c) {
    if (c->layer) {
        return c->probe == PROBE_REALISTIC || c->probe == PROBE_REALISTIC_FEW;
    }
    switch (c->probe) {
    case PROBE_BITS_BIAS:
        return has_option(c, OPTION_BIAS);
    case PROBE_BITS_ZERO:
        return product_of(t)->has_float_zeros && has_option(c, OPTION_ASYMMETRIC);
    case PROBE_BITS_TABLE:
        return false; /* no groupwise product takes its levels as an input */
    default:
        return !probe_needs_f32_sums(c->probe) || t->contract.accumulate == QC_F32;
    }
}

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
    return (int32_t)max_i64(format_find_variant(product->format, t->contract.zero_rule), 0);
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
    return format_lay_out(format, &dims, layer, error);
}

static qc_status check_loaded_layer(const target *t, const check_case *c, qc_error *error) {
    const qc_stored_layer *info = t->layer ? &t->layer->info : NULL;
    if (info && c->n == info->out_features && c->k == info->in_features && c->bits == info->bits &&
        c->group_size == info->group_size) {
        packed_layer layer;
        TRY(loaded_layer_lay_out(t->layer, &layer, error));
        if (has_option(c, OPTION_ACT_ORDER) || !packed_layer_has_act_order(&layer)) {
            return QC_OK;
        }
    }
    return QC_FAIL(error, QC_ERROR_SHAPE, "the case does not fit its checkpoint layer");
}

/* A case may come from a name that the user typed. */
static qc_status check_case_exists(const target *t, const check_case *c, qc_error *error) {
    const groupwise_product *product = product_of(t);
    if (c->m < 1 || c->group_size < 1 || !is_float_dtype(c->dtype) ||
        !is_float_dtype(c->scale_dtype)) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "a product needs sizes, a group size and float types");
    }
    if (c->options & ~(product->options | product->complete_options) || !probe_applies(t, c)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the probe or an option does not suit this kernel");
    }
    if (c->options & options_excluded(&t->contract) || ~c->options & options_required(t)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "the kernel's contract excludes these options");
    }
    if (has_option(c, has_option(c, OPTION_ACT_ORDER) ? OPTION_NO_GROUP_INDEX : OPTION_SHARD)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "a shard needs act-order, and act-order needs g_idx");
    }
    if (!groups_suit_product(product->product, c)) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "%s needs equal groups, of a multiple of %" PRId64,
                       product->product->op, product->product->group_multiple);
    }
    return c->layer ? check_loaded_layer(t, c, error) : QC_OK;
}

static qc_tensor declare_x(const check_case *c) {
    if (!has_option(c, OPTION_BATCHED)) {
        return matrix_view(NULL, c->dtype, c->m, c->k);
    }
    int64_t batches = c->m % 2 == 0 ? 2 : 1;
    return (qc_tensor){.dtype = c->dtype, .rank = 3, .shape = {batches, c->m / batches, c->k}};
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
    qc_set_input(call, "x", declare_x(c));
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
