/* A running sum that is narrower than declared, or that goes on for longer. No model of it is
 * needed, since the accumulator probe measures both. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/steps.h"
#include "verify/leeway.h"

enum {
    SEEDS = 2,
    /* Enough rows and columns for every gap between the probe's terms, and a K for every span. */
    MEASURING_ROWS = 40,
    MEASURING_COLUMNS = 16,
    MEASURING_K = 4096,
    /* A sum of no more bits may be an f16 or a bf16, which a hypothesis describes more closely. */
    WIDEST_16_BIT_SUM = 11
};

/* Sums of one term, or of a few small ones, are exact in any accumulator. */
static bool passes_short_sums(diagnosis_run *run, check_case c) {
    static const char *const probes[] = {"sparse-x", "codes"};
    for (size_t i = 0; i < LENGTH(probes); i++) {
        c.probe = probe_named(run, probes[i]);
        if (diagnosis_run_ask_often(run, &c, SEEDS) != ANSWER_PASSES) {
            return false;
        }
    }
    return true;
}

static bool measure(diagnosis_run *run, const check_case *c, observation *seen) {
    attempt a;
    bool fails = diagnosis_run_attempt(run, c, &a) == ANSWER_FAILS;
    *seen = a.judgement.seen;
    attempt_free(&a);
    return fails;
}

/* The probe has terms that cancel, so it wants one scale for all of K. */
static bool find_failing_case(diagnosis_run *run, const check_case *large, check_case *c,
                              observation *seen) {
    check_case own = *large;
    own.probe = probe_named(run, "accumulator");
    if (own.probe < 0) {
        return false;
    }
    run->target->suite->fit(run->target, &own);
    *c = own;
    case_resize_up(run, c, DIMENSION_N, MEASURING_COLUMNS);
    case_resize_up(run, c, DIMENSION_M, max_i64(own.m, MEASURING_ROWS));
    case_resize_up(run, c, DIMENSION_K, max_i64(own.k, MEASURING_K));
    if (measure(run, c, seen)) {
        return true;
    }
    *c = own;
    return measure(run, c, seen);
}

bool find_narrow_running_sum(diagnosis_run *run, const check_case *large, bool even_in_16_bits) {
    check_case c;
    observation seen;
    if (!find_failing_case(run, large, &c, &seen) || seen.widest_kept_gap == 0 ||
        seen.least_lost_gap <= seen.widest_kept_gap ||
        (seen.least_lost_gap <= WIDEST_16_BIT_SUM && !even_in_16_bits) ||
        !passes_short_sums(run, c)) {
        return false;
    }
    message *cause = &run->diagnosis->cause;
    set_message(
        cause, "narrow-accumulator",
        "The running sum keeps %d bits: it loses a 1 beside 2^%d, and keeps it beside 2^%d.",
        seen.least_lost_gap, seen.least_lost_gap, seen.widest_kept_gap);
    if (seen.nearest_kept > seen.farthest_lost) {
        append_message(cause, " It goes to f32 within %d terms.", seen.nearest_kept);
    } else if (seen.farthest_lost > 0) {
        append_message(cause, " It has not gone to f32 after %d terms.", seen.farthest_lost);
    }
    append_message(cause, " The contract's sum_bits and sum_span promise more.");
    return true;
}
