#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/floats_write.h"
#include "checkpoint/formats/transformers.h"
#include "checkpoint/names.h"
#include "formats/nvfp4.h"

#include <stdlib.h>

enum {
    LARGEST_E2M1 = 6,
    MOST_FUSED = 3,
    PIECE_VALUES = 1 << 14,
    NOT_MEASURED = -1
};

/* Not every f32 is the rounded reciprocal of another, but if it is, then of its own. */
static float with_exact_reciprocal(float scale) {
    return 1 / (1 / scale);
}

bool nvfp4_holds_reciprocal(const qc_loaded_layer *layer, const qc_stored_layer *first) {
    (void)first;
    float scale = tensor_float(qc_loaded_tensor(layer, "tensor_scale"), 0);
    return scale != 0 && with_exact_reciprocal(scale) == scale;
}

qc_tensor nvfp4_compressed_part(const output *to, const qc_loaded_layer *layer, int index,
                                part_buffer *buffer) {
    (void)to;
    qc_tensor tensor = *qc_loaded_tensor(layer, format_find("nvfp4")->tensors[index]);
    if (index == NVFP4_TENSOR_SCALE && tensor.data) {
        buffer->floats[0] = 1 / tensor_float(&tensor, 0);
        tensor.data = buffer->floats;
    }
    return tensor;
}

qc_tensor nvfp4_modelopt_part(const output *to, const qc_loaded_layer *layer, int index,
                              part_buffer *buffer) {
    (void)to, (void)buffer;
    qc_tensor tensor = *qc_loaded_tensor(layer, format_find("nvfp4")->tensors[index]);
    tensor.rank = index == NVFP4_TENSOR_SCALE ? 0 : tensor.rank;
    return tensor;
}

/* Serving engines multiply by each of these sets as one matrix, which has one tensor scale. */
static const char *const fused_layers[][MOST_FUSED] = {{"q_proj", "k_proj", "v_proj"},
                                                       {"gate_proj", "up_proj"},
                                                       {"w1", "w3"},
                                                       {"wq", "wk", "wv"},
                                                       {"q_a_proj", "kv_a_proj_with_mqa"},
                                                       {"query", "key", "value"},
                                                       {"to_q", "to_k", "to_v"}};

typedef struct magnitudes {
    const conversion *job;
    float largest[]; /* in each of the input's layers, or NOT_MEASURED */
} magnitudes;

void nvfp4_suit_loaders(quantization *self) {
    suit_compressed_floats(self, false);
    conversion *job = self->job;
    size_t count = job->input->layers.count;
    magnitudes *known = pool_allocate(&job->memory, 1, sizeof *known + count * sizeof(float));
    for (size_t i = 0; known && i < count; i++) {
        known->job = job;
        known->largest[i] = NOT_MEASURED;
    }
    self->tool.cache = known;
}

/* It reads in pieces, because another layer is in memory meanwhile. */
static qc_status measure(const stored_tensor *weight, float *largest, qc_error *error) {
    float buffer[PIECE_VALUES];
    qc_tensor piece = vector_view(buffer, weight->info.dtype, 0);
    *largest = 0;
    for (int64_t at = 0; at < weight->info.bytes; at += sizeof buffer) {
        int64_t size = min_i64(weight->info.bytes - at, sizeof buffer);
        TRY(source_read(weight->source, (int64_t)weight->begin + at, buffer, size, error));
        for (int64_t i = 0; i < size / (int64_t)qc_dtype_bytes(piece.dtype); i++) {
            float magnitude = fabsf(tensor_float(&piece, i));
            *largest = magnitude > *largest && isfinite(magnitude) ? magnitude : *largest;
        }
    }
    return QC_OK;
}

/* Raises `largest` to the largest magnitude in that layer, if there is one to be quantized. */
static qc_status include_layer(magnitudes *known, const char *name, float *largest,
                               qc_error *error) {
    const qc_checkpoint *input = known->job->input;
    const layer_entry *layer = bsearch(&(layer_entry){.info.name = name}, input->layers.items,
                                       input->layers.count, sizeof *layer, compare_layers);
    if (!layer || known->job->layers[layer - input->layers.items].kept) {
        return QC_OK;
    }
    float *own = &known->largest[layer - input->layers.items];
    if (*own == NOT_MEASURED) {
        TRY(measure(layer->parts[0], own, error));
    }
    *largest = fmaxf(*largest, *own);
    return QC_OK;
}

static bool is_among(const char *const set[MOST_FUSED], const char *name) {
    bool found = false;
    for (int i = 0; i < MOST_FUSED && set[i]; i++) {
        found |= strcmp(set[i], name) == 0;
    }
    return found;
}

static qc_status choose_tensor_scale(const quantizer *self, const char *name, float *scale,
                                     qc_error *error) {
    const char *last = last_component(name);
    float largest = 0;
    TRY(include_layer(self->cache, name, &largest, error));
    for (size_t i = 0; i < LENGTH(fused_layers); i++) {
        const char *const *set = fused_layers[i];
        for (int j = 0; is_among(set, last) && j < MOST_FUSED && set[j]; j++) {
            const char *other =
                pool_print(self->memory, "%.*s%s", (int)(last - name), name, set[j]);
            TRY(include_layer(self->cache, other, &largest, error));
        }
    }
    *scale = largest == 0 ? 1 : with_exact_reciprocal(largest / (LARGEST_E2M1 * E4M3_LARGEST));
    return QC_OK;
}

qc_status nvfp4_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                         qc_error *error) {
    if (!self->cache) {
        return OUT_OF_MEMORY(error);
    }
    float scale = 1;
    if (!self->planning) {
        TRY(choose_tensor_scale(self, layer->info.name, &scale, error));
    }
    qc_call call;
    TRY(qc_loaded_layer_call(layer, "quantize", &call, error));
    qc_set_input(&call, "given_scale", vector_view(&scale, QC_F32, 1));
    return quantizer_finish_call(self, &call, weight, layer, error);
}
