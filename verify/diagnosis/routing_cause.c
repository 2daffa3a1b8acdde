/* Finding the mistake of routing that gives a kernel's output. Every guess has to hold under each
 * way of sharing out the rows, where the kernel is right as well as where it is wrong. */
#include "base/tensor.h"
#include "dispatch/formats.h"
#include "formats/activations.h"
#include "verify/bound.h"
#include "verify/diagnosis/experts.h"
#include "verify/diagnosis/routing_mistakes.h"

#include <assert.h>
#include <stdlib.h>

enum {
    MOST_GUESSES = 512,
    MOST_ROWS = 600,
    COLUMNS_OF_A_ROW = 3,
    SEEDS = 2,
    /* Wrong values that a guess has to give, each far from the right one. */
    ENOUGH_EVIDENCE = 8,
    FAR_IN_TOLERANCES = 4,
    /* With fewer, the first expert is also the one before, and the next slot the last. */
    TELLING_EXPERTS = 5,
    TELLING_SLOTS = 3,
    TELLING_ROWS = 70,
    ROWS_OF_AN_EXPERT = 2
};

/* One run of the kernel, ready to be held against guesses. */
typedef struct routed_run {
    attempt attempt;
    routed_call routed;
    routing routes, earlier_routes;
    const operation *op;
    int64_t block;      /* of x's scales */
    int64_t *positions; /* of each slot, among its expert's rows */
    float *weights;     /* room for a row of W */
} routed_run;

typedef struct guess_list {
    routing_guess guesses[MOST_GUESSES];
    int64_t evidence[MOST_GUESSES];
    size_t count;
} guess_list;

static qc_status read_earlier(const target *t, routed_run *e, qc_error *error) {
    check_case before = case_earlier(t, &e->attempt.c);
    problem earlier;
    qc_status status = problem_build(t, &before, &earlier, error);
    if (status == QC_OK) {
        status = routing_read(&earlier.call, &e->earlier_routes, error);
        e->routed.earlier = &e->earlier_routes;
    }
    problem_free(&earlier);
    return status;
}

static qc_status read_run(const target *t, routed_run *e, qc_error *error) {
    const qc_call *call = &e->attempt.problem.call;
    const routing *r = &e->routes;
    activation_facts facts;
    TRY(activation_facts_of(&t->contract, &facts, error));
    TRY(operation_find(call->format, call->op, &e->op, error));
    TRY(routing_read(call, &e->routes, error));
    e->routed = (routed_call){call, r, NULL, facts.scheme.element != ELEMENT_NONE};
    e->block = e->routed.quantizes_x ? activation_block_length(&facts.scheme, call->k) : call->k;
    int64_t slots = r->rows * r->slots;
    e->positions = calloc((size_t)(slots + r->experts), sizeof *e->positions);
    e->weights = calloc((size_t)call->k, sizeof *e->weights);
    if (!e->positions || !e->weights) {
        return OUT_OF_MEMORY(error);
    }
    int64_t *taken = e->positions + slots;
    for (int64_t i = 0; i < slots; i++) {
        e->positions[i] = r->ids[i] == NO_EXPERT ? 0 : taken[r->ids[i]]++;
    }
    return e->attempt.c.scenario >= SCENARIO_NEW_WEIGHTS ? read_earlier(t, e, error) : QC_OK;
}

static void routed_run_free(routed_run *e) {
    attempt_free(&e->attempt);
    routing_free(&e->routes);
    routing_free(&e->earlier_routes);
    free(e->positions);
    free(e->weights);
}

static row_use right_use(const routed_run *e, int64_t row) {
    const routing *r = &e->routes;
    row_use use = {.row = row, .count = r->slots};
    for (int32_t slot = 0; slot < r->slots; slot++) {
        int64_t i = row * r->slots + slot;
        use.slots[slot] =
            (slot_use){r->ids[i], e->positions[i], row, row, r->weights[i], r->weights[i]};
    }
    return use;
}

/* What lies past the end of x is NaN. */
static double x_at(const qc_call *call, int64_t row, int64_t k) {
    return row < call->m ? tensor_float(qc_input(call, "x"), row * call->k + k) : NAN;
}

static double largest_in_block(const routed_run *e, int64_t row, int64_t start) {
    const qc_call *call = e->routed.call;
    double largest = 0;
    for (int64_t k = start; k < min_i64(start + e->block, call->k); k++) {
        double size = fabs(x_at(call, row, k));
        largest = size > largest || isnan(size) ? size : largest;
    }
    return largest;
}

