#include "checkpoint/roles.h"

#include "base/file.h"
#include "base/half.h"
#include "base/sizes.h"
#include "base/status.h"
#include "checkpoint/conv1d.h"

/* Each list is of patterns for a name's last component, and ends with NULL. */
static const char *const head_names[] = {"lm_head", "embed_out", "output", "head",
                                         "decoder", "proj_out",  NULL};
static const char *const table_names[] = {
    "*embed*", "*emb",     "emb_*",     "*_emb_*", "wte",        "wpe",       "shared", "*_bias",
    "*token",  "*_tokens", "codebook*", "*_table", "query_feat", "*queries*", NULL};
static const char *const norm_names[] = {"*norm", "*norm[0-9_]*", "ln", "ln[0-9_]*", "*_ln", NULL};
static const char *const router_names[] = {"gate", "router", "*_router", "shared_expert_gate",
                                           NULL};
/* These are for the whole name. */
static const char *const modulation_names[] = {
    "*adaln*", "*modulation*", "*.norm.linear", "*.norm[0-9]*.linear", "*_mod.*", NULL};

/* Where optimum looks for a decoder's blocks, in its order. transformers renames the sixth to the
 * fifth as it loads. */
static const char *const decoder_stacks[] = {"transformer.h.",
                                             "model.decoder.layers.",
                                             "gpt_neox.layers.",
                                             "model.layers.",
                                             "model.language_model.layers.",
                                             "language_model.model.layers.",
                                             "h.",
                                             "decoder.layers.",
                                             "layers."};

bool is_expert(const char *layer) {
    const char *list = strstr(layer, ".experts.");
    return list && is_number(list + strlen(".experts."));
}

const char *find_decoder_stack(const qc_checkpoint *checkpoint) {
    for (size_t i = 0; i < LENGTH(decoder_stacks); i++) {
        if (has_tensor_under(checkpoint, decoder_stacks[i], strlen(decoder_stacks[i]), "")) {
            return decoder_stacks[i];
        }
    }
    return NULL;
}

bool has_table_name(const char *layer) {
    return is_called(layer, table_names);
}

bool is_head(const char *layer) {
    return !is_in_block(layer) && is_called(layer, head_names);
}

/* An nn.Embedding never has a bias, so x_embedder and the like, which do, are linear. */
bool is_linear_weight(const qc_checkpoint *checkpoint, const char *layer,
                      const stored_tensor *weight) {
    const qc_stored_tensor *info = &weight->info;
    if (info->rank != 2 || info->bytes == 0 || !is_float_dtype(info->dtype) ||
        is_called(layer, norm_names)) {
        return false;
    }
    const stored_tensor *bias = find_tensor(checkpoint, layer, "bias");
    if (bias) {
        int64_t outputs = info->shape[is_stored_transposed(checkpoint, layer, weight)];
        return bias->info.rank == 1 && bias->info.shape[0] == outputs &&
               is_float_dtype(bias->info.dtype);
    }
    if (strcasestr(last_component(layer), "proj") || is_head(layer)) {
        return true;
    }
    return !has_table_name(layer) &&
           (is_in_block(layer) || info->shape[0] != checkpoint->model.vocabulary);
}

bool is_stack_of_experts(const qc_stored_tensor *tensor) {
    return tensor->rank == 3 && strstr(tensor->name, "experts");
}

bool is_parameter(const qc_stored_tensor *tensor) {
    return has_suffix(tensor->name, ".weight") || is_stack_of_experts(tensor) ||
           (has_suffix(tensor->name, ".bias") && tensor->rank == 1);
}

bool is_modulation(const char *layer) {
    return matches_any(layer, modulation_names);
}

const stored_tensor *find_token_embedding(const qc_checkpoint *checkpoint) {
    const stored_tensor *largest = NULL;
    for (size_t i = 0; i < checkpoint->header.tensors.count; i++) {
        const stored_tensor *tensor = &checkpoint->header.tensors.items[i];
        if (!tensor->info.in_layer && tensor->info.rank == 2 &&
            (!largest || tensor->info.bytes > largest->info.bytes)) {
            largest = tensor;
        }
    }
    return largest;
}

