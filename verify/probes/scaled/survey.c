#include "verify/probes/scaled/survey.h"

#include "verify/probes/scaled/recipe.h"

static const magnitude_range NO_VALUES = {INFINITY, INFINITY};

/* Magnitudes order as their bits do. Taking 1 off sends 0 to the far end, so a minimum skips it. */
static inline int32_t order_without_zero(float magnitude) {
    return (int32_t)((f32_bits(magnitude) - 1) & INT32_MAX);
}

static float magnitude_of_order(int32_t order) {
    return order == INT32_MAX ? INFINITY : f32_from_bits((uint32_t)order + 1);
}

magnitude_range range_of(const float *values, int64_t count) {
    int32_t finest = INT32_MAX;
    int32_t least = INT32_MAX;
    float greatest = 0;
    uint32_t bits = 0;
#pragma omp simd reduction(min : finest, least) reduction(max : greatest) reduction(| : bits)
    for (int64_t i = 0; i < count; i++) {
        int32_t low = order_without_zero(lowest_bit(values[i]));
        int32_t size = order_without_zero(fabsf(values[i]));
        finest = low < finest ? low : finest;
        least = size < least ? size : least;
        greatest = larger(greatest, fabsf(values[i]));
        bits |= f32_bits(values[i]);
    }
    return (magnitude_range){magnitude_of_order(finest), magnitude_of_order(least), greatest, bits};
}

static void widen(magnitude_range *range, magnitude_range more) {
    *range =
        (magnitude_range){smaller(range->finest, more.finest), smaller(range->least, more.least),
                          larger(range->greatest, more.greatest), range->bits | more.bits};
}

/* A survey under way. Its arrays lie in the operands' room for the audit. */
typedef struct surveyor {
    const probe_operands *o;
    case_survey found;
    float *row, *row_parts;                       /* [k] */
    float *channel_x, *channel_w, *channel_parts; /* [k]: the largest, in units */
    float *x_units;                               /* [m] */
    float least_x_unit, greatest_x_unit;
    float greatest_w_unit;
    double greatest_scale, greatest_column; /* in units; the second is a sum of magnitudes */
    int64_t most_weights;                   /* that are not 0, in one column */
} surveyor;

/* Row m of x, with `spread` undone. The weights take its factors, so no term changes. */
static void load_x_row(const surveyor *s, int64_t m) {
    const probe_operands *o = s->o;
    const float *x = o->x + m * o->k;
    const float *factors = o->channels.factors;
    float *row = s->row;
#pragma omp simd
    for (int64_t k = 0; k < o->k; k++) {
        row[k] = fabsf(x[k]) / factors[k];
    }
}

/* A zero point of x is a whole number of its block's scale, which is then a term's unit too. */
static float unit_of_x_zeros(const probe_operands *o, int64_t m) {
    float unit = INFINITY;
    FOR_EACH_X_BLOCK(block, o, m) {
        if (block.zero != 0) {
            unit = smaller(unit, lowest_bit(block.scale) / o->channels.factors[block.start]);
        }
    }
    return unit;
}

static void find_x_units(surveyor *s) {
    const probe_operands *o = s->o;
    s->least_x_unit = INFINITY;
    for (int64_t m = 0; m < o->m; m++) {
        load_x_row(s, m);
        s->x_units[m] = range_of(s->row, o->k).finest;
        if (activation_has_zeros(&o->facts.x.scheme)) {
            s->x_units[m] = smaller(s->x_units[m], unit_of_x_zeros(o, m));
        }
        s->least_x_unit = smaller(s->least_x_unit, s->x_units[m]);
    }
    s->least_x_unit = isinf(s->least_x_unit) ? 1 : s->least_x_unit;
    for (int64_t m = 0; m < o->m; m++) {
        /* All rows share a column's bias, and so their unit. */
        if (s->found.bias.greatest > 0 || isinf(s->x_units[m])) {
            s->x_units[m] = s->least_x_unit;
        }
        s->greatest_x_unit = larger(s->greatest_x_unit, s->x_units[m]);
        load_x_row(s, m);
        float unit = s->x_units[m];
        float *channel_x = s->channel_x;
        const float *row = s->row;
#pragma omp simd
        for (int64_t k = 0; k < o->k; k++) {
            channel_x[k] = larger(channel_x[k], row[k] / unit);
        }
    }
}

