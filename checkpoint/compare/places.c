#include "checkpoint/compare/places.h"

#include "base/file.h"
#include "checkpoint/names.h"

#include <stdlib.h>

enum {
    MAX_SPELLINGS = 12,
    MAX_NAME_BYTES = 128
};

/* Outside the blocks these match a name's last component. Inside, they match what follows the
 * block's number, less an expert's number. llama.cpp's spelling comes first. */
static const char *const spellings[USE_COUNT][MAX_SPELLINGS] = {
    [USE_EMBEDDING] = {"token_embd", "embed_tokens", "tok_embeddings", "wte", "embed_in",
                       "word_embeddings"},
    [USE_POSITIONS] = {"position_embd", "wpe"},
    [USE_FINAL_NORM] = {"output_norm", "norm", "ln_f", "norm_f", "final_layernorm",
                        "final_layer_norm"},
    [USE_HEAD] = {"output", "lm_head", "embed_out"},
    [USE_ATTENTION_NORM] = {"attn_norm", "input_layernorm", "attention_norm", "ln_1", "norm_1",
                            "self_attn_layer_norm"},
    [USE_QKV] = {"attn_qkv", "self_attn.qkv_proj", "attn.c_attn", "attn.Wqkv"},
    [USE_QKV_BY_HEAD] = {"*.query_key_value", "attention.wqkv"},
    [USE_TO_QUERY_LATENT] = {"attn_q_a", "self_attn.q_a_proj"},
    [USE_TO_KEY_LATENT] = {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
    [USE_QUERY] = {"attn_q", "attention.wq", "self_attn.q_proj", "attn.q_proj"},
    [USE_KEY] = {"attn_k", "attention.wk", "self_attn.k_proj", "attn.k_proj"},
    [USE_VALUE] = {"attn_v", "attention.wv", "self_attn.v_proj", "attn.v_proj"},
    [USE_QUERY_LATENT_NORM] = {"attn_q_a_norm", "self_attn.q_a_layernorm"},
    [USE_KEY_LATENT_NORM] = {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
    [USE_FROM_QUERY_LATENT] = {"attn_q_b", "self_attn.q_b_proj"},
    [USE_FROM_KEY_LATENT] = {"attn_kv_b", "self_attn.kv_b_proj"},
    [USE_QUERY_NORM] = {"attn_q_norm", "self_attn.q_norm"},
    [USE_KEY_NORM] = {"attn_k_norm", "self_attn.k_norm"},
    [USE_ATTENTION_OUTPUT] = {"attn_output", "attention.wo", "self_attn.o_proj", "attn.c_proj",
                              "self_attn.out_proj", "attn.out_proj", "self_attn.dense",
                              "*attention.dense"},
    [USE_POST_ATTENTION_NORM] = {"post_attention_norm", "post_attention_layernorm"},
    [USE_FFN_NORM] = {"ffn_norm", "pre_feedforward_layernorm", "ln_2", "norm_2",
                      "final_layer_norm"},
    [USE_ROUTER] = {"ffn_gate_inp", "mlp.gate", "mlp.router", "block_sparse_moe.gate",
                    "feed_forward.router"},
    [USE_SHARED_GATE] = {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    [USE_GATE] = {"ffn_gate", "ffn_gate_exps", "ffn_gate_shexp", "mlp*.gate_proj",
                  "feed_forward*.gate_proj", "feed_forward.w1", "*experts.w1"},
    [USE_UP] = {"ffn_up", "ffn_up_exps", "ffn_up_shexp", "*.up_proj", "feed_forward.w3",
                "*experts.w3", "mlp.gate_up_proj", "mlp.c_fc", "*fc1", "mlp.fc_in",
                "mlp.dense_h_to_4h"},
    [USE_EXPERT_GATE_UP] = {"ffn_gate_up_exps", "*experts.gate_up_proj"},
    [USE_DOWN] = {"ffn_down", "ffn_down_exps", "ffn_down_shexp", "*.down_proj", "feed_forward.w2",
                  "*experts.w2", "mlp.c_proj", "*fc2", "mlp.fc_out", "mlp.dense_4h_to_h"},
    [USE_POST_FFN_NORM] = {"post_ffw_norm", "post_feedforward_layernorm"},
};

bool shows_norms_after_sublayers(const char *name) {
    return strstr(name, "post_ffw_norm") || strstr(name, "post_feedforward_layernorm");
}

static weight_use find_use(const char *name, weight_use first, weight_use end) {
    for (weight_use use = first; use < end; use++) {
        if (matches_any(name, spellings[use])) {
            return use;
        }
    }
    return USE_UNKNOWN;
}

/* Removes the expert's number from the name. */
static int take_expert(char *name) {
    static const char *const shared[] = {"*_shexp*", "*shared_expert.*", "*shared_experts.*", NULL};
    if (matches_any(name, shared) && !strstr(name, "gate_inp")) {
        return SHARED_EXPERT;
    }
    bool is_expert = strstr(name, "experts.") || strstr(name, "_exps.");
    for (char *dot = name; is_expert && (dot = strchr(dot, '.')); dot++) {
        if (is_number(dot + 1)) {
            char *rest = NULL;
            int expert = (int)(strtoul(dot + 1, &rest, 10) & INT32_MAX);
            memmove(dot, rest, strlen(rest) + 1);
            return expert;
        }
    }
    return NO_EXPERT;
}

weight_place place_of(pool *memory, const char *name, bool has_norms_after_sublayers) {
    weight_place found = {.scope = "", .block = NO_BLOCK};
    const char *inner = name_in_block(name);
    if (inner != name) {
        found.scope = pool_text(memory, name, (size_t)(inner - name));
        found.block = (int)(strtoul(component_before(name, inner - 1), NULL, 10) & INT32_MAX);
    }
    char rest[MAX_NAME_BYTES];
    snprintf(rest, sizeof rest, "%s", inner);
    found.expert = take_expert(rest);
    found.is_bias = has_suffix(rest, ".bias") || has_suffix(rest, "_bias");
    if (found.is_bias) {
        rest[strlen(rest) - strlen(".bias")] = '\0';
    }
    found.use = inner == name ? find_use(last_component(rest), USE_EMBEDDING, USE_ATTENTION_NORM)
                              : find_use(rest, USE_ATTENTION_NORM, USE_COUNT);
    bool precedes_ffn = !has_norms_after_sublayers && found.use == USE_POST_ATTENTION_NORM;
    found.use = precedes_ffn ? USE_FFN_NORM : found.use;
    found.may_interleave =
        (found.use == USE_QUERY || found.use == USE_KEY) && !has_suffix(rest, "_proj");
    return found;
}

int compare_places(const weight_place *a, const weight_place *b) {
    int order = strcmp(a->scope, b->scope);
    if (order != 0) {
        return order;
    }
    if (a->expert != b->expert) {
        return a->expert < b->expert ? -1 : 1;
    }
    return a->use != b->use ? (int)a->use - (int)b->use : a->is_bias - b->is_bias;
}
