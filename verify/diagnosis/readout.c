#include "verify/diagnosis/readout.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/diagnosis/quantized_x.h"

#include <stdlib.h>

/* Limits on one readout. */
enum {
    MAX_CALLS = 600,
    MAX_READINGS = 1 << 19,
    MAX_WEIGHTS_IN_ALL_CALLS = 1 << 25,
    MAX_WEIGHTS_SCANNED = 1 << 21,
    ACTIVATION_CODES = 16
};

static void set_all(const qc_tensor *tensor, float value) {
    for (int64_t i = 0; tensor->data && i < qc_tensor_count(tensor); i++) {
        tensor_set_float(tensor, i, value);
    }
}

/* In W4A4 the activations' code 0 becomes the value 0, and code 1 the value 1. */
static void make_codes_their_values(const qc_call *call) {
    const qc_tensor *centroids = qc_input(call, "a_centroids");
    int8_t *table = qc_input(call, "a_table")->data;
    for (int code = 0; code < ACTIVATION_CODES; code++) {
        if (table) {
            table[code] = (int8_t)code;
        } else if (centroids->data) {
            tensor_set_float(centroids, code, (float)code);
        }
    }
}

static bool build_exact(diagnosis_run *run, const check_case *c, problem *p) {
    *p = (problem){0};
    return c->probe >= 0 && !c->layer && diagnosis_run_can_afford(run, c) &&
           case_is_taken(run->target, c) && problem_build(run->target, c, p, run->error) == QC_OK &&
           !p->bound[0].data && !p->bound[1].data;
}

static int32_t index_of_y(const qc_call *call) {
    return strcmp(call->outputs[0].name, "y") != 0 && tensor_present(qc_output(call, "y"));
}

static readout *readout_open(diagnosis_run *run, const check_case *c, operand_side side,
                             int64_t room) {
    readout *r = calloc(1, sizeof *r);
    if (!diagnosis_run_allocated(run, r)) {
        return NULL;
    }
    const qc_call *call = &r->problem.call;
    r->side = side;
    r->lone_x = 1;
    if (build_exact(run, c, &r->problem)) {
        make_codes_their_values(call);
        uint32_t needs = c->m > 0 ? SUMS : OUTPUTS_WEIGHTS | HAS_PLANES;
        if (model_open_under(&run->target->contract, call, &r->model) &&
            model_has(&r->model, needs) && !model_has(&r->model, ROTATES) && !r->problem.refusal) {
            r->dtype = call->outputs[index_of_y(call)].tensor.dtype;
            r->readings = calloc((size_t)room, sizeof *r->readings);
            diagnosis_run_allocated(run, r->readings);
        }
    }
    if (!r->readings) {
        readout_free(r);
        return NULL;
    }
    return r;
}

void readout_free(readout *r) {
    if (r) {
        model_free(&r->model);
        problem_free(&r->problem);
        free(r->readings);
        free(r);
    }
}

term reading_term(const readout *r, const reading *at) {
    term t = term_at(&r->model, at->m, at->n, at->k);
    t.x = r->side == SIDE_WEIGHTS ? r->lone_x : t.x;
    return t;
}

float reading_value(const readout *r, const candidate *tried, const reading *at,
                    const term *changed) {
    const call_model *s = &r->model;
    epilogue e = epilogue_at(s, r->dtype, at->m, at->n);
    if (r->side == SIDE_WEIGHTS) {
        e.sum = r->lone_x * term_weight(s, tried, changed);
    } else {
        term sound = reading_term(r, at);
        e.sum = changed->x * term_weight(s, tried, &sound);
    }
    return (float)finish_product(s, tried, &e);
}

static void add_reading(readout *r, const qc_tensor *y, int64_t m, int64_t n, int64_t k) {
    const call_model *s = &r->model;
    int64_t index = model_has(s, SUMS) ? m * s->n + n : n * s->k + k;
    reading *at = &r->readings[r->count++];
    *at = (reading){(int32_t)m, (int32_t)n, (int32_t)k, tensor_float(y, index)};
    term t = reading_term(r, at);
    at->expected = reading_value(r, &sound_candidate, at, &t);
    r->wrong_count += reading_is_wrong(at);
    r->has_nan |= isnan(at->actual);
}