/* A block's scale is in proportion to its largest value. */
static double product_of_slot(const routed_run *e, const slot_use *slot) {
    const qc_call *call = e->routed.call;
    double sum = 0;
    for (int64_t start = 0; start < call->k; start += e->block) {
        double part = 0;
        for (int64_t k = start; k < min_i64(start + e->block, call->k); k++) {
            part += x_at(call, slot->x_row, k) * e->weights[k];
        }
        if (slot->scale_row != slot->x_row) {
            double own = largest_in_block(e, slot->x_row, start);
            part *= largest_in_block(e, slot->scale_row, start) / (own == 0 ? 1 : own);
        }
        sum += part;
    }
    return sum;
}

typedef struct prediction {
    double value;
    double tolerance; /* a faulty sum may round, however exact the probe */
    bool has_slots;
} prediction;

static prediction predict(const routed_run *e, const row_use *use, int64_t n) {
    const qc_call *call = e->routed.call;
    prediction p = {0};
    for (const slot_use *slot = use->slots; slot < use->slots + use->count; slot++) {
        if (slot->expert == NO_EXPERT) {
            continue;
        }
        qc_call one = expert_call(call, slot->expert, 0, 0);
        for (int i = 0; i < QC_MAX_INPUTS; i++) {
            if (slot->other_inputs & QC_BIT(i)) {
                qc_set_input(&one, call->inputs[i].name,
                             expert_part(&call->inputs[i].tensor, slot->other_expert));
            }
        }
        e->op->weight_row(&one, n, e->weights);
        const qc_tensor *biases = qc_input(&one, "bias");
        double terms = slot->weight * product_of_slot(e, slot);
        double bias = tensor_present(biases) ? slot->bias_weight * tensor_float(biases, n) : 0;
        p.value += terms + bias;
        p.tolerance += (use->count + 1) * unit_roundoff(call->dtype) * (fabs(terms) + fabs(bias));
        p.has_slots = true;
    }
    return p;
}

/* A row that no expert writes keeps the poison, or the zeros of a kernel's own output. */
static bool element_matches(const routed_run *e, const row_use *use, int64_t n, int64_t *evidence) {
    const attempt *a = &e->attempt;
    int64_t index = use->row * a->problem.call.n + n;
    double actual = tensor_value(&a->outcome.outputs[0], index);
    double expected = tensor_value(&a->problem.expected[0], index);
    bool is_wrong = a->judgement.mask && a->judgement.mask[index];
    prediction p = predict(e, use, n);
    if (isnan(actual)) {
        /* Many mistakes meet a NaN, so that one does too is no evidence for it. */
        *evidence += !p.has_slots;
        return isnan(p.value) ||
               (!p.has_slots && (expected != 0 || e->routes.kind != ROUTING_TOP_K));
    }
    double miss = fabs(p.value - actual);
    double error = fabs(expected - actual);
    *evidence += is_wrong && error > FAR_IN_TOLERANCES * p.tolerance;
    return miss <= p.tolerance && (!is_wrong || miss < error);
}

/* The first wrong element of the row, or else its last. */
static int64_t telling_column(const attempt *a, int64_t row) {
    int64_t width = a->problem.call.n;
    const uint8_t *mask = a->judgement.mask ? a->judgement.mask + row * width : NULL;
    const uint8_t *wrong = mask ? memchr(mask, 1, (size_t)width) : NULL;
    return wrong ? wrong - mask : width - 1;
}

/* It starts at the first wrong row, where most guesses fail. */
static bool guess_matches(const routed_run *e, const routing_guess *guess, int64_t *evidence) {
    const qc_call *call = e->routed.call;
    int64_t start = e->attempt.judgement.first / call->n;
    for (int64_t i = 0; i < call->m; i += ceil_div(call->m, MOST_ROWS)) {
        int64_t row = (start + i) % call->m;
        if (is_padding_row(&e->routes, row)) {
            continue;
        }
        row_use use = right_use(e, row);
        if (!guess->mistake->apply(&e->routed, guess, &use)) {
            return false;
        }
        rng random = {(uint64_t)row};
        for (int turn = 0; turn < min_i64(COLUMNS_OF_A_ROW, call->n); turn++) {
            int64_t n = turn ? rng_below(&random, call->n) : telling_column(&e->attempt, row);
            if (!element_matches(e, &use, n, evidence)) {
                return false;
            }
        }
    }
    return true;
}

static void list_every_guess(guess_list *list) {
    list->count = 0;
    for (const routing_mistake *mistake = routing_mistakes; mistake->id; mistake++) {
        for (int32_t first = 0; first < max_i64(mistake->firsts, 1); first++) {
            for (int32_t second = 0; second < max_i64(mistake->seconds, 1); second++) {
                assert(list->count < MOST_GUESSES);
                list->evidence[list->count] = 0;
                list->guesses[list->count++] = (routing_guess){mistake, first, second};
            }
        }
    }
}

