/* What an instruction set provides, and the layouts that its kernels read. */
#ifndef KERNELS_X86_LEVEL_H
#define KERNELS_X86_LEVEL_H

#include "kernels/host/rows.h"
#include "kernels/host/table.h"

enum {
    /* x is staged in slices of this many 32-bit words along k. */
    SLICE = 128,
    /* Rows are a cache line longer than they need be, to spread them over the cache's sets. */
    SLICE_STRIDE = SLICE + 16,
    TOTALS_STRIDE = OUTPUT_COLUMNS + 16,
    /* Kernels prefetch the rows after their own, so x and the totals are followed by spare ones. */
    SPARE_ROWS = 12,
    /* Up to so many rows, panels are made one at a time, and so stay in the first-level cache. */
    FEW_ROWS = 32,
    WIDEST_PANEL = 32,
    PANEL_COLUMN_BYTES = (SLICE + 1) * sizeof(int32_t),
    /* Kernels prefetch this far ahead, and the codes are followed by as many spare bytes. */
    PREFETCH_BYTES = 4096
};

/* A kernel adds the product of some rows of x and some tiles of the weight to `totals`. */
typedef struct x86_block {
    int64_t first_row, rows;
    int64_t first_column, columns; /* from a whole tile; the kernel completes the last one */
    const void *x;                 /* [slice][row][SLICE_STRIDE] */
    int64_t slice_words;           /* from one slice to the next */
    const void *notes;             /* [row][note_count] words: what staging found out */
    int64_t note_count;
    void *totals; /* [rows][TOTALS_STRIDE] of f32 or i32 */
    void *panels; /* scratch: with FEW_ROWS for one panel, else for all the columns */
} x86_block;

/* A groupwise layer, repacked. Inputs are sorted by group, then cut into segments that cross
 * neither a group nor a slice. A tile is 8 vectors of columns, and holds for each k:
 *  - up to 4 bits, one vector: nibble v of lane i is the code of column v * lanes + i;
 *  - above, a byte for each column, in order.
 * Since a load never spans two values of k, a group may have any length and needs no padding. */
typedef struct repacked_weights {
    int64_t k, segments;
    const int32_t *bounds; /* segment s is [bounds[s], bounds[s + 1]) */
    const uint8_t *codes;  /* [tile][k] */
    const float *terms;    /* [tile][segment]: the columns' scales, then their zero points */
    bool wide;             /* above 4 bits */
} repacked_weights;

typedef struct groupwise_kernels {
    int tile_columns;
    void (*sum_segments)(const repacked_weights *weights, const float *x, float *sums);
    /* Decodes in registers, and gives scale * (sum(x * code) - zero * sum(x)) for each segment.
     * A row's first notes are its sums of x. */
    void (*fused)(const repacked_weights *weights, const x86_block *block);
    /* Decodes (code - zero) * scale into panels, and multiplies those. */
    void (*panels)(const repacked_weights *weights, const x86_block *block);
} groupwise_kernels;

enum {
    OCTET = 8 /* W4A4 codes in a 32-bit lane */
};

/* W4A4 weights, repacked. A tile is 2 vectors of columns, and a lane holds four bytes of its column
 * of `w_native`. */
typedef struct int8_weights {
    int64_t octets;       /* along k, rounded up */
    const uint8_t *codes; /* [tile][octet][column][4] */
    const int8_t *table;
} int8_weights;

typedef struct int8_kernels {
    int tile_columns;
    int octet_words; /* of staged x */
    /* Looks activation codes up, and writes them as `multiply` reads them. `count` is a multiple of
     * 64, and a code of 0x80 stands for 0. Returns the row's excess: what `multiply` adds to each
     * of its totals beyond the true sum. */
    uint32_t (*stage)(const uint8_t *codes, const int8_t *table, void *words, int64_t count);
    void (*multiply)(const int8_weights *weights, const x86_block *block);
} int8_kernels;

typedef struct x86_level {
    host_primitives primitives; /* first, so that a call's primitives lead to its level */
    const char *fused_path, *panel_path;
    const groupwise_kernels *groupwise;
    const int8_kernels *int8;
} x86_level;

static inline const x86_level *x86_level_of(const qc_call *call) {
    return (const x86_level *)host_primitives_of(call);
}

extern const host_primitives avx2_primitives, avx512_primitives;
extern const groupwise_kernels avx2_groupwise, avx512_groupwise;
extern const int8_kernels avx2_int8, avx512_int8, avx512_vnni_int8;

/* Memory limits these, so every level shares them. */
void avx2_pack(int bits, const uint8_t *codes, uint8_t *stream, int64_t count);
void avx2_unpack(int bits, const uint8_t *stream, uint8_t *codes, int64_t count);
void avx2_transpose_bytes(const transposition *job);
void avx2_transpose_words(const transposition *job);

#endif
