/* Each matrix of a GGUF tensor is a layer, if it is quantized or is named like a linear layer's. */
#include "base/file.h"
#include "base/half.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/groupwise.h"
#include "checkpoint/roles.h"
#include "checkpoint/stacks.h"

#define WEIGHT_SUFFIX ".weight"

static const problem_kind undecoded_type = {
    QC_PROBLEM_WARNING, "undecoded-type",
    "The file may well be sound, but verify and compare leave these tensors out, and dequantize "
    "refuses it. llama-quantize --allow-requantize converts it to another type."};

static bool describe_blocks(qc_checkpoint *checkpoint, void *config, layer_entry *layer) {
    (void)config;
    const stored_tensor *blocks = layer->parts[0];
    const weight_format *format = format_find(layer->info.format);
    layer_dims dims = {.n = blocks->info.shape[0],
                       .k = blocks->info.shape[1] / blocks->gguf->bytes * blocks->gguf->weights,
                       .group_size = format_usual_group_size(format),
                       .bits = __builtin_ctz(format->widths),
                       .dtype = QC_F32};
    return expect_layout(checkpoint, layer, &dims, &bad_tensor, 0);
}

const stored_layout gguf_layout = {.variant = "",
                                   .product = "gemm",
                                   .dequantize = "dequantize",
                                   .parts = {{"weight", "blocks", 0}},
                                   .describe = describe_blocks};

/* llama.cpp's names say what a dense matrix is for. */
static bool is_dense_layer(const char *name, const qc_stored_tensor *tensor) {
    static const char *const others[] = {"*_embd", "token_types", "*norm*", "*conv*", NULL};
    bool is_matrix = tensor->rank == 2 || (tensor->rank == 3 && has_suffix(name, "_exps"));
    return is_matrix && is_float_dtype(tensor->dtype) && has_suffix(tensor->name, WEIGHT_SUFFIX) &&
           !is_called(name, others) && !has_table_name(name);
}

/* The tensor as a layer holds it: [N, columns], or [E, N, columns] if it has more than two axes.
 * The columns of blocks are bytes. */
static stored_tensor *as_matrices(pool *memory, const stored_tensor *tensor) {
    enum {
        STACK_RANK = 3
    };
    stored_tensor *view = pool_allocate(memory, 1, sizeof *view);
    int64_t *shape = pool_allocate(memory, STACK_RANK, sizeof *shape);
    if (!view || !shape) {
        return NULL;
    }
    const qc_stored_tensor *info = &tensor->info;
    int64_t row_bytes = info->shape[info->rank - 1] / tensor->gguf->weights * tensor->gguf->bytes;
    shape[2] = tensor->gguf->element ? info->shape[info->rank - 1] : row_bytes;
    shape[1] = info->rank > 1 ? info->shape[info->rank - 2] : 1;
    shape[0] = info->bytes / row_bytes / shape[1];
    *view = *tensor;
    view->info.dtype = tensor->type->dtype;
    view->info.rank = info->rank < STACK_RANK ? 2 : STACK_RANK;
    view->info.shape = shape + STACK_RANK - view->info.rank;
    return view;
}

/* llama.cpp adds a bias in a step of its own, so one of another shape is no fault. */
static stored_tensor *find_bias(qc_checkpoint *self, const char *name,
                                const qc_stored_tensor *weight) {
    stored_tensor *bias = find_tensor(self, name, "bias");
    bool fits = bias && is_float_dtype(bias->info.dtype) && bias->info.rank == weight->rank - 1 &&
                memcmp(bias->info.shape, weight->shape, bias->info.rank * sizeof(int64_t)) == 0;
    return fits ? bias : NULL;
}

static void add_layers(qc_checkpoint *self, stored_tensor *tensor) {
    pool *memory = &self->log.memory;
    const char *name = tensor->info.name;
    if (has_suffix(name, WEIGHT_SUFFIX)) {
        name = pool_text(memory, name, strlen(name) - strlen(WEIGHT_SUFFIX));
    }
    bool is_quantized = tensor->gguf->is_format;
    if (tensor->info.bytes == 0 || !(is_quantized || is_dense_layer(name, &tensor->info))) {
        return;
    }
    layer_entry layer = {.info = {.name = name,
                                  .format = is_quantized ? tensor->gguf->name : "dense",
                                  .variant = "",
                                  .product = "gemm",
                                  .bytes = tensor->info.bytes,
                                  .runtime_mode = ""},
                         .layout = is_quantized ? &gguf_layout : &dense_layout,
                         .parts = {as_matrices(memory, tensor)}};
    if (!layer.parts[0]) {
        return;
    }
    tensor->info.in_layer = true;
    layer.bias = find_bias(self, name, &layer.parts[0]->info);
    if (layer.bias) {
        layer.bias->info.in_layer = layer.info.has_bias = true;
    }
    size_t earlier = self->layers.count;
    if (layer.parts[0]->info.rank > 2) {
        add_stacked_layers(self, &layer, tensor->info.name, NULL);
    } else if (describe_layer(self, NULL, &layer)) {
        LIST_ADD(memory, self->layers, layer);
    }
    self->quantized_count += is_quantized ? self->layers.count - earlier : 0;
}

static void report_undecoded(qc_checkpoint *self, const gguf_type *type) {
    const qc_stored_tensor *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < self->header.tensors.count; i++) {
        const stored_tensor *tensor = &self->header.tensors.items[i];
        if (tensor->gguf == type && count++ == 0) {
            first = &tensor->info;
        }
    }
    if (first) {
        log_problem(&self->log, &undecoded_type, first->file, first->name,
                    "quantcheck does not decode the type %s (%.4g bits per weight), which %zu %s",
                    type->name, (double)BYTE_BITS * type->bytes / type->weights, count,
                    count == 1 ? "tensor has" : "tensors have");
    }
}

void find_gguf_layers(qc_checkpoint *self) {
    LIST_RESERVE(&self->log.memory, self->layers, self->header.tensors.count);
    for (size_t i = 0; i < self->header.tensors.count; i++) {
        add_layers(self, &self->header.tensors.items[i]);
    }
    LIST_SORT(self->layers, compare_layers);
    for (uint32_t id = 0; id < GGUF_TYPE_IDS; id++) {
        if (gguf_type_at(id) && !gguf_type_is_readable(gguf_type_at(id))) {
            report_undecoded(self, gguf_type_at(id));
        }
    }
}
