/* What the weights that a product really uses have in common, where they are wrong. */
#include "base/sizes.h"
#include "base/status.h"
#include "verify/diagnosis/axis.h"
#include "verify/diagnosis/readout.h"
#include "verify/diagnosis/steps.h"

#include <inttypes.h>

enum {
    RUNS = 2,
    MIN_WEIGHTS = 20,
    MAX_CODES = 256
};

static const axis_words input_words = {"Read out one by one, weights are wrong only at",
                                       "inputs",
                                       "",
                                       "input-tail",
                                       "last-inputs",
                                       "first-inputs",
                                       "input-range",
                                       "input-period"};

typedef struct weight_tally {
    axis_tally inputs;
    int64_t read, wrong;
    int32_t code, field; /* of the first wrong weight */
    bool codes_differ;
    int64_t code_counts[MAX_CODES]; /* of all the weights */
    message example;
} weight_tally;

static void add_readout(const readout *r, int turn, weight_tally *tally) {
    const call_model *s = &r->model;
    for (const reading *at = r->readings; at < r->readings + r->count; at++) {
        int32_t code = s->packed_codes.bits ? model_code(s, at->n, at->k) : 0;
        tally->read++;
        tally->code_counts[code & s->top]++;
        if (!reading_is_wrong(at)) {
            continue;
        }
        if (tally->wrong++ == 0) {
            append_message(&tally->example, "W[%d, %d] is %.9g, not %.9g", at->n, at->k,
                           at->actual / r->lone_x, at->expected / r->lone_x);
            tally->code = code;
            tally->field = code & s->top;
        }
        tally->codes_differ |= code != tally->code;
        axis_mark(&tally->inputs, at->k, turn);
    }
}

static void report_tally(diagnosis_run *run, const weight_tally *tally) {
    if (tally->wrong == 0) {
        add_pattern(run, "weights-right",
                    "Read out one by one, all the weights are right: the fault is in x, the sum "
                    "or what follows it.");
        return;
    }
    add_pattern(run, "weights-wrong",
                "Read out one by one, %" PRId64 " of %" PRId64 " weights are wrong: %s.",
                tally->wrong, tally->read, tally->example.text);
    axis_report(run, &tally->inputs, DIMENSION_K, &input_words);
    bool code_is_rare = tally->code_counts[tally->field] * 4 < tally->read;
    if (!tally->codes_differ && tally->wrong >= MIN_WEIGHTS && code_is_rare) {
        add_pattern(run, "one-code", "Every wrong weight has the code %d.", tally->code);
    }
}

void find_weight_patterns(diagnosis_run *run, const check_case *large) {
    check_case c = *large;
    c.scenario = SCENARIO_PLAIN;
    c.probe = probe_named(run, "sparse-x");
    if (run->erratic || run->unwritten || run->by_row || c.probe < 0 || c.m == 0 || c.n == 0 ||
        readout_input_count(&c) < c.k || c.strided || c.view != VIEW_NONE ||
        large->scenario >= SCENARIO_NEW_WEIGHTS) {
        return;
    }
    /* Weights that go wrong only on some data have to be read from that. */
    c.probe = diagnosis_run_ask(run, &c) == ANSWER_FAILS ? c.probe : large->probe;
    weight_tally tally = {0};
    bool read = axis_open(run, &tally.inputs, c.k);
    for (int turn = 1; read && turn <= (tally.wrong ? RUNS : 1); turn++) {
        check_case other = reseeded(c, turn - 1);
        readout *r = readout_of_weights(run, &other, false);
        read = r && !r->has_nan;
        if (read) {
            add_readout(r, turn, &tally);
        }
        readout_free(r);
    }
    if (read) {
        report_tally(run, &tally);
    }
    axis_free(&tally.inputs);
}
