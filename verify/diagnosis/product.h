/* The model of every operation that reads codes: products, decoders and layouts. A hypothesis edits
 * how it sums, each term, or what it does with the sum. */
#ifndef VERIFY_DIAGNOSIS_PRODUCT_H
#define VERIFY_DIAGNOSIS_PRODUCT_H

#include "verify/diagnosis/call_model.h"

struct term {
    int64_t m, n, k, group;
    int32_t a_code, code;
    double x, zero, scale;
    double super_scale, min, super_min;
    /* From the code, unless a hypothesis sets the flag. */
    double level, weight;
    bool has_level, has_weight;
};

typedef enum accumulation {
    SUM_EXACTLY,
    SUM_RUNNING,        /* each block is exact, and the running sum is rounded */
    SUM_ROUNDED_BLOCKS, /* each block is rounded too */
    SUM_BLOCKS_ONLY,    /* each block is rounded, and the running sum exact */
    SUM_WITHIN_BLOCKS,  /* each step within a block is rounded, and the running sum exact */
    SUM_IN_LANES,       /* `block` sums take the terms in turn, and each step is rounded */
    SUM_UNSCALED,       /* a group's sum is rounded before it is scaled */
    SUM_UNSCALED_RANGE, /* it keeps its precision, but overflows */
    SUM_PAIRS_SATURATE, /* `block` is 0 if x is the operand made unsigned, or 1 if the weight is */
    SUM_I16_WRAPS,      /* each block */
    SUM_I16_SATURATES
} accumulation;

struct summing {
    accumulation way;
    qc_dtype dtype;
    int64_t block;
};

struct epilogue {
    int64_t m, n;
    double sum;
    double token_norm, row_scale, table_scale;
    double bias;
    double late; /* added after the rounding to the output's type */
    qc_dtype dtype;
    /* From the above, unless a hypothesis sets the flag. It is still to be rounded. */
    double value;
    bool has_value;
};

/* A hypothesis's tile of 0 stands for the group. */
static inline int64_t tile_or_group(const call_model *s, int64_t tile) {
    return tile ? tile : s->group_size;
}

term term_at(const call_model *s, int64_t m, int64_t n, int64_t k);
/* For any role but the code. */
double *term_value(term *t, plane_role role);
double term_level(const call_model *s, const term *t);
double term_weight(const call_model *s, const candidate *tried, const term *t);

/* The terms from `from` to before `to`, with no mistake. */
double partial_sum(const call_model *s, const candidate *tried, const epilogue *e, int64_t from,
                   int64_t to);
double epilogue_value(const call_model *s, const candidate *tried, const epilogue *e);
/* The factors and the bias of output [m, n], with a sum of 0. */
epilogue epilogue_at(const call_model *s, qc_dtype dtype, int64_t m, int64_t n);
/* Applies the candidate's epilogue, and rounds to the output's type. */
double finish_product(const call_model *s, const candidate *tried, epilogue *e);

/* The prediction for a call whose x, if it is quantized on the way, is in s->row already. */
double predict_product(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                       int64_t column);
/* The same, after quantizing that row with no mistake. */
double predict_from_codes(call_model *s, const candidate *tried, const comparison *output,
                          int64_t row, int64_t column);

/* The prediction for a product that QUANTIZES_X with this mistake. */
double predict_with_quantizer(call_model *s, const candidate *tried, const block_mistake *mistake,
                              const comparison *output, int64_t m, int64_t n);

double saturate_i16(double value);

/* Puts row `row`, as the candidate transforms it, in s->row. */
void transform_row(call_model *s, const candidate *tried, int64_t row);

/* The value that an output of codes or whole zero points holds for this one. */
double as_integer_output(const call_model *s, const view *output, int32_t value);

/* No mistake at all. */
extern const candidate sound_candidate;

typedef enum direction {
    ONE_LESS,
    ONE_MORE,
    DIRECTION_COUNT
} direction;

extern const char *const directions[DIRECTION_COUNT];

static inline int32_t step_in(direction way) {
    return way == ONE_MORE ? 1 : -1;
}

typedef enum scale_use {
    SCALE_LEFT_OUT,
    SCALE_SQUARED,
    SCALE_INVERTED,
    SCALE_UNSIGNED,
    SCALE_USE_COUNT
} scale_use;

extern const char *const scale_uses[SCALE_USE_COUNT];
double misused(scale_use use, double scale);

typedef struct known_table {
    char name[64];
    float levels[TABLE_LEVELS];
} known_table;

/* The formats' tables of levels, each once. */
int32_t known_table_count(void);
const known_table *known_table_at(int32_t index);

typedef enum narrow_type {
    NARROW_F16,
    NARROW_BF16,
    NARROW_TYPE_COUNT
} narrow_type;

extern const char *const narrow_types[NARROW_TYPE_COUNT];

static inline qc_dtype narrow_dtype(narrow_type type) {
    return type == NARROW_BF16 ? QC_BF16 : QC_F16;
}

/* What a value's bits mean in the other 16-bit type; the value itself if `dtype` is neither. */
double misread_as_other_type(qc_dtype dtype, double value);

/* The ways that an index goes wrong, numbered from 0. The result stays below `count`. */
int32_t slip_count(void);
const char *slip_name(int32_t slip);
int64_t slipped(int32_t slip, int64_t index, int64_t count);

/* The narrower types that a value may pass through. */
enum {
    ROUNDED_TO_BF16,
    ROUNDED_TO_F16,
    ROUNDED_TO_TF32,
    TRUNCATED_TO_BF16,
    TRUNCATED_TO_F16,
    TRUNCATED_TO_TF32,
    ROUNDED_AWAY_TO_TF32, /* CUDA's conversion breaks ties away from zero */
    DETOUR_COUNT
};
extern const char *const detours[DETOUR_COUNT];
double detoured(int detour, double value);

extern const hypothesis_table packing_hypotheses, code_hypotheses, parameter_hypotheses,
    sum_hypotheses, precision_hypotheses;
extern const hypothesis_table level_hypotheses, scale_hypotheses, grid_hypotheses;
extern const hypothesis_table block_hypotheses, x_hypotheses;
extern const hypothesis_table quantizer_hypotheses, rotation_hypotheses, output_hypotheses;

#endif
