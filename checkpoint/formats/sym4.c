/* sym4 has no config: a layer is NAME.q_weight beside NAME.scales, whose shapes give the groups. */
#include "base/status.h"
#include "checkpoint/groupwise.h"
#include "checkpoint/quantizer.h"

#include <inttypes.h>

enum {
    CODE_BITS = 4,
    CODES_PER_WORD = WORD_BITS / CODE_BITS
};

static bool describe(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    const stored_tensor *codes = layer->parts[0];
    const stored_tensor *scales = layer->parts[1];
    if (!expect_matrix(checkpoint, codes, QC_I32, ANY, ANY) ||
        !expect_matrix(checkpoint, scales, QC_F32, ANY, ANY)) {
        return false;
    }
    layer_dims dims = {
        .n = codes->info.shape[0], .k = codes->info.shape[1] * CODES_PER_WORD, .bits = CODE_BITS};
    dims.group_size = size_of_even_groups(checkpoint, scales, scales->info.shape[1], dims.k);
    return dims.group_size > 0 && expect_layout(checkpoint, layer, &dims, &bad_tensor, 0);
}

static qc_status widen_bias(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    (void)layer;
    return layer_convert(loaded, "bias", QC_F32, error);
}

static bool choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    int64_t k = layer->in_features;
    layer->dtype = QC_F32;
    if (k % CODES_PER_WORD != 0) {
        qc_describe(reason,
                    "K = %" PRId64 " is not a multiple of 8, the codes in a word; --format orbit "
                    "would fit",
                    k);
        return false;
    }
    return choose_whole_groups(options, layer, reason);
}

static qc_status quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error) {
    TRY(quantizer_quantize(self, weight, layer, error));
    return layer_convert(layer, "bias", QC_F32, error);
}

static const stored_layout sym4_layout = {
    .variant = "",
    .product = "linear",
    .dequantize = "dequantize",
    .parts = {{"q_weight", "q_weight", PART_TELLTALE},
              {"scales", "scales", PART_FINITE | PART_SCALES}},
    .describe = describe,
    .finish_load = widen_bias,
};

const checkpoint_format sym4_checkpoint = {
    .family = "sym4",
    .layouts = {&sym4_layout},
    .options = OPTION_SCALE_RULE,
    .choose = choose,
    .quantize = quantize,
};
