/* The realistic probes, for operands of any description. Their sums round, so they are judged by
 * the bound of verify/bound.h. */
#include "formats/packing.h"
#include "verify/probes/scaled/recipe.h"
#include "verify/probes/scaled/survey.h"

enum {
    /* A layer's codes come from a table of so many Gaussian draws. */
    TABLE_DRAWS = 1024,
    /* In f16, both operands of a quantized product are this much larger, so that the product of
     * their scales stays normal. No block's maximum is then below half of that. */
    F16_BOOST = 16,
    LOWEST_EXACT_UNIT = -10
};

/* The largest of 128 draws. */
static const float DEVIATIONS_TO_LARGEST = 2.6f;

static float f16_boost(const probe_operands *o) {
    bool is_wanted = x_is_quantized(&o->facts) && o->model.dtype == QC_F16;
    return is_wanted && o->model.accumulate != QC_F16 ? F16_BOOST : 1;
}

/* Only an f32 output would show what a quantizer adds to its maximum. */
static float least_peak(const probe_operands *o) {
    return o->model.dtype == QC_F32 ? least_pin(o) : 1;
}

/* The layer */

static uint8_t nearest_code(const probe_operands *o, float value) {
    if (o->layer->layout.levels == LEVELS_E4M3) {
        return f32_to_e4m3(value);
    }
    int32_t nearest = 0;
    for (int32_t code = 1; code < TABLE_LEVELS; code++) {
        bool is_nearer = fabsf(o->level_of[code] - value) < fabsf(o->level_of[nearest] - value);
        nearest = is_nearer ? code : nearest;
    }
    return (uint8_t)nearest;
}

static float largest_level(const probe_operands *o) {
    float largest = 0;
    for (int32_t code = 0; code <= top_code(o); code++) {
        largest = fmaxf(largest, fabsf(o->level_of[code]));
    }
    return largest;
}

static void draw_gaussian_table_codes(probe_operands *o) {
    float deviation = largest_level(o) / DEVIATIONS_TO_LARGEST;
    draw_gaussian_groups(o, deviation, F32_DIGITS);
    uint8_t drawn[TABLE_DRAWS];
    for (int i = 0; i < TABLE_DRAWS; i++) {
        drawn[i] = nearest_code(o, deviation * rng_gaussian(&o->random));
    }
    uint64_t seed = rng_next(&o->random);
#pragma omp parallel for if (o->n * o->k > THREADED_WEIGHTS)
    for (int64_t n = 0; n < o->n; n++) {
        rng random = rng_seeded(seed, (uint64_t)n);
        uint8_t *codes = o->codes + n * o->k;
        for (int64_t k = 0, width = o->k; k < width; k++) {
            codes[k] = drawn[rng_next(&random) % TABLE_DRAWS];
        }
    }
}

static float round_to_field(const layout_field *field, float value) {
    if (field->kind == FIELD_INTEGER) {
        return smaller(rintf(value), (float)field_greatest(field));
    }
    if (field->kind == FIELD_POWER_OF_TWO) {
        return ldexpf(1, ilogbf(value * (float)M_SQRT2));
    }
    return field->dtype == QC_E4M3 ? e4m3_to_f32(f32_to_e4m3(value))
                                   : round_float(field->dtype, value);
}

/* Turns the plane of `role`, which holds whole values, into the format's one or two levels. */
static void split_into_levels(const probe_operands *o, plane_role role, plane_role upper) {
    const layer_layout *layout = &o->layer->layout;
    const layout_field *field = &layout->fields[role];
    float *values = o->layer->values[role];
    float *supers = o->layer->values[upper];
    int64_t super_count = supers ? plane_length(layout, upper) : 1;
    int64_t sharing = o->group_count / super_count;
    for (int64_t super = 0; super < super_count; super++) {
        float *own = values + super * sharing;
        float factor = layout->fields[upper].constant;
        if (supers) {
            float top = field->kind == FIELD_INTEGER ? (float)field_greatest(field) : E4M3_LARGEST;
            factor = supers[super] =
                round_to_field(&layout->fields[upper], range_of(own, sharing).greatest / top);
        }
        for (int64_t i = 0; i < sharing; i++) {
            own[i] = factor == 0 ? 0 : round_to_field(field, own[i] / factor);
        }
    }
}

/* Moves the block scales into the declared range, and raises those that lie too far below the
 * largest. A tensor's scale takes the opposite move. */
