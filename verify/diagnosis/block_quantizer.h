/* The model of the quantizers that take a scale from each block's extremes: those of the float,
 * table and ggml formats, and those of x. It can make one mistake. */
#ifndef VERIFY_DIAGNOSIS_BLOCK_QUANTIZER_H
#define VERIFY_DIAGNOSIS_BLOCK_QUANTIZER_H

#include "formats/activations.h"
#include "formats/format.h"
#include "verify/diagnosis/level_rounding.h"

/* What is divided into steps. */
typedef enum block_span {
    SPAN_MAGNITUDE,
    SPAN_SIGNED_PEAK, /* the value of the largest magnitude gets the level -divisor */
    SPAN_FROM_MINIMUM,
    SPAN_WITH_ZERO_POINT
} block_span;

/* How a scale becomes a power of two. */
typedef enum exponent_rule {
    EXPONENT_FLOOR, /* the maximum's exponent, less that of the divisor */
    EXPONENT_UP,
    EXPONENT_EVEN,
    EXPONENT_NEAREST,
    EXPONENT_DOWN,
    EXPONENT_CEILING, /* as the first, but with the maximum's logarithm rounded up */
    EXPONENT_RULE_COUNT
} exponent_rule;

/* It does not own the data of `values`. */
typedef struct block_recipe {
    qc_tensor values;
    int64_t rows, columns; /* blocks that run on across rows make it one long row */
    int64_t block_rows, block_columns;

    level_kind levels;
    float table[TABLE_LEVELS];
    int32_t bits;
    float lowest, highest; /* of the levels */
    int32_t code_offset;   /* a whole level's stored code, less the level */

    block_span span;
    float divisor;
    qc_dtype scale_dtype; /* QC_E8M0 for any power of two */
    exponent_rule exponent_rule;
    int32_t least_exponent;
    bool rounds_scale_last; /* the codes come from the scale before it is rounded */
    bool multiplies;        /* by the scale's reciprocal */
    level_rounding rounding;

    bool has_tensor_scale;
    /* Unless it is 0, the tensor's scale if there is one, and otherwise every block's. */
    float given_scale;
    float given_zero;

    const char *outputs[ROLE_COUNT]; /* the name of each role's tensor, or NULL */
} block_recipe;

block_recipe recipe_of_layer(const packed_layer *layer, const qc_call *call);
/* Of the call's "x". */
block_recipe recipe_of_x(const activation_facts *facts, const qc_call *call);

/* block_mistakes.c gives the meaning of each one's parameters. */
typedef enum block_mistake_kind {
    BLOCK_SOUND,
    BLOCK_SKIPS_ENDS,
    BLOCK_SKIPS_LANE,
    BLOCK_SKIPS_BY_BIT,
    BLOCK_SKIPS_ROWS,
    BLOCK_LACKS_ABS,
    BLOCK_LOSES_PEAK_SIGN,
    BLOCK_MISPLACES_ZERO,
    BLOCK_SHARES_ALONG_ROW,
    BLOCK_SHARES_ACROSS_ROWS,
    BLOCK_READS_OTHER_ROW,
    BLOCK_READS_OTHER_BLOCK,
    BLOCK_HAS_OTHER_LENGTH,
    BLOCK_IS_A_ROW,
    BLOCK_HAS_OTHER_DIVISOR,
    BLOCK_MIXES_DIVISORS,
    BLOCK_INVERTS_DIVISOR,
    BLOCK_HAS_OTHER_EXPONENT_RULE,
    BLOCK_MOVES_EXPONENT,
    BLOCK_NARROWS_SCALE,
    BLOCK_TAKES_POWER_OF_TWO,
    BLOCK_MISROUNDS_SCALE,
    BLOCK_SWAPS_SCALE_ROUNDING,
    BLOCK_FLOORS_MAXIMUM,
    BLOCK_FLOORS_SCALE,
    BLOCK_MISHANDLES_ZEROS,
    BLOCK_INVERTS_SCALE,
    BLOCK_MISUSES_TENSOR_SCALE,
    BLOCK_IGNORES_GIVEN_SCALE,
    BLOCK_MISCOUNTS_ZERO_POINT,
    BLOCK_MISROUNDS_ZERO_POINT,
    BLOCK_ROUNDS_OTHERWISE,
    BLOCK_SWAPS_RECIPROCAL,
    BLOCK_FUSES,
    BLOCK_NARROWS_QUOTIENT,
    BLOCK_NARROWS_VALUES,
    BLOCK_TAKES_E5M2,
    BLOCK_LACKS_CLAMP,
    BLOCK_CLAMPS_NARROWLY,
    BLOCK_FLUSHES_CODES,
    BLOCK_MISSIGNS_ZERO,
    BLOCK_REORDERS,
    BLOCK_FLIPS_TOP_BIT
} block_mistake_kind;

