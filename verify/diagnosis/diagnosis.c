#include "base/tensor.h"
#include "verify/diagnosis/experts.h"
#include "verify/diagnosis/steps.h"
#include "verify/diagnosis/view.h"

enum {
    RETRIES = 3
};

/* A cache keyed on addresses goes stale in any case whose memory an earlier one had. Only the
 * scenario with new weights makes that happen every time. */
static bool needs_other_weights(diagnosis_run *run, check_case *c) {
    check_case fresh = *c;
    check_case stale = *c;
    fresh.scenario = SCENARIO_PLAIN;
    stale.scenario = SCENARIO_NEW_WEIGHTS;
    bool plausible = run->failure->verdict == VERDICT_WRONG &&
                     run->given_seconds < run->budget / 64 &&
                     (c->scenario == SCENARIO_PLAIN || c->scenario == SCENARIO_NEW_WEIGHTS);
    run->remembers = true;
    run->remembers = plausible && diagnosis_run_ask_often(run, &fresh, RETRIES) == ANSWER_PASSES &&
                     diagnosis_run_ask_often(run, &stale, RETRIES) == ANSWER_FAILS;
    *c = run->remembers ? stale : *c;
    return run->remembers;
}

/* A race strikes at any call. A kernel that changes its path after some calls gives the same wrong
 * bits at the same call of every run, and the outcome's message names that call. */
static bool changes_at_same_call(diagnosis_run *run, const attempt *first) {
    bool same = first->outcome.verdict == VERDICT_UNREPEATABLE;
    for (int retry = 0; same && retry < RETRIES; retry++) {
        attempt again;
        same = diagnosis_run_attempt(run, &first->c, &again) == ANSWER_FAILS &&
               strcmp(again.outcome.message.message, first->outcome.message.message) == 0 &&
               outcomes_match(&first->outcome, &again.outcome);
        attempt_free(&again);
    }
    return same;
}

/* Whether the failure comes back. One that does not at once is given many calls to. */
static answer reproduce(diagnosis_run *run, attempt *a) {
    check_case c = run->failure->c;
    if (needs_other_weights(run, &c)) {
        return diagnosis_run_attempt(run, &c, a);
    }
    answer result = diagnosis_run_attempt(run, &c, a);
    for (int retry = 0; retry < RETRIES && result == ANSWER_PASSES; retry++) {
        run->erratic = true;
        c.scenario = c.scenario <= SCENARIO_SOAK ? SCENARIO_SOAK : c.scenario;
        attempt_free(a);
        result = diagnosis_run_attempt(run, &c, a);
    }
    run->erratic |= a->outcome.verdict == VERDICT_UNREPEATABLE;
    if (result == ANSWER_FAILS && changes_at_same_call(run, a)) {
        run->warm_up_calls = scenario_calls(c.scenario);
    }
    if (result == ANSWER_FAILS && !run->erratic && a->outcome.verdict == VERDICT_WRONG &&
        a->outcome.seconds < run->budget / 16) {
        attempt again;
        answer second = diagnosis_run_attempt(run, &c, &again);
        run->erratic = second == ANSWER_PASSES ||
                       (second == ANSWER_FAILS && !run->target->contract.nondeterministic &&
                        !outcomes_match(&a->outcome, &again.outcome));
        attempt_free(&again);
    }
    return result;
}

static uint64_t bits_of(const view *v, double value) {
    if (view_is_decoded(v)) {
        return encode_field(&v->packed.field, value);
    }
    if (v->packed.bits || !is_float_dtype(v->tensor.dtype)) {
        return (uint32_t)(int64_t)value &
               (qc_dtype_bytes(v->tensor.dtype) == 1 ? 0xff : UINT32_MAX);
    }
    float rounded = round_double(v->tensor.dtype, value);
    if (v->tensor.dtype == QC_F32) {
        return f32_bits(rounded);
    }
    return v->tensor.dtype == QC_F16 ? f32_to_f16(rounded) : f32_to_bf16(rounded);
}

