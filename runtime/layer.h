/* A layer: its tensors on the host, and what it has made of them on a device. */
#ifndef RUNTIME_LAYER_H
#define RUNTIME_LAYER_H

#include "formats/format.h"
#include "runtime/tensors.h"

#include <quantcheck/checkpoint.h>
#include <quantcheck/engine.h>

#include <pthread.h>

typedef struct layer layer;
typedef struct forward_context forward_context;
typedef struct model_placement model_placement;

/* Something kept on a device between calls: a prepared operation, or an array. */
typedef struct device_cache {
    qc_prepared *prepared;
    qc_array *array;
    int64_t key;    /* what it was made for, such as x's dtype */
    bool on_host;   /* the backend lacks the operation, and the device is not the reference's */
    bool transient; /* serves one call only */
} device_cache;

typedef enum slot {
    SLOT_PRODUCT,
    SLOT_QUANTIZER,
    SLOT_DEQUANTIZED,
    SLOT_INT8_WEIGHTS,
    SLOT_COUNT
} slot;

#define ALL_SLOTS (QC_BIT(SLOT_COUNT) - 1)

/* How one sort of layer is checked, run, loaded and saved. groupwise_layer serves every groupwise
 * format that has no kind of its own in the table in layer.c. */
typedef struct layer_kind {
    const char *format; /* NULL in groupwise_layer */
    /* A groupwise layer has the tensors of its format, and the parameters of its product before
     * these. Any layer may also have a "bias". */
    const char *tensors[QC_MAX_INPUTS];
    qc_param params[QC_MAX_PARAMS]; /* with their defaults */
    /* Validates a description that has every parameter, and sets its n and k. */
    qc_status (*check)(qc_call *description, qc_error *error);
    /* NULL if the result has x's dtype. */
    qc_dtype (*output_dtype)(const layer *self, qc_dtype x);
    qc_status (*forward)(forward_context *context, qc_error *error);
    /* Adds what is particular to the format. May be NULL. */
    void (*describe)(const layer *self, qc_module_info *info);
    /* Sets the parameters of a description from a checkpoint's layer. May be NULL. */
    qc_status (*load)(const qc_loaded_layer *loaded, qc_call *description, qc_error *error);
    /* Adds what a checkpoint states besides the layer's name, format and size, or refuses a layer
     * that would not load and run the same again. NULL if no checkpoint holds this kind. */
    qc_status (*store)(const layer *self, qc_stored_layer *info, qc_error *error);
} layer_kind;

/* A layer's parameter with its default. */
#define INT_SETTING(name, value)                                                                   \
    { name, QC_PARAM_INT, value, 0.0, "" }
#define BOOL_SETTING(name, value)                                                                  \
    { name, QC_PARAM_BOOL, value, 0.0, "" }
#define REAL_SETTING(name, value)                                                                  \
    { name, QC_PARAM_REAL, 0, value, "" }
#define TEXT_SETTING(name, value)                                                                  \
    { name, QC_PARAM_TEXT, 0, 0.0, value }

extern const layer_kind dense_layer, groupwise_layer, gptq_layer, dashq_layer, orbit_layer,
    adaln_layer, w4a4_layer;

enum {
    MAX_SETTING_TEXT = 32 /* bytes, with the NUL */
};

struct layer {
    const layer_kind *kind;
    const weight_format *groupwise; /* NULL unless its format is groupwise */
    qc_call description;            /* owns its tensors */
    char texts[QC_MAX_PARAMS][MAX_SETTING_TEXT];
    qc_engine *engine;
    bool int8_cache_enabled;
    bool takes_exllama; /* as qc_use_exllama last found */
    bool released;      /* its product is the only copy of its weights */

    pthread_mutex_t lock; /* of the rest, during calls that may be concurrent */
    device_cache held[SLOT_COUNT];
    device_cache staged[SLOT_COUNT]; /* made by a call that may still fail */
    model_placement *placement;      /* of what is held */
    int64_t calls;
};

qc_status layer_kind_find(const char *format, const layer_kind **kind, qc_error *error);
/* The description's format may be NULL for the kind's own. */
qc_status layer_create(const layer_kind *kind, const qc_call *description, layer **made,
                       qc_error *error);
void layer_free(layer *self);

/* Replaces tensors with copies, all or none. */
qc_status layer_set_tensors(layer *self, const qc_argument *tensors, size_t count, qc_error *error);
/* Frees every tensor but the bias, and marks the layer as released. */
void layer_release_weights(layer *self);

static inline const qc_tensor *layer_tensor(const layer *self, const char *name) {
    return qc_input(&self->description, name);
}

static inline int64_t layer_int(const layer *self, const char *name) {
    return qc_parameter(&self->description, name)->integer;
}

static inline bool has_input(const qc_call *call, const char *name) {
    return qc_input(call, name)->dtype != QC_NONE;
}

/* A call with those of the description's parameters and tensors that the operation takes. */
qc_call call_for(const qc_call *description, const char *format, const char *op);
/* Validates a description as the operation's weights, and sets its n and k. */
qc_status check_as(qc_call *description, qc_call call, qc_error *error);

void device_cache_free(device_cache *item);
/* `slots` has the QC_BIT of each slot to free. */
void layer_drop(layer *self, unsigned slots);
/* Keeps or frees what is staged. */
void layer_commit(layer *self, model_placement *where, bool keep);

#endif