static void keep_to_declared_scales(const probe_operands *o) {
    const scaled_facts *facts = &o->facts;
    const weight_traits *traits = &o->traits;
    const layer_layout *layout = &o->layer->layout;
    float *scales = o->layer->values[traits->block_scale];
    int64_t count = plane_length(layout, traits->block_scale);
    magnitude_range seen = range_of(scales, count);
    int top = ilogbf(seen.greatest);
    int binades = top - ilogbf(seen.least);
    binades = facts->scale_spread ? min_int(binades, facts->scale_spread) : binades;
    int move = 0;
    if (facts->has_scale_range) {
        binades = min_int(binades, facts->scale_range.high - facts->scale_range.low);
        move = min_int((int)max_i64(facts->scale_range.low - (top - binades), 0),
                       facts->scale_range.high - top);
    }
    const layout_field *field = &layout->fields[traits->block_scale];
    float least = ldexpf(1, top - binades);
    for (int64_t i = 0; (move != 0 || least > seen.least) && i < count; i++) {
        scales[i] = round_to_field(field, ldexpf(larger(scales[i], least), move));
    }
    if (traits->outer_scale != traits->block_scale) {
        o->layer->values[ROLE_SUPER_SCALE][0] *= ldexpf(1, -move);
    }
}

void draw_lifelike_layer(probe_operands *o, product_probe probe) {
    if (probe == PROBE_REALISTIC_X) {
        /* No weight rounds, which leaves only the errors of summing. */
        recipe r = dense_recipe(o);
        r.shape = VALUES_GAUSSIAN;
        r.lowest_unit = LOWEST_EXACT_UNIT;
        r.size[SIZE_UNITS] = 0;
        choose_channels(o, &r);
        draw_weights(o, &r);
        return;
    }
    if (o->traits.has_offsets) {
        draw_gaussian_layer(o, F32_DIGITS);
    } else {
        draw_gaussian_table_codes(o);
    }
    for (int64_t i = 0; i < o->group_count; i++) {
        o->scales[i] *= f16_boost(o);
        if (o->traits.has_minima) {
            float steps = o->zeros[i] + (float)rng_uniform(&o->random) / 2;
            o->layer->values[ROLE_MIN][i] = steps * o->scales[i];
        }
    }
    split_into_levels(o, ROLE_SCALE, ROLE_SUPER_SCALE);
    if (o->traits.has_minima) {
        split_into_levels(o, ROLE_MIN, ROLE_SUPER_MIN);
    }
    keep_to_declared_scales(o);
}

/* x */

/* The largest term that an x of 1 can put into f16; 0 if neither y nor the accumulator is f16. */
static float largest_f16_term(const probe_operands *o) {
    if (o->model.dtype != QC_F16 && o->model.accumulate != QC_F16) {
        return 0;
    }
    float level = largest_level(o);
    float term = level * range_of(o->merged.scales, o->group_count).greatest +
                 range_of(o->merged.mins, o->group_count).greatest;
    if (o->model.accumulate != QC_F16) {
        return term;
    }
    /* An accumulator may hold sums that are not yet scaled. */
    bool has_inner_scales = o->traits.outer_scale != ROLE_SCALE;
    float inner = has_inner_scales ? range_of(o->scales, o->group_count).greatest : 1;
    return fmaxf(term, level * fmaxf(inner, 1));
}

/* The scale of a block whose largest magnitude is `peak`. It is a power of two where the kernel
 * could not otherwise find it again from values that were rounded to x's type. */
static float scale_for_peak(const probe_operands *o, float peak) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    float least = f16_boost(o) > 1 ? F16_BOOST / 2 : 0;
    least = o->facts.x_form == X_QUANTIZED_INSIDE ? fmaxf(least, least_peak(o)) : least;
    bool is_pinned_row = activation_has_zeros(scheme) && o->facts.x_form == X_QUANTIZED_INSIDE;
    float top = scheme->divisor * (scheme->has_tensor_scale ? E4M3_LARGEST : 1);
    float scale =
        fmaxf(fmaxf(peak, least), ldexpf(1, min_exponent(QC_F16)) * scheme->divisor) / top;
    if (is_float8_dtype(scheme->scale_dtype) || is_pinned_row) {
        float below = ldexpf(1, ilogbf(scale));
        return below * top < least ? 2 * below : below;
    }
    return round_float(scheme->scale_dtype, scale);
}

