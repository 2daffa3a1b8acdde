#include "verify/diagnosis/product.h"

#include "base/sizes.h"
#include "base/tensor.h"
#include "verify/diagnosis/quantized_x.h"

const hypothesis_table *const hypothesis_tables[] = {&level_hypotheses,     &scale_hypotheses,
                                                     &block_hypotheses,     &x_hypotheses,
                                                     &packing_hypotheses,   &code_hypotheses,
                                                     &parameter_hypotheses, &grid_hypotheses,
                                                     &sum_hypotheses,       &precision_hypotheses,
                                                     &quantizer_hypotheses, &rotation_hypotheses,
                                                     &output_hypotheses,    NULL};

const candidate sound_candidate = {.hypothesis = &(const hypothesis){0}, .serial = UINT64_MAX};

const char *const directions[DIRECTION_COUNT] = {[ONE_LESS] = "less", [ONE_MORE] = "more"};
const char *const narrow_types[NARROW_TYPE_COUNT] = {[NARROW_F16] = "f16", [NARROW_BF16] = "bf16"};

double misread_as_other_type(qc_dtype dtype, double value) {
    if (dtype == QC_F16) {
        return bf16_to_f32(f32_to_f16((float)value));
    }
    return dtype == QC_BF16 ? f16_to_f32(f32_to_bf16((float)value)) : value;
}

term term_at(const call_model *s, int64_t m, int64_t n, int64_t k) {
    term t = {.m = m, .n = n, .k = k, .group = model_group(s, n, k), .x = 1};
    if (model_has(s, HAS_TWO_TABLES)) {
        t.a_code = model_has(s, ROTATES) ? s->row.codes[k] : (int32_t)view_value(&s->x, m, k);
        t.x = s->a_levels[t.a_code];
    } else if (model_has(s, HAS_DENSE_X)) {
        t.x = model_x(s, m, k);
    }
    t.has_level = !s->packed_codes.bits;
    if (t.has_level) {
        t.level = view_value(&s->weights, n, k);
    } else {
        t.code = model_code(s, n, k);
    }
    t.zero = model_zero(s, n, t.group);
    if (!model_has(s, HAS_PLANES)) {
        t.scale = model_scale(s, n, t.group);
        t.super_scale = 1;
        return t;
    }
    const double *values = model_values(s, n, t.group);
    for (plane_role role = ROLE_SCALE; role < ROLE_COUNT; role++) {
        *term_value(&t, role) = values[role];
    }
    return t;
}

double *term_value(term *t, plane_role role) {
    double *const values[ROLE_COUNT] = {[ROLE_ZERO] = &t->zero,
                                        [ROLE_SCALE] = &t->scale,
                                        [ROLE_SUPER_SCALE] = &t->super_scale,
                                        [ROLE_MIN] = &t->min,
                                        [ROLE_SUPER_MIN] = &t->super_min};
    return values[role];
}

double term_level(const call_model *s, const term *t) {
    if (t->has_level) {
        return t->level;
    }
    return model_has(s, HAS_TABLE) ? s->w_levels[t->code & s->top] : t->code;
}

static double weight_with_scale(const call_model *s, const term *t, double scale) {
    return (term_level(s, t) - t->zero) * scale - t->min * t->super_min;
}

/* All but the last rounding. */
static double open_weight(const call_model *s, const term *t) {
    qc_dtype dtype = s->weight_dtype;
    if (t->has_weight) {
        return t->weight;
    }
    if (model_has(s, HAS_FLOAT_ZEROS)) {
        float difference = (float)term_level(s, t) - round_double(dtype, t->zero);
        return round_float(dtype, difference) * round_double(dtype, t->scale);
    }
    double weight = weight_with_scale(
        s, t, model_stores(s, ROLE_SUPER_SCALE) ? (float)(t->scale * t->super_scale) : t->scale);
    return dtype == QC_F64 ? weight : (float)weight;
}

double term_weight(const call_model *s, const candidate *tried, const term *t) {
    if (t->has_weight || s->weight_dtype == QC_F64) {
        return open_weight(s, t);
    }
    return tried->style & STYLE_UNROUNDED ? weight_with_scale(s, t, t->scale * t->super_scale)
                                          : round_double(s->weight_dtype, open_weight(s, t));
}

static term candidate_term(const call_model *s, const candidate *tried, term t) {
    if (tried->hypothesis->term) {
        tried->hypothesis->term(s, tried, &t);
    }
    return t;
}

