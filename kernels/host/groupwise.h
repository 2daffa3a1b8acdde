/* Decoding a layer of any groupwise format. All that is known of the format comes from its
 * description. */
#ifndef KERNELS_HOST_GROUPWISE_H
#define KERNELS_HOST_GROUPWISE_H

#include "kernels/host/code_reader.h"
#include "kernels/host/input_groups.h"
#include "kernels/host/table.h"
#include "kernels/host/value_reader.h"

enum {
    /* So many rows are read at a time. Where codes are packed in columns of words, these rows share
     * their cache lines. */
    BATCH_ROWS = 16
};

typedef struct host_layer {
    packed_layer packed;
    const host_primitives *use;
    /* Where groups cross rows, their count is the most that one row touches. */
    input_groups groups;
    /* host_layer_open sets the rest. */
    code_reader reader;
    value_reader value_readers[ROLE_COUNT];
    float levels[UINT8_MAX + 1]; /* of each code */
    bool is_sequential;
} host_layer;

/* Whether the weights are just (code - zero) * scale. */
bool layout_is_affine(const layer_layout *layout);

/* False unless a group has one zero point, scale and minimum, and lies within one super-block. Only
 * an affine layer may also have a group index, zero points of its own or 16-bit roundings. */
bool host_decodes(const packed_layer *layer);

/* Finds the call's layer from its shapes alone. QC_ERROR_UNSUPPORTED unless host_decodes it. */
qc_status host_layer_of(const qc_call *call, host_layer *layer, qc_error *error);
/* Makes the layer ready to be read. That takes time, so do it once, outside the loops. */
void host_layer_open(host_layer *layer);

/* How much of the row's first group lies in the rows before it. */
static inline int64_t host_layer_phase(const host_layer *layer, int64_t row) {
    return layer->packed.layout.groups_cross_rows ? row * layer->groups.k % layer->groups.size : 0;
}

/* At most BATCH_ROWS rows, unpacked. */
typedef struct row_batch {
    uint8_t *codes; /* [row][k], unsigned; then an octet of spare bytes */
    /* Each role's plane, rounded to the layout's step_dtype, with a row for each row of W unless
     * groups cross rows. A constant is NULL, but for the zero point and the scale. */
    float *values[ROLE_COUNT];
    int64_t first_group[BATCH_ROWS]; /* of each row, among the zero points, scales and minima */
    void *scratch;
} row_batch;

row_batch row_batch_take(const host_layer *layer, host_arena *arena);
void row_batch_read(const host_layer *layer, int64_t first, int64_t count, row_batch *batch);

/* Writes W[count][k] of any number of rows. `scratch` has host_layer_scratch_bytes. */
void host_layer_read_rows(const host_layer *layer, int64_t first, int64_t count, float *rows,
                          uint8_t *scratch);
int64_t host_layer_scratch_bytes(const host_layer *layer);

/* The kernel of a groupwise format's `dequantize`. */
host_op host_dequantize_op(const weight_format *format);

#endif