/* A kernel that goes wrong only after some calls gets them all, on this one x. */
static bool call_kernel(diagnosis_run *run, const check_case *c, const readout *r,
                        outcome *result) {
    trial t = case_trial(run->target, c, &r->problem);
    t.scenario = run->warm_up_calls ? SCENARIO_REPEAT : SCENARIO_PLAIN;
    t.calls = run->warm_up_calls;
    qc_status status = subject_run(run->target->subject, run->target->row, &t, result, run->error);
    run->status = status == QC_ERROR_CANCELLED ? status : run->status;
    bool ran = result->verdict == VERDICT_PASSED ||
               (run->warm_up_calls && result->verdict == VERDICT_UNREPEATABLE);
    return status == QC_OK && ran && diagnosis_run_goes_on(run);
}

int64_t readout_input_count(const check_case *c) {
    int64_t calls = min_i64(MAX_CALLS, MAX_WEIGHTS_IN_ALL_CALLS / (c->n * c->k));
    calls = max_i64(calls / scenario_calls(c->scenario), 1);
    return min_i64(c->k, min_i64(calls * c->m, max_i64(MAX_READINGS / c->n, 1)));
}

/* Of a sample, a third lies at each end of K, where tails are, and a third is spread between. */
static int32_t sampled_input(int64_t index, int64_t count, int64_t k) {
    int64_t end = count / 3;
    if (index < end) {
        return (int32_t)index;
    }
    if (index >= count - end) {
        return (int32_t)(k - count + index);
    }
    return (int32_t)(end + (index - end) * (k - 2 * end) / (count - 2 * end));
}

/* The order is random, so that a faulty row is not taken for a faulty input, and a neighbouring row
 * of x not for a neighbouring input. */
static void list_inputs(const target *t, const check_case *c, int32_t *inputs, int64_t count) {
    rng random = {case_seed(t->suite, c, 0)};
    for (int64_t i = 0; i < count; i++) {
        int64_t other = rng_below(&random, i + 1);
        inputs[i] = inputs[other];
        inputs[other] = sampled_input(i, count, c->k);
    }
}

/* Rows take inputs from the last row up, so that a short list still reaches a tail of rows. */
static bool read_inputs(diagnosis_run *run, const check_case *c, readout *r, const int32_t *inputs,
                        int64_t count) {
    const call_model *s = &r->model;
    r->lone_x = clear_x(s);
    if (r->lone_x == 0) {
        return false;
    }
    for (int64_t i = 0; i < count; i++) {
        put_lone_x(s, s->m - 1 - i, inputs[i]);
    }
    outcome result;
    bool ran = call_kernel(run, c, r, &result);
    for (int64_t i = 0; ran && i < count * s->n; i++) {
        add_reading(r, &result.outputs[index_of_y(s->call)], s->m - 1 - i / s->n, i % s->n,
                    inputs[i / s->n]);
    }
    outcome_free(&result);
    return ran;
}

static readout *kept_if(bool ran, readout *r) {
    if (!ran) {
        readout_free(r);
    }
    return ran ? r : NULL;
}

readout *readout_of_weights(diagnosis_run *run, const check_case *c, bool keeps_epilogue) {
    int64_t count = c->m > 0 && c->n > 0 ? readout_input_count(c) : 0;
    readout *r = count ? readout_open(run, c, SIDE_WEIGHTS, count * c->n) : NULL;
    if (!r) {
        return NULL;
    }
    if (!keeps_epilogue || model_has(&r->model, QUANTIZES_X)) {
        set_all(qc_input(&r->problem.call, "bias"), 0);
        set_all(qc_input(&r->problem.call, "token_norms"), 1);
    }
    int32_t *inputs = calloc((size_t)count, sizeof *inputs);
    bool ran = diagnosis_run_allocated(run, inputs);
    if (ran) {
        list_inputs(run->target, c, inputs, count);
    }
    for (int64_t first = 0; ran && first < count && !r->has_nan; first += c->m) {
        ran = read_inputs(run, c, r, inputs + first, min_i64(c->m, count - first));
    }
    free(inputs);
    return kept_if(ran, r);
}

readout *readout_of_decoder(diagnosis_run *run, const check_case *c) {
    int64_t count = c->n * c->k;
    readout *r = count <= MAX_READINGS ? readout_open(run, c, SIDE_WEIGHTS, count) : NULL;
    if (!r) {
        return NULL;
    }
    outcome result = {0};
    bool ran = call_kernel(run, c, r, &result);
    for (int64_t i = 0; ran && i < count; i++) {
        add_reading(r, &result.outputs[0], 0, i / c->k, i % c->k);
    }
    outcome_free(&result);
    return kept_if(ran, r);
}

