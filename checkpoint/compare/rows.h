/* Reads a weight a band of rows at a time, with the precision that its format gives each value. */
#ifndef CHECKPOINT_COMPARE_ROWS_H
#define CHECKPOINT_COMPARE_ROWS_H

#include "checkpoint/compare/weights.h"
#include "formats/planes.h"

enum {
    PARALLEL_WEIGHTS = 1 << 17 /* a smaller band is not worth waking threads for */
};

/* Another way to decode a layer, which would undo one mistake of its writer's. */
typedef enum repair {
    NO_REPAIR,
    LOWER_ZEROS,
    RAISE_ZEROS,
    INVERT_SCALES,
    INVERT_SUPER_SCALES,
    FLIP_TOP_BITS,
    SWAP_NIBBLES,
    REVERSE_NIBBLES,
    SPREAD_NIBBLES, /* a word's order 0, 1, 2, ... becomes 0, 4, 1, 5, ... */
    GATHER_NIBBLES, /* the inverse */
    TRANSPOSE_SCALES,
    IGNORE_GROUP_INDEX,
    REPAIR_COUNT
} repair;

typedef struct weight_view {
    const weight *of;
    int64_t head_size; /* unless it is 0, each head's interleaved halves are taken apart */
    const float *row_factors, *column_factors; /* each may be NULL */
    bool divides;                              /* by those, instead of multiplying */
    repair repair;
} weight_view;

/* Each array is [rows, columns]. */
typedef struct band {
    int64_t rows, columns;
    float *values;
    float *steps;       /* the distance to the next level, with the sign of its scale */
    uint8_t *is_at_end; /* the value is its group's lowest or highest level */
} band;

/* It starts as zeros but for `backend`, and keeps the last weight that it read. */
typedef struct row_reader {
    const qc_backend *backend;
    band band;
    int64_t band_capacity;

    const weight *of;
    int64_t first_held, rows_held; /* of the stored rows */
    qc_tensor dense;               /* those rows, unless `planes` has them */
    qc_loaded_layer loaded;
    packed_layer packed;
    planes planes;
    qc_loaded_layer folded; /* its weight is one row: what the loader multiplies each column by */
    float levels[1 << BYTE_BITS], gaps[1 << BYTE_BITS];
    uint8_t is_end[1 << BYTE_BITS];
} row_reader;

/* Fills `self->band`. A layer that does not load is QC_ERROR_CORRUPT. */
qc_status read_band(row_reader *self, const weight_view *view, int64_t first, int64_t count,
                    qc_error *error);
/* For the weight that was last read. */
bool repair_applies(const row_reader *self, repair change);
void row_reader_free(row_reader *self);

#endif
