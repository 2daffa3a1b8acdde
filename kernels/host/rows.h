/* Reading rows of a tensor as f32, and writing them back. */
#ifndef KERNELS_HOST_ROWS_H
#define KERNELS_HOST_ROWS_H

#include "kernels/host/loop.h"

/* A loop over rows of `length`, with scratch for two rows of values and one of codes. */
host_loop host_row_loop(qc_status (*run)(const host_task *), int64_t rows, int64_t length);

/* A row is the last dimension. Reading honours row_stride. */
void read_row(const host_primitives *use, const qc_tensor *from, int64_t row, float *values);
void write_row(const host_primitives *use, const float *values, const qc_tensor *to, int64_t row);

/* to[i] = from[order[i]] */
void gather_values(const float *from, const int32_t *order, float *to, int64_t count);

/* to[m][i] = x[m][x_map[i]], for a call whose x is f16. */
qc_status gather_f16_x(const qc_call *call, const int32_t *x_map, uint16_t *to, qc_error *error);

enum {
    OUTPUT_COLUMNS = 256 /* the most that a product finishes at a time */
};

/* Columns [first, first + count) of a product's y. */
typedef struct output_columns {
    const host_primitives *use;
    const qc_tensor *y;
    int64_t n, first, count;
    bool has_bias;
    float bias[OUTPUT_COLUMNS];
} output_columns;

/* The bias is rounded to `bias_rounding` before it is added; f32 leaves it as it is. */
void output_columns_init(output_columns *columns, const qc_call *call, qc_dtype bias_rounding,
                         int64_t first, int64_t count);

/* Adds the bias to one row's sums, in place, and stores them. */
void output_columns_store(const output_columns *columns, int64_t row, float *sums);

#endif
