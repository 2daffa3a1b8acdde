/* The probe of untidy values. Every sign in x is drawn on its own, as the bound requires. */
#include "base/half.h"
#include "base/sizes.h"
#include "verify/grouped/probe.h"

enum {
    STEP_BITS = 10, /* a layer's codes come from a table of so many bits of Gaussian draws */
    OUTLIER_RARITY = 64,
    OUTLIER_SIZE = 20,
    FEW_TERMS = 6,
    FEW_GROUPS = 32 /* of more, some have other zero points than the middle code by chance */
};

static const float WEIGHT_DEVIATION = 0.02f;
static const float DEVIATIONS_IN_RANGE = 5.2f; /* from the least to the largest of 128 draws */
static const float HEAVIEST_TAIL = 100;

static float clamp(float value, float low, float high) {
    return value < low ? low : value > high ? high : value;
}

int probe_exact_scale_digits(const recipe *r) {
    int64_t digits = min_i64(r->sum_digits, significand_bits(r->layer->scale_dtype));
    return (int)max_i64(digits - r->layer->bits, 1);
}

void probe_show_asymmetry(const recipe *r) {
    if (r->lowest_zero < r->highest_zero && r->layer->group_count < FEW_GROUPS &&
        r->layer->zeros[0] == (float)r->middle) {
        r->layer->zeros[0] = (float)(r->lowest_zero < r->middle ? r->middle - 1 : r->middle + 1);
    }
}

static float round_to_digits(float value, int digits) {
    int shift = digits - 1 - ilogbf(value);
    return ldexpf(rintf(ldexpf(value, shift)), -shift);
}

static void draw_groups(recipe *r, float code_deviation, int scale_digits) {
    const grouped_layer *layer = r->layer;
    /* Short scales serve to keep the weights exact, which takes whole zero points too. */
    bool fractional = layer->format->fractional_zeros &&
                      (r->c->probe == PROBE_REALISTIC || r->c->probe == PROBE_REALISTIC_FEW);
    for (int64_t i = 0; i < layer->group_count; i++) {
        float scale = WEIGHT_DEVIATION / code_deviation * (0.7f + (float)rng_uniform(&r->random));
        float shift = (float)(2 * rng_uniform(&r->random) - 1) * code_deviation;
        float zero =
            clamp((float)r->top / 2 + shift, (float)r->lowest_zero, (float)r->highest_zero);
        layer->scales[i] = round_to_digits(scale, scale_digits);
        layer->zeros[i] = fractional ? round_float(layer->scale_dtype, zero) : rintf(zero);
    }
    probe_show_asymmetry(r);
    for (int64_t n = 0; layer->bias && n < layer->n; n++) {
        layer->bias[n] = round_float(r->bias_dtype, WEIGHT_DEVIATION * rng_gaussian(&r->random));
    }
}

void probe_realistic_layer(recipe *r, int scale_digits) {
    const grouped_layer *layer = r->layer;
    float code_deviation = fmaxf((float)r->top / DEVIATIONS_IN_RANGE, 0.7f);
    draw_groups(r, code_deviation, scale_digits);
    int steps[1 << STEP_BITS];
    for (int i = 0; i < 1 << STEP_BITS; i++) {
        steps[i] = (int)rintf(code_deviation * rng_gaussian(&r->random));
    }
    uint64_t seed = rng_next(&r->random);
    int top = r->top;
#pragma omp parallel for if (layer->n * layer->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < layer->n; n++) {
        rng random = rng_seeded(seed, (uint64_t)n);
        uint8_t *codes = layer->codes + n * layer->k;
        for (int64_t k = 0; k < layer->k;) {
            int zero = (int)(layer->zeros[grouped_index(layer, n, k)] + 0.5f);
            for (int64_t end = grouped_run_end(layer, n, k); k < end; k++) {
                int code = zero + steps[rng_next(&random) >> (64 - STEP_BITS)];
                codes[k] = (uint8_t)min_i64(max_i64(code, 0), top);
            }
        }
    }
}

/* The largest size that a sum of one term can have in f16, for an x of 1; 0 if none is in f16. */
static float largest_f16_term(const recipe *r) {
    const grouped_layer *layer = r->layer;
    if (layer->dtype != QC_F16 && r->accumulate != QC_F16) {
        return 0;
    }
    float scale = r->accumulate == QC_F16 ? 1 : 0; /* it may hold sums that are not yet scaled */
    float zero = 0;
    for (int64_t i = 0; i < layer->group_count; i++) {
        scale = fmaxf(scale, fabsf(layer->scales[i]));
        zero = fmaxf(zero, fabsf((float)r->middle - layer->zeros[i]));
    }
    return scale * ((float)r->middle + zero);
}

/* Heavy tails are Student's t with two degrees of freedom, and a few channels stand out. */
static float draw_activation(recipe *r, int64_t k, bool heavy) {
    float value = rng_gaussian(&r->random);
    if (heavy) {
        value /= sqrtf(-logf((float)rng_uniform(&r->random) * 0.99f + 0.005f));
        value *= r->marks[k] ? OUTLIER_SIZE : 1;
    }
    return clamp(value, -HEAVIEST_TAIL * OUTLIER_SIZE, HEAVIEST_TAIL * OUTLIER_SIZE);
}

void probe_realistic_x(recipe *r) {
    int64_t width = r->layer->k;
    for (int64_t k = 0; k < width; k++) {
        r->marks[k] = rng_below(&r->random, OUTLIER_RARITY) == 0;
    }
    bool few = r->c->probe == PROBE_REALISTIC_FEW;
    float term = largest_f16_term(r);
    for (int64_t m = 0, shift = rng_below(&r->random, 2); m < r->c->m; m++) {
        float *x = r->x + m * width;
        float square = 0;
        int64_t count = few ? min_i64(1 + m % FEW_TERMS, width) : width;
        for (int64_t j = 0; j < count; j++) {
            int64_t k = few ? r->order[(m * FEW_TERMS + j) % width] : j;
            x[k] = draw_activation(r, k, m % 2 == shift && r->c->probe != PROBE_REALISTIC_X);
            square += x[k] * x[k];
        }
        /* No partial sum may come near overflow: 16 of its deviations stay within f16. */
        float reach = 16 * sqrtf(square) * term / largest_float(QC_F16);
        float shrink = reach > 1 && isfinite(reach) ? ldexpf(1, -ilogbf(reach) - 1) : 1;
        for (int64_t k = 0; k < width; k++) {
            x[k] = round_float(r->layer->dtype, x[k] * shrink);
        }
    }
}
