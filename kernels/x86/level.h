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
    /* Kernels reach past their own rows, so x and the totals are followed by spare ones. */
    SPARE_ROWS = 12,
    /* Up to so many rows, it pays to keep the panels small enough for the first-level cache. */
    FEW_ROWS = 32,
    WIDEST_PANEL = 64,
    PANEL_COLUMN_BYTES = (SLICE + 1) * sizeof(int32_t),
    PREFETCH_BYTES = 4096,      /* how far ahead of its codes a kernel of few rows fetches */
    SPARE_CODE_BYTES = 32 << 10 /* follow the codes, and are more than any kernel fetches ahead */
};

/* A kernel adds the product of some rows of x and some tiles of the weight to `totals`. */
typedef struct x86_block {
    int64_t first_row, rows;
    bool call_has_few_rows; /* at most FEW_ROWS; unlike `rows`, the threads do not affect it */
    int64_t first_column, columns; /* from a whole tile; the kernel completes the last one */
    const void *x;                 /* [slice][row][SLICE_STRIDE] */
    int64_t slice_words;           /* from one slice to the next */
    const void *notes;             /* [row][note_count] words: what staging found out */
    int64_t note_count;
    void *totals; /* [rows][TOTALS_STRIDE] of f32 or i32 */
    void *panels; /* scratch: with FEW_ROWS for one panel, else for all the columns */
} x86_block;

enum {
    TILE_VECTORS = 8, /* of columns */
    SIX_BITS = 6,
    SIXES_IN_WORD = 5,
    SPLIT_LOW_BITS = WORD_BITS - SIXES_IN_WORD * SIX_BITS
};

/* How a tile holds its codes for one value of k. Column v * lanes + i is lane i of vector v. */
typedef enum code_form {
    /* One vector, in which nibble v of lane i is that column's code. */
    FORM_NIBBLES,
    /* For a table, where a vector has too few lanes to hold it. The nibbles are in the order that
     * interleaving the bytes of their levels undoes: see shuffled_place. */
    FORM_SHUFFLED,
    FORM_SHUFFLED_SHORT, /* the same, where every level is a bf16 */
    /* Each lane has a word in one vector, and 16 bits in the half vector after it. The last code is
     * split between the lowest bits of the two, and the others are at six_bit_shift. */
    FORM_SIX_BITS,
    FORM_BYTES, /* a byte for each column, in order */
    FORM_E4M3,  /* the same; a NaN code makes a scale of its column NaN */
    FORM_COUNT
} code_form;

static inline int six_bit_shift(int vector) {
    if (vector < SIXES_IN_WORD) {
        return SPLIT_LOW_BITS + vector * SIX_BITS;
    }
    return SIX_BITS - SPLIT_LOW_BITS + (vector - SIXES_IN_WORD) * SIX_BITS;
}

static inline int form_bits(code_form form) {
    if (form == FORM_BYTES || form == FORM_E4M3) {
        return BYTE_BITS;
    }
    return form == FORM_SIX_BITS ? SIX_BITS : NIBBLE_BITS;
}

/* One role's values, in the narrowest type that holds them all. */
typedef struct term_plane {
    qc_dtype dtype; /* i8 or a float; QC_NONE for a constant */
    float constant;
    int segment_shift; /* 2^this segments share a value */
    int64_t count;     /* of one column's values */
    uint8_t *data;     /* [tile][count][column] */
} term_plane;

static inline int64_t term_bytes(qc_dtype dtype) {
    if (dtype == QC_F16 || dtype == QC_BF16) {
        return sizeof(uint16_t);
    }
    return dtype == QC_F32 ? sizeof(float) : sizeof(int8_t);
}

static inline bool term_is_constant(const term_plane *plane, float value) {
    return plane->dtype == QC_NONE && plane->constant == value;
}

/* A groupwise layer, repacked. Inputs are sorted by group, then cut into segments that cross
 * neither a group nor a slice. Since a load never spans two values of k, a group may have any
 * length and needs no padding. */
typedef struct repacked_weights {
    int64_t k, segments;
    const int32_t *bounds; /* segment s is [bounds[s], bounds[s + 1]) */
    const uint8_t *codes;  /* [tile][k] */
    code_form form;
    bool has_zeros, has_mins;
    /* Each zero point times its scale is exact, and so is each scale times a small power of two. A
     * weight then takes one multiply-add, and still rounds only once. */
    bool folds_terms;
    term_plane terms[ROLE_COUNT];
    float levels[TABLE_LEVELS];
    uint8_t level_bytes[sizeof(float)][TABLE_LEVELS]; /* the same, transposed */
} repacked_weights;

typedef struct groupwise_kernels {
    int tile_columns;
    int most_fused_rows;  /* more would not share one decoding in registers */
    bool permutes_levels; /* codes in FORM_NIBBLES index the levels, at no cost */
    void (*sum_segments)(const repacked_weights *weights, const float *x, float *sums);
    /* Decodes in registers, and gives scale * (sum(x * level) - zero * sum(x)) - min * sum(x) for
     * each segment. A row's first notes are its sums of x. */
    void (*fused)(const repacked_weights *weights, const x86_block *block);
    /* Decodes (level - zero) * scale - min into panels, and multiplies those. */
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
