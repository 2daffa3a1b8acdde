#include "checkpoint/formats/orbit.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/quantizer.h"
#include "checkpoint/roles.h"

qc_status orbit_check_options(const qc_quantize_options *options, qc_error *error) {
    if (options->group_size == -1) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "orbit has groups only in AdaLN layers, and they need a positive size");
    }
    return QC_OK;
}

static bool choose_adaln(const qc_quantize_options *options, qc_stored_layer *layer,
                         qc_error *reason) {
    int64_t k = layer->in_features;
    layer->variant = "adaln";
    layer->bits = 4;
    layer->group_size = options->group_size ? options->group_size : ORBIT_DEFAULT_ADALN_GROUP;
    if (k % layer->group_size == 0) {
        return true;
    }
    qc_describe(reason,
                "K = %" PRId64 " is not a multiple of the AdaLN group size %" PRId64
                ", and an artifact cannot record it; --group-size %" PRId64 " would fit",
                k, layer->group_size,
                min_i64(largest_power_dividing(k), ORBIT_DEFAULT_ADALN_GROUP));
    return false;
}

bool orbit_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason) {
    layer->dtype = QC_F32;
    if (is_modulation(layer->name)) {
        return choose_adaln(options, layer, reason);
    }
    layer->activation_bits = options->activation_bits ? options->activation_bits : 4;
    layer->codebook_version = 2;
    layer->block = orbit_block(0, layer->in_features);
    layer->eps = ORBIT_DEFAULT_EPS;
    layer->runtime_mode = ORBIT_DEFAULT_MODE;
    /* K is recovered from the stream's length, so one more column must add a byte. */
    if (layer->in_features >= 2 && layer->out_features * layer->bits >= 8) {
        return true;
    }
    qc_describe(reason, "orbit needs K of at least 2, and N x bits of at least 8; --format dashq "
                        "with --group-size -1 would fit");
    return false;
}

/* A wide codebook takes seconds to compute, so each is kept for the layers that follow. */
typedef struct known_codebook {
    int64_t k;
    int bits;
    float centroids[256], boundaries[255];
} known_codebook;

typedef LIST(known_codebook) codebook_list;

static qc_status find_codebook(quantizer *self, int64_t k, int bits, known_codebook *found,
                               qc_error *error) {
    codebook_list *known = self->cache =
        self->cache ? self->cache : pool_allocate(self->memory, 1, sizeof *known);
    if (!known) {
        return OUT_OF_MEMORY(error);
    }
    for (size_t i = 0; i < known->count; i++) {
        if (known->items[i].k == k && known->items[i].bits == bits) {
            *found = known->items[i];
            return QC_OK;
        }
    }
    qc_call call = {.format = "orbit", .op = "codebook"};
    qc_set_int(&call, "dim", k);
    qc_set_int(&call, "bits", bits);
    TRY(qc_run(self->backend, &call, NULL, error));
    *found = (known_codebook){.k = k, .bits = bits};
    memcpy(found->centroids, qc_output(&call, "centroids")->data, sizeof(float) << bits);
    memcpy(found->boundaries, qc_output(&call, "boundaries")->data,
           sizeof(float) * ((1U << bits) - 1));
    qc_free_outputs(&call);
    LIST_ADD(self->memory, *known, *found);
    return QC_OK;
}

static qc_status add_table(const quantizer *self, qc_loaded_layer *layer, const char *name,
                           float *values, int64_t count, qc_error *error) {
    qc_tensor table = vector_view(NULL, QC_F32, count);
    if (!self->planning) {
        qc_tensor view = vector_view(values, QC_F32, count);
        TRY(qc_tensor_convert(&view, QC_F32, &table, error));
    }
    layer_adopt(layer, name, table);
    return QC_OK;
}

static qc_status add_codebook(quantizer *self, qc_loaded_layer *layer, int bits,
                              const char *centroids, const char *boundaries, qc_error *error) {
    known_codebook codebook;
    if (!self->planning) {
        TRY(find_codebook(self, layer->info.in_features, bits, &codebook, error));
    }
    TRY(add_table(self, layer, centroids, codebook.centroids, 1 << bits, error));
    return add_table(self, layer, boundaries, codebook.boundaries, (1 << bits) - 1, error);
}

qc_status orbit_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                         qc_error *error) {
    const qc_stored_layer *info = &layer->info;
    if (is_adaln(info)) {
        return quantizer_apply(self, "adaln_quantize", weight, layer, error);
    }
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "rotation_from_seed", &call, error));
    TRY(quantizer_run(self, &call, error));
    layer_adopt_outputs(layer, &call);
    TRY(add_codebook(self, layer, info->bits, "centroids", "boundaries", error));
    TRY(add_codebook(self, layer, info->activation_bits, "a_centroids", "a_boundaries", error));
    return quantizer_apply(self, "quantize_weight", weight, layer, error);
}
