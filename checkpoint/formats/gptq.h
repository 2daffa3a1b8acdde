#ifndef CHECKPOINT_FORMATS_GPTQ_H
#define CHECKPOINT_FORMATS_GPTQ_H

#include "checkpoint/format.h"
#include "formats/gptq.h"

/* What the config says of one layer. Numbers may be ABSENT. */
typedef struct gptq_claims {
    int64_t bits, group_size;
    qc_choice sym, desc_act;
    bool excluded;      /* by a `-:` pattern */
    const char *origin; /* ends a message by naming the pattern, if one applies */
    const struct gptq_config *config;
} gptq_claims;

typedef enum gptq_version {
    GPTQ_VERSION_UNKNOWN, /* so no layer may be decoded */
    GPTQ_VERSION_1,
    GPTQ_VERSION_2
} gptq_version;

typedef struct gptq_config {
    settings file;
    gptq_version version;
    bool static_groups, from_gptqmodel, trusts_label;
    bool broken; /* and already reported */
    gptq_claims defaults, unknown;
    pattern_matcher *matcher;
    pattern_list patterns;    /* of `dynamic`, in the order that they are tried */
    LIST(gptq_claims) claims; /* what the pattern at the same index says */
    size_t layer_count;
} gptq_config;

extern const stored_layout gptq_layout;

static inline const char *gptq_format_name(const gptq_config *config) {
    return config->version == GPTQ_VERSION_2 ? "gptq_v2" : "gptq";
}

void gptq_base_names(qc_checkpoint *checkpoint, name_list *names);
void *gptq_read_config(qc_checkpoint *checkpoint);
const gptq_claims *gptq_claims_for(gptq_config *config, const char *layer);

bool gptq_needs_g_idx(const layer_entry *layer);
void gptq_check_values(qc_checkpoint *checkpoint, const layer_entry *layer);
qc_status gptq_finish_load(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error);
bool g_idx_is_in_order(const qc_tensor *g_idx, int64_t group_size);

/* For a checkpoint with no config, once its layers are found. */
void gptq_infer_version(qc_checkpoint *checkpoint, gptq_config *config);
void gptq_check_zeros(problem_log *log, const layer_entry *layer);
/* Makes loaded `qzeros` follow their format's default rule, or refuses if theirs is in doubt. */
qc_status gptq_settle_zeros(const layer_entry *layer, const qc_tensor *qzeros, qc_error *error);
/* How often each value occurs among the fields of `qzeros`. */
void gptq_count_zero_fields(const qc_tensor *qzeros, int bits, int64_t counts[256]);

void gptq_suit_loaders(quantization *self);
/* The members of the config that tell transformers which layers are quantized. */
void gptq_print_modules(FILE *stream, output *to);

bool gptq_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason);
qc_status gptq_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                        qc_error *error);
qc_status gptq_note_layer(output *to, const qc_loaded_layer *layer, qc_error *error);
void gptq_print_config(FILE *stream, output *to);
qc_status gptq_write_config(output *to, qc_error *error);

#endif
