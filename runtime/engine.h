/* The inside of the W4A4 engine. */
#ifndef RUNTIME_ENGINE_H
#define RUNTIME_ENGINE_H

#include "runtime/activation_cache.h"
#include "runtime/forward_context.h"

/* A rotation on one device, for x of one dtype. */
typedef struct device_rotation {
    const model_placement *placement;
    device_cache quantizer; /* its key is the dtype */
    device_cache packer;
    struct device_rotation *next;
} device_rotation;

/* The bank's entry for one width. */
typedef struct banked_rotation {
    layer *tables; /* never run; it owns and describes the tensors of quantize_activation */
    device_rotation *copies;
    struct banked_rotation *next;
} banked_rotation;

/* What concurrent calls change, the bank's copies included. */
typedef struct engine_state {
    pthread_mutex_t lock;
    activation_cache cache;
    int64_t linear_calls;
} engine_state;

struct qc_engine {
    qc_model *model;
    bool int8;
    banked_rotation *bank; /* the newest first */
    engine_state *state;
    qc_engine *next;
};

/* NULL if the bank lacks the width. */
banked_rotation *engine_rotation(const qc_engine *engine, int64_t width);
void device_rotation_free(device_rotation *copy);

#endif