/* With offset codes, the unit has to divide code * scale, zero * scale and the minimum. */
static float unit_of_groups(const probe_operands *o, int64_t n, float *greatest_scale) {
    float unit = INFINITY;
    for (int64_t k = 0; k < o->k; k = run_end(o, n, k)) {
        int64_t group = group_at(o, n, k);
        float scale = o->merged.scales[group] * o->channels.factors[k];
        const float steps[] = {scale, o->layer->values[ROLE_ZERO][group] * scale,
                               o->merged.mins[group] * o->channels.factors[k]};
        for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
            unit = steps[i] == 0 ? unit : smaller(unit, lowest_bit(steps[i]));
        }
        *greatest_scale = larger(*greatest_scale, fabsf(scale));
    }
    return unit;
}

/* Loads column n's weights and parts, as magnitudes with `spread` undone, and returns its unit. */
static float load_column(surveyor *s, int64_t n, float *greatest_scale) {
    const probe_operands *o = s->o;
    bool has_offsets = o->traits.has_offsets;
    float *weights = s->row;
    float *parts = has_offsets ? s->row_parts : NULL;
    s->found.part_bits |= scaled_weight_row(o, n, weights, parts);
    magnitude_range range = range_of(weights, o->k);
    widen(&s->found.weights, range);
    if (o->channels.is_spread) {
        for (int64_t k = 0; k < o->k; k++) {
            weights[k] *= o->channels.factors[k];
            s->row_parts[k] *= has_offsets ? o->channels.factors[k] : 0;
        }
        range = range_of(weights, o->k);
    }
    float unit = has_offsets ? unit_of_groups(o, n, greatest_scale) : range.finest;
    if (o->bias && o->bias[n] != 0) {
        unit = smaller(unit, lowest_bit(o->bias[n]) / s->least_x_unit);
    }
    return unit;
}

static void survey_column(surveyor *s, int64_t n, float shared_unit) {
    const probe_operands *o = s->o;
    case_survey *found = &s->found;
    float greatest_scale = 0;
    float unit = smaller(load_column(s, n, &greatest_scale), shared_unit);
    if (isinf(unit)) {
        return;
    }
    const float *weights = s->row;
    const float *parts = o->traits.has_offsets ? s->row_parts : s->row;
    const float *channel_x = s->channel_x;
    float *channel_w = s->channel_w;
    float *channel_parts = s->channel_parts;
    float terms = 0, part_terms = 0, total = 0, count = 0;
#pragma omp simd reduction(+ : terms, part_terms, total, count)
    for (int64_t k = 0; k < o->k; k++) {
        /* A count of units that overflows f32 is beyond every limit, and must not make a NaN. */
        float weight = smaller(fabsf(weights[k]) / unit, 0x1p60f);
        float part = smaller(fabsf(parts[k]) / unit, 0x1p60f);
        channel_w[k] = larger(channel_w[k], weight);
        channel_parts[k] = larger(channel_parts[k], part);
        terms += weight * channel_x[k];
        part_terms += part * channel_x[k];
        total += weight;
        count += smaller(weight, 1);
    }
    found->terms = fmax(found->terms, terms);
    found->parts = fmax(found->parts, part_terms);
    found->term_count = max_i64(found->term_count, (int64_t)count);
    if (o->bias) {
        found->bias_units = fmax(found->bias_units, fabsf(o->bias[n]) / unit / s->least_x_unit);
    }
    s->greatest_column = fmax(s->greatest_column, total);
    s->greatest_scale = fmax(s->greatest_scale, (double)greatest_scale / unit);
    s->greatest_w_unit = larger(s->greatest_w_unit, unit);
}

/* Outputs that will be added to each other have one unit. */
static float shared_unit_of_columns(surveyor *s) {
    float unit = INFINITY;
    float unused = 0;
    for (int64_t n = 0; s->o->facts.slots > 1 && n < s->o->n; n++) {
        unit = smaller(unit, load_column(s, n, &unused));
    }
    return unit;
}