double partial_sum(const call_model *s, const candidate *tried, const epilogue *e, int64_t from,
                   int64_t to) {
    bool skips_zeros =
        s->weights_are_finite && model_has(s, HAS_DENSE_X) && !tried->hypothesis->moves_x;
    double sum = 0;
    for (int64_t k = max_i64(from, 0); k < min_i64(to, s->k); k++) {
        if (skips_zeros && model_x(s, e->m, k) == 0) {
            continue;
        }
        term t = candidate_term(s, tried, term_at(s, e->m, e->n, k));
        sum += t.x * term_weight(s, tried, &t);
    }
    return sum;
}

double saturate_i16(double value) {
    return fmin(fmax(value, INT16_MIN), INT16_MAX);
}

static double held_within_block(const summing *how, double sum) {
    switch (how->way) {
    case SUM_RUNNING:
        return sum;
    case SUM_I16_SATURATES:
        return saturate_i16(sum);
    case SUM_I16_WRAPS:
        return (double)(int16_t)(int64_t)sum;
    default:
        return round_double(how->dtype, sum);
    }
}

static double sum_of_block(const call_model *s, const candidate *tried, const summing *how,
                           const epilogue *e, int64_t from) {
    bool each_step = how->way == SUM_WITHIN_BLOCKS || how->way == SUM_I16_SATURATES;
    int64_t step = each_step ? 1 : how->block;
    double sum = 0;
    for (int64_t k = from; k < min_i64(from + how->block, s->k); k += step) {
        sum += partial_sum(s, tried, e, k, k + step);
        sum = held_within_block(how, sum);
    }
    return sum;
}

static double sum_in_blocks(const call_model *s, const candidate *tried, const summing *how,
                            const epilogue *e) {
    bool running = how->way == SUM_RUNNING || how->way == SUM_ROUNDED_BLOCKS;
    double sum = 0;
    for (int64_t k = 0; k < s->k; k += how->block) {
        sum += sum_of_block(s, tried, how, e, k);
        sum = running ? round_double(how->dtype, sum) : sum;
    }
    return sum;
}

static double sum_in_lanes(const call_model *s, const candidate *tried, const summing *how,
                           const epilogue *e) {
    double sum = 0;
    for (int64_t lane = 0; lane < how->block; lane++) {
        double part = 0;
        for (int64_t k = lane; k < s->k; k += how->block) {
            part = round_double(how->dtype, part + partial_sum(s, tried, e, k, k + 1));
        }
        sum += part;
    }
    return sum;
}

/* `block` is 1 if each step is held in the narrow type, and 0 if only a group's sum is. */
static double sum_unscaled(const call_model *s, const summing *how, const epilogue *e) {
    double sum = 0;
    double part = 0;
    for (int64_t k = 0; k < s->k; k++) {
        term t = term_at(s, e->m, e->n, k);
        bool last = k + 1 == s->k || model_group(s, e->n, k + 1) != t.group;
        part += t.x * (term_level(s, &t) - t.zero);
        double narrow = round_double(how->dtype, part);
        if ((last || how->block) && (how->way == SUM_UNSCALED || isinf(narrow))) {
            part = narrow;
        }
        sum -= t.min == 0 ? 0 : t.x * t.min * t.super_min;
        sum += last ? part * t.scale * t.super_scale : 0;
        part = last ? 0 : part;
    }
    return sum;
}

/* x86's pmaddubsw: one operand is moved up by 128, and that is taken out afterwards. */
static double sum_saturating_pairs(const call_model *s, const summing *how, const epilogue *e) {
    double sum = 0;
    for (int64_t k = 0; k + 1 < s->k; k += 2) {
        double pair = 0;
        for (int64_t i = k; i < k + 2; i++) {
            term t = term_at(s, e->m, e->n, i);
            double level = term_level(s, &t);
            double offset = 128 * (how->block ? t.x : level);
            pair += t.x * level + offset;
            sum -= offset;
        }
        sum += saturate_i16(pair);
    }
    return sum;
}

