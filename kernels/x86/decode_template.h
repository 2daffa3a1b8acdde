/* Turning a repacked layer's codes and terms into vectors of f32, for any vector width. level.h has
 * the layouts. Codes go by pairs of vectors. */
#ifndef KERNELS_X86_DECODE_TEMPLATE_H
#define KERNELS_X86_DECODE_TEMPLATE_H

#include "base/sizes.h"
#include "kernels/x86/level.h"
#include "kernels/x86/primitives_template.h"

enum {
    PAIRS = TILE_VECTORS / 2, /* in a tile */
    TILE_COLUMNS = PAIRS * PAIR_COLUMNS,
    PERMUTES_LEVELS = (int)LANES >= (int)TABLE_LEVELS,
    PREFETCH_TERMS = 4 /* so many of a plane's rows ahead */
};

INLINE int64_t step_bytes(code_form form) {
    return TILE_COLUMNS * form_bits(form) / BYTE_BITS;
}

INLINE bool is_shuffled(code_form form) {
    return form == FORM_SHUFFLED || form == FORM_SHUFFLED_SHORT;
}

/* Whether choose_form ever gives it at this vector width. */
INLINE bool has_form(code_form form) {
    return !(PERMUTES_LEVELS && is_shuffled(form));
}

/* Defines `table`, which holds function(job, form) for each form. With a function for each, the
 * compiler's work stays in bounds, and it does not take their loops for rare ones. */
#define FUNCTION_OF_FORM(table, function, job_type, form)                                          \
    static __attribute__((noinline)) void table##_##form(const job_type *job) {                    \
        if (has_form(form)) {                                                                      \
            function(job, form);                                                                   \
        }                                                                                          \
    }
#define ENTRY_OF_FORM(table, function, job_type, form) [form] = table##_##form,
/* clang-format off */
#define FOR_EACH_FORM(macro, ...)                                                                  \
    macro(__VA_ARGS__, FORM_NIBBLES)                                                               \
    macro(__VA_ARGS__, FORM_SHUFFLED)                                                              \
    macro(__VA_ARGS__, FORM_SHUFFLED_SHORT)                                                        \
    macro(__VA_ARGS__, FORM_SIX_BITS)                                                              \
    macro(__VA_ARGS__, FORM_BYTES)                                                                 \
    macro(__VA_ARGS__, FORM_E4M3)
/* clang-format on */
#define FUNCTIONS_BY_FORM(table, function, job_type)                                               \
    FOR_EACH_FORM(FUNCTION_OF_FORM, table, function, job_type)                                     \
    static void (*const table[FORM_COUNT])(const job_type *) = {                                   \
        FOR_EACH_FORM(ENTRY_OF_FORM, table, function, job_type)};

/* In these forms each pair has instructions of its own, and so has to be a constant. */
INLINE bool pairs_differ(code_form form) {
    return form == FORM_SIX_BITS || is_shuffled(form);
}

INLINE const uint8_t *codes_at(const repacked_weights *weights, code_form form, int64_t tile,
                               int64_t k) {
    return weights->codes + (tile * weights->k + k) * step_bytes(form);
}

/* The layer's table, in the registers that its form needs. */
typedef struct level_vectors {
    vec_f32 levels;
    vec_i32 bytes[sizeof(float)];
} level_vectors;

INLINE level_vectors load_levels(const repacked_weights *weights) {
    level_vectors table = {vec_load(weights->levels)};
    UNROLLED for (size_t i = 0; i < sizeof(float); i++) {
        table.bytes[i] = vec_repeat_16_bytes(weights->level_bytes[i]);
    }
    return table;
}

/* The pair is the `place`-th byte of each lane loaded; loading further on does the work of a shift.
 */
