/* What a format supplies to be read and written. Each name in formats/list.h stands for
 * NAME_checkpoint, which a file in checkpoint/formats/ defines. */
#ifndef CHECKPOINT_FORMAT_H
#define CHECKPOINT_FORMAT_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/layer_tensors.h"

typedef struct output output;             /* see output.h */
typedef struct quantizer quantizer;       /* see quantizer.h */
typedef struct quantization quantization; /* see selection.h */

enum {
    PART_OPTIONAL = 1,
    PART_TELLTALE = 2,    /* a tensor with this suffix shows that its layer has this layout */
    PART_FINITE = 4,      /* floats that must be finite */
    PART_SCALES = 8,      /* factors of every weight */
    PART_WIDENED = 16,    /* it may be stored as 8-bit floats, and is then loaded as f16 */
    PART_SIZES = 32,      /* the integers N and K, which a loaded layer has in its `info` instead */
    PART_NOT_LOADED = 64, /* the layout's own functions read it, and make it for writing */
    PART_NOT_NEGATIVE = 128, /* no quantizer makes a negative one */
    PART_POSITIVE_SCALES = PART_FINITE | PART_SCALES | PART_NOT_NEGATIVE
};

typedef struct part {
    const char *suffix;   /* in the file, NAME.SUFFIX; it may have dots */
    const char *argument; /* in operations */
    unsigned flags;
} part;

/* A quant_method that several formats share, or one of several that store a format. Its config is
 * read once. The last four functions may be NULL. */
typedef struct stored_method {
    const char *name;
    /* NULL unless the checkpoint has this method; otherwise what its layouts are given. */
    void *(*read_config)(qc_checkpoint *checkpoint);
    /* NULL only if an earlier method holds every layer that this one does. */
    void (*print_config)(FILE *stream, output *to);
    /* Whether a checkpoint whose config names no method has this one. `config` may be NULL. */
    bool (*recognizes)(qc_checkpoint *checkpoint, const cJSON *config);
    /* False if no layer can have that format, which saves asking about each. */
    bool (*may_have_format)(const void *config, const char *format);
    void (*check_unclaimed)(qc_checkpoint *checkpoint, void *config);
    qc_status (*note_layer)(output *to, const qc_loaded_layer *layer, qc_error *error);
} stored_method;

/* Ends with NULL. The first that can hold a checkpoint's layers is the one that is written. */
extern const stored_method *const stored_methods[];

/* Room for a small tensor that is made only to be written. */
typedef union part_buffer {
    int64_t sizes[2];
    float floats[16];
    char text[256];
} part_buffer;

/* Whether a layout can hold the layer, in a checkpoint whose first quantized layer is `first`. */
typedef bool layer_fit(const qc_loaded_layer *layer, const qc_stored_layer *first);
/* One of the layer's parts as the file has it. */
typedef qc_tensor part_maker(const output *to, const qc_loaded_layer *layer, int index,
                             part_buffer *buffer);

typedef enum stacking {
    NEVER_STACKED,
    STACKED_IF_RANK_3, /* NAME.weight and the rest may each have a first axis of experts */
    ALWAYS_STACKED     /* the bias is NAME_bias, and the dense model has the weights as NAME */
} stacking;

/* One way to store a layer. Functions other than `describe` may be NULL. */
typedef struct stored_layout {
    const char *variant;
    const char *product;
    const char *dequantize;      /* the operation that gives W, unless `weight` does */
    part parts[MAX_PARTS];       /* the codes come first */
    const stored_method *method; /* NULL if the format's own `read_config` serves it */
    /* Other formats use its suffixes too, so it applies only if `read_config` finds a config. */
    bool needs_config;
    stacking stacking;
    bool dense_is_transposed; /* the dense model holds the stack as [E,K,N] */

    /* Whether a layer that has a telltale suffix is stored in this way. */
    bool (*claims)(qc_checkpoint *checkpoint, void *config, const char *name);
    /* Checks shapes against each other and the config, and fills in `layer->info`. */
    bool (*describe)(qc_checkpoint *checkpoint, void *config, layer_entry *layer);
    void (*check_values)(qc_checkpoint *checkpoint, const layer_entry *layer);
    /* After the parts are loaded: adds shared tables, and validates what kernels trust. */
    qc_status (*finish_load)(const layer_entry *layer, qc_loaded_layer *loaded, qc_error *error);
    qc_status (*weight)(const qc_loaded_layer *layer, const qc_backend *backend, qc_tensor *weight,
                        qc_error *error);

    layer_fit *holds;
    part_maker *part_to_write; /* for parts that are not written as they were loaded */
} stored_layout;

/* Options of `quantize` that only some formats take. */
enum {
    OPTION_ASYMMETRIC = 1,
    OPTION_SCALE_RULE = 2,
    OPTION_ACTIVATION_BITS = 4,
    OPTION_BLOCK_ROWS = 8,
    OPTION_QUANT_TYPE = 16
};

