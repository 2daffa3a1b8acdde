/* What wrong weights, or wrong values of x, have in common when no hypothesis fits them. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/stored_values.h"
#include "verify/diagnosis/wrong_part.h"

enum {
    MIN_READINGS = 20,
    MAX_LISTED = 8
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

static bool has_other_high_bits(const evidence *e, const evidence *first) {
    (void)first;
    const call_model *s = &e->from->model;
    term t = reading_term(e->from, e->at);
    int32_t step = 1 << s->low_bits;
    for (t.code %= step; model_has(s, HAS_SPLIT_CODES) && t.code <= s->top; t.code += step) {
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
    {"is what its code would give with other high bits", has_other_high_bits},
    {"is the right one times a power of two, or its negative", is_power_of_two_off},
    {"is what another code would give, with all else right", is_another_code},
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

/* Lists the codes, or the stored scales, of the wrong weights, if most have no wrong weight. */
static void describe_bits(const wrong_part *part, plane_role role, message *text) {
    bool is_wrong[1 << BYTE_BITS] = {0};
    bool is_read[1 << BYTE_BITS] = {0};
    const evidence_list *lists[] = {&part->wrong, &part->right};
    for (size_t i = 0; i < LENGTH(lists); i++) {
        for (const evidence *e = lists[i]->items; e < lists[i]->items + lists[i]->count; e++) {
            const call_model *s = &e->from->model;
            term t = reading_term(e->from, e->at);
            uint32_t bits =
                role == ROLE_CODE ? (uint32_t)(t.code & s->top) : stored_value_of(s, role, &t).bits;
            is_read[bits] = true;
            is_wrong[bits] |= lists[i] == &part->wrong;
        }
    }
    message list = {0};
    int wrong = 0;
    int read = 0;
    for (size_t bits = 0; bits < LENGTH(is_wrong); bits++) {
        read += is_read[bits];
        if (is_wrong[bits] && wrong++ < MAX_LISTED) {
            append_message(&list, "%s0x%02zx", wrong > 1 ? ", " : "", bits);
        }
    }
    if (wrong <= MAX_LISTED && 2 * wrong <= read &&
        part->wrong.count >= MIN_READINGS * (size_t)wrong) {
        append_message(text, ". Their %s are all among %s",
                       role == ROLE_CODE ? "codes" : "stored scales", list.text);
    }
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
    if (!of_x && model_has(&part->readouts[0]->model, HAS_PLANES)) {
        describe_bits(part, ROLE_CODE, &text);
        describe_bits(part, ROLE_SCALE, &text);
    }
    for (size_t i = 0; i < LENGTH(traits); i++) {
        if (all_have(&part->wrong, traits[i].holds)) {
            append_message(&text, ". Each %s", traits[i].text);
            break;
        }
    }
    add_pattern(part->run, of_x ? "x-in-common" : "weights-in-common", "%s.", text.text);
}
