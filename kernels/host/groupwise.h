/* sym4, GPTQ and DASH-Q seen as one format: W = T(T(code - zero) * scale), by groups along k. */
#ifndef KERNELS_HOST_GROUPED_H
#define KERNELS_HOST_GROUPED_H

#include "kernels/host/loop.h"

enum {
    GROUPED_ROWS = 16 /* read at a time: in GPTQ's layout they share their cache lines */
};

typedef struct grouped_layer grouped_layer;

struct grouped_layer {
    const qc_call *call;
    int64_t group_size;
    int64_t groups;          /* the most that one row touches */
    const int32_t *group_of; /* each k's group; if NULL, (row_phase + k) / group_size */
    bool crosses_rows;       /* groups run through the flat matrix */
    qc_dtype weight_dtype;   /* T */
    bool rounds_bias;        /* to the type of y */
    /* Unsigned codes [count][k] of at most GROUPED_ROWS rows, from a multiple of that number.
     * `scratch` has room for as many codes. */
    void (*read_codes)(const grouped_layer *layer, int64_t first, int64_t count, uint8_t *codes,
                       void *scratch);
    /* The scales and the zero points of such rows, each [count][groups]. */
    void (*read_groups)(const grouped_layer *layer, int64_t first, int64_t count, float *scales,
                        float *zeros);
};

/* Each format's adapter. None of these reads any data. */
grouped_layer sym4_host_layer(const qc_call *call);
grouped_layer gptq_host_layer(const qc_call *call);
grouped_layer dashq_host_layer(const qc_call *call);
grouped_layer grouped_layer_of(const qc_call *call);

/* How much of the row's first group lies in the rows before it. */
static inline int64_t row_phase(const grouped_layer *layer, int64_t row) {
    return layer->crosses_rows ? row * layer->call->k % layer->group_size : 0;
}

/* A run of so many inputs, from a multiple of that number, is in one group in every row, unless
 * `group_of` says otherwise. */
int64_t grouped_common_run(const grouped_layer *layer);

/* Whether each k is in group k / group_size. */
bool grouped_is_sequential(const grouped_layer *layer);

/* Lists every k by group, and in index order within a group. Group j ends at order[ends[j]]. */
void grouped_sort(const grouped_layer *layer, int32_t *order, int64_t *ends);

/* Writes W[count][k] of any number of rows, from a multiple of GROUPED_ROWS. */
void grouped_read_rows(const grouped_layer *layer, int64_t first, int64_t count, float *rows,
                       uint8_t *scratch);
int64_t grouped_scratch_bytes(const grouped_layer *layer);

host_loop grouped_dequantize_loop(const qc_call *call);

/* The range of `count` weights from flat index `first`; it refuses one that is not finite. */
qc_status weight_range(const host_task *task, const qc_tensor *weight, int64_t first, int64_t count,
                       value_range *range);

static inline void encode_weights(const host_task *task, const qc_tensor *weight, int64_t first,
                                  int64_t count, code_grid grid, uint8_t *codes) {
    task->use->encode(weight->dtype, float_address(weight->data, weight->dtype, first), &grid,
                      codes, count);
}

#endif
