#include "verify/diagnosis/offer.h"

#include "base/status.h"
#include "dispatch/facts.h"
#include "dispatch/formats.h"
#include "verify/plan/plan.h"

#include <inttypes.h>

enum {
    /* A slow kernel may leave no time for all the cases. */
    LEAST_PASSES_IN_HASTE = 48,
    /* On one case two rules may give the same result by luck. */
    MOST_PARAMETER_TRIALS = 16
};

/* There is no time for cases whose calls have more terms in all. */
static const double MOST_FAILED_TERMS = 0x1p26;
static const double MOST_PLANNED_TERMS = 0x1p20;

target target_declaring(const diagnosis_run *run, const qc_contract *contract) {
    target other = *run->target;
    other.contract = *contract;
    other.run = NULL;
    return other;
}

uint32_t options_left_out(const diagnosis_run *run, const qc_contract *narrower) {
    const target other = target_declaring(run, narrower);
    case_space declared;
    case_space rest;
    other.suite->describe_space(run->target, &declared);
    other.suite->describe_space(&other, &rest);
    return declared.tensor_options & ~rest.tensor_options;
}

/* The kernel is asked about its own contract, which may have more group sizes than the one tried.
 */
static bool has_other_group_size(const qc_contract *contract, const check_case *c) {
    const int64_t *sizes = contract->group_sizes;
    return sizes[0] > 0 && sizes[1] == 0 && c->group_size > 0 && c->group_size != sizes[0];
}

/* `*is_absent` tells a case that the contract or the kernel excludes from one that had no time. */
static answer ask(diagnosis_run *run, const target *t, const check_case *c, bool *is_absent) {
    target own = *t;
    own.layer = c->layer ? t->layer : NULL;
    *is_absent = has_other_group_size(&t->contract, c) ||
                 c->options & options_left_out(run, &t->contract) || !case_is_taken(&own, c);
    if (*is_absent) {
        return ANSWER_NONE;
    }
    attempt a;
    answer result = diagnosis_run_attempt_as(run, &own, c, &a);
    *is_absent = a.outcome.verdict == VERDICT_DECLINED;
    attempt_free(&a);
    return result;
}

answer ask_as(diagnosis_run *run, const target *t, const check_case *c) {
    bool is_absent = false;
    return ask(run, t, c, &is_absent);
}

/* `earlier` has the cases that were asked already, and may be NULL. */
static void ask_list(diagnosis_run *run, const target *t, const case_list *list,
                     const case_list *earlier, double most_terms, confirmation *so_far) {
    for (size_t i = 0; i < list->count && !so_far->has_failed; i++) {
        const check_case *c = &list->cases[i];
        if (case_work(c) * scenario_calls(c->scenario) > most_terms ||
            (c->scenario >= SCENARIO_STREAM && !subject_has_streams(t->subject)) ||
            (earlier && case_list_has(earlier, c))) {
            continue;
        }
        bool is_absent = false;
        answer result = ask(run, t, c, &is_absent);
        so_far->passed += result == ANSWER_PASSES;
        so_far->unanswered += result == ANSWER_NONE && !is_absent;
        so_far->has_failed = result == ANSWER_FAILS;
        so_far->failing = *c;
    }
}

static bool list_failed_cases(const failure *f, case_list *failed) {
    for (const case_result *r = f->results; r < f->results + f->result_count; r++) {
        if (verdict_is_failure(r->verdict) && r->c.layer == f->c.layer &&
            case_list_add(failed, &r->c, NULL) != QC_OK) {
            return false;
        }
    }
    return true;
}

static bool changes_a_parameter(const diagnosis_run *run, const target *t) {
    FOR_EACH_FACT(fact) {
        if (!fact_is_equal(fact, &t->contract, &run->target->contract) &&
            format_has_parameter(t->format->name, t->suite->op, fact->name)) {
            return true;
        }
    }
    return false;
}

/* Some facts, such as `scale_rule`, are parameters of the call too. A kernel that obeys the
 * parameter passes under another rule only because that avoids its faulty code. One that has the
 * other rule built in passes whichever rule the call names. */
static bool obeys_changed_parameter(diagnosis_run *run, const target *t, const case_list *failed) {
    bool obeys = false;
    int trials_left = changes_a_parameter(run, t) ? MOST_PARAMETER_TRIALS : 0;
    for (size_t i = 0; i < failed->count && trials_left > 0 && !obeys; i++) {
        const check_case *c = &failed->cases[i];
        if (c->scenario != SCENARIO_PLAIN || case_work(c) > MOST_FAILED_TERMS) {
            continue;
        }
        attempt a;
        if (diagnosis_run_attempt_as(run, t, c, &a) == ANSWER_PASSES) {
            qc_call own = call_as_declared(t, a.problem.call);
            trial edited = case_trial(t, c, &a.problem);
            edited.call = &own;
            obeys = diagnosis_run_rerun(run, &a, &edited) == ANSWER_FAILS;
            trials_left--;
        }
        attempt_free(&a);
    }
    return obeys;
}