static value_sample sample_at(const comparison *c, int64_t row, int64_t column) {
    const view *v = &c->actual;
    value_sample s = {row, column, view_value(&c->expected, row, column),
                      view_value(v, row, column), comparison_bound(c, row, column)};
    s.expected_bits = !v->packed.bits && is_float8_dtype(v->tensor.dtype)
                          ? tensor_element_bits(&c->expected.tensor, view_element(v, row, column))
                          : bits_of(v, s.expected);
    s.actual_bits = v->packed.bits ? (uint64_t)packed_read(&v->packed, view_place(v, row, column))
                                   : tensor_element_bits(&v->tensor, view_element(v, row, column));
    s.hex_digits =
        v->packed.bits ? (v->packed.bits + 3) / 4 : 2 * (int32_t)qc_dtype_bytes(v->tensor.dtype);
    return s;
}

static const char *unit_of(const view *v) {
    if (view_is_decoded(v)) {
        return v->packed.role == ROLE_MIN ? "minima" : "scales";
    }
    return v->packed.bits ? "codes" : "elements";
}

static void record_smallest(const attempt *a, diagnosis *d) {
    comparison c;
    d->recurred = true;
    d->smallest = a->c;
    d->verdict = a->outcome.verdict;
    d->message = a->outcome.message;
    if (!compare_first_wrong(a, &c)) {
        return;
    }
    d->output = c.name;
    d->unit = unit_of(&c.actual);
    d->total = c.actual.rows * c.actual.columns;
    for (int64_t i = 0; comparison_next_wrong(&c, &i); i++) {
        if (d->wrong++ < DIAGNOSIS_SAMPLES) {
            d->samples[d->sample_count++] =
                sample_at(&c, i / c.actual.columns, i % c.actual.columns);
        }
    }
}

/* Each step may use what the earlier ones leave of its share of the time. */
static void explain(diagnosis_run *run) {
    diagnosis *d = run->diagnosis;
    const check_case *smallest = &d->smallest;
    /* Which values a kernel declines says nothing of sizes, and no declaration excuses it. */
    if (d->verdict == VERDICT_DECLINED_DATA) {
        return;
    }
    diagnosis_run_allow(run, 0.5);
    if (find_whether_x_is_quantized(run, smallest)) {
        return;
    }
    check_case large = enlarge(run, smallest);
    if (d->output) {
        find_symptoms(run, &large);
    }
    diagnosis_run_allow(run, 0.7);
    find_conditions(run, smallest, &large);
    diagnosis_run_allow(run, 0.9);
    bool crashed_at_a_guard =
        !d->output && d->verdict == VERDICT_CRASH && smallest->placement != PLACEMENT_MARGINS;
    if (smallest->experts && d->verdict == VERDICT_WRONG) {
        find_places(run, &large);
        find_cause_among_experts(run, smallest, &large);
    } else if (smallest->experts || crashed_at_a_guard) {
        find_cause_of_nan(run, smallest);
    } else if (d->output) {
        find_places(run, &large);
        find_cause(run, smallest, &large);
        find_weight_patterns(run, &large);
        find_read_back_pattern(run, &large);
    } else if (d->verdict == VERDICT_WRONG) {
        add_pattern(run, "rms-only",
                    "Every element is within its bound, but together they are further off than "
                    "the contract's roundings can explain: many values lose a little precision.");
        set_message(&d->cause, "none", "No known mistake shows in single terms.");
        find_cause_in_part(run, &large);
    } else if (!run->erratic && !find_ignored_strides(run, &large)) {
        find_stale_x(run, &large);
    }
    diagnosis_run_allow(run, 1);
    find_declaration(run, smallest);
}

qc_status diagnose(const failure *f, diagnosis *d, qc_error *error) {
    *d = (diagnosis){.smallest = f->c, .verdict = f->verdict};
    diagnosis_run run;
    attempt smallest;
    diagnosis_run_open(&run, f, d, error);
    answer result = reproduce(&run, &smallest);
    if (result == ANSWER_PASSES) {
        add_pattern(&run, "did-not-recur",
                    "The case passed when it was run again: the failure depends on timing, or on "
                    "the calls before it.");
    } else if (run.erratic) {
        add_pattern(&run, "differs-between-calls", "Equal calls give different results.");
    }
    if (result == ANSWER_FAILS) {
        diagnosis_run_allow(&run, 0.4);
        if (f->budget_seconds > 0) {
            shrink(&run, &smallest);
        }
        record_smallest(&smallest, d);
        describe_routing(&run, &smallest);
    }
    attempt_free(&smallest);
    if (result == ANSWER_FAILS) {
        explain(&run);
    } else {
        find_huge(&run);
    }
    diagnosis_run_close(&run);
    return run.status;
}
