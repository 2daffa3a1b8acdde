/* The values of x in a quantizer's probes. Each block first gets its range, and so its scale. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/quantizer_epsilon.h"
#include "verify/random_values.h"
#include "verify/x_quantizer/x_quantizer.h"

enum {
    /* Every maximum stays within f16, and above the floors that quantizers put under it. A
     * 16-bit scale is often kept above its type's epsilon. */
    LEAST_PEAK_EXPONENT = -6,
    LEAST_NARROW_PEAK_EXPONENT = 2,
    GREATEST_PEAK_EXPONENT = 14,
    PIN_BINADES = 5,
    SMALLEST_VALUE_BINADES = 20, /* below the maximum; E4M3's least value lies 18 below */
    CLAMPED_BINADES = 4,
    SHORT_DIGITS = 8, /* of a significand that every type of x holds */
    E4M3_BINADES = 14 /* of normal values, below the largest */
};

typedef struct x_filler {
    x_probe probe;
    activation_facts facts;
    const qc_call *call;
    const qc_tensor *x;
    rng *random;
    int64_t first_place;   /* of a maximum in its block */
    float tensor_peak;     /* with a tensor scale: the value that its largest codes stand for */
    int64_t loudest_block; /* the one that has it */
} x_filler;

/* The values of a block lie from `low` to `high`, and its codes are about `step` apart. */
typedef struct block_plan {
    float low, high, step;
} block_plan;

/* A value in [1, 2) with so many bits. */
static float any_significand(rng *random, int digits) {
    int64_t least = (int64_t)1 << (digits - 1);
    return ldexpf((float)rng_between(random, least, 2 * least - 1), 1 - digits);
}

/* A power of two whose product with the divisor is a maximum that no epsilon changes. */
static float draw_pinned_step(const x_filler *f) {
    int least = ilogbf(LEAST_EXACT_MAXIMUM) - ilogbf(f->facts.scheme.divisor);
    return power_of_two_between(f->random, least, least + PIN_BINADES);
}

/* An 8-bit scale has few values, so its maxima are short: none is then near a point where the scale
 * steps up, unless it lies on it. */
static float draw_peak(const x_filler *f) {
    const activation_scheme *scheme = &f->facts.scheme;
    if (scheme->has_tensor_scale) {
        int below = (int)rng_between(f->random, 1, E4M3_BINADES - 1);
        return ldexpf(any_significand(f->random, SHORT_DIGITS), ilogbf(f->tensor_peak) - below);
    }
    int digits = scheme->scale_dtype == QC_E8M0 ? SHORT_DIGITS : significand_bits(f->x->dtype);
    float significand = any_significand(f->random, digits);
    if (f->probe == X_PROBE_CLAMP) {
        significand = 2 - ldexpf((float)rng_between(f->random, 1, 24), 1 - SHORT_DIGITS);
    }
    bool is_narrow = !scheme->is_fixed && scheme->scale_dtype != QC_F32;
    int least = is_narrow ? LEAST_NARROW_PEAK_EXPONENT : LEAST_PEAK_EXPONENT;
    return significand * power_of_two_between(f->random, least, GREATEST_PEAK_EXPONENT);
}

static bool is_pinned(const x_filler *f) {
    return f->probe != X_PROBE_SCALE && (f->probe != X_PROBE_CLAMP || f->facts.is_static);
}

/* Where all of x shares a scale, most probes put its maximum in every row. Any of the rows then
 * have the same answer on their own, as `bench` needs. */
static bool has_maximum_in_each_row(const x_filler *f) {
    return f->probe != X_PROBE_PINS && f->probe != X_PROBE_NEIGHBOURS;
}

static bool is_loudest(const x_filler *f, const scale_block *block) {
    int64_t period = activation_row_blocks(&f->facts.scheme, f->call->k);
    period *= has_maximum_in_each_row(f) ? 1 : f->call->m;
    return f->facts.scheme.has_tensor_scale && !f->facts.is_static &&
           block->index % period == f->loudest_block % period;
}

static block_plan plan_block(const x_filler *f, const scale_block *block) {
    const activation_scheme *scheme = &f->facts.scheme;
    float peak = is_pinned(f) ? scheme->divisor * draw_pinned_step(f) : draw_peak(f);
    if (is_loudest(f, block) || (scheme->has_tensor_scale && f->probe == X_PROBE_CLAMP)) {
        peak = f->tensor_peak;
    }
    float step = peak / scheme->divisor;
    if (!activation_has_zeros(scheme)) {
        return (block_plan){-peak, peak, step};
    }
    /* With an even zero point, a tie goes the same way whether it is added before or after. */
    float zero = 2 * (float)rng_between(f->random, 1, (int64_t)scheme->divisor / 2);
    return (block_plan){-zero * step, (scheme->divisor - zero) * step, step};
}

/* The next level away from zero, or the last. */
static float next_level(const activation_scheme *scheme, float level) {
    if (!activation_is_float(scheme)) {
        return level + copysignf(1, level);
    }
    bool is_last = fabsf(level) == activation_largest_level(scheme);
    uint8_t code = activation_nearest_code(scheme, level, TIES_EVEN);
    return is_last ? level : activation_level(scheme, code + 1);
}

