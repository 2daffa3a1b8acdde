/* The search for the facts of a kernel that quantizes x, sums in FP8 or takes only some scales.
 *
 * Each way to quantize x is first held to one small case that reads x back. One that passes is then
 * mended: the other facts change, one at a time, for as long as fewer cases fail. A case that the
 * confirmation finds joins those. */
#include "dispatch/contract.h"
#include "dispatch/facts.h"
#include "formats/activations.h"
#include "formats/format.h"
#include "verify/diagnosis/offer.h"
#include "verify/diagnosis/steps.h"
#include "verify/diagnosis/x_scale_type.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    TELLING_K = 512, /* two of the longest usual blocks */
    TELLING_M = 3,
    TELLING_N = 16,
    READ_BACK_SEEDS = 3,
    MOST_TELLING_TERMS = 1 << 21,
    MOST_CASES = MAX_PROBES + 8,
    MOST_CHANGES = 6,
    WORD_SIZE = 24,
    /* The least that is offered. A kernel that falls short of these is more likely faulty. */
    LEAST_OFFERED_SUM_BITS = 12,
    LEAST_OFFERED_SPREAD = 8,
    LEAST_OFFERED_EXPONENT = 12,
    WIDEST_SPREAD = 64
};

/* A share of wrong outputs that is too small to come from another way of quantizing x. */
static const double FEW_WRONG = 1.0 / 16;
/* No quantizer moves an output further, in relative rms. */
static const double GREATEST_QUANTIZING_ERROR = 0.5;

typedef struct fact_search {
    diagnosis_run *run;
    check_case shape; /* fails as declared */
    bool has_quantizer, is_product;
    /* A read-back has passed that a kernel can pass only by quantizing x. */
    bool saw_quantizing;
    check_case failing[MOST_CASES];
    int failing_count;
} fact_search;

/* A long K tells the blocks of x apart, and a read-back needs some outputs to mean anything. */
static int merit(const check_case *c) {
    return 2 * (c->k >= TELLING_K) + (c->m >= TELLING_M) + 2 * (c->n >= TELLING_N);
}

static bool is_more_telling(const check_case *a, const check_case *b) {
    return merit(a) == merit(b) ? case_work(a) < case_work(b) : merit(a) > merit(b);
}

/* A shape of the run costs no compilation. A run that stopped early may have no good one. */
static check_case choose_shape(const diagnosis_run *run, const check_case *smallest) {
    const failure *f = run->failure;
    check_case best = *smallest;
    for (const case_result *r = f->results; r < f->results + f->result_count; r++) {
        if (r->verdict == f->verdict && !r->c.layer && r->c.scenario == SCENARIO_PLAIN &&
            case_work(&r->c) <= MOST_TELLING_TERMS && is_more_telling(&r->c, &best)) {
            best = r->c;
        }
    }
    best.layer = 0;
    best.scenario = SCENARIO_PLAIN;
    best.view = VIEW_NONE;
    best.strided = false;
    if (best.n > 0 && best.n < TELLING_N) {
        case_resize_up(run, &best, DIMENSION_N, TELLING_N);
    }
    return best;
}

static check_case case_of_probe(const fact_search *s, const target *t, int32_t probe) {
    check_case c = s->shape;
    c.probe = probe;
    t->suite->fit(t, &c);
    return c;
}

static void list_failing_probes(fact_search *s, const qc_contract *contract) {
    target t = target_declaring(s->run, contract);
    case_space space;
    t.suite->describe_space(&t, &space);
    s->failing_count = 0;
    for (int32_t probe = 0; probe < MAX_PROBES; probe++) {
        if (space.probes & QC_BIT(probe)) {
            check_case c = case_of_probe(s, &t, probe);
            s->failing[s->failing_count] = c;
            s->failing_count += ask_as(s->run, &t, &c) == ANSWER_FAILS;
        }
    }
}

static bool makes_sense(const fact_search *s, const qc_contract *contract) {
    const target *t = s->run->target;
    return contract_validate(contract, t->format, t->suite->op, NULL) == QC_OK;
}

static int count_failures(const fact_search *s, const qc_contract *contract) {
    target t = target_declaring(s->run, contract);
    int count = 0;
    for (int i = 0; i < s->failing_count; i++) {
        count += ask_as(s->run, &t, &s->failing[i]) == ANSWER_FAILS;
    }
    return count;
}

/* Gives a fact its value number `index`, and is false past the last. The values that give the
 * kernel the least liberty come first. */
typedef bool fact_change(const fact_search *s, int index, qc_contract *contract);