/* Drops the guesses that the case refutes. A case of another shape may take another path, so there
 * a pass refutes nothing. */
static void test_on_case(diagnosis_run *run, const check_case *c, bool pass_refutes,
                         guess_list *list) {
    routed_run e = {0};
    answer result = list->count ? diagnosis_run_attempt(run, c, &e.attempt) : ANSWER_NONE;
    bool counts = result == ANSWER_FAILS || (result == ANSWER_PASSES && pass_refutes);
    if (counts && e.attempt.outcome.outputs[0].data) {
        run->status = read_run(run->target, &e, run->error);
        size_t kept = 0;
        for (size_t i = 0; run->status == QC_OK && i < list->count; i++) {
            if (guess_matches(&e, &list->guesses[i], &list->evidence[i])) {
                list->evidence[kept] = list->evidence[i];
                list->guesses[kept++] = list->guesses[i];
            }
        }
        list->count = kept;
    }
    routed_run_free(&e);
}

/* The failing case with enough rows, experts and slots to tell the mistakes apart, on a probe whose
 * faulty sums stay near those of the model. False if no such case fails. */
static bool find_telling_case(diagnosis_run *run, const check_case *large, check_case *found) {
    static const int32_t probes[] = {PROBE_SPARSE_W, PROBE_DENSE};
    check_case wider = *large;
    wider.experts = (int32_t)max_i64(large->experts, TELLING_EXPERTS);
    wider.slots = large->slots ? (int32_t)max_i64(large->slots, TELLING_SLOTS) : 0;
    check_case taller = wider;
    case_resize_up(run, &taller, DIMENSION_M,
                   max_i64(large->m, max_i64(TELLING_ROWS, ROWS_OF_AN_EXPERT * wider.experts)));
    const check_case shapes[] = {taller, wider, *large, run->failure->c};
    for (size_t i = 0; i < LENGTH(shapes) * LENGTH(probes); i++) {
        for (routing_option sharing = 0; sharing <= ROWS_EVEN; sharing++) {
            *found = with_row_sharing(run->target, shapes[i / LENGTH(probes)], sharing);
            found->probe = probes[i % LENGTH(probes)];
            if (diagnosis_run_ask(run, found) == ANSWER_FAILS) {
                return true;
            }
        }
    }
    return false;
}

static void test_guesses(diagnosis_run *run, const check_case *telling, guess_list *list) {
    check_case given = run->failure->c;
    given.probe = telling->probe;
    test_on_case(run, telling, true, list);
    for (routing_option sharing = 0; sharing <= ROWS_EVEN; sharing++) {
        for (int seed_step = 1; seed_step <= SEEDS; seed_step++) {
            check_case other =
                reseeded(with_row_sharing(run->target, *telling, sharing), seed_step);
            test_on_case(run, &other, true, list);
        }
    }
    test_on_case(run, &given, false, list);
}

static bool name_guess(diagnosis_run *run, const check_case *telling, const guess_list *list) {
    const routing_guess *best = NULL;
    for (size_t i = 0; i < list->count; i++) {
        const routing_guess *guess = &list->guesses[i];
        if (list->evidence[i] < ENOUGH_EVIDENCE) {
            continue;
        }
        if (best && strcmp(best->mistake->id, guess->mistake->id) != 0) {
            set_message(&run->diagnosis->cause, "several",
                        "Both %s and %s reproduce the output, and no routing told them apart.",
                        best->mistake->id, guess->mistake->id);
            return true;
        }
        best = best ? best : guess;
    }
    qc_call call;
    if (!best || case_plan(run->target, telling, &call, NULL) != QC_OK) {
        return false;
    }
    message *cause = &run->diagnosis->cause;
    *cause = (message){.id = best->mistake->id};
    best->mistake->explain(&(routed_call){.call = &call}, best, cause);
    append_message(cause, " That reproduces the output under every routing that was tried.");
    return true;
}

bool find_routing_mistake(diagnosis_run *run, const check_case *large) {
    check_case telling;
    if (!find_telling_case(run, large, &telling)) {
        return false;
    }
    guess_list *list = malloc(sizeof *list);
    if (!diagnosis_run_allocated(run, list)) {
        return false;
    }
    list_every_guess(list);
    test_guesses(run, &telling, list);
    bool named = diagnosis_run_goes_on(run) && name_guess(run, &telling, list);
    free(list);
    return named;
}
