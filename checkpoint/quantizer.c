#include "checkpoint/quantizer.h"

#include "base/sizes.h"
#include "base/status.h"
#include "formats/format.h"

#include <inttypes.h>

qc_status quantizer_finish_call(const quantizer *self, qc_call *call, const qc_tensor *weight,
                                qc_loaded_layer *layer, qc_error *error) {
    qc_set_input(call, "weight", *weight);
    TRY(quantizer_run(self, call, error));
    layer_adopt_outputs(layer, call);
    return QC_OK;
}

qc_status quantizer_apply(const quantizer *self, const char *op, const qc_tensor *weight,
                          qc_loaded_layer *layer, qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(layer, op, &call, error));
    return quantizer_finish_call(self, &call, weight, layer, error);
}

qc_status quantizer_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                             qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "quantize", &call, error));
    if (self->options->scale_rule) {
        qc_set_text(&call, "scale_rule", self->options->scale_rule);
    }
    return quantizer_finish_call(self, &call, weight, layer, error);
}

qc_status quantizer_round(const quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "quantize", &call, error));
    const char *symmetric = format_param_name(format_find(layer->info.format), DIM_SYMMETRIC);
    if (symmetric) {
        qc_set_bool(&call, symmetric, !self->options->asymmetric);
    }
    return quantizer_finish_call(self, &call, weight, layer, error);
}

qc_status quantizer_pack(const quantizer *self, qc_loaded_layer *layer, qc_error *error) {
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "pack", &call, error));
    TRY(quantizer_run(self, &call, error));
    layer_adopt_outputs(layer, &call);
    layer_adopt(layer, "q", (qc_tensor){0});
    return QC_OK;
}

bool choose_whole_groups(const qc_quantize_options *options, qc_stored_layer *layer,
                         qc_error *reason) {
    int64_t k = layer->in_features;
    layer->group_size = chosen_group_size(options, k);
    if (k % layer->group_size == 0) {
        return true;
    }
    qc_describe(reason,
                "K = %" PRId64 " is not a multiple of the group size %" PRId64
                "; --group-size %" PRId64 " would fit",
                k, layer->group_size, min_i64(largest_power_dividing(k), DEFAULT_GROUP_SIZE));
    return false;
}