/* Configs leave tie_word_embeddings out when it has the model's default, so the bytes must tell. */
static bool is_tied(const qc_checkpoint *checkpoint, const stored_tensor *head,
                    const stored_tensor *embedding) {
    if (!embedding || embedding->info.bytes != head->info.bytes) {
        return false;
    }
    if (checkpoint->model.tied != QC_EITHER) {
        return checkpoint->model.tied == QC_ALWAYS;
    }
    char a[4096];
    char b[sizeof a];
    int64_t size = min_i64(head->info.bytes, sizeof a);
    int64_t middle = (head->info.bytes - size) / 2; /* the first rows may be padding in both */
    return source_read(head->source, (int64_t)head->begin + middle, a, size, NULL) == QC_OK &&
           source_read(embedding->source, (int64_t)embedding->begin + middle, b, size, NULL) ==
               QC_OK &&
           memcmp(a, b, size) == 0;
}

const stored_tensor *find_omitted_head(qc_checkpoint *checkpoint) {
    static const char *const classes[] = {"*ForCausalLM", "*LMHeadModel", NULL};
    static const char *const other_heads[] = {"gpt_neox", "modernbert-decoder", "trocr", "whisper",
                                              NULL};
    static const char *const embeddings[] = {"model.embed_tokens", "model.decoder.embed_tokens",
                                             "model.language_model.embed_tokens", "transformer.wte",
                                             "transformer.word_embeddings"};
    const cJSON *config = checkpoint_config(checkpoint, "config.json").object;
    const char *class_name =
        cJSON_GetStringValue(cJSON_GetArrayItem(setting_quietly(config, "architectures"), 0));
    if (!class_name || !matches_any(class_name, classes) ||
        matches_any(checkpoint->model.type, other_heads) || checkpoint->model.tied == QC_NEVER ||
        has_tensor_under(checkpoint, HEAD_NAME, strlen(HEAD_NAME), ".")) {
        return NULL;
    }
    const stored_tensor *found = NULL;
    for (size_t i = 0; i < LENGTH(embeddings) && !found; i++) {
        found = find_tensor(checkpoint, embeddings[i], "weight");
    }
    return found;
}

/* These modules pass the layer's weight to a fused function, and never call the layer. */
static bool is_read_by_its_parent(const qc_checkpoint *checkpoint, const char *layer) {
    const char *last = last_component(layer);
    return strcmp(last, "dt_proj") == 0 ||
           (strcmp(last, "out_proj") == 0 &&
            has_tensor_under(checkpoint, layer, (size_t)(last - layer), "in_proj_weight"));
}

static bool is_router(const qc_checkpoint *checkpoint, const char *layer) {
    size_t parent = (size_t)(last_component(layer) - layer);
    return strstr(layer, ".router.") || (is_called(layer, router_names) &&
                                         (strstr(layer + parent, "router") ||
                                          has_tensor_under(checkpoint, layer, parent, "experts.")));
}

const char *reason_to_stay_dense(const qc_checkpoint *checkpoint, const layer_entry *layer,
                                 const stored_tensor *embedding) {
    const char *name = layer->info.name;
    if (is_head(name) && is_tied(checkpoint, layer->parts[0], embedding)) {
        return "it is tied to the token embedding";
    }
    if (is_router(checkpoint, name)) {
        return "it routes tokens to experts, and loaders expect routers dense";
    }
    if (is_read_by_its_parent(checkpoint, name)) {
        return "the model reads its weight directly, so it cannot be replaced";
    }
    return !is_head(name) && strcasestr(name, "embed") && !strstr(name, "layers.")
               ? "it is part of an embedding"
               : NULL;
}

/* The tensors are sorted, so those under one name are neighbours. */
bool has_other_tensors(const qc_checkpoint *checkpoint, const layer_entry *layer) {
    const tensor_list *tensors = &checkpoint->header.tensors;
    size_t size = strlen(layer->info.name) + strlen(".");
    const stored_tensor *first = layer->bias ? layer->bias : layer->parts[0];
    const stored_tensor *weight = layer->parts[0];
    return weight - first > 1 ||
           (first > tensors->items && strncmp(first[-1].info.name, weight->info.name, size) == 0) ||
           (weight + 1 < tensors->items + tensors->count &&
            strncmp(weight[1].info.name, weight->info.name, size) == 0);
}