static bool change_ties(const fact_search *s, int index, qc_contract *contract) {
    static const char *const rules[] = {"even", "away", NULL};
    (void)s;
    bool has_value = contract->ties && index < (int)LENGTH(rules);
    contract->ties = has_value ? rules[index] : NULL;
    return has_value;
}

static bool change_scale_rule(const fact_search *s, int index, qc_contract *contract) {
    contract->scale_rule =
        fact_choice(fact_named("scale_rule"), s->run->target->format->name, index);
    return !s->is_product && contract->scale_rule;
}

static bool change_scale_dtype(const fact_search *s, int index, qc_contract *contract) {
    contract->x_scale_dtype = QC_NONE;
    if (index > 0 || !s->is_product || !s->saw_quantizing) {
        return false;
    }
    target t = target_declaring(s->run, contract);
    t.layer = NULL;
    check_case c = case_of_probe(s, &t, probe_named(s->run, "scale"));
    qc_dtype found = find_x_scale_type(s->run, &t, &c);
    contract->x_scale_dtype = found == QC_F32 ? QC_NONE : found;
    return found != QC_NONE;
}

/* It excuses other roundings too, so it needs a shape whose read-back only it lets pass. */
static bool allow_skipping(const fact_search *s, int index, qc_contract *contract) {
    target strict = target_declaring(s->run, contract);
    contract->may_skip = true;
    target lenient = target_declaring(s->run, contract);
    for (int i = 0; index == 0 && s->is_product && s->saw_quantizing && i < s->failing_count; i++) {
        check_case c = s->failing[i];
        c.probe = probe_named(s->run, "rounding");
        c.layer = 0;
        if (ask_as(s->run, &strict, &c) == ANSWER_FAILS &&
            ask_as(s->run, &lenient, &c) == ANSWER_PASSES) {
            return true;
        }
    }
    return false;
}

static bool allow_approximation(const fact_search *s, int index, qc_contract *contract) {
    contract->approximate = true;
    return index == 0 && s->has_quantizer;
}

static bool may_sum_in_fp8(const fact_search *s, const qc_contract *contract) {
    activation_facts facts;
    return s->is_product && activation_facts_of(contract, &facts, NULL) == QC_OK &&
           activation_is_float(&facts.scheme);
}

static bool lengthen_span(const fact_search *s, int index, qc_contract *contract) {
    int64_t shorter = (int64_t)contract->sum_span << index;
    /* Only a K beyond the span can show that there is one. */
    contract->sum_span = 2 * shorter < s->shape.k ? (int32_t)(2 * shorter) : 0;
    return may_sum_in_fp8(s, contract) && shorter > 0 && (index == 0 || shorter < s->shape.k);
}

static bool narrow_sums(const fact_search *s, int index, qc_contract *contract) {
    contract->sum_bits = (contract->sum_bits ? contract->sum_bits : GREATEST_SUM_BITS) - 1 - index;
    return may_sum_in_fp8(s, contract) && contract->sum_bits >= LEAST_OFFERED_SUM_BITS;
}

static bool allow_narrow_scales(const fact_search *s, int index, qc_contract *contract) {
    (void)s;
    bool was_declared = contract->f32_scales;
    contract->f32_scales = false;
    return index == 0 && was_declared;
}

/* Only scales that are bare exponents reach so far that a sound kernel may leave some out. */
static bool has_exponents_for_scales(const fact_search *s) {
    const target *t = s->run->target;
    return fact_applies(fact_named("scale_range"), t->format->name, t->suite->op) &&
           format_sample_layer(format_find(t->format->name)).layout.fields[ROLE_SCALE].kind ==
               FIELD_POWER_OF_TWO;
}

/* Moves `*value`, with which no case fails, as near as it can to `beyond`, with which one does. */
static void bisect(const fact_search *s, qc_contract *contract, int32_t *value, int32_t beyond) {
    int32_t passing = *value;
    while (abs(beyond - passing) > 1) {
        *value = (passing + beyond) / 2;
        *(count_failures(s, contract) == 0 ? &passing : &beyond) = *value;
    }
    *value = passing;
}

static bool narrow_scale_range(const fact_search *s, int index, qc_contract *contract) {
    int32_t *range = contract->scale_range;
    int32_t least = range[0] < range[1] ? range[0] : -E8M0_BIAS;
    int32_t greatest = range[0] < range[1] ? range[1] : E8M0_BIAS;
    range[0] = -LEAST_OFFERED_EXPONENT;
    range[1] = LEAST_OFFERED_EXPONENT;
    if (index > 0 || !has_exponents_for_scales(s) || least > range[0] || greatest < range[1] ||
        count_failures(s, contract) > 0) {
        return false;
    }
    bisect(s, contract, &range[0], least - 1);
    bisect(s, contract, &range[1], greatest + 1);
    return true;
}

