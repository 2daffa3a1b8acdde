/* Mistakes that follow no known rule, but leave one number wrong for many weights: the level of a
 * code, the value of a stored scale, or the scale of a group. Each reading confines that number to
 * an interval, and the fit holds if the intervals of all its readings meet. */
#include "base/half.h"
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/quantized_x.h"
#include "verify/diagnosis/stored_values.h"
#include "verify/diagnosis/wrong_part.h"

#include <float.h>
#include <stdlib.h>

enum {
    BYTE_VALUES = 1 << BYTE_BITS,
    /* A number is chosen freely, so it takes several wrong readings to confirm it. */
    MIN_READINGS_FOR_EACH_NUMBER = 4,
    MIN_READINGS = 8,
    MAX_EXAMPLES = 4,
    FEW_BITS = 7
};

/* A kernel's steps in f32 may round where the model's do not. */
static const double F32_SLACK = 0x1p-22;

/* What has a number of its own. */
typedef enum number_owner {
    OWNER_LAYER,
    OWNER_CODE,
    OWNER_STORED_BITS,
    OWNER_GROUP,
    OWNER_BLOCK_OF_X
} number_owner;

/* The number is the role's value, or with ROLE_CODE the level, or with ROLE_COUNT a factor on the
 * whole term. */
typedef struct value_search {
    const wrong_part *part;
    number_owner owner;
    plane_role role;
    /* NULL, or the readouts of x. A weight is read through the kernel's quantizer, with nothing
     * else in its row, so what seems true of it has to hold under full rows too. */
    const wrong_part *witness;
} value_search;

typedef struct number {
    size_t readings, wrong_readings;
    bool is_nan;
    double low, high;
    double right;
    reading example; /* a wrong one */
} number;

static double term_with(const value_search *search, const call_model *s, term t, double value) {
    if (search->owner == OWNER_BLOCK_OF_X && search->role == ROLE_ZERO) {
        x_parts x = x_parts_at(s, t.m, t.k);
        t.x = (x.level - value) * x.scale;
    } else if (search->role == ROLE_CODE) {
        t.level = value;
        t.has_level = true;
    } else if (search->role != ROLE_COUNT) {
        *term_value(&t, search->role) = value;
    }
    double weight = (term_level(s, &t) - t.zero) * t.scale * t.super_scale - t.min * t.super_min;
    return t.x * (search->role == ROLE_COUNT ? weight * value : weight);
}

static double right_number(const value_search *search, const call_model *s, term *t) {
    if (search->role == ROLE_COUNT) {
        return 1;
    }
    if (search->owner == OWNER_BLOCK_OF_X) {
        return x_parts_at(s, t->m, t->k).zero;
    }
    return search->role == ROLE_CODE ? term_level(s, t) : *term_value(t, search->role);
}

typedef struct interval {
    double low, high;
} interval;

/* The terms that give this reading. */
static interval terms_behind(const readout *r, const reading *at, const term *t) {
    double bias = epilogue_at(&r->model, r->dtype, at->m, at->n).bias;
    double value = at->actual;
    double largest = largest_float(r->dtype);
    if (isinf(value)) {
        return value > 0 ? (interval){largest, value} : (interval){value, -largest};
    }
    int exponent = ilogb(fmax(fabs(value), ldexp(1, min_exponent(r->dtype))));
    double error = ldexp(1, exponent - significand_bits(r->dtype));
    if (bias != 0) {
        error += ldexp(fabs(value - bias), -significand_bits(r->dtype));
    }
    error += F32_SLACK * (fabs(value) + fabs(t->x * t->min * t->super_min));
    return (interval){value - bias - error, value - bias + error};
}

/* False if the reading contradicts the earlier ones. */
static bool confine(const value_search *search, const readout *r, const reading *at, term *t,
                    number *x) {
    double base = term_with(search, &r->model, *t, 0);
    double slope = term_with(search, &r->model, *t, 1) - base;
    bool is_wrong = reading_is_wrong(at);
    /* In a sum, a NaN may come from any other term. */
    if (is_wrong && isnan(at->actual) && model_has(&r->model, SUMS)) {
        return false;
    }
    if (!isfinite(slope) || (slope == 0 && !isnan(at->actual))) {
        return !is_wrong;
    }
    if (x->readings++ == 0) {
        *x = (number){1,         0,        isnan(at->actual),
                      -INFINITY, INFINITY, right_number(search, &r->model, t)};
    }
    x->example = is_wrong && x->wrong_readings++ == 0 ? *at : x->example;
    if (x->is_nan || isnan(at->actual)) {
        return x->is_nan && isnan(at->actual);
    }
    interval terms = terms_behind(r, at, t);
    double from = (terms.low - base) / slope;
    double to = (terms.high - base) / slope;
    x->low = fmax(x->low, fmin(from, to));
    x->high = fmin(x->high, fmax(from, to));
    return x->low <= x->high;
}

