#include "checkpoint/conv1d.h"

#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/names.h"

static const char *const conv1d_names[] = {"c_attn", "c_proj", "c_fc", "q_attn", NULL};
/* Every model_type for which transformers 5.27 builds a Conv1D. */
static const char *const conv1d_models[] = {
    "gpt2", "gpt-sw3",      "openai-gpt", "imagegpt", "decision_transformer",
    "clvp", "clvp_decoder", NULL};
/* CLIP's image towers give nn.Linear the same names. */
static const char *const image_towers[] = {"*vision*", "*visual*", NULL};

static const char *model_type_of(const cJSON *config) {
    return cJSON_GetStringValue(setting_quietly(config, "model_type"));
}

static bool holds_conv1d_model(const cJSON *config) {
    const char *type = model_type_of(config);
    bool found = type && matches_any(type, conv1d_models);
    for (const cJSON *member = config->child; member && !found; member = member->next) {
        found = cJSON_IsObject(member) && holds_conv1d_model(member);
    }
    return found;
}

void read_conv1d_facts(qc_checkpoint *checkpoint) {
    pool *memory = &checkpoint->log.memory;
    const cJSON *config = checkpoint_config(checkpoint, "config.json").object;
    checkpoint->conv1d.in_model = config && holds_conv1d_model(config);
    for (const cJSON *part = config ? config->child : NULL; part; part = part->next) {
        if (model_type_of(part) && !holds_conv1d_model(part)) {
            LIST_ADD(memory, checkpoint->conv1d.other_parts, part->string);
        }
    }
    sort_distinct(&checkpoint->conv1d.other_parts);
    const char *line = qc_checkpoint_metadata(checkpoint, CONV1D_METADATA_KEY);
    while (line && *line && checkpoint->conv1d.listed.count < checkpoint->header.tensors.count) {
        size_t size = strcspn(line, "\n");
        LIST_ADD(memory, checkpoint->conv1d.listed, pool_text(memory, line, size));
        line += size + (line[size] == '\n');
    }
    sort_distinct(&checkpoint->conv1d.listed);
}

bool has_conv1d_name(const char *layer) {
    return is_called(layer, conv1d_names);
}

/* An encoder-decoder keeps each part's tensors under the key of that part's config. */
static bool is_in_other_part(const qc_checkpoint *checkpoint, const char *layer) {
    char part[64] = "";
    memcpy(part, layer, min_i64(strcspn(layer, "."), sizeof part - 1));
    return LIST_FIND(checkpoint->conv1d.other_parts, part) || matches_any(layer, image_towers);
}

bool loaders_expect_conv1d(const qc_checkpoint *checkpoint, const char *layer) {
    return has_conv1d_name(layer) &&
           (LIST_FIND(checkpoint->conv1d.listed, layer) ||
            (checkpoint->conv1d.in_model && !is_in_other_part(checkpoint, layer)));
}

/* Qwen, GPTBigCode and CLIP give nn.Linear the same names, so shapes decide where they can: c_attn
 * and c_fc widen, and the layers beside them are stored the same way. */
bool is_stored_transposed(const qc_checkpoint *checkpoint, const char *layer,
                          const stored_tensor *weight) {
    if (!has_conv1d_name(layer)) {
        return false;
    }
    const int64_t *shape = weight->info.shape;
    const stored_tensor *bias = find_tensor(checkpoint, layer, "bias");
    if (bias && bias->info.rank == 1 && shape[0] != shape[1]) {
        return bias->info.shape[0] == shape[1];
    }
    int parent = (int)min_i64(last_component(layer) - layer, 900);
    for (int i = 0; i < 2; i++) {
        char sibling[1024];
        snprintf(sibling, sizeof sibling, "%.*s%s", parent, layer, i ? "c_fc" : "c_attn");
        const stored_tensor *widening = find_tensor(checkpoint, sibling, "weight");
        if (!widening || widening->info.rank != 2 ||
            widening->info.shape[0] == widening->info.shape[1]) {
            continue;
        }
        const stored_tensor *its_bias = find_tensor(checkpoint, sibling, "bias");
        return its_bias && its_bias->info.rank == 1
                   ? its_bias->info.shape[0] == widening->info.shape[1]
                   : widening->info.shape[0] < widening->info.shape[1];
    }
    return loaders_expect_conv1d(checkpoint, layer);
}

static bool is_conv1d(const qc_checkpoint *checkpoint, const char *layer) {
    const stored_tensor *weight = find_tensor(checkpoint, layer, "weight");
    return loaders_expect_conv1d(checkpoint, layer) ||
           (weight && weight->info.rank == 2 && is_stored_transposed(checkpoint, layer, weight));
}

const char *list_conv1d_layers(pool *memory, const qc_checkpoint *input,
                               const qc_stored_layer *layers, size_t count) {
    size_t size = 1;
    for (size_t i = 0; i < count; i++) {
        size += has_conv1d_name(layers[i].name) ? strlen(layers[i].name) + 1 : 0;
    }
    char *list = pool_allocate(memory, size, 1);
    char *end = list;
    for (size_t i = 0; list && i < count; i++) {
        if (is_conv1d(input, layers[i].name)) {
            end = stpcpy(stpcpy(end, layers[i].name), "\n");
        }
    }
    return list ? list : "";
}
