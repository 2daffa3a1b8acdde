#include "checkpoint/compare/weights.h"

#include "base/file.h"
#include "base/half.h"
#include "base/status.h"
#include "checkpoint/gguf/types.h"
#include "checkpoint/roles.h"
#include "checkpoint/stacks.h"

#include <stdlib.h>

static int64_t gguf_count(const qc_checkpoint *checkpoint, const char *architecture,
                          const char *key) {
    char whole[128];
    snprintf(whole, sizeof whole, "%s.attention.%s", architecture, key);
    const char *text = qc_checkpoint_metadata(checkpoint, whole);
    return text ? strtoll(text, NULL, 10) : 0;
}

static void read_gguf_facts(const qc_checkpoint *checkpoint, model_facts *model) {
    const char *architecture = qc_checkpoint_metadata(checkpoint, "general.architecture");
    model->architecture = architecture ? architecture : "";
    if (model->heads <= 0) {
        model->heads = gguf_count(checkpoint, model->architecture, "head_count");
        model->key_heads = gguf_count(checkpoint, model->architecture, "head_count_kv");
    }
}

static void read_config_facts(qc_checkpoint *checkpoint, model_facts *model) {
    const cJSON *config = checkpoint_config(checkpoint, "config.json").object;
    const cJSON *text_config = setting_quietly(config, "text_config");
    config = text_config ? text_config : config;
    model->type = *model->type ? model->type : checkpoint->model.type;
    if (model->heads <= 0) {
        json_integer(setting_quietly(config, "num_attention_heads|n_head"), &model->heads);
        json_integer(setting_quietly(config, "num_key_value_heads"), &model->key_heads);
    }
}

/* Whether it has a quantized stack whose dense form is, or is not, the transpose of its layers. */
static bool has_stack(const qc_checkpoint *checkpoint, bool is_transposed) {
    bool found = false;
    for (size_t i = 0; i < checkpoint->layers.count && !checkpoint->is_gguf && !found; i++) {
        const expert_stack *stack = checkpoint->layers.items[i].stack;
        found = stack && stack->is_transposed == is_transposed;
    }
    return found;
}

/* gpt-oss and Llama 4 keep dense experts as [E, K, N]. ModelOpt quantizes those as they lie, so
 * beside its stacks the dense ones must stay as they lie too. */
static bool transposes_dense_experts(qc_checkpoint *const checkpoints[SIDES],
                                     const model_facts *model) {
    if (has_stack(checkpoints[SIDE_A], true) || has_stack(checkpoints[SIDE_B], true)) {
        return true;
    }
    return (model->interleaves_gate_and_up || has_prefix(model->type, "llama4")) &&
           !has_stack(checkpoints[SIDE_A], false) && !has_stack(checkpoints[SIDE_B], false);
}

model_facts read_model_facts(qc_checkpoint *const checkpoints[SIDES]) {
    model_facts model = {.type = "", .architecture = ""};
    for (int side = 0; side < SIDES; side++) {
        if (checkpoints[side]->is_gguf) {
            read_gguf_facts(checkpoints[side], &model);
        } else {
            read_config_facts(checkpoints[side], &model);
        }
    }
    model.key_heads = model.key_heads > 0 ? model.key_heads : model.heads;
    model.interleaves_gate_and_up =
        strcmp(model.type, "gpt_oss") == 0 || strcmp(model.architecture, "gpt-oss") == 0;
    model.has_transposed_experts = transposes_dense_experts(checkpoints, &model);
    return model;
}

typedef struct lister {
    pool *memory;
    const qc_checkpoint *checkpoint;
    const model_facts *model;
    bool has_norms_after_sublayers;
    weight_list found;
} lister;

/* These models multiply by 1 + w. llama.cpp's converter adds the 1 to what it stores. */
static bool adds_one(const lister *self, const weight *norm) {
    static const char *const types[] = {"gemma",    "gemma2",     "gemma3",   "gemma3_text",
                                        "nemotron", "qwen3_next", "qwen3_5*", NULL};
    return norm->is_vector && has_suffix(norm->name, "norm") && norm->place.use != USE_UNKNOWN &&
           !has_prefix(norm->name, "blk.") && strcmp(norm->name, "output_norm") != 0 &&
           matches_any(self->model->type, types);
}