static int64_t owner_of(const value_search *search, const call_model *s, const term *t) {
    switch (search->owner) {
    case OWNER_CODE:
        return t->code & s->top;
    case OWNER_STORED_BITS:
        return stored_value_of(s, search->role, t).bits;
    case OWNER_GROUP:
        return model_has(s, HAS_FLAT_GROUPS) ? t->group : t->n * s->groups + t->group;
    case OWNER_BLOCK_OF_X:
        return block_index(&s->recipe, t->m, t->k);
    default:
        return 0;
    }
}

static bool confine_all(const value_search *search, const readout *r, number *numbers) {
    for (const reading *at = r->readings; at < r->readings + r->count; at++) {
        term t = reading_term(r, at);
        if (!confine(search, r, at, &t, &numbers[owner_of(search, &r->model, &t)])) {
            return false;
        }
    }
    return true;
}

static double first_multiple(const number *x, double base) {
    double step = pow(base, floor(log(fmax(fabs(x->low), fabs(x->high))) / log(base)) + 1);
    for (int digit = 0; digit < DBL_MANT_DIG; digit++, step /= base) {
        if (ceil(x->low / step) * step <= x->high) {
            return ceil(x->low / step) * step;
        }
    }
    return x->low;
}

/* A number of the interval with a few bits if it has one, and otherwise with the fewest digits. */
static double plainest(const number *x) {
    const int decimal = 10;
    if (x->is_nan || (x->low <= 0 && x->high >= 0)) {
        return x->is_nan ? NAN : 0;
    }
    if (isinf(x->low) || isinf(x->high)) {
        return isinf(x->low) ? x->low : x->high;
    }
    double binary = first_multiple(x, 2);
    bool is_short = fmod(ldexp(binary, FEW_BITS - 1 - ilogb(binary)), 1) == 0;
    return is_short ? binary : first_multiple(x, decimal);
}

typedef struct number_tally {
    size_t read, wrong, wrong_readings;
    /* A wrong reading that the right number gives too is one of rounding, which is not fitted. */
    bool only_rounds;
    bool all_lost;
} number_tally;

static void add_to_tally(const number *numbers, int64_t count, number_tally *tally) {
    for (const number *x = numbers; x < numbers + count; x++) {
        tally->read += x->readings > 0;
        if (x->wrong_readings) {
            tally->all_lost = (tally->wrong == 0 || tally->all_lost) && plainest(x) == 0;
            tally->wrong++;
            tally->wrong_readings += x->wrong_readings;
            tally->only_rounds |= !x->is_nan && x->low <= x->right && x->right <= x->high;
        }
    }
}

/* If everything reads as 0, nothing shows whose fault that is. */
static bool is_founded(const number_tally *tally) {
    return !tally->only_rounds && tally->wrong_readings >= MIN_READINGS &&
           tally->wrong_readings >= MIN_READINGS_FOR_EACH_NUMBER * tally->wrong &&
           !(tally->all_lost && tally->wrong == tally->read);
}

/* For an owner that means the same in every readout. */
static bool fit_across_readouts(const value_search *search, number numbers[BYTE_VALUES],
                                number_tally *tally) {
    memset(numbers, 0, BYTE_VALUES * sizeof *numbers);
    for (size_t i = 0; i < search->part->readout_count; i++) {
        if (!confine_all(search, search->part->readouts[i], numbers)) {
            return false;
        }
    }
    const wrong_part *witness = search->witness;
    for (size_t i = 0; witness && i < witness->readout_count; i++) {
        if (!confine_all(search, witness->readouts[i], numbers)) {
            return false;
        }
    }
    *tally = (number_tally){0};
    add_to_tally(numbers, BYTE_VALUES, tally);
    bool may_be_of_x = witness && witness->read_count == 0 && 2 * tally->wrong > tally->read;
    return is_founded(tally) && !may_be_of_x;
}

static void list_examples(const number numbers[BYTE_VALUES], bool in_hex, message *text) {
    int listed = 0;
    for (int i = 0; i < BYTE_VALUES && listed < MAX_EXAMPLES; i++) {
        if (numbers[i].wrong_readings) {
            append_message(text, "%s", listed++ ? "; " : ": ");
            append_message(text, in_hex ? "0x%02x" : "%d", i);
            append_message(text, " is read as %.7g, not %.7g", plainest(&numbers[i]),
                           numbers[i].right);
        }
    }
    append_message(text, ".");
}

static bool fit_stored_bits(const wrong_part *part, const wrong_part *witness, plane_role role,
                            message *cause) {
    const call_model *s = &part->readouts[0]->model;
    const layout_field *field = &s->layer.layout.fields[role];
    number numbers[BYTE_VALUES];
    number_tally tally;
    if (!model_stores(s, role) || field->bits > BYTE_BITS ||
        !fit_across_readouts(&(value_search){part, OWNER_STORED_BITS, role, witness}, numbers,
                             &tally)) {
        return false;
    }
    set_message(cause, role == ROLE_SCALE ? "scale-value" : "min-value",
                "A stored %s is misread for %zu of the %zu patterns of bits that were tried",
                role_name(s, role), tally.wrong, tally.read);
    list_examples(numbers, true, cause);
    return true;
}

