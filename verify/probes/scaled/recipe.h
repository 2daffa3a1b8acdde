/* What the scaled probes share. A probe is a recipe: the sizes of the things that it draws, and the
 * way in which it draws them. */
#ifndef VERIFY_PROBES_SCALED_RECIPE_H
#define VERIFY_PROBES_SCALED_RECIPE_H

#include "verify/probes/scaled/audit.h"

/* The sizes that a recipe can give up, by halving. */
typedef enum recipe_size {
    SIZE_X_COUNT,     /* the values in a row of x */
    SIZE_X_TOP,       /* their largest magnitude, in units */
    SIZE_X_SCALE_TOP, /* the largest scale in a row of x, in units: 1 or 2 */
    SIZE_X_ZERO_TOP,  /* the largest zero point of x */
    SIZE_WIDE_COUNT,  /* the values in a row that have a full significand */
    SIZE_IDLE_PINS,   /* 1 if blocks that have no value get a pin too */
    SIZE_W_COUNT,     /* the weights of a column that are not 0; 0 stands for all */
    SIZE_W_TOP,       /* their largest magnitude, in steps of the table */
    SIZE_SCALE_TOP,   /* the largest scale in a column, in units */
    SIZE_SUPER_TOP,   /* likewise for super-scales */
    SIZE_BIAS_TOP,    /* the largest bias, in units */
    SIZE_SIGNIFICAND, /* 2 to the number of bits in the probe's long factor */
    SIZE_UNITS,       /* the binades over which the units of the columns lie */
    SIZE_SPREAD,      /* the binades over which the scales of one column lie, in `codes` */
    SIZE_SHIFT,       /* how many binades `spread` and `codes` go from 1, in each direction */
    SIZE_COUNT
} recipe_size;

/* The size is halved, as far as its floor, while one of the rules is broken. */
typedef struct ladder_step {
    recipe_size size;
    int64_t floor;
    uint32_t rules; /* those that it can help to meet */
} ladder_step;

/* Sets of the audit's rules. */
enum {
    FOR_OPERANDS = QC_BIT(RULE_OPERANDS),
    FOR_F32 = QC_BIT(RULE_F32_SUM),
    FOR_X_ZERO = QC_BIT(RULE_X_ZERO_SUM),
    FOR_BLOCKS = QC_BIT(RULE_BLOCK_SUM),
    FOR_RANGE = QC_BIT(RULE_RANGE),
    FOR_TERMS = QC_BIT(RULE_NARROW_SUM) | QC_BIT(RULE_RUNNING_SUM),
    FOR_SUMS = FOR_F32 | FOR_TERMS | FOR_RANGE,
    FOR_WEIGHTS = FOR_SUMS | FOR_X_ZERO,
    FOR_ALL = QC_BIT(RULE_COUNT) - 1
};

/* The factor that has a full significand. */
typedef enum long_factor {
    LONG_NOTHING,
    LONG_X, /* x itself, or its scale if it has one */
    LONG_SCALE,
    LONG_ZERO /* a zero point or a minimum that is a float */
} long_factor;

typedef enum pin_kind {
    PINS_DEAD,      /* each block has two channels whose weights are all 0, and a pin in one */
    PINS_HALF_DEAD, /* half of the channels are like that */
    PINS_LIVE,      /* a pin is a term like any other */
    PINS_ALONE      /* a row's one value is a pin */
} pin_kind;

typedef enum value_shape {
    VALUES_UNIFORM,
    VALUES_GAUSSIAN,
    VALUES_EXTREME /* whole rows and columns of the largest magnitude and one sign */
} value_shape;

typedef struct recipe recipe;

struct recipe {
    int64_t size[SIZE_COUNT];
    ladder_step first_step; /* it is taken before those that all recipes have */
    audit_request request;

    int lowest_unit; /* the least exponent of a column's unit */
    value_shape shape;
    long_factor long_factor;
    pin_kind pins;
    bool is_symmetric;        /* every zero point is the middle one, and every minimum is 0 */
    bool scatters_x;          /* a row's values lie anywhere, and not in one run */
    bool has_power_levels;    /* levels, zero points and their differences are 0 or powers of two */
    bool reads_back;          /* y is one value of x, as the kernel has quantized it */
    bool has_lone_peak;       /* the pin of a scale that rows share is in one row only */
    bool has_idle_neighbours; /* some blocks of x are all zeros, and some are loud */