/* Of the levels in use, less their zero points. */
static magnitude_range range_of_levels(const probe_operands *o) {
    if (o->traits.has_offsets) {
        float reach = (float)top_code(o) + 1;
        return (magnitude_range){1, 1, reach, f32_bits(reach - 1)};
    }
    bool is_used[MAX_LEVELS] = {0};
    const uint8_t *codes = o->codes;
    for (int64_t i = 0, count = o->n * o->k; i < count; i++) {
        is_used[codes[i]] = true;
    }
    float levels[MAX_LEVELS];
    for (int code = 0; code < MAX_LEVELS; code++) {
        levels[code] = is_used[code] ? o->level_of[code] : 0;
    }
    return range_of(levels, MAX_LEVELS);
}

/* The most that the loaded row of x meets in `span` consecutive channels, wherever they start. */
static double greatest_span(const surveyor *s, int64_t span) {
    double sum = 0;
    double greatest = 0;
    for (int64_t k = 0; k < s->o->k; k++) {
        sum += (double)s->row[k] * s->channel_w[k];
        sum -= k >= span ? (double)s->row[k - span] * s->channel_w[k - span] : 0;
        greatest = sum > greatest ? sum : greatest;
    }
    return greatest;
}

/* The most that the loaded row of x has in one group of W. */
static double greatest_group(const surveyor *s) {
    const probe_operands *o = s->o;
    float *totals = s->row_parts;
    memset(totals, 0, (size_t)o->k * sizeof *totals);
    /* A shard has more groups than inputs at worst. Merging some only raises the result. */
    for (int64_t k = 0; k < o->k; k++) {
        int32_t group = o->layer->group_of[k];
        totals[group < o->k ? group : 0] += s->row[k];
    }
    /* A group that runs across columns may meet the values of two groups of x. */
    return (o->row_groups ? 1.0 : 2.0) * range_of(totals, o->k).greatest;
}

/* `value`, or 0 if `other` is. A branch would keep the loop from vectorizing. */
static inline float unless_zero(float value, float other) {
    return f32_from_bits(f32_bits(value) & -(uint32_t)(f32_bits(fabsf(other)) != 0));
}

/* The bounds that come from one row of x and the largest weight of each channel. */
static void survey_row(const surveyor *s, int64_t m, case_survey *by_rows) {
    const probe_operands *o = s->o;
    const float *x = o->x + m * o->k;
    const float *row = s->row;
    const float *channel_w = s->channel_w;
    const float *channel_parts = s->channel_parts;
    float *live = s->row_parts;
    float unit = s->x_units[m];
    load_x_row(s, m);
    float terms = 0, parts = 0, term_count = 0, part_count = 0, total = 0, live_total = 0;
#pragma omp simd reduction(+ : terms, parts, term_count, part_count, total, live_total)
    for (int64_t k = 0; k < o->k; k++) {
        float units = row[k] / unit;
        live[k] = unless_zero(x[k], channel_w[k]);
        terms += units * channel_w[k];
        parts += units * channel_parts[k];
        term_count += unless_zero(1, live[k]);
        part_count += unless_zero(1, unless_zero(x[k], channel_parts[k]));
        total += fabsf(x[k]);
        live_total += fabsf(live[k]);
    }
    widen(&by_rows->live_x, range_of(live, o->k));
    by_rows->terms = fmax(by_rows->terms, terms);
    by_rows->parts = fmax(by_rows->parts, parts);
    by_rows->term_count = max_i64(by_rows->term_count, (int64_t)term_count);
    by_rows->part_count = max_i64(by_rows->part_count, (int64_t)part_count);
    by_rows->row_total = fmax(by_rows->row_total, total);
    by_rows->live_row_total = fmax(by_rows->live_row_total, live_total);
    int64_t span = o->facts.running_sum.span;
    if (o->facts.running_sum.bits < F32_DIGITS) {
        double in_span = span < o->k ? greatest_span(s, span) / unit : terms;
        by_rows->span_terms = fmax(by_rows->span_terms, in_span);
    }
    if (scaled_carried_constant(o) > 0) {
        by_rows->carried = fmax(by_rows->carried, greatest_group(s) / unit);
    }
}

/* An INT8 product holds x as signed bytes, with the middle code taken off both its codes and its
 * zero point. Its sum is then over a whole row of W, and each x of 0 adds up to 128 times a weight.
 * A single such term is exact as it is. */
