/* A row of x that is 1 at k and 0 elsewhere makes a product give W[:, k] as the kernel has it. */
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/axis.h"
#include "verify/diagnosis/product.h"
#include "verify/diagnosis/steps.h"

#include <inttypes.h>

enum {
    RUNS = 2,
    MAX_CALLS = 600,
    MIN_WEIGHTS = 20
};

static const axis_words input_words = {"Read out one by one, weights are wrong only at",
                                       "inputs",
                                       "",
                                       "input-tail",
                                       "last-inputs",
                                       "first-inputs",
                                       "input-range",
                                       "input-period"};

typedef struct readout {
    axis_tally inputs;
    int64_t read, wrong;
    int32_t code, field; /* of the first wrong weight */
    bool codes_differ;
    bool spoiled;             /* by a NaN, which may come from anywhere in its row */
    int64_t code_counts[256]; /* of all the weights */
    statement example;
} readout;

static void set_all(const qc_tensor *tensor, float value) {
    for (int64_t i = 0; tensor->data && i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, value);
    }
}

/* In W4A4 the activations' code 0 becomes the value 0, and code 1 the value 1. */
static void neutralize(const qc_call *call) {
    const qc_tensor *centroids = qc_input(call, "a_centroids");
    int8_t *table = qc_input(call, "a_table")->data;
    set_all(qc_input(call, "bias"), 0);
    set_all(qc_input(call, "token_norms"), 1);
    for (int code = 0; code < 16; code++) {
        if (table) {
            table[code] = (int8_t)code;
        } else if (centroids->data) {
            tensor_set_float(centroids, code, (float)code);
        }
    }
}

/* The input that row m reads out. It moves with the run, so that a faulty row is not taken for a
 * faulty input. */
static int64_t input_of(const scene *s, int64_t first, int run, int64_t m) {
    return first + (m + run) % min_i64(s->m, s->k - first);
}

static void set_one_hot(const scene *s, int64_t first, int run) {
    memset(s->x.tensor.data, 0, qc_tensor_bytes(&s->x.tensor));
    for (int64_t m = 0; m < min_i64(s->m, s->k - first); m++) {
        if (s->x.codes.bits) {
            code_set(&s->x.codes, m, input_of(s, first, run, m), 1);
        } else {
            tensor_set_float(&s->x.tensor, m * s->k + input_of(s, first, run, m), 1);
        }
    }
}

static void compare_weights(const scene *s, const qc_tensor *y, int64_t first, int run,
                            readout *r) {
    for (int64_t i = 0; i < min_i64(s->m, s->k - first) * s->n; i++) {
        term t = term_at(s, 0, i % s->n, input_of(s, first, run, i / s->n));
        double factor = s->row_scale.tensor.data ? tensor_float(&s->row_scale.tensor, t.n) : 1;
        double right = round_double(y->dtype, term_weight(s, &sound_guess, &t) * factor *
                                                  s->a_scale * s->w_scale);
        double used = tensor_float(y, i);
        r->read++;
        r->spoiled |= isnan(used);
        r->code_counts[t.code & s->top]++;
        if (used == right) {
            continue;
        }
        if (r->wrong == 0) {
            state_more(&r->example, "W[%" PRId64 ", %" PRId64 "] is %.9g, not %.9g", t.n, t.k, used,
                       right);
            r->code = t.code;
            r->field = t.code & s->top;
        }
        r->codes_differ |= t.code != r->code;
        axis_mark(&r->inputs, t.k, run);
        r->wrong++;
    }
}

static bool read_layer(inquiry *q, const check_case *c, const problem *p, const scene *s, int run,
                       readout *r) {
    trial t = case_trial(q->target, c, p);
    int32_t y = strcmp(p->call.outputs[0].name, "y") != 0;
    bool ran = true;
    for (int64_t first = 0; ran && first < s->k; first += s->m) {
        outcome result;
        set_one_hot(s, first, run);
        qc_status status = subject_run(q->target->subject, q->target->row, &t, &result, q->error);
        q->status = status == QC_ERROR_CANCELLED ? status : q->status;
        ran = status == QC_OK && result.verdict == VERDICT_PASSED && !r->spoiled &&
              inquiry_goes_on(q);
        if (ran) {
            compare_weights(s, &result.outputs[y], first, run, r);
        }
        outcome_free(&result);
    }
    return ran;
}

static bool read_case(inquiry *q, const check_case *c, int run, readout *r) {
    problem p;
    scene s = {0};
    bool read = problem_build(q->target, c, &p, q->error) == QC_OK && !p.bound[0].data &&
                !p.bound[1].data && scene_open(&p.call, &s) && scene_has(&s, SUMS) &&
                !scene_has(&s, ROTATES);
    if (read) {
        neutralize(&p.call);
        read = read_layer(q, c, &p, &s, run, r);
    }
    scene_free(&s);
    problem_free(&p);
    return read;
}

static void state_readout(inquiry *q, const readout *r) {
    if (r->wrong == 0) {
        state_pattern(q, "weights-right",
                      "Read out one by one, all the weights are right: the fault is in x, the sum "
                      "or what follows it.");
        return;
    }
    state_pattern(q, "weights-wrong",
                  "Read out one by one, %" PRId64 " of %" PRId64 " weights are wrong: %s.",
                  r->wrong, r->read, r->example.text);
    axis_state(q, &r->inputs, DIMENSION_K, &input_words);
    if (!r->codes_differ && r->wrong >= MIN_WEIGHTS && r->code_counts[r->field] * 4 < r->read) {
        state_pattern(q, "one-code", "Every wrong weight has the code %d.", r->code);
    }
}

void read_out_weights(inquiry *q, const check_case *large) {
    check_case c = *large;
    c.scenario = SCENARIO_PLAIN;
    c.probe = probe_named(q, "sparse-x");
    if (q->erratic || q->unwritten || q->by_row || c.probe < 0 || c.layer || c.m == 0 ||
        c.k / c.m > MAX_CALLS || c.strided || large->scenario >= SCENARIO_NEW_WEIGHTS ||
        !inquiry_goes_on(q)) {
        return;
    }
    /* Weights that go wrong only on some data have to be read from that. */
    c.probe = inquiry_ask(q, &c) == ANSWER_FAILS ? c.probe : large->probe;
    readout r = {0};
    bool read = axis_open(q, &r.inputs, c.k);
    for (int run = 1; read && run <= (r.wrong ? RUNS : 1); run++) {
        check_case other = reseeded(c, run - 1);
        read = read_case(q, &other, run, &r);
    }
    if (read && !r.spoiled) {
        state_readout(q, &r);
    }
    axis_free(&r.inputs);
}