    /* NULL for draw_recipe. */
    void (*draw)(probe_operands *o, const recipe *r);
    /* NULL, or a last step that the audit does not see. It has an argument of its own. */
    void (*finish)(probe_operands *o, const recipe *r);
};

/* Sums that are rounded once, over any weights. The other recipes start from it. */
recipe dense_recipe(const probe_operands *o);
/* One value in each row of x. */
recipe single_term_recipe(const probe_operands *o);

/* One function for each probe, or each kind of probe. They read the operands' `probe`. */
recipe sparse_recipe(const probe_operands *o);
recipe dense_kind_recipe(const probe_operands *o);
recipe bits_recipe(const probe_operands *o);
recipe codes_recipe(const probe_operands *o);
recipe read_back_recipe(const probe_operands *o);
recipe accumulator_recipe(const probe_operands *o);
void draw_lifelike_layer(probe_operands *o, product_probe probe);

static inline int significand_digits(const recipe *r) {
    return bit_length(r->size[SIZE_SIGNIFICAND]) - 1;
}

/* Whether a pin may be a term of a dense sum, and whether it may be an output's only one. */
bool pins_may_be_live(const scaled_facts *facts, qc_dtype accumulate);
bool pins_may_be_alone(const scaled_facts *facts, const weight_traits *traits, qc_dtype accumulate);

/* Whether the type of x, of the sums or of the scales is f16, whose range is short. */
static inline bool has_short_range(const probe_operands *o) {
    return operand_extent(o).greatest <= largest_float(QC_F16);
}

/* Drawing. */

/* The four steps below, in their order. */
void draw_recipe(probe_operands *o, const recipe *r);
void choose_channels(probe_operands *o, const recipe *r);
void draw_weights(probe_operands *o, const recipe *r);
void draw_x(probe_operands *o, const recipe *r);
void draw_bias(probe_operands *o, const recipe *r);

/* The steps of draw_x, for a probe that chooses the values itself. The first clears the levels. */
void draw_x_scales(probe_operands *o, const recipe *r);
void plant_pins(probe_operands *o, const recipe *r);

/* The live channels in which a row has its values. They lie in the operands' scratch. */
typedef struct x_places {
    int32_t *at;
    int64_t count;
} x_places;

void list_x_places(const probe_operands *o, const recipe *r, int64_t m, x_places *places);

/* The largest |level - zero| that draw_weights can give, in steps of the table. */
int64_t weight_reach_in_steps(const probe_operands *o);
/* The unit of column n's weights, as draw_weights chose it. */
float weight_unit(const probe_operands *o, const recipe *r, int64_t n);
/* The level that stands for 1, and the unit of x, in a recipe whose rows share them. */
float x_step(const probe_operands *o, const recipe *r);
float x_unit(const probe_operands *o, const recipe *r);
/* The greatest level that x may have. */
float largest_x_level(const scaled_facts *facts);
/* The code whose weight is nearest to 0 in that group. */
uint8_t quiet_code(const probe_operands *o, int64_t group);
/* Whether the scales of that field may be negative. */
bool takes_negative_scales(const probe_operands *o, plane_role role);

/* For write_read_back_x: a tie goes to the neighbour with the lower bit. A sum that is exact with
 * that is exact under every rule. */
#define FINEST_ANSWER ANSWER_COUNT

/* Both bring the values that the audit and the answer read up to date. */
void merge_weight_scales(const probe_operands *o);
void write_product_x(const probe_operands *o);

/* The values of a row of x that share a scale. */
typedef struct coded_block {
    int64_t index;         /* of its scale and its zero point */
    int64_t start, length; /* in the row */
    float *levels;
    float scale; /* times the tensor's */
    float zero;
} coded_block;

coded_block x_block_at(const probe_operands *o, int64_t m, int64_t start);

static inline coded_block x_block_after(const probe_operands *o, int64_t m,
                                        const coded_block *block) {
    int64_t start = block->start + block->length;
    return start < o->k ? x_block_at(o, m, start) : (coded_block){0};
}

#define FOR_EACH_X_BLOCK(block, o, m)                                                              \
    for (coded_block block = x_block_at(o, m, 0); (block).length > 0;                              \
         (block) = x_block_after(o, m, &(block)))

#endif
