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
#include "formats/planes.h"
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
} probe_operands;

/* Gives x and the bias zeros, and the rows factors of 1. The layer has one zero point and one scale
 * for each group, and no other role. `o` is fit for operands_free even after a failure. */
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
        return n * o->row_groups + o->layer->group_of[k];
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
