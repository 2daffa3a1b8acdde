/* An open checkpoint, as the reader's steps and the formats see it. */
#ifndef CHECKPOINT_CHECKPOINT_H
#define CHECKPOINT_CHECKPOINT_H

#include "checkpoint/config.h"
#include "checkpoint/folder.h"
#include "checkpoint/pattern.h"
#include "checkpoint/shard_index.h"

enum {
    MAX_PARTS = 8
};

typedef struct layer_entry {
    qc_stored_layer info;
    const struct stored_layout *layout;
    stored_tensor *parts[MAX_PARTS]; /* in the layout's order; NULL if absent */
    stored_tensor *bias;
    const void *details;              /* the format's own */
    const struct expert_stack *stack; /* NULL unless it is one of a stack of experts */
} layer_entry;

typedef struct config_file {
    const char *name;
    cJSON *root; /* NULL if it could not be parsed */
} config_file;

struct qc_checkpoint {
    problem_log log;
    folder files;
    qc_inspect_options options;
    LIST(config_file) configs;
    /* The quant_method that the config names, or that a format recognizes; or NULL. */
    const char *method;
    bool config_is_broken;    /* and already reported */
    pattern_matcher patterns; /* only while layers are being found */
    struct {                  /* from config.json */
        const char *type;
        int64_t vocabulary;
        qc_choice tied;
        bool by_diffusers;
        bool has_vision;
        bool has_older_config; /* see OLDER_CONFIG_KEY */
    } model;
    struct {
        bool in_model;         /* config.json names a model that has them, at any depth */
        name_list other_parts; /* its keys for the models that have none; sorted */
        name_list listed;      /* the layers that the metadata names; sorted */
    } conv1d;

    bool is_gguf;
    bool trusts_labels; /* a layer loads as its config says, even if its values show otherwise */
    const char *weights_name; /* the index or the one file, or NULL */
    shard_index index;
    bool one_file;  /* named by the caller, so the configs beside it may describe more */
    bool one_shard; /* ... and its name says that there are others */
    bool damaged;   /* the index or the one file could not be read, so no tensor is known */
    size_t file_count;
    safetensors_header header; /* of all weights files together */
    LIST(layer_entry) layers;
    size_t quantized_count;
};

/* The steps of opening, in order. */
qc_status locate_folder(qc_checkpoint *self, const char *path, qc_error *error);
void read_weights(qc_checkpoint *self);
void choose_method(qc_checkpoint *self);
void find_layers(qc_checkpoint *self);
void check_stored_values(qc_checkpoint *self);

/* The order of `layers`: by name with numbers in order, and each stack's experts together. */
int compare_layers(const void *left, const void *right);

/* Inspects a checkpoint, and refuses one with errors or that is only a part. */
qc_status checkpoint_open_whole(const char *path, const qc_inspect_options *options,
                                qc_checkpoint **checkpoint, qc_error *error);

/* Reads no values, trusts labels, and refuses only a checkpoint that cannot be read at all, so that
 * its faults can be measured. `format` is as in qc_checkpoint_open_as, but may apply to nothing. */
qc_status checkpoint_open_to_compare(const char *path, const char *format,
                                     qc_checkpoint **checkpoint, qc_error *error);

/* A config in the folder, parsed once. Its object is NULL if it is absent or broken. */
settings checkpoint_config(qc_checkpoint *self, const char *name);
/* The first versions of compressed-tensors wrote their config under this key of config.json. */
#define OLDER_CONFIG_KEY "compression_config"
/* config.json's quantization_config, which a multimodal model may keep in its text_config. */
settings embedded_config(qc_checkpoint *self);
/* The first of these files that the folder has, or else the embedded config. */
extern const char *const quantization_config_files[2];
settings quantization_config(qc_checkpoint *self);

#define METHOD_KEYS "quant_method|method"
bool names_method(const settings *config, const char *method);
/* The config that names the method or that was recognized as its. Its object is NULL if none is. */
settings config_of_method(qc_checkpoint *self, const char *method);
/* Whether that is the checkpoint's `method`. No method is NULL. */
bool method_is(const qc_checkpoint *self, const char *method);

/* Whether diffusers, not transformers, loads the dense form of this model. */
bool is_diffusers_model(const qc_checkpoint *self);

/* What stands between a layer's name and a suffix. Stacked experts are parameters of one module, so
 * their tensors are NAME itself and the likes of NAME_scales. */
static inline const char *suffix_separator(const char *suffix) {
    return *suffix && *suffix != '_' ? "." : "";
}

/* NAME.SUFFIX, or NULL. */
stored_tensor *find_tensor(const qc_checkpoint *self, const char *name, const char *suffix);
/* NAME of a tensor NAME.SUFFIX whose suffix has no dot. */
const char *module_of(qc_checkpoint *self, const stored_tensor *tensor);
/* Keeps those of NAME's tensors from being judged or copied. `suffixes` ends with NULL. */
void claim_tensors(qc_checkpoint *self, const char *name, const char *const *suffixes);
/* Whether a tensor's name begins with the first `size` bytes of `name` and then `suffix`. */
bool has_tensor_under(const qc_checkpoint *self, const char *name, size_t size, const char *suffix);
/* Whether NAME.SUFFIX, which is absent, may lie in a file that was not read. */
bool may_lie_elsewhere(const qc_checkpoint *self, const char *name, const char *suffix);

/* Its dtype and shape, without data. The rank is cut to QC_MAX_RANK. */
qc_tensor stored_view(const stored_tensor *tensor);
qc_status stored_load(const stored_tensor *from, qc_tensor *to, qc_error *error);
/* Takes f32, f16, bf16 and the 8-bit floats E5M2 and E4M3, which it widens to f16. */
qc_status stored_load_floats(const stored_tensor *from, qc_tensor *to, qc_error *error);
bool is_float8(const stored_tensor *tensor);
/* Any float of at most 8 bits. */
bool is_small_float(const stored_tensor *tensor);
bool has_one_element(const stored_tensor *tensor);

/* Logs and returns false unless the tensor has this type and shape. QC_NONE stands for f32, f16 or
 * bf16, and ANY for any positive size. */
enum {
    ANY = -1
};
bool expect_stored_dtype(qc_checkpoint *self, const stored_tensor *tensor, qc_dtype dtype);
bool expect_vector(qc_checkpoint *self, const stored_tensor *tensor, qc_dtype dtype, int64_t count);
bool expect_matrix(qc_checkpoint *self, const stored_tensor *tensor, qc_dtype dtype, int64_t rows,
                   int64_t columns);

/* Whether every value of a dense tensor is to be checked for NaN and infinity. */
bool scans_dense_tensor(const qc_checkpoint *self, const qc_stored_tensor *tensor);

/* Reports progress; false once reading has failed or been cancelled. */
bool keep_checking(qc_checkpoint *self, int64_t done, int64_t total, const char *what);

#endif