static float middle_x_code(const surveyor *s) {
    const probe_operands *o = s->o;
    bool has_integer_rows = o->layer->layout.levels == LEVELS_WHOLE && o->group_count == o->n;
    bool fills_bytes = o->facts.x.scheme.divisor == UINT8_MAX;
    return has_integer_rows && fills_bytes && s->most_weights > 1 ? -INT8_MIN : 0;
}

static void survey_x_blocks(surveyor *s) {
    const probe_operands *o = s->o;
    case_survey *found = &s->found;
    bool keeps_sums = o->facts.x.scheme.has_f16_sums && o->traits.has_offsets;
    float middle = middle_x_code(s);
    double greatest_zero = 0;
    for (int64_t m = 0; m < o->m; m++) {
        FOR_EACH_X_BLOCK(block, o, m) {
            float steps = larger(block.zero, middle - block.zero);
            float zero = steps * block.scale / o->channels.factors[block.start];
            greatest_zero = fmax(greatest_zero, zero / s->x_units[m]);
            float sum = 0;
            for (int64_t i = 0; keeps_sums && i < block.length; i++) {
                sum += o->x[m * o->k + block.start + i];
            }
            if (sum != 0) {
                widen(&found->x_block_sums, range_of(&sum, 1));
            }
        }
    }
    found->has_x_zeros = greatest_zero > 0;
    found->x_zero_terms = greatest_zero * s->greatest_column;
    found->x_levels = range_of(o->coded.levels, o->m * o->k);
    found->x_scales = range_of(o->coded.scales, o->coded.scale_count);
}

static void survey_rows(surveyor *s) {
    const probe_operands *o = s->o;
    case_survey *found = &s->found;
    case_survey by_rows = {.live_x = NO_VALUES};
    for (int64_t m = 0; m < o->m; m++) {
        survey_row(s, m, &by_rows);
    }
    found->terms = fmin(found->terms, by_rows.terms);
    found->parts = fmin(found->parts, by_rows.parts);
    found->span_terms = fmin(found->terms, by_rows.span_terms);
    /* A pin times the constant leaves no bits for a scale, so a kernel that quantizes x has to take
     * the constant out first. */
    double scale = x_is_quantized(&o->facts) ? 1 : s->greatest_scale;
    found->carried = scaled_carried_constant(o) * by_rows.carried * scale;
    found->term_count = min_i64(found->term_count, by_rows.term_count);
    found->part_count = o->traits.has_offsets ? by_rows.part_count : found->term_count;
    found->live_x = by_rows.live_x;
    found->row_total = by_rows.row_total;
    found->live_row_total = by_rows.live_row_total;
}

case_survey survey_case(const probe_operands *o) {
    float *room = o->audit_room;
    memset(room, 0, (size_t)(AUDIT_ROWS * o->k) * sizeof *room);
    surveyor s = {.o = o,
                  .found = {.x = range_of(o->x, o->m * o->k),
                            .x_levels = NO_VALUES,
                            .x_scales = NO_VALUES,
                            .x_block_sums = NO_VALUES,
                            .weights = NO_VALUES,
                            .levels = range_of_levels(o),
                            .scales = range_of(o->merged.scales, o->group_count),
                            .bias = range_of(o->bias, o->bias ? o->n : 0)},
                  .row = room,
                  .row_parts = room + o->k,
                  .channel_x = room + 2 * o->k,
                  .channel_w = room + 3 * o->k,
                  .channel_parts = room + 4 * o->k,
                  .x_units = room + AUDIT_ROWS * o->k};
    find_x_units(&s);
    float shared_unit = shared_unit_of_columns(&s);
    for (int64_t n = 0; n < o->n; n++) {
        survey_column(&s, n, shared_unit);
    }
    s.most_weights = s.found.term_count;
    survey_rows(&s);
    if (x_is_quantized(&o->facts)) {
        survey_x_blocks(&s);
    }
    case_survey *found = &s.found;
    found->greatest_unit = (double)s.greatest_x_unit * s.greatest_w_unit;
    found->greatest_part = found->weights.greatest;
    if (o->traits.has_offsets) {
        double products = (double)found->scales.greatest * found->levels.greatest;
        double minima = range_of(o->merged.mins, o->group_count).greatest;
        found->greatest_part = fmax(found->greatest_part, fmax(products, minima));
    }
    return s.found;
}
