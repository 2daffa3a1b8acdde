#include "verify/diagnosis/product.h"

#include "base/sizes.h"
#include "base/tensor.h"

const theory *const theories[] = {
    &code_theory,      &parameter_theory, &sum_theory,    &precision_theory,
    &quantizer_theory, &rotation_theory,  &output_theory, NULL};

const guess sound_guess = {.hypothesis = &(const hypothesis){0}, .serial = UINT64_MAX};

const char *const directions[2] = {"less", "more"};
const char *const narrow_types[2] = {"f16", "bf16"};

double misread_as_other_type(qc_dtype dtype, double value) {
    return dtype == QC_F16    ? bf16_to_f32(f32_to_f16((float)value))
           : dtype == QC_BF16 ? f16_to_f32(f32_to_bf16((float)value))
                              : value;
}

const char *const slip_names[19] = {
    "the next one",
    "the next one",
    "the one before",
    "the one before",
    "the first one",
    "the last one",
    "its index doubled",
    "its index halved",
    "the other of its pair",
    "its mirror image among 4",
    "its mirror image among 8",
    "its mirror image among 16",
    "its place among 8 with even ones first",
    "its place among 8 with the halves interleaved",
    "its index mod 8",
    "its index mod 16",
    "its index mod 32",
    "its index mod 64",
    "its index mod 128",
};

int64_t slipped(int slip, int64_t index, int64_t count) {
    const int64_t indices[] = {index + 1,
                               (index + 1) % count,
                               index - 1,
                               (index + count - 1) % count,
                               0,
                               count - 1,
                               index * 2,
                               index / 2,
                               index ^ 1,
                               index ^ 3,
                               index ^ 7,
                               index ^ 15,
                               reordered(3, 8, index),
                               reordered(4, 8, index),
                               index % 8,
                               index % 16,
                               index % 32,
                               index % 64,
                               index % 128};
    return max_i64(0, min_i64(indices[slip], count - 1));
}

term term_at(const scene *s, int64_t m, int64_t n, int64_t k) {
    term t = {.m = m, .n = n, .k = k, .group = scene_group(s, n, k), .x = 1};
    if (scene_has(s, HAS_TWO_TABLES)) {
        t.a_code = scene_has(s, ROTATES) ? s->row.codes[k] : (int32_t)view_value(&s->x, m, k);
        t.x = s->a_levels[t.a_code];
    } else if (scene_has(s, HAS_DENSE_X)) {
        t.x = tensor_float(&s->x.tensor, m * s->k + k);
    }
    t.has_level = !s->layout.bits;
    if (t.has_level) {
        t.level = view_value(&s->weights, n, k);
    } else {
        t.code = scene_code(s, n, k);
    }
    t.zero = scene_zero(s, n, t.group);
    t.scale = scene_scale(s, n, t.group);
    return t;
}

double term_level(const scene *s, const term *t) {
    return t->has_level              ? t->level
           : scene_has(s, HAS_TABLE) ? s->w_levels[t->code & s->top]
                                     : t->code;
}

/* All but the last rounding. */
static double open_weight(const scene *s, const term *t) {
    qc_dtype dtype = s->weight_dtype;
    if (t->has_weight) {
        return t->weight;
    }
    if (scene_has(s, HAS_FLAT_GROUPS)) {
        float difference = (float)term_level(s, t) - round_double(dtype, t->zero);
        return round_float(dtype, difference) * round_double(dtype, t->scale);
    }
    double weight = (term_level(s, t) - t->zero) * t->scale;
    return dtype == QC_F64 ? weight : (float)weight;
}

double term_weight(const scene *s, const guess *g, const term *t) {
    if (t->has_weight || s->weight_dtype == QC_F64) {
        return open_weight(s, t);
    }
    return g->style & STYLE_UNROUNDED ? (term_level(s, t) - t->zero) * t->scale
                                      : round_double(s->weight_dtype, open_weight(s, t));
}

