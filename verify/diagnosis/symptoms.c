/* What the wrong values are like, and what they depend on besides the inputs. */
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/steps.h"
#include "verify/diagnosis/view.h"

#include <inttypes.h>

enum {
    RUNS = 3,
    /* A likeness that so many values share is no accident. */
    MIN_VALUES = 20
};

typedef struct wrong_value {
    double expected, actual;
    double step;        /* between neighbouring values of the output's type */
    double first_ratio; /* of the first wrong value */
} wrong_value;

static bool is_nan(const wrong_value *v) {
    return isnan(v->actual);
}

static bool is_infinite(const wrong_value *v) {
    return isinf(v->actual);
}

static bool lacks_nan(const wrong_value *v) {
    return isnan(v->expected);
}

static bool is_other_zero(const wrong_value *v) {
    return v->actual == 0 && v->expected == 0;
}

static bool is_zero(const wrong_value *v) {
    return v->actual == 0;
}

static bool is_one_step_off(const wrong_value *v) {
    return fabs(v->actual - v->expected) <= v->step;
}

static bool is_one_step_short(const wrong_value *v) {
    return is_one_step_off(v) && fabs(v->actual) < fabs(v->expected);
}

static bool is_in_proportion(const wrong_value *v) {
    return isfinite(v->first_ratio) && v->actual == v->expected * v->first_ratio;
}

/* The first that every wrong value has is stated. */
static const struct {
    const char *id, *text;
    bool (*holds)(const wrong_value *v);
} likenesses[] = {
    {"nan", "Every wrong value is a NaN", is_nan},
    {"infinite", "Every wrong value is infinite", is_infinite},
    {"nan-lost", "Every wrong value is a number where a NaN is due", lacks_nan},
    {"zero-sign", "Every wrong value is a zero of the other sign", is_other_zero},
    {"zero", "Every wrong value is 0", is_zero},
    {"one-step-short", "Every wrong value is one step of its type nearer to 0", is_one_step_short},
    {"one-step-off", "Every wrong value is off by one step of its type", is_one_step_off},
    {"proportional", "Every wrong value is the right one times the same factor", is_in_proportion},
};

typedef struct likeness_tally {
    uint32_t broken; /* QC_BIT of each likeness that some value lacks */
    int64_t count;
    double first_ratio;
} likeness_tally;

static double step_at(qc_dtype dtype, double value) {
    if (!is_float_dtype(dtype) || !isfinite(value)) {
        return 1;
    }
    int exponent = ilogb(fmax(fabs(value), ldexp(1, min_exponent(dtype))));
    return ldexp(1, exponent + 1 - significand_bits(dtype));
}

static void count_values(const comparison *c, likeness_tally *all) {
    int64_t columns = c->actual.columns;
    for (int64_t i = 0;
         all->broken != QC_BIT(LENGTH(likenesses)) - 1 && comparison_next_wrong(c, &i); i++) {
        wrong_value v = {view_value(&c->expected, i / columns, i % columns),
                         view_value(&c->actual, i / columns, i % columns)};
        all->first_ratio = all->count++ ? all->first_ratio : v.actual / v.expected;
        v.step = step_at(c->actual.tensor.dtype, v.expected);
        v.first_ratio = all->first_ratio;
        for (size_t j = 0; j < LENGTH(likenesses); j++) {
            all->broken |= likenesses[j].holds(&v) ? 0 : QC_BIT(j);
        }
    }
}

