/* What wrong weights, or wrong values of x, have in common when no hypothesis fits them. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/wrong_part.h"

enum {
    MIN_READINGS = 20
};

typedef bool trait_test(const evidence *e, const evidence *first);

static bool is_nan(const evidence *e, const evidence *first) {
    (void)first;
    return isnan(e->at->actual);
}

static bool is_same_value(const evidence *e, const evidence *first) {
    return e->at->actual == first->at->actual;
}

static bool has_same_ratio(const evidence *e, const evidence *first) {
    return (double)e->at->actual * first->at->expected ==
           (double)first->at->actual * e->at->expected;
}

static bool is_power_of_two_off(const evidence *e, const evidence *first) {
    (void)first;
    int exponent = 0;
    return fabs(frexp((double)e->at->actual / e->at->expected, &exponent)) == 0.5;
}

static bool is_another_code(const evidence *e, const evidence *first) {
    (void)first;
    const call_model *s = &e->from->model;
    term t = reading_term(e->from, e->at);
    int32_t lowest = model_has(s, HAS_SIGNED_CODES) ? -model_middle(s) : 0;
    for (t.code = lowest; t.code <= lowest + s->top; t.code++) {
        if (reading_value(e->from, &sound_candidate, e->at, &t) == e->at->actual) {
            return true;
        }
    }
    return false;
}

static bool is_nearer_zero(const evidence *e, const evidence *first) {
    (void)first;
    return fabsf(e->at->actual) < fabsf(e->at->expected);
}

/* The first that every wrong reading has is stated. */
static const struct {
    const char *text;
    trait_test *holds;
} traits[] = {
    {"is a NaN", is_nan},
    {"has the same value", is_same_value},
    {"is the right one times the same factor", has_same_ratio},
    {"is the right one times a power of two, or its negative", is_power_of_two_off},
    {"is what another code would give, with the right scale and zero point", is_another_code},
    {"is too near to 0", is_nearer_zero},
};

static bool all_have(const evidence_list *wrong, trait_test *holds) {
    for (size_t i = 0; i < wrong->count; i++) {
        if (!holds(&wrong->items[i], &wrong->items[0])) {
            return false;
        }
    }
    return true;
}

void report_common_traits(const wrong_part *part) {
    if (part->wrong.count < MIN_READINGS) {
        return;
    }
    bool of_x = part->side == SIDE_X;
    message text = {0};
    append_message(&text, "The wrong %s that were read one by one lie in ",
                   of_x ? "values of x" : "weights");
    wrong_part_describe(part, &text);
    for (size_t i = 0; i < LENGTH(traits); i++) {
        if (all_have(&part->wrong, traits[i].holds)) {
            append_message(&text, ". Each %s", traits[i].text);
            break;
        }
    }
    add_pattern(part->run, of_x ? "x-in-common" : "weights-in-common", "%s.", text.text);
}