static bool narrow_scale_spread(const fact_search *s, int index, qc_contract *contract) {
    int32_t failing = contract->scale_spread ? contract->scale_spread : WIDEST_SPREAD;
    contract->scale_spread = LEAST_OFFERED_SPREAD;
    if (index > 0 || !has_exponents_for_scales(s) || !s->is_product ||
        failing <= LEAST_OFFERED_SPREAD || count_failures(s, contract) > 0) {
        return false;
    }
    bisect(s, contract, &contract->scale_spread, failing);
    return true;
}

/* Makes the first change that leaves the fewest failures. False if none leaves fewer. */
static bool change_one_fact(fact_search *s, qc_contract *contract) {
    static fact_change *const changes[] = {
        change_ties,         change_scale_rule,  allow_skipping, change_scale_dtype,
        allow_approximation, lengthen_span,      narrow_sums,    allow_narrow_scales,
        narrow_scale_range,  narrow_scale_spread};
    const qc_contract before = *contract;
    int fewest = s->failing_count;
    for (size_t i = 0; i < LENGTH(changes) && fewest > 0; i++) {
        qc_contract tried = before;
        for (int index = 0; fewest > 0 && changes[i](s, index, &tried); index++, tried = before) {
            int count = makes_sense(s, &tried) ? count_failures(s, &tried) : fewest;
            if (count < fewest) {
                fewest = count;
                *contract = tried;
            }
        }
    }
    return fewest < s->failing_count && diagnosis_run_goes_on(s->run);
}

static bool is_declared(const fact_search *s, const qc_contract *contract) {
    const qc_contract *declared = &s->run->target->contract;
    FOR_EACH_FACT(fact) {
        if (!fact_is_equal(fact, contract, declared)) {
            return false;
        }
    }
    return contract->group_sizes[0] == declared->group_sizes[0] &&
           contract->group_sizes[1] == declared->group_sizes[1];
}

/* `known` is a case that fails under `contract`, or NULL. */
static bool mend(fact_search *s, qc_contract contract, const check_case *known) {
    check_case found[MOST_CHANGES + 1];
    int found_count = 0;
    if (known) {
        found[found_count++] = *known;
    }
    for (int changes = 0; changes < MOST_CHANGES; changes++) {
        target t = target_declaring(s->run, &contract);
        list_failing_probes(s, &contract);
        for (int i = 0; i < found_count; i++) {
            s->failing[s->failing_count] = found[i];
            s->failing_count += ask_as(s->run, &t, &found[i]) == ANSWER_FAILS;
        }
        if (s->failing_count == 0) {
            confirmation evidence =
                is_declared(s, &contract) ? (confirmation){0} : confirm_contract(s->run, &contract);
            if (evidence.holds) {
                offer_contract(s->run, &contract, &evidence);
            }
            if (!evidence.has_failed) {
                return evidence.holds;
            }
            s->failing[s->failing_count++] = found[found_count++] = evidence.failing;
        }
        if (!change_one_fact(s, &contract)) {
            return false;
        }
    }
    return false;
}

/* A read-back may be so lenient that a kernel which leaves x as it is would pass it too. */
static bool refutes_exact_product(const target *t, const attempt *a) {
    qc_call call = a->problem.call;
    if (qc_run(qc_reference(), &call, NULL, NULL) != QC_OK) {
        return false;
    }
    qc_tensor outputs[QC_MAX_OUTPUTS] = {call.outputs[0].tensor};
    judgement j = {0};
    qc_status status =
        (t->suite->judge ? t->suite->judge : judge_outputs)(&a->problem, outputs, &j, NULL);
    free(j.mask);
    qc_free_outputs(&call);
    return status == QC_OK && judgement_failed(&j);
}

static bool reads_back(const fact_search *s, const qc_contract *contract, check_case shape) {
    qc_contract strict = *contract;
    strict.may_skip = false;
    strict.ties = NULL;
    if (!makes_sense(s, &strict)) {
        return false;
    }
    target t = target_declaring(s->run, &strict);
    shape.probe = probe_named(s->run, "rounding");
    if (shape.probe < 0) {
        return false;
    }
    t.suite->fit(&t, &shape);
    t.layer = NULL;
    bool passes = case_is_taken(&t, &shape);
    bool is_telling = !s->is_product;
    for (int seed = 0; passes && seed < READ_BACK_SEEDS; seed++) {
        check_case c = reseeded(shape, seed);
        attempt a;
        passes = diagnosis_run_attempt_as(s->run, &t, &c, &a) == ANSWER_PASSES;
        is_telling = is_telling || (passes && refutes_exact_product(&t, &a));
        attempt_free(&a);
    }
    return passes && is_telling;
}