static void add_weight(lister *self, weight found) {
    found.checkpoint = self->checkpoint;
    found.row_step = 1;
    found.place = place_of(self->memory, found.name, self->has_norms_after_sublayers);
    found.addend = adds_one(self, &found) ? 1 : 0;
    LIST_ADD(self->memory, self->found, found);
}

static void add_layer(lister *self, const layer_entry *layer) {
    const qc_stored_layer *info = &layer->info;
    add_weight(self, (weight){.name = info->name,
                              .layer = is_dense(info) ? NULL : layer,
                              .tensor = *layer->parts[0],
                              .is_transposed = info->transposed,
                              .rows = info->out_features,
                              .columns = info->in_features});
}

static void add_tensor(lister *self, const char *name, stored_tensor tensor, bool is_transposed) {
    const qc_stored_tensor *info = &tensor.info;
    int64_t inner = 1;
    for (int32_t axis = 1; axis < info->rank; axis++) {
        inner *= info->shape[axis];
    }
    add_weight(self, (weight){.name = name,
                              .tensor = tensor,
                              .is_transposed = is_transposed,
                              .is_vector = info->rank == 1,
                              .rows = is_transposed ? inner : info->shape[0],
                              .columns = is_transposed ? info->shape[0] : inner});
}

static bool is_bias(const char *name) {
    return has_suffix(name, ".bias") || has_suffix(name, "_bias");
}

/* Buffers such as masks and activations' scales are no weights, and differ between sound copies. */
static bool is_compared(const stored_tensor *tensor) {
    const qc_stored_tensor *info = &tensor->info;
    if (info->bytes == 0 || info->rank == 0 || (info->in_layer && !is_bias(info->name))) {
        return false;
    }
    if (tensor->gguf && !gguf_type_is_readable(tensor->gguf)) {
        return true;
    }
    return is_float_dtype(info->dtype) &&
           (is_parameter(info) || has_suffix(info->name, "_weight") ||
            (is_bias(info->name) && info->rank <= 2));
}

static void add_other_tensor(lister *self, const stored_tensor *tensor) {
    const qc_stored_tensor *info = &tensor->info;
    const char *name = info->name;
    if (has_suffix(name, ".weight")) {
        name = pool_text(self->memory, name, strlen(name) - strlen(".weight"));
    }
    bool is_stack = (strstr(name, "experts") || strstr(name, "_exps")) &&
                    info->rank == (is_bias(name) ? 2 : 3) &&
                    (int64_t)self->found.count + info->shape[0] <= MAX_TENSORS;
    if (!is_stack) {
        add_tensor(self, name, *tensor, false);
        return;
    }
    bool is_transposed =
        info->rank == 3 && self->model->has_transposed_experts && !strstr(name, "_exps");
    for (int expert = 0; expert < info->shape[0]; expert++) {
        add_tensor(self, pool_print(self->memory, "%s.%d", name, expert),
                   stored_slice(tensor, expert), is_transposed);
    }
}

weight_list list_weights(pool *memory, const qc_checkpoint *checkpoint, const model_facts *model) {
    const tensor_list *tensors = &checkpoint->header.tensors;
    lister self = {.memory = memory, .checkpoint = checkpoint, .model = model};
    for (size_t i = 0; i < tensors->count; i++) {
        self.has_norms_after_sublayers |= shows_norms_after_sublayers(tensors->items[i].info.name);
    }
    LIST_RESERVE(memory, self.found, checkpoint->layers.count);
    for (size_t i = 0; i < checkpoint->layers.count; i++) {
        add_layer(&self, &checkpoint->layers.items[i]);
    }
    for (size_t i = 0; i < tensors->count; i++) {
        if (is_compared(&tensors->items[i])) {
            add_other_tensor(&self, &tensors->items[i]);
        }
    }
    return self.found;
}

const char *weight_format_name(const weight *self) {
    if (self->layer) {
        return self->layer->info.format;
    }
    const qc_stored_tensor *info = &self->tensor.info;
    return weight_is_readable(self) ? qc_dtype_name(info->dtype) : info->dtype_name;
}

bool weight_is_readable(const weight *self) {
    return self->layer || is_float_dtype(self->tensor.info.dtype);
}

bool is_in_language_model(const weight *self) {
    static const char *const towers[] = {"*vision*", "*visual*", "*audio*", "mtp*", NULL};
    return self->place.use != USE_UNKNOWN && !matches_any(self->name, towers);
}
