#include "checkpoint/roles.h"

#include "base/half.h"
#include "base/sizes.h"

#include <fnmatch.h>

/* Each list is of patterns for a name's last component, and ends with NULL. */
static const char *const head_names[] = {"lm_head", "embed_out", "output", "head",
                                         "decoder", "proj_out",  NULL};
static const char *const table_names[] = {
    "*embed*", "*emb",     "emb_*",     "*_emb_*", "wte",        "wpe",       "shared", "*_bias",
    "*token",  "*_tokens", "codebook*", "*_table", "query_feat", "*queries*", NULL};
static const char *const norm_names[] = {"*norm", "*norm[0-9_]*", "ln", "ln[0-9_]*", "*_ln", NULL};
static const char *const conv1d_names[] = {"c_attn", "c_proj", "c_fc", "q_attn", NULL};
static const char *const conv1d_models[] = {"gpt2", "openai-gpt", "imagegpt",
                                            "decision_transformer", NULL};
static const char *const router_names[] = {"gate", "router", "*_router", "shared_expert_gate",
                                           NULL};
/* These are for the whole name. */
static const char *const modulation_names[] = {
    "*adaln*", "*modulation*", "*.norm.linear", "*.norm[0-9]*.linear", "*_mod.*", NULL};

static bool matches_any(const char *text, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, text, FNM_CASEFOLD) != 0) {
        patterns++;
    }
    return *patterns != NULL;
}

static bool is_number(const char *component) {
    size_t digits = strspn(component, "0123456789");
    return digits > 0 && (component[digits] == '.' || !component[digits]);
}

static const char *component_before(const char *layer, const char *end) {
    while (end > layer && end[-1] != '.') {
        end--;
    }
    return end;
}

/* The last component counts, unless it is a place in a list: embed_tokens.0 is an embedding. */
static bool is_called(const char *layer, const char *const *patterns) {
    const char *last = component_before(layer, layer + strlen(layer));
    if (is_number(last) && last > layer) {
        last = component_before(layer, last - 1);
    }
    char component[64] = "";
    memcpy(component, last, min_i64(strcspn(last, "."), sizeof component - 1));
    return matches_any(component, patterns);
}

bool is_in_block(const char *layer) {
    for (const char *dot = strchr(layer, '.'); dot; dot = strchr(dot + 1, '.')) {
        if (is_number(dot + 1)) {
            return true;
        }
    }
    return is_number(layer);
}

static bool is_head(const char *layer) {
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
    if (strcasestr(component_before(layer, layer + strlen(layer)), "proj") || is_head(layer)) {
        return true;
    }
    return !is_called(layer, table_names) &&
           (is_in_block(layer) || info->shape[0] != checkpoint->model.vocabulary);
}

bool has_conv1d_name(const char *layer) {
    return is_called(layer, conv1d_names);
}

bool loaders_expect_conv1d(const qc_checkpoint *checkpoint, const char *layer) {
    return matches_any(checkpoint->model.type, conv1d_models) && has_conv1d_name(layer);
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
    int parent = (int)min_i64(component_before(layer, layer + strlen(layer)) - layer, 900);
    for (int i = 0; i < 2; i++) {
        char sibling[1024];
        snprintf(sibling, sizeof sibling, "%.*s%s", parent, layer, i ? "c_fc" : "c_attn");
        const stored_tensor *widening = find_tensor(checkpoint, sibling, "weight");
        if (widening && widening->info.rank == 2 &&
            widening->info.shape[0] != widening->info.shape[1]) {
            return widening->info.shape[0] < widening->info.shape[1];
        }
    }
    return loaders_expect_conv1d(checkpoint, layer);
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

static bool is_router(const qc_checkpoint *checkpoint, const char *layer) {
    size_t parent = (size_t)(component_before(layer, layer + strlen(layer)) - layer);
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
    return !is_head(name) && strcasestr(name, "embed") && !strstr(name, "layers.")
               ? "it is part of an embedding"
               : NULL;
}

const char *name_skeleton(pool *memory, const char *layer, const char *number) {
    size_t number_size = strlen(number);
    char *skeleton = pool_allocate(memory, strlen(layer) + 1, number_size + 1);
    char *end = skeleton;
    for (const char *at = layer; skeleton && *at;) {
        if ((at == layer || at[-1] == '.') && is_number(at)) {
            end = mempcpy(end, number, number_size);
            at += strcspn(at, ".");
        } else {
            *end++ = *at++;
        }
    }
    return skeleton ? skeleton : "";
}