static bool try_quantizer(fact_search *s, const qc_contract *contract) {
    s->saw_quantizing = reads_back(s, contract, s->shape);
    return s->saw_quantizing && !is_declared(s, contract) && mend(s, *contract, NULL);
}

/* The declared contract, with another word and none of the facts that went with the old one. */
static qc_contract with_word(const fact_search *s, const char *word) {
    qc_contract contract = s->run->target->contract;
    contract.activations = word;
    contract.quantizes = NULL;
    contract.divisor = 0;
    contract.x_scale_dtype = QC_NONE;
    return contract;
}

static qc_contract without_quantizer(const fact_search *s) {
    qc_contract contract = with_word(s, NULL);
    contract.ties = NULL;
    contract.may_skip = contract.approximate = false;
    contract.sum_bits = contract.sum_span = 0;
    return contract;
}

static bool try_divisors(fact_search *s, qc_contract contract) {
    activation_scheme scheme;
    activation_scheme_parse(contract.activations, &scheme, NULL);
    for (int i = 0; activation_divisor_at(&scheme, i) > 0; i++) {
        contract.divisor = i == 0 ? 0 : activation_divisor_at(&scheme, i);
        if (try_quantizer(s, &contract)) {
            return true;
        }
    }
    return false;
}

/* A kernel may quantize x in the groups of its weights. No one word then covers every group size.
 */
static bool try_blocks_like_groups(fact_search *s, const char *element) {
    const failure *f = s->run->failure;
    char word[WORD_SIZE];
    bool follows = false;
    for (const case_result *r = f->results; r < f->results + f->result_count && !follows; r++) {
        const check_case *c = &r->c;
        if (r->verdict == f->verdict && !c->layer && c->scenario == SCENARIO_PLAIN &&
            c->group_size != s->shape.group_size && c->group_size < c->k &&
            case_work(c) <= MOST_TELLING_TERMS) {
            snprintf(word, sizeof word, "%s/%" PRId64, element, c->group_size);
            qc_contract other = with_word(s, word);
            if (!reads_back(s, &other, *c)) {
                return false;
            }
            follows = true;
        }
    }
    snprintf(word, sizeof word, "%s/%" PRId64, element, s->shape.group_size);
    qc_contract contract = with_word(s, word);
    memset(contract.group_sizes, 0, sizeof contract.group_sizes);
    contract.group_sizes[0] = s->shape.group_size;
    if (!follows || !try_quantizer(s, &contract)) {
        return false;
    }
    append_message(&s->run->diagnosis->declaration,
                   " The blocks of x are as long as the groups of W, so check each size in a run "
                   "of its own.");
    return true;
}

static bool try_open_words(fact_search *s, const char *element) {
    static const char *const extents[] = {"row", "tensor", "32", "128", "64", "256", "16"};
    for (size_t i = 0; i < LENGTH(extents); i++) {
        char word[WORD_SIZE];
        snprintf(word, sizeof word, "%s/%s", element, extents[i]);
        if (try_divisors(s, with_word(s, word))) {
            return true;
        }
    }
    return try_blocks_like_groups(s, element);
}

/* A fixed word of whole codes serves only the weight formats that it was made for. Elsewhere an
 * open word says the same of more shapes. */
static bool try_fixed_words(fact_search *s) {
    const char *usual = activation_usual_word(s->run->target->format->family);
    activation_scheme custom;
    activation_scheme_parse(usual, &custom, NULL);
    if (custom.is_fixed && try_divisors(s, with_word(s, usual))) {
        return true;
    }
    for (size_t i = 0; activation_fixed_word_at(i); i++) {
        const char *word = activation_fixed_word_at(i);
        activation_scheme scheme;
        activation_scheme_parse(word, &scheme, NULL);
        bool serves =
            activation_is_float(&scheme) || (custom.is_fixed && !activation_is_float(&custom));
        if (serves && strcmp(word, usual) != 0 && try_divisors(s, with_word(s, word))) {
            return true;
        }
    }
    return false;
}

/* Of the search's shape with this probe. It has no mask. */
static judgement judge_probe(const fact_search *s, const qc_contract *contract, const char *probe) {
    target t = target_declaring(s->run, contract);
    t.layer = NULL;
    if (probe_named(s->run, probe) < 0) {
        return (judgement){0};
    }
    check_case c = case_of_probe(s, &t, probe_named(s->run, probe));
    attempt a;
    diagnosis_run_attempt_as(s->run, &t, &c, &a);
    judgement found = a.judgement;
    found.mask = NULL;
    attempt_free(&a);
    return found;
}