static double candidate_sum(call_model *s, const candidate *tried, const epilogue *e) {
    summing how = {SUM_EXACTLY};
    if (tried->hypothesis->summing) {
        tried->hypothesis->summing(s, tried, &how);
    }
    switch (how.way) {
    case SUM_EXACTLY:
        break;
    case SUM_IN_LANES:
        return sum_in_lanes(s, tried, &how, e);
    case SUM_UNSCALED:
    case SUM_UNSCALED_RANGE:
        return sum_unscaled(s, &how, e);
    case SUM_PAIRS_SATURATE:
        return sum_saturating_pairs(s, &how, e);
    default:
        return sum_in_blocks(s, tried, &how, e);
    }
    if (tried->hypothesis->term || (tried->hypothesis->mistake && !tried->hypothesis->epilogue)) {
        return partial_sum(s, tried, e, 0, s->k);
    }
    uint32_t style = tried->style & STYLE_UNROUNDED;
    sum_memo *memo = &s->sum[style];
    if (!memo->filled || memo->m != e->m || memo->n != e->n) {
        *memo = (sum_memo){true, e->m, e->n, partial_sum(s, tried, e, 0, s->k)};
    }
    return memo->sum;
}

double epilogue_value(const call_model *s, const candidate *tried, const epilogue *e) {
    if (e->has_value) {
        return e->value;
    }
    bool in_steps = model_has(s, HAS_INTEGER_SUM) && !(tried->style & STYLE_UNROUNDED);
    double value = in_steps ? (float)e->sum * (float)e->token_norm * (float)e->row_scale *
                                  (float)e->table_scale
                            : e->sum * e->token_norm * e->row_scale * e->table_scale;
    if (!model_has(s, HAS_BIAS)) {
        return value;
    }
    value = (tried->style & STYLE_LATE_BIAS ? round_double(e->dtype, value) : value) + e->bias;
    return in_steps ? (float)value : value;
}

static double element_or(const view *vector, int64_t index, double absent) {
    return tensor_present(&vector->tensor) ? tensor_float(&vector->tensor, index) : absent;
}

epilogue epilogue_at(const call_model *s, qc_dtype dtype, int64_t m, int64_t n) {
    return (epilogue){.m = m,
                      .n = n,
                      .token_norm =
                          element_or(&s->token_norms, m, model_has(s, ROTATES) ? s->row.norm : 1),
                      .row_scale = element_or(&s->row_scale, n, 1),
                      .table_scale = s->a_scale * s->w_scale,
                      .bias = element_or(&s->bias, n, 0),
                      .dtype = dtype};
}

double finish_product(const call_model *s, const candidate *tried, epilogue *e) {
    if (tried->hypothesis->epilogue) {
        tried->hypothesis->epilogue(s, tried, e);
    }
    if (!is_float_dtype(e->dtype)) {
        return e->sum;
    }
    double value = round_double(e->dtype, epilogue_value(s, tried, e));
    return e->late == 0 ? value : round_double(e->dtype, value + e->late);
}

double as_integer_output(const call_model *s, const view *output, int32_t value) {
    if (output->packed.bits) {
        return value & s->top;
    }
    int32_t plain = value - s->plain_offset;
    switch (output->tensor.dtype) {
    case QC_U8:
        return (uint8_t)plain;
    case QC_I8:
        return (int8_t)plain;
    default:
        return plain;
    }
}

double predict_product(call_model *s, const candidate *tried, const comparison *output, int64_t row,
                       int64_t column) {
    qc_dtype dtype = output->actual.tensor.dtype;
    if (model_has(s, SUMS)) {
        epilogue e = epilogue_at(s, dtype, row, column);
        e.sum = candidate_sum(s, tried, &e);
        return finish_product(s, tried, &e);
    }
    if (model_has(s, OUTPUTS_WEIGHTS)) {
        term t = candidate_term(s, tried, term_at(s, 0, row, column));
        epilogue e = {.n = row,
                      .sum = open_weight(s, &t),
                      .token_norm = 1,
                      .row_scale = 1,
                      .table_scale = 1,
                      .dtype = dtype};
        return finish_product(s, tried, &e);
    }
    if (output->output == 0) {
        term t = candidate_term(s, tried, term_at(s, 0, row, column));
        return as_integer_output(s, &output->actual, t.code);
    }
    term t = {.n = s->zeros_by_output ? row : column,
              .group = s->zeros_by_output ? column : row,
              .scale = 1};
    t.zero = model_zero(s, t.n, t.group);
    return as_integer_output(s, &output->actual, (int32_t)candidate_term(s, tried, t).zero);
}

double predict_from_codes(call_model *s, const candidate *tried, const comparison *output,
                          int64_t row, int64_t column) {
    if (model_has(s, ROTATES)) {
        transform_row(s, &sound_candidate, row);
    }
    return predict_product(s, tried, output, row, column);
}