/* The block's largest value becomes its pin, and the others the nearest codes. */
static void quantize_block(probe_operands *o, const coded_block *block, const float *values) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    float peak = range_of(values, block->length).greatest;
    float divisor = scheme->divisor;
    float reach = block->zero > 0 ? fminf(block->zero, divisor - block->zero) : divisor;
    int64_t highest = 0;
    int64_t lowest = block->length - 1;
    for (int64_t i = 0; i < block->length; i++) {
        float steps = values[i] == 0 ? 0 : values[i] * (reach / peak);
        if (activation_has_zeros(scheme)) {
            block->levels[i] = larger(rintf(steps), -block->zero);
        } else if (fabsf(values[i]) == peak && peak > 0) {
            /* A pin that is no code is positive, so that every kernel clamps it. */
            block->levels[i] = pin_is_code(&o->facts) ? copysignf(divisor, steps) : divisor;
        } else {
            steps = smaller(larger(steps, -floorf(reach)), floorf(reach));
            block->levels[i] =
                values[i] == 0
                    ? 0
                    : activation_level(scheme, activation_nearest_code(scheme, steps, TIES_EVEN));
        }
        highest = values[i] > values[highest] ? i : highest;
        lowest = values[i] < values[lowest] ? i : lowest;
    }
    if (activation_has_zeros(scheme) && peak > 0) {
        block->levels[lowest] = -block->zero;
        block->levels[highest] = divisor - block->zero;
    }
}

static float draw_x_zero(probe_operands *o, int64_t length) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    int64_t third = (int64_t)scheme->divisor / 3;
    bool has_one = activation_has_zeros(scheme) && length > 1;
    return has_one ? (float)rng_between(&o->random, third, 2 * third) : 0;
}

/* Quantizes the x that has been drawn. Each row is stretched to the maximum of a scale that rows
 * share, so that any of them quantize alike. A kernel that quantizes these values again finds codes
 * that are no farther from them than their rounding to x's type moved them. */
static void quantize_x(probe_operands *o) {
    const activation_scheme *scheme = &o->facts.x.scheme;
    coded_x *coded = &o->coded;
    float shared_peak = INFINITY;
    for (int64_t m = 0; m < o->m; m++) {
        shared_peak = fminf(shared_peak, range_of(o->x + m * o->k, o->k).greatest);
    }
    coded->tensor_scale = scheme->has_tensor_scale ? scale_for_peak(o, shared_peak) : 1;
    for (int64_t m = 0; m < o->m; m++) {
        const float *row = o->x + m * o->k;
        float row_peak = range_of(row, o->k).greatest;
        FOR_EACH_X_BLOCK(block, o, m) {
            float peak = range_of(row + block.start, block.length).greatest;
            if (scheme->has_tensor_scale) {
                float share = row_peak > 0 ? E4M3_LARGEST * peak / row_peak : 1;
                share = fmaxf(share, ldexpf(1, E4M3_MIN_EXPONENT));
                coded->scales[block.index] = e4m3_to_f32(f32_to_e4m3(share));
            } else if (scheme->extent != EXTENT_TENSOR || m == 0) {
                bool is_shared = scheme->extent == EXTENT_TENSOR;
                coded->scales[block.index] = scale_for_peak(o, is_shared ? shared_peak : peak);
                block.zero = coded->zeros[block.index] = draw_x_zero(o, block.length);
            }
            quantize_block(o, &block, row + block.start);
        }
    }
}

void scaled_operands_draw_x(probe_operands *o, product_probe probe) {
    merge_weight_scales(o);
    bool is_inside = o->facts.x_form == X_QUANTIZED_INSIDE;
    float boost = o->facts.x.scheme.has_f16_sums ? 1 : f16_boost(o);
    boost *= is_inside ? least_peak(o) : 1;
    draw_untidy_x(o, probe, boost * largest_f16_term(o));
    if (!x_is_quantized(&o->facts)) {
        memcpy(o->coded.levels, o->x, (size_t)(o->m * o->k) * sizeof *o->x);
        for (int64_t m = 0; m < o->m; m++) {
            o->coded.scales[m] = 1;
        }
        return;
    }
    for (int64_t i = 0; i < o->m * o->k; i++) {
        o->x[i] *= boost;
    }
    quantize_x(o);
    if (!is_inside) {
        /* Codes that are given have no pin beyond the last of them. */
        float largest = activation_largest_level(&o->facts.x.scheme);
        for (int64_t i = 0; !pin_is_code(&o->facts) && i < o->m * o->k; i++) {
            o->coded.levels[i] = smaller(o->coded.levels[i], largest);
        }
    }
    write_product_x(o);
    for (int64_t i = 0; is_inside && i < o->m * o->k; i++) {
        o->x[i] = round_float(o->model.dtype, o->x[i]);
    }
}