static bool has_groupwise_weights(const wrong_part *part) {
    return part->side == SIDE_WEIGHTS && part->wrong.count > 0 &&
           format_is_groupwise(part->readouts[0]->model.format);
}

bool fit_decoded_values(const wrong_part *part, const wrong_part *x, message *cause) {
    number numbers[BYTE_VALUES];
    number_tally tally;
    if (!has_groupwise_weights(part)) {
        return false;
    }
    const call_model *s = &part->readouts[0]->model;
    const wrong_part *witness = model_has(s, QUANTIZES_X) ? x : NULL;
    if (fit_across_readouts(&(value_search){part, OWNER_LAYER, ROLE_COUNT, witness}, numbers,
                            &tally) &&
        isfinite(plainest(numbers))) {
        set_message(cause, "constant-factor", "Every term is the right one times %.7g.",
                    plainest(numbers));
        return true;
    }
    if (fit_across_readouts(&(value_search){part, OWNER_CODE, ROLE_CODE, witness}, numbers,
                            &tally)) {
        set_message(cause, 2 * tally.wrong > tally.read ? "code-table" : "code-value",
                    "The level is wrong for %zu of the %zu codes that were tried", tally.wrong,
                    tally.read);
        list_examples(numbers, s->bits == BYTE_BITS, cause);
        return true;
    }
    return fit_stored_bits(part, witness, ROLE_SCALE, cause) ||
           fit_stored_bits(part, witness, ROLE_MIN, cause);
}

/* For an owner whose numbers differ from one readout to the next. `first` gets a wrong one. */
static bool fit_each_readout(const value_search *search, int64_t count, number_tally *tally,
                             number *first) {
    const wrong_part *part = search->part;
    number *numbers = malloc((size_t)count * sizeof *numbers);
    bool fits = diagnosis_run_allocated(part->run, numbers);
    *tally = (number_tally){0};
    *first = (number){0};
    for (size_t i = 0; fits && i < part->readout_count; i++) {
        memset(numbers, 0, (size_t)count * sizeof *numbers);
        fits = confine_all(search, part->readouts[i], numbers);
        add_to_tally(numbers, count, tally);
        for (int64_t owner = 0; owner < count && !first->wrong_readings; owner++) {
            *first = numbers[owner];
        }
    }
    free(numbers);
    return fits && is_founded(tally);
}

static bool fit_each_group(const wrong_part *part, plane_role role, message *cause) {
    const call_model *s = &part->readouts[0]->model;
    int64_t count = model_has(s, HAS_FLAT_GROUPS) ? s->groups : s->n * s->groups;
    number_tally tally;
    number first;
    if (!fit_each_readout(&(value_search){part, OWNER_GROUP, role}, count, &tally, &first)) {
        return false;
    }
    /* Terms that are lost look like a scale of 0, and are the likelier fault. */
    if (role == ROLE_SCALE && plainest(&first) == 0) {
        return false;
    }
    set_message(cause, role == ROLE_SCALE ? "group-scale" : "group-min",
                "The codes are decoded rightly, but %zu of %zu groups get a wrong %s, by no known "
                "rule: that of W[%d, %d] is %.7g, not %.7g.",
                tally.wrong, tally.read, role_name(s, role), first.example.n, first.example.k,
                plainest(&first), first.right);
    return true;
}

bool fit_group_values(const wrong_part *part, message *cause) {
    return has_groupwise_weights(part) && (fit_each_group(part, ROLE_SCALE, cause) ||
                                           (model_stores(&part->readouts[0]->model, ROLE_MIN) &&
                                            fit_each_group(part, ROLE_MIN, cause)));
}

bool fit_x_scales(const wrong_part *part, message *cause) {
    if (part->wrong.count == 0 || !model_has(&part->readouts[0]->model, HAS_X_SCALES)) {
        return false;
    }
    const call_model *s = &part->readouts[0]->model;
    int64_t count = block_index(&s->recipe, s->m - 1, s->k - 1) + 1;
    number_tally tally;
    number first;
    if (activation_has_zeros(&s->x_facts.scheme) &&
        fit_each_readout(&(value_search){part, OWNER_BLOCK_OF_X, ROLE_ZERO}, count, &tally,
                         &first)) {
        set_message(cause, "x-zero-point",
                    "The codes of x are right, but %zu of %zu blocks get a wrong zero point, by no "
                    "known rule: that of x[%d, %d] is %.7g, not %.7g.",
                    tally.wrong, tally.read, first.example.m, first.example.k, plainest(&first),
                    first.right);
        return true;
    }
    if (!fit_each_readout(&(value_search){part, OWNER_BLOCK_OF_X, ROLE_COUNT}, count, &tally,
                          &first)) {
        return false;
    }
    set_message(cause, "x-scale",
                "The codes of x are right, but %zu of %zu blocks get a wrong scale, by no known "
                "rule: that of x[%d, %d] is %.7g times the right one.",
                tally.wrong, tally.read, first.example.m, first.example.k, plainest(&first));
    return true;
}
