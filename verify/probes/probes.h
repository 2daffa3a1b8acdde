/* The probes of a product y = x * W^T + bias. A probe is a way to choose x, W and the bias. On all
 * but the realistic ones no product and no partial sum can round, so every correct kernel gives the
 * same bits. The argument for that stands beside each probe.
 *
 * The probes know nothing of formats. They see the two operands as
 *
 *     W[n, k] = (level[code[n, k]] - zero[group]) * scale[group] * unit
 *     x[m, k] = value[m, k] * row_factor[m] * unit
 *
 * and each suite packs those numbers into the tensors of its own operation. */
#ifndef VERIFY_PROBES_PROBES_H
#define VERIFY_PROBES_PROBES_H

#include "base/random.h"
#include "base/sizes.h"
#include "formats/activations.h"
#include "formats/planes.h"
#include "verify/answer_kinds.h"
#include "verify/probes/levels.h"

typedef enum product_probe {
    PROBE_SPARSE_X,
    PROBE_SPARSE_W,
    PROBE_DENSE,
    PROBE_DENSE_WIDE,
    PROBE_DENSE_TOP,
    PROBE_BITS_X,
    PROBE_BITS_SCALE,
    PROBE_BITS_BIAS,
    PROBE_BITS_ZERO,
    PROBE_BITS_TABLE,
    PROBE_HIGH_X,
    PROBE_HIGH_SCALE,
    PROBE_LOW_X,
    PROBE_LOW_SCALE,
    PROBE_ISOLATION,
    PROBE_REALISTIC,
    PROBE_REALISTIC_FEW,
    PROBE_OUTLIERS,
    PROBE_SPREAD,
    PROBE_GAUSSIAN,
    PROBE_GAUSSIAN_X,
    PROBE_DENSE_SCALE,
    PROBE_REALISTIC_X,
    /* The rest are only among the scaled probes: see scaled/scaled.h. */
    PLAIN_PROBE_COUNT,
    PROBE_CODES = PLAIN_PROBE_COUNT,
    PROBE_BITS_WIDE,
    PROBE_PINS,
    PROBE_NEIGHBOURS,
    PROBE_ROUNDING,
    PROBE_CLAMP,
    PROBE_SCALE,
    PROBE_ACCUMULATOR,
    PROBE_COUNT
} product_probe;

/* It ends in NULL. */
extern const char *const product_probe_names[PROBE_COUNT + 1];

/* PROBE_COUNT if no probe has that name. */
product_probe product_probe_find(const char *name);

/* These are judged by a bound, since their sums round. */
static inline bool probe_is_realistic(int32_t probe) {
    return probe == PROBE_REALISTIC || probe == PROBE_REALISTIC_FEW || probe == PROBE_REALISTIC_X;
}

static inline bool probe_tests_range(int32_t probe) {
    return probe >= PROBE_HIGH_X && probe <= PROBE_LOW_SCALE;
}

/* The sums of these are exact only in an f32 accumulator. */
static inline bool probe_needs_f32_sums(int32_t probe) {
    return probe == PROBE_DENSE || probe == PROBE_DENSE_WIDE || probe == PROBE_DENSE_TOP ||
           probe == PROBE_GAUSSIAN;
}

/* What a suite tells the probes of its operands. */
typedef struct operand_model {
    qc_dtype dtype; /* of x and y */
    qc_dtype accumulate;
    qc_dtype bias_dtype; /* QC_NONE if there is no bias */

    level_table weight_levels;
    /* The values of x, if they are to come from a table; otherwise its count is 0. */
    level_table x_levels;
    bool x_is_coded; /* the kernel gets x as codes, so its table has a unit that matters */

    /* A kernel may then sum x * level and x * zero apart. Otherwise all zero points are 0. */
    bool has_zero_points;
    int32_t middle_zero; /* that of a symmetric layer */
    int32_t lowest_zero, highest_zero;

    /* Each output has one scale, which is positive. */
    bool scales_are_norms;
    /* The range probes stay so many binades inside the range of f32, for an operation whose
     * kernels may multiply several factors in any order. */
    int32_t range_margin;
} operand_model;

/* Exponents of two, with both ends included. */
typedef struct exponent_range {
    int low, high;
} exponent_range;

typedef enum x_form {
    X_AS_FLOATS,
    X_AS_CODES,
    X_QUANTIZED_INSIDE
} x_form;

/* What the contract tells the scaled probes, besides the model. */
typedef struct scaled_facts {
    x_form x_form;
    activation_facts x; /* an x that stays in floats has a scale for each row, and no element */
    running_sum running_sum;
    bool has_scale_range;
    exponent_range scale_range;
    int32_t scale_spread; /* 0 for any */
    bool f32_scales, is_complete;
    qc_dtype third_dtype; /* W may pass through it too; x's type if there is no other */
    int32_t slots;        /* if above 1, so many outputs will be added up, and share one budget */
} scaled_facts;