confirmation confirm_contract(diagnosis_run *run, const qc_contract *contract) {
    target other = target_declaring(run, contract);
    qc_verify_options quick = *other.options;
    quick.quick = true;
    quick.thorough = false;
    quick.part = quick.part_count = 0;
    other.options = &quick;
    case_list failed = {0};
    case_list planned = {0};
    confirmation so_far = {0};
    bool is_listed = list_failed_cases(run->failure, &failed);
    if (obeys_changed_parameter(run, &other, &failed)) {
        case_list_free(&failed);
        return so_far;
    }
    /* The failed cases come first, being the likeliest to fail again. */
    ask_list(run, &other, &failed, NULL, MOST_FAILED_TERMS, &so_far);
    is_listed = is_listed && !so_far.has_failed && plan_cases(&other, &planned, NULL) == QC_OK;
    ask_list(run, &other, &planned, &failed, MOST_PLANNED_TERMS, &so_far);
    case_list_free(&failed);
    case_list_free(&planned);
    size_t least = so_far.unanswered > 0 ? LEAST_PASSES_IN_HASTE : 1;
    so_far.holds = is_listed && !so_far.has_failed && so_far.passed >= least &&
                   run->status == QC_OK && subject_is_usable(other.subject);
    return so_far;
}

static void append_setting(message *line, bool in_python, const char *name, const char *value) {
    append_message(line, in_python ? "%s%s=%s" : "%s.%s = %s", *line->text ? ", " : "", name,
                   value);
}

/* A flag that is turned off is spelled out. Any other fact that goes is left out. */
static bool is_left_out(const contract_fact *fact, const qc_contract *contract) {
    return fact->type != MEMBER_FLAG && fact->type != MEMBER_DENIAL &&
           !fact_is_declared(fact, contract);
}

/* Appends whether a bias, act-order and symmetry are allowed, where that has changed. */
static void append_choices(const diagnosis_run *run, const qc_contract *contract, message *line,
                           message *json) {
    static const char *const in_c[] = {"QC_NEVER", "QC_ALWAYS"};
    static const char *const in_python[] = {"False", "True"};
    const qc_contract *declared = &run->target->contract;
    const bool is_python = run->target->options->python_keywords;
    const struct {
        const char *name;
        qc_choice before, after;
    } choices[] = {{"bias", declared->bias, contract->bias},
                   {"act_order", declared->act_order, contract->act_order},
                   {"symmetric", declared->symmetric, contract->symmetric}};
    for (size_t i = 0; i < LENGTH(choices); i++) {
        const bool always = choices[i].after == QC_ALWAYS;
        if (choices[i].after != choices[i].before) {
            line->id = line->id ? line->id : choices[i].name;
            append_setting(line, is_python, choices[i].name,
                           (is_python ? in_python : in_c)[always]);
            append_message(json, "%s\"%s\":%s", *json->text ? "," : "", choices[i].name,
                           always ? "true" : "false");
        }
    }
}

void offer_contract(diagnosis_run *run, const qc_contract *contract, const confirmation *evidence) {
    const qc_contract *declared = &run->target->contract;
    bool in_python = run->target->options->python_keywords;
    diagnosis *d = run->diagnosis;
    message line = {0};
    message dropped = {0};
    message json = {0};
    FOR_EACH_FACT(fact) {
        if (fact_is_equal(fact, contract, declared)) {
            continue;
        }
        line.id = line.id ? line.id : fact->name;
        const char *name = in_python ? fact->name : fact->member;
        append_message(&json, "%s\"%s\":", *json.text ? "," : "", fact->name);
        if (is_left_out(fact, contract)) {
            append_message(&dropped, "%s%s", *dropped.text ? " and " : "", name);
            append_message(&json, "null");
        } else {
            fact_spelling spelling = in_python ? SPELL_PYTHON : SPELL_C;
            append_setting(&line, in_python, name, fact_value_text(fact, contract, spelling).text);
            append_message(&json, "%s", fact_value_text(fact, contract, SPELL_JSON).text);
        }
    }
    append_choices(run, contract, &line, &json);
    if (memcmp(contract->group_sizes, declared->group_sizes, sizeof declared->group_sizes) != 0) {
        message sizes = {0};
        append_message(&sizes, in_python ? "[%" PRId64 "]" : "{%" PRId64 "}",
                       contract->group_sizes[0]);
        append_setting(&line, in_python, "group_sizes", sizes.text);
        append_message(&json, "%s\"group_sizes\":[%" PRId64 "]", *json.text ? "," : "",
                       contract->group_sizes[0]);
        line.id = line.id ? line.id : "activations";
    }
    if (!*line.text) {
        set_message(&d->declaration, line.id, "Without %s,", dropped.text);
    } else {
        set_message(&d->declaration, line.id, "%s\nWith that%s%s,", line.text,
                    *dropped.text ? ", and without " : "", dropped.text);
    }
    if (evidence->unanswered > 0) {
        append_message(&d->declaration, " it passes the %zu cases that there was time for.",
                       evidence->passed);
    } else {
        append_message(&d->declaration,
                       " it passes the small cases that failed and those of a quick run.");
    }
    snprintf(d->declared_facts, sizeof d->declared_facts, "{%.300s}", json.text);
}