static bool has_few_wrong(judgement j) {
    return (double)j.wrong < FEW_WRONG * (double)j.total;
}

/* Most faulty kernels leave x as it is, or are far off. Three cases show that, and spare them a
 * case for each word. */
static bool could_quantize(const fact_search *s) {
    qc_contract contract = without_quantizer(s);
    if (judge_probe(s, &contract, "realistic").accuracy.relative_rms > GREATEST_QUANTIZING_ERROR) {
        return false;
    }
    contract.activations = "int8/row";
    if (has_few_wrong(judge_probe(s, &contract, "rounding"))) {
        return true;
    }
    contract.may_skip = true;
    return !has_few_wrong(judge_probe(s, &contract, "rounding"));
}

static bool try_every_word(fact_search *s) {
    static const char *const elements[] = {"int8", "e4m3", "uint8"};
    if (!could_quantize(s)) {
        return false;
    }
    bool found = try_fixed_words(s);
    for (size_t i = 0; i < LENGTH(elements) && !found; i++) {
        found = try_open_words(s, elements[i]);
    }
    return found;
}

static fact_search search_for(diagnosis_run *run, const check_case *smallest) {
    const char *format = run->target->format->name;
    const char *op = run->target->suite->op;
    return (fact_search){.run = run,
                         .shape = choose_shape(run, smallest),
                         .has_quantizer = fact_applies(fact_named("divisor"), format, op),
                         .is_product = fact_applies(fact_named("sum_bits"), format, op)};
}

static bool is_worth_a_search(const diagnosis_run *run) {
    return run->diagnosis->verdict == VERDICT_WRONG && !run->erratic && !run->unwritten &&
           !run->target->contract.complete;
}

static bool find_quantizer(fact_search *s) {
    if (!try_every_word(s)) {
        return false;
    }
    set_message(&s->run->diagnosis->cause, "quantizes-x",
                "The kernel quantizes x, and its contract does not say so.");
    return true;
}

static bool find_no_quantizer(fact_search *s) {
    qc_contract exact = without_quantizer(s);
    confirmation evidence = confirm_contract(s->run, &exact);
    if (!evidence.holds) {
        return false;
    }
    offer_contract(s->run, &exact, &evidence);
    set_message(&s->run->diagnosis->cause, "leaves-x",
                "The kernel does not quantize x, though its contract says so.");
    return true;
}

bool find_whether_x_is_quantized(diagnosis_run *run, const check_case *smallest) {
    fact_search s = search_for(run, smallest);
    if (!is_worth_a_search(run) || !s.has_quantizer || !s.is_product) {
        return false;
    }
    if (!run->target->contract.activations) {
        return find_quantizer(&s);
    }
    /* Under `may_skip`, leaving x alone is allowed, and so cannot be what fails. */
    return !run->target->contract.may_skip && !could_quantize(&s) && find_no_quantizer(&s);
}

/* A kernel that skips the quantizer on the search's shape may use it on another. */
static bool reads_back_elsewhere(const fact_search *s) {
    const failure *f = s->run->failure;
    const check_case *best = NULL;
    for (const case_result *r = f->results; r < f->results + f->result_count; r++) {
        if (r->verdict == VERDICT_PASSED && r->c.probe == probe_named(s->run, "rounding") &&
            case_work(&r->c) <= MOST_TELLING_TERMS && (!best || is_more_telling(&r->c, best))) {
            best = &r->c;
        }
    }
    return best && reads_back(s, &s->run->target->contract, *best);
}

bool find_other_facts(diagnosis_run *run, const check_case *smallest) {
    const qc_contract *declared = &run->target->contract;
    fact_search s = search_for(run, smallest);
    if (!is_worth_a_search(run)) {
        return false;
    }
    bool is_quantizer = s.has_quantizer && declared->activations;
    s.saw_quantizing =
        is_quantizer && (reads_back(&s, declared, s.shape) || reads_back_elsewhere(&s));
    s.has_quantizer = is_quantizer;
    bool has_facts = declared->activations || declared->f32_scales || has_exponents_for_scales(&s);
    if (has_facts && mend(&s, *declared, &run->failure->c)) {
        return true;
    }
    /* The word of a quantizer that stands alone is shown by the shapes of its outputs. */
    return is_quantizer && (try_divisors(&s, *declared) || (s.is_product && try_every_word(&s)));
}