/* What they learn from the layer's description. */
typedef struct weight_traits {
    bool has_offsets; /* a weight is a difference, whose two parts a kernel may sum apart */
    bool has_minima;
    bool has_zero_weight;
    bool has_long_levels; /* with more bits than bf16 */
    /* The last level of the scales and of the minima; and the first level of the scales that is no
     * integer, of which `scale_range` speaks. */
    plane_role outer_scale, outer_min, block_scale;
} weight_traits;

typedef struct coded_x {
    float *
        levels; /* [m, k], less their zero points. A kernel that quantizes may have to round them */
    float *scales, *zeros; /* [scale_count], by activation_scale_index */
    int64_t scale_count;
    float tensor_scale;
} coded_x;

/* Each is [group_count]. */
typedef struct merged_groups {
    float *scales, *mins; /* the products of their levels */
    float *zero_levels;   /* in a format with minima, the level whose weight is 0 */
} merged_groups;

/* A channel is one k of all rows and columns. */
typedef struct channel_roles {
    bool *is_dead; /* every weight in it is 0, or as near to 0 as the table comes */
    int32_t *live; /* every k: first `live_count` that are not dead, as in `order` */
    int64_t live_count;
    bool is_spread;
    float *factors; /* the power of two by which `spread` has moved x up and W down */
} channel_roles;

/* The operands of one case. It owns its arrays, but not the planes. */
typedef struct probe_operands {
    operand_model model;
    int64_t m, n, k;
    const planes *layer;
    float *x;           /* [m, k], without the rows' factors */
    float *row_factors; /* [m] */
    float *bias;        /* [n], or NULL */

    /* The rest is for the probes. */
    product_probe probe;
    rng random;
    uint64_t column_seed;
    uint8_t *codes;        /* [n, k], of the planes */
    float *zeros, *scales; /* [group_count], likewise */
    int64_t group_size, group_count;
    int64_t row_groups; /* the groups of one output; 0 if a group may go on in the next output */
    int32_t sum_digits; /* the significand bits of the narrower of y and the accumulator */
    int32_t *order;     /* every k, shuffled, but with the two ends first */
    int32_t *scratch;   /* 2k zeros */
    int64_t block_rows; /* the outputs that share their groups */

    /* The scaled probes' own. With them, `x` is what a correct kernel multiplies W by. */
    scaled_facts facts;
    weight_traits traits;
    float level_of[MAX_LEVELS]; /* by code */
    coded_x coded;
    merged_groups merged;
    channel_roles channels;
    struct {
        int x, w;
    } accumulator_gaps; /* the most binades that each operand adds to a large term */
    float *audit_room;
} probe_operands;

/* Gives x and the bias zeros, and the rows factors of 1. For the plain probes, the layer has one
 * zero point and one scale for each group, and no other role. `o` is fit for operands_free even
 * after a failure. */
qc_status operands_create(const operand_model *model, const planes *layer, int64_t m, uint64_t seed,
                          probe_operands *o, qc_error *error);
void operands_free(probe_operands *o);

/* Chooses the layer's codes, zero points and scales, the bias and x. It keeps the layer's groups.
 */
void operands_draw(probe_operands *o, product_probe probe);
/* For a realistic probe: chooses x alone, to suit the layer as it stands. */
void operands_draw_x(probe_operands *o, product_probe probe);

/* The index of W[n, k]'s zero point and scale. */
static inline int64_t group_at(const probe_operands *o, int64_t n, int64_t k) {
    if (o->row_groups) {
        int64_t row = o->block_rows > 1 ? n / o->block_rows : n;
        return row * o->row_groups + o->layer->group_of[k];
    }
    return (n * o->k + k) / o->group_size;
}

/* Where the run of weights that starts at W[n, k], and shares one group, ends. A run starts at 0 or
 * at the end of another, which spares this the divisions of planes_run_end. */
static inline int64_t run_end(const probe_operands *o, int64_t n, int64_t k) {
    const int32_t *group_of = o->layer->group_of;
    int64_t end = k + 1;
    if (o->layer->layout.dims.has_group_index) {
        while (end < o->k && group_of[end] == group_of[k]) {
            end++;
        }
        return end;
    }
    int64_t in_earlier_column = k == 0 && !o->row_groups ? n * o->k % o->group_size : 0;
    return min_i64(k + o->group_size - in_earlier_column, o->k);
}

#endif
