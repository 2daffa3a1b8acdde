/* The probes that show early overflow, clipping and flushed subnormals.
 *
 * Each is sparse-x without a bias, with x and the scales moved by powers of two. That changes no
 * significand, so the sums stay exact for as long as nothing that a correct kernel computes leaves
 * the range of its type. The functions below work out how far that is. */
#include "verify/bound.h"
#include "verify/probes/drawing.h"

enum {
    F16_LEAST_EXPONENT = -24, /* of the smallest subnormal */
    /* The low probes take so many exponents, from the least up. In f16 all are subnormal. */
    LOW_BINADES = 8,
    /* Beside the lowest scales, x is 1, 2, 4 or 8. */
    LOW_SCALE_X_EXPONENT = 3
};

/* The exponent of the smallest power of two that a kernel has to keep in both types. It may flush
 * the subnormals of f32 and bf16. */
static int least_exponent(const probe_operands *o, qc_dtype a, qc_dtype b) {
    if (a == QC_F16 || b == QC_F16) {
        return F16_LEAST_EXPONENT;
    }
    return min_exponent(QC_F32) + o->model.range_margin;
}

/* The bits that `count` terms add to the exponent of x times the column's unit, if a kernel adds
 * `constant` to each level. A scale that is not a norm may be two units. */
static int sum_bits(const probe_operands *o, int64_t count, int64_t constant) {
    int64_t largest_scale = o->model.scales_are_norms ? 1 : 2;
    return bit_length(count * largest_scale * (o->model.weight_levels.largest + constant));
}

/* How far a sum of `count` terms can move up before it overflows the accumulator. */
static int accumulator_headroom(const probe_operands *o, int64_t count) {
    qc_dtype accumulate = o->model.accumulate;
    int64_t constant = accumulate == QC_F16 ? 0 : CODE_OFFSET;
    return exponent_limit(o, accumulate, accumulate) - sum_bits(o, count, constant);
}

/* The largest exponent of x in a row of `count` terms, if no unit is above 2^unit_exponent. x
 * itself has to be finite, and so has the sum, both before and after it is scaled. */
static int highest_x_exponent(const probe_operands *o, int64_t count, int unit_exponent) {
    int limit = exponent_limit(o, o->model.dtype, o->model.accumulate);
    int headroom = accumulator_headroom(o, count);
    int unscaled = min_int(limit - 1, headroom);
    int scaled = min_int(limit - sum_bits(o, count, 0), headroom) - unit_exponent;
    return min_int(unscaled, scaled);
}

static void draw_range_layer(probe_operands *o, exponent_range units) {
    draw_scales(o, units);
    draw_zeros_among_levels(o);
    draw_codes(o);
}

/* Every other row has a single term, which comes closer to overflow than a sum can. */
static void draw_high(probe_operands *o, int unit_exponent) {
    draw_range_layer(o, (exponent_range){unit_exponent - 1, unit_exponent});
    for (int64_t m = 0, parity = rng_bool(&o->random); m < o->m; m++) {
        int64_t count = m % 2 == parity ? 1 : sparse_term_count(o);
        draw_sparse_row(o, m, count, ldexpf(1, highest_x_exponent(o, count, unit_exponent)));
    }
}

/* The scales come down for as long as that lets x go up. */
void probe_high_x(probe_operands *o) {
    int64_t count = sparse_term_count(o);
    int exponent = SPARSE_UNITS.high;
    while (highest_x_exponent(o, count, exponent - 1) > highest_x_exponent(o, count, exponent)) {
        exponent--;
    }
    draw_high(o, exponent);
}

/* The largest weight is just finite in the types of x, of the scales and of the accumulator. */
void probe_high_scale(probe_operands *o) {
    int limit = min_int(exponent_limit(o, o->model.dtype, scale_dtype_of(o)),
                        exponent_limit(o, o->model.dtype, o->model.accumulate));
    draw_high(o, min_int(limit - sum_bits(o, 1, 0), accumulator_headroom(o, 1)));
}

/* The units are 1 or 2, so no term is smaller than its x. */
void probe_low_x(probe_operands *o) {
    int least = least_exponent(o, o->model.dtype, o->model.accumulate);
    draw_range_layer(o, (exponent_range){0, 1});
    for (int64_t m = 0; m < o->m; m++) {
        int highest = m == 0 ? least : least + LOW_BINADES - 1;
        draw_sparse_row(o, m, sparse_term_count(o),
                        power_of_two_between(&o->random, least, highest));
    }
}

/* x is at least 1, so no term is smaller than its weight. A kernel may convert the scales to the
 * type of x, so they have to fit that too. */
void probe_low_scale(probe_operands *o) {
    qc_dtype narrowest = o->model.dtype == QC_F16 ? QC_F16 : scale_dtype_of(o);
    int least = least_exponent(o, narrowest, o->model.accumulate);
    draw_range_layer(o, (exponent_range){least, least + LOW_BINADES});
    for (int64_t m = 0; m < o->m; m++) {
        draw_sparse_row(o, m, sparse_term_count(o),
                        power_of_two_between(&o->random, 0, LOW_SCALE_X_EXPONENT));
    }
}