INLINE void load_nibbles(const uint8_t *codes, const level_vectors *table, int pair, int place,
                         vec_f32 two[2]) {
    vec_i32 words = vec_load_int(codes + pair - place);
    UNROLLED for (int v = 0; v < 2; v++) {
        int shift = (2 * place + v) * NIBBLE_BITS;
        /* A permutation reads only four bits of each index, so it masks and converts at once. */
        two[v] = PERMUTES_LEVELS ? vec_permute(table->levels, (vec_i32)((vec_u32)words >> shift))
                                 : vec_to_float(words & (NIBBLE_VALUES - 1) << shift);
    }
}

/* Each byte of the levels is looked up on its own, and then they are interleaved. */
INLINE void load_shuffled(const uint8_t *codes, const level_vectors *table, bool is_short, int pair,
                          vec_f32 two[2]) {
    vec_u32 words = (vec_u32)vec_load_int(codes) >> pair / 2 * NIBBLE_BITS;
    vec_i32 indices = (vec_i32)(words & 0x0f0f0f0f);
    vec_i32 halves[2] = {{0}};
    UNROLLED for (int half = is_short; half < 2; half++) {
        halves[half] =
            vec_interleave_bytes(vec_shuffle_bytes(table->bytes[2 * half], indices),
                                 vec_shuffle_bytes(table->bytes[2 * half + 1], indices), pair % 2);
    }
    UNROLLED for (int v = 0; v < 2; v++) {
        two[v] = (vec_f32)vec_interleave_halves(halves[0], halves[1], v);
    }
}

INLINE vec_f32 load_six_bits(const uint8_t *codes, int vector) {
    const int mask = (1 << SIX_BITS) - 1;
    vec_i32 words = vec_load_int(codes);
    if (vector == SIXES_IN_WORD - 1) {
        return vec_to_float((vec_i32)((vec_u32)words >> six_bit_shift(vector)));
    }
    if (vector < SIXES_IN_WORD) {
        return vec_to_float(words & mask << six_bit_shift(vector));
    }
    vec_i32 halves = vec_load_halves(codes + VECTOR_BYTES);
    if (vector < TILE_VECTORS - 1) {
        return vec_to_float(halves & mask << six_bit_shift(vector));
    }
    const int low_mask = (1 << SPLIT_LOW_BITS) - 1;
    return vec_to_float((words & low_mask) | (halves << SPLIT_LOW_BITS & mask));
}

/* An E4M3 code's bits, moved into those of an f16, make a value 2^E4M3_F16_BINADES too small. */
enum {
    E4M3_F16_BINADES = 8
};

INLINE void load_e4m3(const uint8_t *codes, int pair, vec_f32 two[2]) {
    vec_u32 signed_codes = (vec_u32)vec_load_signed_bytes(codes + pair * PAIR_COLUMNS);
    vec_u32 halves = signed_codes << 7 & 0xbf80bf80;
    UNROLLED for (int v = 0; v < 2; v++) {
        two[v] = vec_load_f16((const uint16_t *)&halves + v * LANES);
    }
}

/* Codes are converted where they stand, so they may come out scaled; see true_size. */
INLINE void load_pair(const uint8_t *codes, const level_vectors *table, code_form form, int pair,
                      int place, vec_f32 two[2]) {
    if (form == FORM_NIBBLES) {
        load_nibbles(codes, table, pair, place, two);
    } else if (form == FORM_SHUFFLED || form == FORM_SHUFFLED_SHORT) {
        load_shuffled(codes, table, form == FORM_SHUFFLED_SHORT, pair, two);
    } else if (form == FORM_E4M3) {
        load_e4m3(codes, pair, two);
    } else {
        UNROLLED for (int v = 0; v < 2; v++) {
            two[v] = form == FORM_SIX_BITS
                         ? load_six_bits(codes, 2 * pair + v)
                         : vec_to_float(vec_load_bytes(codes + (2 * pair + v) * LANES));
        }
    }
}