/* Half of the values are spread evenly over the range, and half over its binades. */
static float draw_value(const x_filler *f, const block_plan *plan) {
    const activation_scheme *scheme = &f->facts.scheme;
    float value = plan->low + (plan->high - plan->low) * (float)rng_uniform(f->random);
    if (f->probe == X_PROBE_CLAMP && f->facts.is_static) {
        value *= power_of_two_between(f->random, 0, CLAMPED_BINADES);
        return fmaxf(fminf(value, largest_float(f->x->dtype)), -largest_float(f->x->dtype));
    }
    if (rng_bool(f->random)) {
        int binades = scheme->element == ELEMENT_E4M3 || f->probe == X_PROBE_ROUNDING
                          ? SMALLEST_VALUE_BINADES
                          : ilogbf(scheme->divisor);
        value *= power_of_two_between(f->random, -binades, 0);
    }
    if (f->probe != X_PROBE_PINS && f->probe != X_PROBE_NEIGHBOURS && f->probe != X_PROBE_TIES) {
        return value;
    }
    /* Only the pin may be as large as the pin, or a maximum that missed it would go unseen. */
    const float below_pin = 0.8f;
    float steps = value * below_pin / plan->step;
    float level = activation_is_float(scheme)
                      ? activation_level(scheme, activation_nearest_code(scheme, steps, TIES_EVEN))
                      : truncf(steps);
    return (f->probe == X_PROBE_TIES ? (level + next_level(scheme, level)) / 2 : level) *
           plan->step;
}

static void give_scale(const x_filler *f, const block_plan *plan) {
    tensor_set_float(qc_input(f->call, "x_scales"), 0, plan->step);
    uint8_t *zero = qc_input(f->call, "x_zeros")->data;
    if (zero) {
        *zero = (uint8_t)rintf(-plan->low / plan->step);
    }
}

/* The maximum takes each place of a block in turn, with either sign. */
static void put_ends(const x_filler *f, const scale_block *block, const block_plan *plan) {
    int64_t place = (f->first_place + block->index) % block->count;
    bool is_low = rng_bool(f->random);
    tensor_set_float(f->x, block->start + place, is_low ? plan->low : plan->high);
    if (activation_has_zeros(&f->facts.scheme) && block->count > 1) {
        int64_t other = (place + rng_between(f->random, 1, block->count - 1)) % block->count;
        tensor_set_float(f->x, block->start + other, is_low ? plan->high : plan->low);
    }
}

static void fill_block(const x_filler *f, const scale_block *block) {
    block_plan plan = plan_block(f, block);
    bool is_given = tensor_present(qc_input(f->call, "x_scales"));
    if (is_given) {
        give_scale(f, &plan);
    }
    if (f->probe == X_PROBE_NEIGHBOURS && !is_loudest(f, block) && rng_below(f->random, 3) == 0) {
        return;
    }
    for (int64_t i = block->start; i < block->start + block->count; i++) {
        tensor_set_float(f->x, i, draw_value(f, &plan));
    }
    scale_block part = *block;
    part.count = has_maximum_in_each_row(f) ? min_i64(block->count, f->call->k) : block->count;
    for (; !is_given && part.start < block->start + block->count; part.start += part.count) {
        put_ends(f, &part, &plan);
        part.index++;
    }
}

/* Over a prime, no short maximum gives a block a scale halfway between two E4M3 values. */
static void choose_tensor_scale(x_filler *f) {
    static const float primes[] = {131, 163, 199, 251};
    const activation_scheme *scheme = &f->facts.scheme;
    float steps = scheme->divisor * E4M3_LARGEST;
    float short_peak = is_pinned(f) ? steps : primes[rng_below(f->random, LENGTH(primes))];
    int exponent = GREATEST_PEAK_EXPONENT + (int)rng_below(f->random, 2);
    f->tensor_peak = ldexpf(short_peak, exponent - ilogbf(short_peak));
    f->loudest_block = rng_below(f->random, f->call->m * activation_row_blocks(scheme, f->call->k));
    if (f->facts.is_static) {
        tensor_set_float(qc_input(f->call, "x_tensor_scale"), 0, f->tensor_peak / steps);
    }
}

void x_quantizer_fill(x_probe probe, const qc_call *call, rng *random) {
    x_filler f = {probe, x_quantizer_facts(call), call, qc_input(call, "x"), random};
    /* The last place is where a maximum most often stops short. */
    int64_t length = f.facts.scheme.extent == EXTENT_TENSOR
                         ? call->m * call->k
                         : activation_block_length(&f.facts.scheme, call->k);
    f.first_place = rng_bool(random) ? length - 1 : rng_below(random, length);
    if (f.facts.scheme.has_tensor_scale) {
        choose_tensor_scale(&f);
    }
    for (scale_block block = {0}; scale_block_next(&f.facts.scheme, call, &block);) {
        fill_block(&f, &block);
    }
}