static term guessed_term(const scene *s, const guess *g, term t) {
    if (g->hypothesis->term) {
        g->hypothesis->term(s, g, &t);
    }
    return t;
}

double partial_sum(const scene *s, const guess *g, const ending *e, int64_t from, int64_t to) {
    bool skips_zeros =
        s->weights_are_finite && scene_has(s, HAS_DENSE_X) && !g->hypothesis->moves_x;
    double sum = 0;
    for (int64_t k = max_i64(from, 0); k < min_i64(to, s->k); k++) {
        if (skips_zeros && tensor_float(&s->x.tensor, e->m * s->k + k) == 0) {
            continue;
        }
        term t = guessed_term(s, g, term_at(s, e->m, e->n, k));
        sum += t.x * term_weight(s, g, &t);
    }
    return sum;
}

static double saturate_i16(double value) {
    return fmin(fmax(value, INT16_MIN), INT16_MAX);
}

static double sum_of_block(const scene *s, const guess *g, const summing *how, const ending *e,
                           int64_t from) {
    bool each_step = how->way == SUM_WITHIN_BLOCKS || how->way == SUM_I16_SATURATES;
    int64_t step = each_step ? 1 : how->block;
    double sum = 0;
    for (int64_t k = from; k < min_i64(from + how->block, s->k); k += step) {
        sum += partial_sum(s, g, e, k, k + step);
        sum = how->way == SUM_RUNNING         ? sum
              : how->way == SUM_I16_SATURATES ? saturate_i16(sum)
              : how->way == SUM_I16_WRAPS     ? (double)(int16_t)(int64_t)sum
                                              : round_double(how->dtype, sum);
    }
    return sum;
}

static double sum_in_blocks(const scene *s, const guess *g, const summing *how, const ending *e) {
    bool running = how->way == SUM_RUNNING || how->way == SUM_ROUNDED_BLOCKS;
    double sum = 0;
    for (int64_t k = 0; k < s->k; k += how->block) {
        sum += sum_of_block(s, g, how, e, k);
        sum = running ? round_double(how->dtype, sum) : sum;
    }
    return sum;
}

static double sum_in_lanes(const scene *s, const guess *g, const summing *how, const ending *e) {
    double sum = 0;
    for (int64_t lane = 0; lane < how->block; lane++) {
        double part = 0;
        for (int64_t k = lane; k < s->k; k += how->block) {
            part = round_double(how->dtype, part + partial_sum(s, g, e, k, k + 1));
        }
        sum += part;
    }
    return sum;
}

/* `block` is 1 if each step is held in the narrow type, and 0 if only a group's sum is. */
static double sum_unscaled(const scene *s, const summing *how, const ending *e) {
    double sum = 0;
    double part = 0;
    for (int64_t k = 0; k < s->k; k++) {
        term t = term_at(s, e->m, e->n, k);
        bool last = k + 1 == s->k || scene_group(s, e->n, k + 1) != t.group;
        part += t.x * (term_level(s, &t) - t.zero);
        double narrow = round_double(how->dtype, part);
        if ((last || how->block) && (how->way == SUM_UNSCALED || isinf(narrow))) {
            part = narrow;
        }
        sum += last ? part * t.scale : 0;
        part = last ? 0 : part;
    }
    return sum;
}

