/* The exact probes that look like real data, for kernels that are careful only with data that does
 * not. x is Gaussian, rounded to the finest grid on which no sum can round. */
#include "base/half.h"
#include "base/sizes.h"
#include "verify/grouped/probe.h"

enum {
    GAUSSIAN_SCALE_DIGITS = 3,
    /* The scales of the probes with one term lie around 2 to this power, as real ones do. */
    SCALE_EXPONENT = -7,
    /* x keeps this many bits where the scales take the rest. */
    LEAST_X_DIGITS = 3,
    /* A row reaches this many of its deviations. */
    DEVIATIONS = 4
};

/* The size of a Gaussian averages 0.8 deviations. The margin lets most rows fit at once. */
static const double MEAN_SIZE = 0.9;

static int64_t code_offset(const recipe *r) {
    return r->layer->dtype == QC_F32 ? 0 : CODE_OFFSET;
}

/* The largest that a partial sum over this row can be, with a scale of 1. A kernel may sum x * q
 * and x * z apart, and may carry a constant through one group at a time. */
static int64_t row_cost(const recipe *r, const float *x) {
    const grouped_layer *layer = r->layer;
    int64_t whole = 0;
    int64_t in_group = 0;
    memset(r->marks, 0, 2 * (size_t)layer->k * sizeof *r->marks);
    for (int64_t k = 0; k < layer->k; k++) {
        int32_t *group = &r->marks[layer->group_of[k]];
        whole += (int64_t)fabsf(x[k]);
        *group += (int32_t)fabsf(x[k]);
        in_group = max_i64(in_group, *group);
    }
    /* A group that runs across rows may meet two of them. */
    in_group *= layer->row_groups ? 1 : 2;
    return (whole << layer->bits) + in_group * code_offset(r);
}

/* The deviation, in steps of x's grid, at which a row spends about `budget`. */
static double affordable_deviation(const recipe *r, int64_t budget) {
    const grouped_layer *layer = r->layer;
    int64_t in_group = min_i64(layer->group_size, layer->k) * (layer->row_groups ? 1 : 2);
    int64_t row_of_ones = (layer->k << layer->bits) + in_group * code_offset(r);
    return (double)budget / (MEAN_SIZE * (double)row_of_ones);
}

/* Whole numbers of up to `x_digits` bits, for scales that are whole numbers below 2^scale_digits in
 * some unit: every partial sum is then a whole number below 2^24. One power of two, which moves no
 * significand, then gives x a deviation near 1. */
static void draw_rows(recipe *r, int x_digits, int scale_digits) {
    int64_t k = r->layer->k;
    int64_t budget = F32_INTEGERS >> scale_digits;
    float largest = ldexpf(1, x_digits);
    double deviation = fmin(affordable_deviation(r, budget), (double)largest / DEVIATIONS);
    float step = ldexpf(1, -ilogb(fmax(deviation, 1)));
    for (int64_t m = 0; m < r->c->m; m++) {
        float *x = r->x + m * k;
        for (int64_t i = 0; i < k; i++) {
            float value = rintf((float)fmax(deviation, 1) * rng_gaussian(&r->random));
            x[i] = fmaxf(-largest, fminf(value, largest));
        }
        /* Halving toward zero ends at a row of zeros, which costs nothing. */
        while (row_cost(r, x) > budget) {
            for (int64_t i = 0; i < k; i++) {
                x[i] = truncf(x[i] / 2);
            }
        }
        for (int64_t i = 0; i < k; i++) {
            x[i] *= step;
        }
    }
}

/* Gaussian codes, and scales of a few bits within two binades: whole multiples of one unit, below
 * 2^(digits + 1) of it. No weight rounds, and the sum rounds once, to the output. */
void probe_gaussian(recipe *r) {
    const grouped_layer *layer = r->layer;
    int digits = (int)min_i64(probe_exact_scale_digits(r), GAUSSIAN_SCALE_DIGITS);
    probe_realistic_layer(r, digits);
    float least = layer->scales[0];
    for (int64_t i = 0; i < layer->group_count; i++) {
        least = fminf(least, layer->scales[i]);
    }
    /* Those beyond the two binades come down into them. */
    float limit = ldexpf(4, ilogbf(least));
    for (int64_t i = 0; i < layer->group_count; i++) {
        layer->scales[i] /= layer->scales[i] >= limit ? 2 : 1;
    }
    if (layer->bias) {
        memset(layer->bias, 0, (size_t)layer->n * sizeof *layer->bias);
    }
    draw_rows(r, significand_bits(layer->dtype), digits + 1);
}

/* Each column has one weight, in which q, z and q - z are 0 or powers of two. So an output is one
 * value of x times one scale, whose bits together fit the narrowest accumulator. */
static void draw_single_weights(recipe *r, int scale_digits) {
    const grouped_layer *layer = r->layer;
    int64_t least = (int64_t)1 << (scale_digits - 1);
    for (int64_t i = 0; i < layer->group_count; i++) {
        int64_t significand = rng_between(&r->random, least, 2 * least - 1) | 1;
        layer->scales[i] = ldexpf((float)significand, SCALE_EXPONENT + 1 - scale_digits);
        layer->zeros[i] = (float)r->middle;
    }
    memset(layer->codes, r->middle, (size_t)(layer->n * layer->k));
    for (int64_t n = 0; n < layer->n; n++) {
        uint8_t *code = &layer->codes[n * layer->k + r->order[n % layer->k]];
        *code = (uint8_t)(rng_bool(&r->random) ? 0 : r->middle / 2);
    }
    /* A scale of one bit is 1, and takes no room beside x. */
    int taken = scale_digits > 1 ? scale_digits : 0;
    draw_rows(r, r->sum_digits - taken, taken);
}

/* y reads a Gaussian x back. */
void probe_gaussian_x(recipe *r) {
    draw_single_weights(r, 1);
}

/* The scales have as many bits as a dense row of x leaves room for. */
void probe_dense_scale(recipe *r) {
    int in_row = ilogb(fmax(affordable_deviation(r, F32_INTEGERS), 1)) - 1;
    int64_t digits = min_i64(in_row, r->sum_digits - LEAST_X_DIGITS);
    digits = min_i64(digits, significand_bits(r->layer->scale_dtype));
    draw_single_weights(r, (int)max_i64(digits, 1));
}