static void find_likeness(diagnosis_run *run, const check_case *c) {
    likeness_tally all = {0};
    int runs = case_is_large(c) ? 1 : RUNS;
    for (int turn = 0; turn < runs || (turn < 4 * RUNS && all.count < MIN_VALUES); turn++) {
        check_case other = reseeded(*c, turn);
        attempt a;
        comparison wrong;
        if (diagnosis_run_attempt(run, &other, &a) == ANSWER_FAILS &&
            compare_first_wrong(&a, &wrong)) {
            count_values(&wrong, &all);
        }
        attempt_free(&a);
    }
    for (size_t i = 0; i < LENGTH(likenesses) && all.count >= MIN_VALUES; i++) {
        if (!(all.broken & QC_BIT(i))) {
            message factor = {0};
            if (likenesses[i].holds == is_in_proportion) {
                append_message(&factor, ", %.8g", all.first_ratio);
            }
            add_pattern(run, likenesses[i].id, "%s%s.", likenesses[i].text, factor.text);
            return;
        }
    }
}

/* Whether every wrong element's bytes are all `fill`. */
static bool wrong_elements_hold(const attempt *a, uint8_t fill) {
    const judgement *j = &a->judgement;
    const qc_tensor *output = &a->outcome.outputs[j->output];
    size_t width = qc_dtype_bytes(output->dtype);
    for (size_t i = 0; j->mask && i < (size_t)j->total * width; i++) {
        if (j->mask[i / width] && ((const uint8_t *)output->data)[i] != fill) {
            return false;
        }
    }
    return j->mask != NULL;
}

static void find_unwritten(diagnosis_run *run, attempt *a) {
    trial other = case_trial(run->target, &a->c, &a->problem);
    other.output_fill = FINITE_FILL;
    run->unwritten = wrong_elements_hold(a, POISON_BYTE) &&
                     diagnosis_run_rerun(run, a, &other) == ANSWER_FAILS &&
                     wrong_elements_hold(a, FINITE_FILL);
    if (run->unwritten) {
        add_pattern(run, "unwritten",
                    "The wrong elements are never written: they keep whatever the output held.");
    }
}

static void find_dirty_memory(diagnosis_run *run, attempt *a) {
    const trial usual = case_trial(run->target, &a->c, &a->problem);
    struct {
        trial t;
        const char *id, *text;
    } cleaned[] = {
        {usual, "reads-output", "the output holds zeros beforehand: the kernel reads it"},
        {usual, "reads-workspace",
         "the workspace holds zeros: the kernel reads what it has not written"},
        {usual, "reads-padding",
         "zeros, not NaN, lie around the tensors and between their rows: the kernel reads there"},
    };
    cleaned[0].t.output_fill = cleaned[1].t.workspace_fill = cleaned[2].t.margin_fill = 0;
    trial all_clean = usual;
    all_clean.output_fill = all_clean.workspace_fill = all_clean.margin_fill = 0;
    if (diagnosis_run_rerun(run, a, &all_clean) != ANSWER_PASSES) {
        return;
    }
    for (size_t i = 0; i < LENGTH(cleaned); i++) {
        if (diagnosis_run_rerun(run, a, &cleaned[i].t) == ANSWER_PASSES &&
            diagnosis_run_rerun(run, a, &usual) == ANSWER_FAILS &&
            diagnosis_run_rerun(run, a, &cleaned[i].t) == ANSWER_PASSES) {
            add_pattern(run, cleaned[i].id, "It passes if %s.", cleaned[i].text);
        }
    }
}

static void find_spare_bits(diagnosis_run *run, const attempt *a) {
    comparison codes;
    comparison words;
    if (compare_first_wrong(a, &words) && compare_output(a, words.output, &codes) &&
        codes.actual.packed.bits && !words.actual.packed.bits) {
        add_pattern(run, "spare-bits", "Every code is right, but the spare bits are not 0.");
    }
}

void find_symptoms(diagnosis_run *run, const check_case *c) {
    attempt a;
    if (diagnosis_run_attempt(run, c, &a) == ANSWER_FAILS && !run->erratic) {
        find_spare_bits(run, &a);
        find_unwritten(run, &a);
        if (!run->unwritten) {
            find_dirty_memory(run, &a);
        }
    }
    attempt_free(&a);
    if (!run->unwritten) {
        find_likeness(run, c);
    }
}
