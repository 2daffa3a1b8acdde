#ifndef RUNTIME_ORBIT_H
#define RUNTIME_ORBIT_H

#include "runtime/forward_context.h"

enum {
    W4A4_BITS = 4
};

/* In the order of qc_runtime_mode_at. */
typedef enum orbit_mode {
    MODE_AUTO_FUSED,
    MODE_DEBUG_NO_ACTIVATION_QUANT,
    MODE_DEBUG_NO_QUANT,
    MODE_DEQUANT,
    MODE_NATIVE_PACKED,
    MODE_TRITON_PACKED
} orbit_mode;

/* Whether the mode leaves x unquantized. */
static inline bool orbit_mode_is_debug(orbit_mode mode) {
    return mode == MODE_DEBUG_NO_QUANT || mode == MODE_DEBUG_NO_ACTIVATION_QUANT;
}

qc_status orbit_mode_find(const char *name, orbit_mode *mode, qc_error *error);
orbit_mode orbit_mode_of(const layer *self);

/* Stages the layer's INT8 weight cache, if it can use one and holds none. */
qc_status orbit_stage_int8_weights(const qc_module *module, qc_error *error);

/* Gives a W4 layer's codes in the GEMM-native layout, until context_end. */
qc_status orbit_native_weights(forward_context *context, qc_tensor *native, qc_error *error);
/* Sets "a_table", "a_scale", "w_table" and "w_scale" to the INT8 surrogates of two codebooks, in
 * memory that lasts until context_end. */
qc_status orbit_set_int8_tables(forward_context *context, const qc_tensor *a_centroids,
                                const qc_tensor *w_centroids, qc_call *call, qc_error *error);

#endif
