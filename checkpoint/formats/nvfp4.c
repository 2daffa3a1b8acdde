/* NVFP4. ModelOpt stores the tensor's scale, and compressed-tensors its reciprocal. */
#include "formats/nvfp4.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "checkpoint/formats/floats.h"
#include "checkpoint/formats/modelopt.h"
#include "checkpoint/formats/transformers.h"
#include "checkpoint/names.h"

#include <stdlib.h>

enum {
    LARGEST_E2M1 = 6,
    MOST_FUSED = 3,
    PIECE_VALUES = 1 << 14,
    NOT_MEASURED = -1
};

static bool describe(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    layer_dims dims;
    if (!size_e2m1_codes(checkpoint, layer->parts[NVFP4_CODES], &dims)) {
        return false;
    }
    dims.group_size = NVFP4_GROUP_SIZE;
    return expect_stored_dtype(checkpoint, layer->parts[NVFP4_TENSOR_SCALE], QC_NONE) &&
           expect_lone_scale(checkpoint, layer, NVFP4_TENSOR_SCALE, 1) &&
           expect_layout(checkpoint, layer, &dims, &bad_tensor, QC_BIT(NVFP4_TENSOR_SCALE));
}

static bool claims_compressed(qc_checkpoint *checkpoint, void *config, const char *name) {
    (void)checkpoint;
    return compressed_gives_format(config, name, "nvfp4");
}

static bool claims_modelopt(qc_checkpoint *checkpoint, void *config, const char *name) {
    return has_codes_or_scale(checkpoint, name) &&
           modelopt_gives_format(checkpoint, config, name, "nvfp4");
}

static qc_status widen_scale(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    (void)layer;
    return layer_convert(loaded, "tensor_scale", QC_F32, error);
}

static qc_status invert_scale(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error) {
    TRY(widen_scale(layer, loaded, error));
    float *scale = qc_loaded_tensor(loaded, "tensor_scale")->data;
    *scale = 1 / *scale;
    return QC_OK;
}

static void check_divisor(qc_checkpoint *checkpoint, const layer_entry *layer) {
    problem_log *log = &checkpoint->log;
    const stored_tensor *stored = layer->parts[NVFP4_TENSOR_SCALE];
    qc_tensor tensor;
    if (!log_status(log, stored_load(stored, &tensor, &log->error))) {
        return;
    }
    float divisor = tensor_float(&tensor, 0);
    qc_tensor_free(&tensor);
    if (isinf(1 / divisor)) {
        log_problem(log, &not_finite, stored->info.file, stored->info.name,
                    "it is %g, and divides every weight, so none is finite", (double)divisor);
    }
}

/* Not every f32 is the rounded reciprocal of another, but if it is, then of its own. */
static float with_exact_reciprocal(float scale) {
    return 1 / (1 / scale);
}

static bool holds_reciprocal(const qc_loaded_layer *layer, const qc_stored_layer *first) {
    (void)first;
    float scale = tensor_float(qc_loaded_tensor(layer, "tensor_scale"), 0);
    return scale != 0 && with_exact_reciprocal(scale) == scale;
}

static qc_tensor compressed_part(const output *to, const qc_loaded_layer *layer, int index,
                                 part_buffer *buffer) {
    (void)to;
    qc_tensor tensor = *qc_loaded_tensor(layer, format_find("nvfp4")->tensors[index]);
    if (index == NVFP4_TENSOR_SCALE && tensor.data) {
        buffer->floats[0] = 1 / tensor_float(&tensor, 0);
        tensor.data = buffer->floats;
    }
    return tensor;
}

static qc_tensor modelopt_part(const output *to, const qc_loaded_layer *layer, int index,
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

static void suit_loaders(quantization *self) {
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

static qc_status quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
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

#define NVFP4_LAYOUT(codes_suffix, scale_suffix, scale_flags)                                      \
    .variant = "", .product = "gemm", .dequantize = "dequantize",                                  \
    .parts = {[NVFP4_CODES] = {codes_suffix, "packed", PART_TELLTALE},                             \
              [NVFP4_SCALES] = {"weight_scale", "scales", PART_TELLTALE | PART_POSITIVE_SCALES},   \
              [NVFP4_TENSOR_SCALE] = {scale_suffix, "tensor_scale", scale_flags}},                 \
    .needs_config = true, .stacking = STACKED_IF_RANK_3, .describe = describe

static const stored_layout compressed_layout = {
    NVFP4_LAYOUT("weight_packed", "weight_global_scale", PART_FINITE | PART_NOT_NEGATIVE),
    .method = &compressed_tensors_method,
    .claims = claims_compressed,
    .check_values = check_divisor,
    .finish_load = invert_scale,
    .holds = holds_reciprocal,
    .part_to_write = compressed_part,
};

static const stored_layout modelopt_layout = {
    NVFP4_LAYOUT("weight", "weight_scale_2", PART_POSITIVE_SCALES),
    .method = &modelopt_method,
    .claims = claims_modelopt,
    .finish_load = widen_scale,
    .part_to_write = modelopt_part,
};

const checkpoint_format nvfp4_checkpoint = {
    .family = "nvfp4",
    .layouts = {&compressed_layout, &modelopt_layout},
    .ties_weights = true,
    .lives_in_model_config = true,
    .check_options = check_fixed_group_size,
    .suit_loaders = suit_loaders,
    .choose = choose_fixed_groups,
    .quantize = quantize,
};
