/* The config of the compressed-tensors library, which several formats share. */
#ifndef CHECKPOINT_FORMATS_COMPRESSED_TENSORS_H
#define CHECKPOINT_FORMATS_COMPRESSED_TENSORS_H

#include "checkpoint/format.h"

#define COMPRESSED_TENSORS "compressed-tensors"
#define PACK_QUANTIZED "pack-quantized"
#define INT_QUANTIZED "int-quantized"

/* Which weights share a scale. */
typedef enum scale_strategy {
    STRATEGY_TENSOR,
    STRATEGY_CHANNEL,
    STRATEGY_GROUP,
    STRATEGY_TENSOR_GROUP,
    STRATEGY_BLOCK,
    STRATEGY_COUNT
} scale_strategy;

const char *strategy_name(scale_strategy strategy);

/* One of `config_groups`. */
typedef struct weight_scheme {
    const char *name;
    const char *format;  /* our name for it, such as "int"; NULL if it leaves weights dense */
    const char *storage; /* the library's name, such as PACK_QUANTIZED; NULL if none is given */
    int64_t bits;
    scale_strategy strategy;
    int64_t group_size; /* of the strategies that have groups */
    block_shape block;  /* of floats, whatever the strategy */
    bool is_symmetric, has_group_index;
    bool was_refused;
} weight_scheme;

typedef struct module_target {
    const char *text;
    weight_scheme *scheme; /* NULL under `ignore` */
    size_t place;          /* in the file */
} module_target;

/* The modules that `ignore` names, or that the groups' `targets` do. */
typedef struct module_targets {
    LIST(module_target) all; /* sorted, so those that begin with "re:" are neighbours */
    size_t first_pattern;
    pattern_list patterns;
} module_targets;

typedef struct compressed_config {
    settings file;
    const char *version; /* of the library that wrote it; "" if it does not say */
    bool broken;         /* and already reported */
    pattern_matcher *matcher;
    module_targets ignored, targets;
    name_list formats; /* of the groups; sorted */
    /* Each module is asked for several times in a row. */
    const char *last_module;
    weight_scheme *last_scheme;
} compressed_config;

extern const stored_method compressed_tensors_method;

/* The library's name for the way in which we write one of our formats. */
const char *compressed_storage(const char *format);

/* NULL if the config leaves the module dense. `module` must outlive the config. */
weight_scheme *compressed_scheme_for(compressed_config *config, const char *module);
bool compressed_gives_format(compressed_config *config, const char *module, const char *format);

/* The strategy under which a layer is written. */
scale_strategy compressed_strategy(const output *to, const qc_stored_layer *layer);
qc_status compressed_note_layer(output *to, const qc_loaded_layer *loaded, qc_error *error);
void compressed_print_config(FILE *stream, output *to);

#endif
