#include "verify/operations/layer.h"

#include "base/tensor.h"
#include "verify/block_rows.h"

bool fit_case_to_layer(const target *t, check_case *c) {
    const checked_op *op = t->suite->context;
    const qc_stored_layer *info = &t->layer->info;
    c->n = op->uses & USES_N ? info->out_features : 0;
    c->k = info->in_features;
    if (op->uses & USES_BITS) {
        c->bits = c->n ? info->bits : info->activation_bits;
    }
    if (op->grouping != NO_GROUPS) {
        c->group_size = op->grouping == BLOCKS ? info->block : info->group_size;
    }
    bool has_one_block = info->block_rows == info->out_features && info->block_rows > 1;
    c->block_rows = has_one_block ? ALL_ROWS : (int32_t)info->block_rows;
    return op->serves && op->serves(t->layer);
}

void adopt_tensor(const target *t, const char *name, const qc_tensor *input) {
    if (!t->layer || !tensor_present(input)) {
        return;
    }
    const qc_tensor *stored = qc_loaded_tensor(t->layer, name);
    int64_t count = qc_tensor_count(input);
    if (!tensor_present(stored) || qc_tensor_count(stored) != count) {
        return;
    }
    if (stored->dtype == input->dtype) {
        memcpy(input->data, stored->data, qc_tensor_bytes(input));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        tensor_set_float(input, i, tensor_float(stored, i));
    }
}

void adopt_layer(const target *t, const qc_call *call) {
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        adopt_tensor(t, call->inputs[i].name, &call->inputs[i].tensor);
    }
}

uint32_t options_of_layer(const qc_loaded_layer *layer) {
    uint32_t options = layer->info.has_bias ? WITH_BIAS : 0;
    packed_layer stored;
    if (loaded_layer_lay_out(layer, &stored, NULL) != QC_OK) {
        return options;
    }
    if (stored.format->zeros == STORED_IF_NEEDED && stored.layout.dims.has_zeros) {
        options |= WITH_ASYMMETRY;
    }
    if (stored.format->group_index == STORED_IF_NEEDED && stored.layout.dims.has_group_index) {
        options |= WITH_ACT_ORDER;
    }
    return options;
}

bool layer_is(const qc_loaded_layer *layer, const char *variant) {
    return strcmp(layer->info.variant, variant) == 0;
}

bool layer_is_plain(const qc_loaded_layer *layer) {
    return format_is_groupwise(format_find(layer->info.format)) || layer_is(layer, "");
}
