#include "verify/diagnosis/offer.h"

#include "dispatch/facts.h"
#include "verify/plan/plan.h"

#include <inttypes.h>

/* There is no time for cases whose calls have more terms in all. */
static const double MOST_FAILED_TERMS = 0x1p26;
static const double MOST_PLANNED_TERMS = 0x1p20;

target target_declaring(const diagnosis_run *run, const qc_contract *contract) {
    target other = *run->target;
    other.contract = *contract;
    other.run = NULL;
    return other;
}

/* The kernel is asked about its own contract, which may have more group sizes than the one tried. */
static bool has_other_group_size(const qc_contract *contract, const check_case *c) {
    const int64_t *sizes = contract->group_sizes;
    return sizes[0] > 0 && sizes[1] == 0 && c->group_size > 0 && c->group_size != sizes[0];
}

/* `*is_absent` tells a case that the contract or the kernel excludes from one that had no time. */
static answer ask(diagnosis_run *run, const target *t, const check_case *c, bool *is_absent) {
    target own = *t;
    own.layer = c->layer ? t->layer : NULL;
    *is_absent = has_other_group_size(&t->contract, c) || !case_is_taken(&own, c);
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

typedef struct confirmation {
    const target *target;
    size_t passed;
    check_case *failing;
} confirmation;

static answer ask_list(diagnosis_run *run, const case_list *list, double most_terms,
                       confirmation *so_far) {
    for (size_t i = 0; i < list->count; i++) {
        const check_case *c = &list->cases[i];
        if (case_work(c) * scenario_calls(c->scenario) > most_terms ||
            (c->scenario >= SCENARIO_STREAM && !subject_has_streams(so_far->target->subject))) {
            continue;
        }
        bool is_absent = false;
        answer result = ask(run, so_far->target, c, &is_absent);
        if (result != ANSWER_PASSES && !is_absent) {
            *so_far->failing = *c;
            return result;
        }
        so_far->passed += !is_absent;
    }
    return ANSWER_PASSES;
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

answer confirm_contract(diagnosis_run *run, const qc_contract *contract, check_case *failing) {
    target other = target_declaring(run, contract);
    qc_verify_options quick = *other.options;
    quick.quick = true;
    quick.thorough = false;
    quick.part = quick.part_count = 0;
    other.options = &quick;
    case_list failed = {0};
    case_list planned = {0};
    confirmation so_far = {&other, 0, failing};
    /* The failed cases come first, being the likeliest to fail again. */
    answer result = list_failed_cases(run->failure, &failed)
                        ? ask_list(run, &failed, MOST_FAILED_TERMS, &so_far)
                        : ANSWER_NONE;
    if (result == ANSWER_PASSES) {
        result = plan_cases(&other, &planned, NULL) == QC_OK
                     ? ask_list(run, &planned, MOST_PLANNED_TERMS, &so_far)
                     : ANSWER_NONE;
    }
    case_list_free(&failed);
    case_list_free(&planned);
    return result == ANSWER_PASSES && so_far.passed == 0 ? ANSWER_NONE : result;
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

void offer_contract(diagnosis_run *run, const qc_contract *contract) {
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
    append_message(&d->declaration,
                   " it passes the small cases that failed and those of a quick run.");
    snprintf(d->declared_facts, sizeof d->declared_facts, "{%.300s}", json.text);
}