/* x86's pmaddubsw: one operand is moved up by 128, and that is taken out afterwards. */
static double sum_saturating_pairs(const scene *s, const summing *how, const ending *e) {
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

static double guessed_sum(scene *s, const guess *g, const ending *e) {
    summing how = {SUM_EXACTLY};
    if (g->hypothesis->summing) {
        g->hypothesis->summing(s, g, &how);
    }
    switch (how.way) {
    case SUM_EXACTLY:
        break;
    case SUM_IN_LANES:
        return sum_in_lanes(s, g, &how, e);
    case SUM_UNSCALED:
    case SUM_UNSCALED_RANGE:
        return sum_unscaled(s, &how, e);
    case SUM_PAIRS_SATURATE:
        return sum_saturating_pairs(s, &how, e);
    default:
        return sum_in_blocks(s, g, &how, e);
    }
    if (g->hypothesis->term || g->hypothesis->mistake) {
        return partial_sum(s, g, e, 0, s->k);
    }
    uint32_t style = g->style & STYLE_UNROUNDED;
    sum_memo *memo = &s->sum[style];
    if (!memo->filled || memo->m != e->m || memo->n != e->n) {
        *memo = (sum_memo){true, e->m, e->n, partial_sum(s, g, e, 0, s->k)};
    }
    return memo->sum;
}

double ending_value(const scene *s, const guess *g, const ending *e) {
    if (e->has_value) {
        return e->value;
    }
    bool in_steps = scene_has(s, HAS_INTEGER_SUM) && !(g->style & STYLE_UNROUNDED);
    double value = in_steps ? (float)e->sum * (float)e->token_norm * (float)e->row_scale *
                                  (float)e->table_scale
                            : e->sum * e->token_norm * e->row_scale * e->table_scale;
    if (!scene_has(s, HAS_BIAS)) {
        return value;
    }
    value = (g->style & STYLE_LATE_BIAS ? round_double(e->dtype, value) : value) + e->bias;
    return in_steps ? (float)value : value;
}

static double element_or(const view *vector, int64_t index, double absent) {
    return tensor_present(&vector->tensor) ? tensor_float(&vector->tensor, index) : absent;
}

ending ending_at(const scene *s, qc_dtype dtype, int64_t m, int64_t n) {
    return (ending){.m = m,
                    .n = n,
                    .token_norm =
                        element_or(&s->token_norms, m, scene_has(s, ROTATES) ? s->row.norm : 1),
                    .row_scale = element_or(&s->row_scale, n, 1),
                    .table_scale = s->a_scale * s->w_scale,
                    .bias = element_or(&s->bias, n, 0),
                    .dtype = dtype};
}

double finish_product(const scene *s, const guess *g, ending *e) {
    if (g->hypothesis->ending) {
        g->hypothesis->ending(s, g, e);
    }
    if (!is_float_dtype(e->dtype)) {
        return e->sum;
    }
    double value = round_double(e->dtype, ending_value(s, g, e));
    return e->late == 0 ? value : round_double(e->dtype, value + e->late);
}

double predict_product(scene *s, const guess *g, const comparison *output, int64_t row,
                       int64_t column) {
    qc_dtype dtype = output->actual.tensor.dtype;
    if (scene_has(s, SUMS)) {
        ending e = ending_at(s, dtype, row, column);
        e.sum = guessed_sum(s, g, &e);
        return finish_product(s, g, &e);
    }
    if (scene_has(s, OUTPUTS_WEIGHTS)) {
        term t = guessed_term(s, g, term_at(s, 0, row, column));
        ending e = {.n = row,
                    .sum = open_weight(s, &t),
                    .token_norm = 1,
                    .row_scale = 1,
                    .table_scale = 1,
                    .dtype = dtype};
        return finish_product(s, g, &e);
    }
    int32_t mask = output->actual.codes.bits ? s->top : dtype == QC_U8 ? 0xff : -1;
    if (output->output == 0) {
        return (int32_t)guessed_term(s, g, term_at(s, 0, row, column)).code & mask;
    }
    term t = {.n = column, .group = row, .zero = scene_zero(s, column, row), .scale = 1};
    return (int32_t)guessed_term(s, g, t).zero & mask;
}

double predict_from_codes(scene *s, const guess *g, const comparison *output, int64_t row,
                          int64_t column) {
    if (scene_has(s, ROTATES)) {
        transform_row(s, &sound_guess, row);
    }
    return predict_product(s, g, output, row, column);
}