typedef enum skipped_end {
    SKIPS_THE_LAST,
    SKIPS_THE_FIRST,
    SKIPS_ALL_AFTER,
    SKIPS_THE_REMAINDER
} skipped_end;

typedef enum missing_abs {
    TAKES_GREATEST_OR_0,
    TAKES_GREATEST,
    TAKES_ABS_OF_GREATEST,
    TAKES_ABS_OF_LEAST
} missing_abs;

/* The codes that a kernel gives a block of zeros. */
typedef enum zero_block {
    ZEROS_GET_LEVEL_0,
    ZEROS_GET_NAN,
    ZEROS_GET_LOWEST,
    ZEROS_GET_HIGHEST
} zero_block;

typedef enum tensor_scale_use {
    TENSOR_SCALE_INVERTED,
    TENSOR_SCALE_NOT_IN_CODES,
    TENSOR_SCALE_NOT_IN_SCALES,
    TENSOR_SCALE_IS_ONE,
    TENSOR_SCALE_LACKS_LEVELS
} tensor_scale_use;

typedef enum overflow_result {
    OVERFLOW_WRAPS, /* E4M3 gives NaN */
    OVERFLOW_GIVES_0,
    OVERFLOW_GIVES_LOWEST
} overflow_result;

typedef struct block_mistake {
    block_mistake_kind kind;
    int32_t first, second;
    /* Codes are not clamped, which only shows once the mistake has made a scale too small. */
    bool wraps;
    uint64_t serial; /* different for each mistake, and never 0 */
    /* 1 or -1 moves each quotient by F32_ROUNDINGS, as another way to divide may. */
    int32_t nudge;
} block_mistake;

/* A few roundings in f32, as a share of the value. */
#define F32_ROUNDINGS 0x1p-21f

/* Kernels give a block of zeros a scale of 1, or keep its maximum at no more than this. */
#define LARGEST_FLOOR 1e-4

extern const block_mistake no_block_mistake;

/* A quotient that is a whole code then shows how the kernel divides. */
static inline bool block_mistake_truncates(const block_mistake *mistake) {
    return mistake->kind == BLOCK_ROUNDS_OTHERWISE && mistake->first >= ROUND_TOWARD_ZERO;
}

enum {
    OTHER_DIVISOR_COUNT = 19,
    SMALL_NUMBER_COUNT = 13
};
/* The numbers that kernels divide a maximum by, and those that they keep it or a scale above. */
extern const float other_divisors[OTHER_DIVISOR_COUNT], small_numbers[SMALL_NUMBER_COUNT];

typedef struct block_fit {
    float scale, tensor_scale, min, zero; /* as they are stored */
    float step, origin;                   /* a level is (value - origin) / step */
    bool is_empty;                        /* the block holds only zeros */
} block_fit;

enum {
    REMEMBERED_BLOCKS = 128
};

/* It starts as zeros. */
typedef struct block_memo {
    bool knows_largest;
    float largest; /* in the tensor */
    /* Set by a mistake that applies the scale of a block of zeros, which may be any. */
    bool used_open_scale;
    struct {
        uint64_t serial;
        int64_t index;
        block_fit fit;
    } blocks[REMEMBERED_BLOCKS];
} block_memo;

int64_t block_index(const block_recipe *recipe, int64_t row, int64_t column);
block_fit fit_block(const block_recipe *recipe, block_memo *memo, const block_mistake *mistake,
                    int64_t index);
/* The level of one value, without the block's zero point. It is NaN if the code is. */
float block_level(const block_recipe *recipe, const block_mistake *mistake, const block_fit *fit,
                  int64_t row, int64_t column);
/* The stored bits of a level, to which any zero point has been added. */
int32_t block_code(const block_recipe *recipe, float level);

#endif