/* Functions other than `choose` and `quantize` may be NULL. */
typedef struct checkpoint_format {
    const char *family;
    const char *method;              /* its quant_method in config.json, or NULL */
    const stored_layout *layouts[9]; /* ends with NULL */
    const char *table_files[3];      /* safetensors files that are not weights; ends with NULL */
    const char *config_keys[3];      /* what it may add to config.json; ends with NULL */
    const char *config_file;         /* NULL, or a config beside the weights that only it has */
    unsigned options;
    bool single_file;  /* its readers take no shards */
    bool ties_weights; /* its loaders restore an output head that is tied and so left out */
    /* Its only config is in config.json, which is therefore written even if the source has none. */
    bool lives_in_model_config;

    /* Adds the names, less their suffix, under which its writers save weights. */
    void (*base_names)(qc_checkpoint *checkpoint, name_list *names);
    /* Whether the tensors' shapes, or the keys of a config that names no method, show that the
     * method is this format's. `config` may be NULL. */
    bool (*recognizes)(qc_checkpoint *checkpoint, const cJSON *config);
    /* Returns what `describe` is given, in the checkpoint's pool. */
    void *(*read_config)(qc_checkpoint *checkpoint);
    /* Once every format has claimed its layers: judges what is left of its config's tensors. */
    void (*check_unclaimed)(qc_checkpoint *checkpoint, void *config);
    /* Once all layers are found: whether they are the ones that the config promises. */
    void (*check_layers)(qc_checkpoint *checkpoint, void *config);
    void (*check_files)(qc_checkpoint *checkpoint);
    /* Sets a parameter that its description in formats/ does not explain, if the layer knows it. */
    void (*set_parameter)(const qc_stored_layer *layer, const char *name, qc_call *call);
    /* For a dense copy of a checkpoint with its method: folds into a layer's `weight` whatever its
     * loaders do to the model besides replacing layers. */
    qc_status (*fold_into_dense)(const qc_checkpoint *checkpoint, qc_loaded_layer *dense,
                                 qc_error *error);

    /* Refuses options that no layer could take. */
    qc_status (*check_options)(const qc_quantize_options *options, qc_error *error);
    /* Keeps dense what its loaders would not convert, and may fill in options to suit them. */
    void (*suit_loaders)(quantization *self);
    /* Fills in what `layer`, named and sized, will be; or says why it cannot, and what would fit.
     */
    bool (*choose)(const qc_quantize_options *options, qc_stored_layer *layer, qc_error *reason);
    /* Adds the layer's tensors, running operations through quantizer_run. */
    qc_status (*quantize)(quantizer *self, const qc_tensor *weight, qc_loaded_layer *layer,
                          qc_error *error);
    /* Sees each of its layers as it is written, and may keep notes in `to->notes`. */
    qc_status (*note_layer)(output *to, const qc_loaded_layer *layer, qc_error *error);
    /* Adds the tensors that its loaders need besides the model's own. It is part of the producer.
     */
    qc_status (*write_extra_tensors)(output *to, qc_error *error);
    /* Prints the object for config.json's quantization_config. */
    void (*print_config)(FILE *stream, output *to);
    /* Whether a file beside the source's weights is one that the format writes itself, in the
     * source or in the output, so that it must not be copied. Its configs need not be claimed. */
    bool (*owns_file)(const output *to, const char *name);
    /* Writes its configs, last of all. */
    qc_status (*write_config)(output *to, qc_error *error);
} checkpoint_format;

extern const stored_layout dense_layout;
/* That of a layer in any of GGUF's formats. */
extern const stored_layout gguf_layout;

/* Ends with NULL. */
extern const checkpoint_format *const checkpoint_formats[];

/* For a name such as "gptq_v2". NULL for "dense" and for unknown names. */
const checkpoint_format *checkpoint_format_named(const char *name);
bool format_has_width(const char *name, int64_t bits);
qc_status layout_find(const qc_stored_layer *layer, const stored_layout **found, qc_error *error);

/* The part whose suffix ends the tensor's name, after its separator; or NULL. */
const part *layout_part_of(const stored_layout *kind, const char *tensor_name);
/* Whether some layout has such a part after a dot, with all of these flags. */
bool is_part_of_any_layout(const char *tensor_name, unsigned flags);
/* The dtype that a part of the layer has once it is loaded. */
qc_dtype loaded_dtype(const layer_entry *layer, int index);

static inline bool is_dense(const qc_stored_layer *layer) {
    return strcmp(layer->format, "dense") == 0;
}

/* Runs the layout's `describe`, and checks the bias. */
bool describe_layer(qc_checkpoint *checkpoint, void *config, layer_entry *layer);

static inline const char *bias_suffix(const stored_layout *kind) {
    return kind->stacking == ALWAYS_STACKED ? "_bias" : "bias";
}

/* For a layer that the config `file` lists: logs if the weights lack NAME.SUFFIX. */
void expect_listed_layer(qc_checkpoint *checkpoint, const char *file, const char *name,
                         const char *suffix);

/* Formats that are known but not read. Each logs what it refuses. */
void refuse_foreign_method(const settings *config, const char *method);
/* Logs that a tensor of codes has a type of float that is not read, and returns false. */
bool refuse_small_floats(qc_checkpoint *checkpoint, const stored_tensor *codes);
/* Until the formats have claimed their layers, a suffix that one of them uses is no evidence. */
void refuse_foreign_tensors(qc_checkpoint *checkpoint, bool layers_are_claimed);

#endif
