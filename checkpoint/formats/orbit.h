#ifndef CHECKPOINT_FORMATS_ORBIT_H
#define CHECKPOINT_FORMATS_ORBIT_H

#include "checkpoint/format.h"

#include <inttypes.h>

#define ORBIT_CONFIG "quantization_config.json"
#define ORBIT_MANIFEST "orbitquant_manifest.json"
#define ORBIT_CODEBOOKS "orbitquant_codebooks.safetensors"
#define ORBIT_ROTATIONS "orbitquant_rotations.safetensors"
#define ORBIT_SUMS "SHA256SUMS"

/* What tables are called, before the dot. */
#define CODEBOOK_NAME "dim%" PRId64 "_bits%d"
#define ROTATION_NAME "dim%" PRId64 "_seed%" PRId64 "_block%" PRId64

#define ORBIT_DEFAULT_EPS 1e-10
#define ORBIT_DEFAULT_MODE "auto_fused"

enum {
    ORBIT_DEFAULT_ADALN_GROUP = 64
};

typedef struct orbit_settings {
    int64_t weight_bits, activation_bits, seed, codebook_version, adaln_group_size;
    int64_t block; /* 0 means the largest that divides K */
    double eps;
    const char *runtime_mode;
} orbit_settings;

typedef struct orbit_config {
    bool present, usable;
    orbit_settings settings;
    settings manifest;
    config_map rotated, adaln, module_bits;
    safetensors_header codebooks, rotations;
} orbit_config;

typedef struct orbit_codebook {
    stored_tensor *centroids, *boundaries;
} orbit_codebook;

/* The shared tensors of one rotated layer. */
typedef struct orbit_tables {
    stored_tensor *permutation, *inverse, *signs, *normalization;
    orbit_codebook weights, activations;
} orbit_tables;

extern const checkpoint_format orbit_checkpoint;

void *orbit_read_config(qc_checkpoint *checkpoint);
void orbit_check_manifest(qc_checkpoint *checkpoint, void *context);
void orbit_check_files(qc_checkpoint *checkpoint);

/* The stored permutation for rows of `k` weights, or NULL. */
stored_tensor *orbit_find_rotation(const orbit_config *config, int64_t k);
/* Finds the tables of a layer whose K and widths are known, and checks their shapes. */
bool orbit_find_tables(qc_checkpoint *checkpoint, const orbit_config *config, layer_entry *layer,
                       bool with_codebooks);
void orbit_check_tables(qc_checkpoint *checkpoint, const layer_entry *layer);
qc_status orbit_load_tables(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error);

qc_status orbit_check_options(const qc_quantize_options *options, qc_error *error);
bool orbit_choose(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason);
qc_status orbit_quantize(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                         qc_error *error);
qc_status orbit_note_layer(output *to, const qc_loaded_layer *layer, qc_error *error);
bool orbit_owns_file(const output *to, const char *name);
qc_status orbit_write_config(output *to, qc_error *error);

static inline bool is_adaln(const qc_stored_layer *layer) {
    return layer->variant && strcmp(layer->variant, "adaln") == 0;
}

static inline int64_t orbit_block(int64_t configured, int64_t k) {
    return configured ? configured : k & -k;
}

#endif
