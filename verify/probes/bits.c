/* The probes that show a loss of significand bits.
 *
 * Each output has at most one term. One factor of it has as many bits as its own type, y and the
 * accumulator all hold. Every other factor is a power of two or 0, and so are the level, the zero
 * point and their difference. No product can round, however a kernel groups the factors. */
#include "verify/probes/drawing.h"

static const exponent_range BITS_UNITS = {-6, -2};
static const exponent_range X_EXPONENTS = {-2, 2};
static const exponent_range BIAS_EXPONENTS = {-4, 4};

static float draw_value(probe_operands *o, int digits, exponent_range exponents) {
    float significand = full_significand(&o->random, digits);
    return significand * power_of_two_between(&o->random, exponents.low, exponents.high);
}

static void draw_power_of_two_codes(probe_operands *o) {
    uint8_t choices[MAX_LEVELS];
    int32_t count = list_power_of_two_codes(&o->model.weight_levels, o->model.middle_zero, choices);
    uint8_t replacement[MAX_LEVELS];
    for (int32_t code = 0; code <= top_code(o); code++) {
        replacement[code] = choices[code % count];
    }
    draw_codes(o);
    uint8_t *codes = o->codes;
    for (int64_t i = 0, total = o->n * o->k; i < total; i++) {
        codes[i] = replacement[codes[i]];
    }
}

static void draw_single_terms(probe_operands *o, int x_digits) {
    draw_scales(o, BITS_UNITS);
    draw_zeros(o, o->model.middle_zero, o->model.middle_zero);
    draw_power_of_two_codes(o);
    for (int64_t m = 0; m < o->m; m++) {
        draw_sparse_row(o, m, 1, draw_value(o, x_digits, X_EXPONENTS));
    }
}

static int digits_kept(const probe_operands *o, qc_dtype stored) {
    return min_int(o->sum_digits, significand_bits(stored));
}

void probe_bits_x(probe_operands *o) {
    draw_single_terms(o, o->sum_digits);
}

void probe_bits_scale(probe_operands *o) {
    draw_single_terms(o, 1);
    for (int64_t i = 0; i < o->group_count; i++) {
        o->scales[i] *= full_significand(&o->random, digits_kept(o, scale_dtype_of(o)));
    }
}

/* This is for zero points that are floats. Every level is 0, so the difference is the zero point
 * itself, which lies between half of the middle one and the middle one. */
void probe_bits_zero(probe_operands *o) {
    draw_single_terms(o, 1);
    memset(o->codes, code_of_level(&o->model.weight_levels, 0), (size_t)(o->n * o->k));
    int digits = digits_kept(o, o->layer->layout.dims.zero_dtype);
    for (int64_t i = 0; i < o->group_count; i++) {
        o->zeros[i] *= full_significand(&o->random, digits) / 2;
    }
}

/* This is for tables that the kernel gets as an input. If x has one too, the two take turns. */
void probe_bits_table(probe_operands *o) {
    draw_single_terms(o, 1);
    operand_model *model = &o->model;
    level_table *table = model->x_is_coded && o->m % 2 ? &model->x_levels : &model->weight_levels;
    table->unit *= full_significand(&o->random, o->sum_digits);
}

void draw_full_bias(probe_operands *o) {
    for (int64_t n = 0; n < o->n; n++) {
        float sign = random_sign(&o->random);
        o->bias[n] = sign * draw_value(o, digits_kept(o, o->model.bias_dtype), BIAS_EXPONENTS);
    }
}

/* All of x is 0, so the bias is the only term. */
void probe_bits_bias(probe_operands *o) {
    draw_layer(o, SPARSE_UNITS);
    draw_full_bias(o);
}