/* Undoes load_pair's scaling, in vector `v` of the pair. */
INLINE vec_f32 true_size(vec_f32 values, code_form form, int pair, int place, int v) {
    if (form == FORM_E4M3) {
        return values * (float)(1 << E4M3_F16_BINADES);
    }
    int shift = 0;
    int vector = 2 * pair + v;
    if (form == FORM_NIBBLES && !PERMUTES_LEVELS) {
        shift = (2 * place + v) * NIBBLE_BITS;
    } else if (form == FORM_SIX_BITS && vector != SIXES_IN_WORD - 1 && vector != TILE_VECTORS - 1) {
        shift = six_bit_shift(vector);
    }
    return shift ? values * (1.0f / (float)(1 << shift)) : values;
}

/* The same for vector `v` of several pairs, from pair `first`, that share their loads. */
INLINE vec_f32 true_size_from_pair(vec_f32 values, code_form form, int first, int v) {
    return true_size(values, form, first + v / 2, v / 2 % PAIRS_PER_LOAD, v % 2);
}

INLINE void load_terms_as(qc_dtype dtype, const term_plane *plane, int64_t row, int first,
                          int count, vec_f32 *terms) {
    const int64_t size = term_bytes(dtype);
    const uint8_t *from = plane->data + (row * TILE_COLUMNS + first * LANES) * size;
    UNROLLED for (int64_t line = 0; line < count * LANES * size; line += CACHE_LINE) {
        __builtin_prefetch(from + PREFETCH_TERMS * TILE_COLUMNS * size + line);
    }
    UNROLLED for (int v = 0; v < count; v++) {
        terms[v] = dtype == QC_I8 ? vec_to_float(vec_load_i8(from + v * LANES))
                                  : vec_load_as(dtype, from, v * LANES);
    }
}

/* `count` vectors of one role's values, from vector `first` of the tile. */
INLINE void load_terms(const term_plane *plane, int64_t tile, int64_t segment, int first, int count,
                       vec_f32 *terms) {
    int64_t row = tile * plane->count + (segment >> plane->segment_shift);
    if (plane->dtype == QC_F16) {
        load_terms_as(QC_F16, plane, row, first, count, terms);
    } else if (plane->dtype == QC_I8) {
        load_terms_as(QC_I8, plane, row, first, count, terms);
    } else if (plane->dtype == QC_BF16) {
        load_terms_as(QC_BF16, plane, row, first, count, terms);
    } else if (plane->dtype == QC_F32) {
        load_terms_as(QC_F32, plane, row, first, count, terms);
    } else {
        UNROLLED for (int v = 0; v < count; v++) {
            terms[v] = vec_splat(plane->constant);
        }
    }
}

/* The product of a role's two levels. */
INLINE void load_two_levels(const term_plane *plane, const term_plane *super, int64_t tile,
                            int64_t segment, int first, int count, vec_f32 *to) {
    vec_f32 terms[TILE_VECTORS];
    load_terms(plane, tile, segment, first, count, terms);
    if (!term_is_constant(super, 1)) {
        vec_f32 factors[TILE_VECTORS];
        load_terms(super, tile, segment, first, count, factors);
        UNROLLED for (int v = 0; v < count; v++) {
            terms[v] *= factors[v];
        }
    }
    UNROLLED for (int v = 0; v < count; v++) {
        to[v] = terms[v];
    }
}

/* The terms of some vectors of columns in one segment. */
typedef struct segment_terms {
    vec_f32 scales[TILE_VECTORS], zeros[TILE_VECTORS], mins[TILE_VECTORS];
} segment_terms;

/* It leaves alone the zero points or the minima of a layer that has none. */
INLINE void expand_terms(const repacked_weights *weights, int64_t tile, int64_t segment, int first,
                         int count, segment_terms *to) {
    const term_plane *planes = weights->terms;
    load_two_levels(&planes[ROLE_SCALE], &planes[ROLE_SUPER_SCALE], tile, segment, first, count,
                    to->scales);
    if (weights->has_zeros) {
        load_terms(&planes[ROLE_ZERO], tile, segment, first, count, to->zeros);
    }
    if (weights->has_mins) {
        load_two_levels(&planes[ROLE_MIN], &planes[ROLE_SUPER_MIN], tile, segment, first, count,
                        to->mins);
    }
}

#endif