static bool copy_x(diagnosis_run *run, const check_case *from, const readout *r) {
    static const char *const names[] = {"x", "x_scales", "x_zeros", "x_tensor_scale"};
    problem source;
    bool built = build_exact(run, from, &source);
    for (size_t i = 0; built && i < LENGTH(names); i++) {
        const qc_tensor *part = qc_input(&r->problem.call, names[i]);
        if (tensor_present(part)) {
            memcpy(part->data, qc_input(&source.call, names[i])->data, qc_tensor_bytes(part));
        }
    }
    forget_quantized_x(&r->model);
    problem_free(&source);
    return built;
}

int64_t input_of_only_weight(const call_model *s, int64_t n) {
    int64_t only = -1;
    for (int64_t k = 0; k < s->k; k++) {
        term t = term_at(s, 0, n, k);
        if (term_weight(s, &sound_candidate, &t) != 0) {
            if (only >= 0) {
                return -1;
            }
            only = k;
        }
    }
    return only;
}

/* The code that gives W[n, k] the least magnitude, or the least above 0 with a level of 1 or more.
 */
static int32_t least_code(const call_model *s, int64_t n, int64_t k, bool above_zero) {
    term t = term_at(s, 0, n, k);
    int32_t best = 0;
    double least = INFINITY;
    for (int32_t field = 0; field <= s->top; field++) {
        t.code = code_of_field(s, field);
        double size = fabs(term_weight(s, &sound_candidate, &t));
        bool is_fraction = model_has(s, HAS_TABLE) && fabs(term_level(s, &t)) < 1;
        if (size < least && !(above_zero && (size == 0 || is_fraction))) {
            best = field;
            least = size;
        }
    }
    return best;
}

/* A quantized x has no probe with one weight for each output, so this makes one. */
static void keep_one_weight(const call_model *s, int64_t n, int64_t kept) {
    int32_t quiet = 0;
    for (int64_t k = 0; k < s->k; k++) {
        if (k == 0 || model_group(s, n, k) != model_group(s, n, k - 1)) {
            quiet = least_code(s, n, k, false);
        }
        view_set(&s->weights, n, k, k == kept ? least_code(s, n, k, true) : quiet);
    }
}

/* A value that a quantizer has to round may have several right answers. */
static bool is_kept_exactly(const call_model *s, int64_t m, int64_t k) {
    return !model_has(s, QUANTIZES_X) || model_x(s, m, k) == view_value(&s->x, m, k);
}

readout *readout_of_x(diagnosis_run *run, const check_case *c) {
    check_case single_weights = *c;
    single_weights.probe = probe_named(run, "gaussian-x");
    bool needs_thinning = single_weights.probe >= 0 && run->target->contract.activations;
    single_weights.probe = needs_thinning ? probe_named(run, "sparse-x") : single_weights.probe;
    if (single_weights.probe < 0 || c->m == 0) {
        return NULL;
    }
    int64_t affordable = min_i64(MAX_READINGS / c->m, MAX_WEIGHTS_SCANNED / c->k);
    int64_t columns = min_i64(c->n, max_i64(affordable, 2));
    readout *r = readout_open(run, &single_weights, SIDE_X, c->m * columns);
    if (!r) {
        return NULL;
    }
    set_all(qc_input(&r->problem.call, "bias"), 0);
    for (int64_t n = 0; needs_thinning && n < columns; n++) {
        keep_one_weight(&r->model, n, c->k - 1 - (n + (int64_t)(c->seed % c->k) * columns) % c->k);
    }
    outcome result = {0};
    bool ran = copy_x(run, c, r) && call_kernel(run, c, r, &result);
    for (int64_t n = 0; ran && n < columns; n++) {
        int64_t k = input_of_only_weight(&r->model, n);
        for (int64_t m = 0; k >= 0 && m < c->m; m++) {
            if (is_kept_exactly(&r->model, m, k)) {
                add_reading(r, &result.outputs[index_of_y(r->model.call)], m, n, k);
            }
        }
    }
    outcome_free(&result);
    return kept_if(ran, r);
}
