/* The probes of untidy values, for layers whose levels are their codes. Their sums round, so they
 * are judged by the bound of verify/bound.h. That needs every sign in x to be drawn on its own. */
#include "verify/probes/drawing.h"

enum {
    /* A layer's codes come from a table of 2 to this power of Gaussian draws. */
    STEP_BITS = 10,
    RANDOM_BITS = 64,
    OUTLIER_RARITY = 64,
    OUTLIER_SIZE = 20,
    LARGEST_X = 100 * OUTLIER_SIZE,
    FEW_TERMS = 6,
    /* So many deviations of a partial sum have to stay finite in f16. */
    SAFE_DEVIATIONS = 16
};

static const float WEIGHT_DEVIATION = 0.02f;
static const float DEVIATIONS_IN_RANGE = 5.2f; /* from the least to the largest of 128 draws */
static const float LEAST_CODE_DEVIATION = 0.7f;
/* A group's scale is the typical one times this to 1 more than this. */
static const float LEAST_SCALE_FACTOR = 0.7f;
/* A uniform draw stays this far from 0 and 1, where its logarithm is infinite or 0. */
static const float UNIFORM_MARGIN = 0.005f;

static float clamp(float value, float low, float high) {
    return fminf(fmaxf(value, low), high);
}

int exact_scale_digits(const probe_operands *o) {
    int digits = min_int(o->sum_digits, significand_bits(scale_dtype_of(o)));
    return (int)max_i64(digits - o->layer->layout.dims.bits, 1);
}

void draw_gaussian_groups(probe_operands *o, float code_deviation, int scale_digits) {
    const operand_model *model = &o->model;
    const layout_field *zero_field = &o->layer->layout.fields[ROLE_ZERO];
    /* The other probes that come here keep the weights exact, which takes whole zero points. */
    bool fractional = zero_field->kind == FIELD_FLOAT &&
                      (o->probe == PROBE_REALISTIC || o->probe == PROBE_REALISTIC_FEW);
    for (int64_t i = 0; i < o->group_count; i++) {
        float factor = LEAST_SCALE_FACTOR + (float)rng_uniform(&o->random);
        float shift = (float)(2 * rng_uniform(&o->random) - 1) * code_deviation;
        float zero = clamp((float)top_code(o) / 2 + shift, (float)model->lowest_zero,
                           (float)model->highest_zero);
        o->scales[i] = round_to_digits(WEIGHT_DEVIATION / code_deviation * factor, scale_digits);
        o->zeros[i] = fractional ? round_float(zero_field->dtype, zero) : rintf(zero);
    }
    ensure_asymmetry(o);
    for (int64_t n = 0; o->bias && n < o->n; n++) {
        o->bias[n] = round_float(model->bias_dtype, WEIGHT_DEVIATION * rng_gaussian(&o->random));
    }
}

void draw_gaussian_layer(probe_operands *o, int scale_digits) {
    int top = top_code(o);
    float code_deviation = fmaxf((float)top / DEVIATIONS_IN_RANGE, LEAST_CODE_DEVIATION);
    draw_gaussian_groups(o, code_deviation, scale_digits);
    int steps[1 << STEP_BITS];
    for (int i = 0; i < 1 << STEP_BITS; i++) {
        steps[i] = (int)rintf(code_deviation * rng_gaussian(&o->random));
    }
    uint64_t seed = rng_next(&o->random);
#pragma omp parallel for if (o->n * o->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < o->n; n++) {
        rng random = rng_seeded(seed, (uint64_t)n);
        uint8_t *codes = o->codes + n * o->k;
        for (int64_t k = 0; k < o->k;) {
            int zero = (int)(o->zeros[group_at(o, n, k)] + 0.5f);
            for (int64_t end = run_end(o, n, k); k < end; k++) {
                int code = zero + steps[rng_next(&random) >> (RANDOM_BITS - STEP_BITS)];
                codes[k] = (uint8_t)min_i64(max_i64(code, 0), top);
            }
        }
    }
}

/* The largest term that an x of 1 can put into f16; 0 if neither y nor the accumulator is f16. */
static float largest_f16_term(const probe_operands *o) {
    const operand_model *model = &o->model;
    if (model->dtype != QC_F16 && model->accumulate != QC_F16) {
        return 0;
    }
    /* An accumulator may hold sums that are not yet scaled. */
    float scale = model->accumulate == QC_F16 ? 1 : 0;
    float middle = (float)model->middle_zero;
    float from_middle = 0;
    for (int64_t i = 0; i < o->group_count; i++) {
        scale = fmaxf(scale, fabsf(o->scales[i]));
        from_middle = fmaxf(from_middle, fabsf(middle - o->zeros[i]));
    }
    return scale * (middle + from_middle);
}

/* Heavy tails are Student's t with two degrees of freedom. */
static float draw_heavy_tailed(rng *random, bool is_outlier) {
    float value = rng_gaussian(random);
    float uniform = UNIFORM_MARGIN + (float)rng_uniform(random) * (1 - 2 * UNIFORM_MARGIN);
    value *= (is_outlier ? OUTLIER_SIZE : 1) / sqrtf(-logf(uniform));
    return clamp(value, -LARGEST_X, LARGEST_X);
}

/* Every other row has heavy tails, and a few channels that stand out. */
void draw_untidy_x(probe_operands *o, product_probe probe, float largest_term) {
    int32_t *is_outlier = o->scratch;
    for (int64_t k = 0; k < o->k; k++) {
        is_outlier[k] = rng_below(&o->random, OUTLIER_RARITY) == 0;
    }
    bool few = probe == PROBE_REALISTIC_FEW;
    for (int64_t m = 0, parity = rng_bool(&o->random); m < o->m; m++) {
        float *x = o->x + m * o->k;
        bool heavy = m % 2 == parity && probe != PROBE_REALISTIC_X;
        int64_t count = few ? min_i64(1 + m % FEW_TERMS, o->k) : o->k;
        float squares = 0;
        for (int64_t i = 0; i < count; i++) {
            int64_t k = few ? o->order[(m * FEW_TERMS + i) % o->k] : i;
            x[k] = heavy ? draw_heavy_tailed(&o->random, is_outlier[k]) : rng_gaussian(&o->random);
            squares += x[k] * x[k];
        }
        float excess = SAFE_DEVIATIONS * sqrtf(squares) * largest_term / largest_float(QC_F16);
        float shrink = excess > 1 && isfinite(excess) ? ldexpf(1, -ilogbf(excess) - 1) : 1;
        for (int64_t k = 0; k < o->k; k++) {
            x[k] = round_float(o->model.dtype, x[k] * shrink);
        }
    }
}

void operands_draw_x(probe_operands *o, product_probe probe) {
    draw_untidy_x(o, probe, largest_f16_term(o));
}

/* realistic-few differs only in x, whose few values keep the bound tight at any K. */
void probe_realistic(probe_operands *o) {
    draw_gaussian_layer(o, significand_bits(scale_dtype_of(o)));
    operands_draw_x(o, o->probe);
}

/* The scales are so short that no weight rounds, which leaves only the errors of summing. */
void probe_realistic_x(probe_operands *o) {
    draw_gaussian_layer(o, exact_scale_digits(o));
    operands_draw_x(o, o->probe);
}
