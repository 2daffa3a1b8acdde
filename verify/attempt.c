#include "verify/attempt.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "dispatch/contract.h"
#include "dispatch/facts.h"
#include "formats/activations.h"
#include "verify/memory_limit.h"
#include "verify/plan/plan.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    LARGER_ROWS = 70, /* so that even one row comes after a call on the tiled path */
    STREAM_SCENARIO = 0x7363656e
};

/* A declined case that costs more than this is compared with one other probe, and not two. */
static const double COSTLY_CASE = 0x1p22;

qc_status case_plan(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    *call = (qc_call){.format = t->format->name, .op = t->suite->op};
    if (c->view != VIEW_NONE && (!t->contract.views || c->strided)) {
        return QC_FAIL(error, QC_ERROR_VALUE, "only a kernel that declares views gets them");
    }
    if (c->scenario == SCENARIO_BATCH && c->m < 2) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "a batch needs several rows");
    }
    TRY(t->suite->describe(t, c, call, error));
    return qc_plan(call, error);
}

const qc_contract *target_own_contract(const target *t) {
    return &subject_backend(t->subject)->kernels[t->row].contract;
}

qc_call call_as_declared(const target *t, qc_call call) {
    const qc_contract *declared = target_own_contract(t);
    FOR_EACH_FACT(fact) {
        const char *usual = fact_usual_choice(fact, t->format);
        if (usual && !declared->complete && qc_parameter(&call, fact->name)->name) {
            qc_set_text(&call, fact->name,
                        fact_word(fact, declared) ? fact_word(fact, declared) : usual);
        }
    }
    if (!declared->complete && qc_parameter(&call, "expert_alignment")->name) {
        qc_set_int(&call, "expert_alignment", max_i64(declared->expert_alignment, 1));
    }
    if (declared->activations && qc_parameter(&call, "divisor")->name) {
        activation_facts facts;
        activation_facts_of(declared, &facts, NULL);
        qc_set_real(&call, "divisor", facts.scheme.divisor);
        qc_set_text(&call, "ties", facts.ties == TIES_AWAY ? "away" : "even");
    }
    return call;
}

/* A target may try a kernel under other rules than it declares, and asks about its own. */
static bool kernel_takes(const target *t, qc_call call) {
    qc_call own = call_as_declared(t, call);
    return subject_takes(t->subject, t->row, &own);
}

bool case_is_taken(const target *t, const check_case *c) {
    qc_call call;
    return case_plan(t, c, &call, NULL) == QC_OK && kernel_takes(t, call);
}

check_case case_earlier(const target *t, const check_case *c) {
    check_case earlier = *c;
    earlier.seed = ~c->seed;
    earlier.scenario = SCENARIO_PLAIN;
    if (c->scenario != SCENARIO_AFTER_LARGE) {
        return earlier;
    }
    /* The last two suit kernels that take only aligned sizes, or only small ones. */
    int64_t size = c->m ? c->m : c->n;
    const int64_t larger[] = {size + LARGER_ROWS, round_up(size + 1, 128), 2 * size};
    for (size_t i = 0; i < LENGTH(larger); i++) {
        check_case candidate = earlier;
        *(c->m ? &candidate.m : &candidate.n) = larger[i];
        if (case_is_taken(t, &candidate)) {
            return candidate;
        }
    }
    return earlier;
}

trial case_trial(const target *t, const check_case *c, const problem *p) {
    trial made = trial_for(&p->call, &t->contract);
    made.scenario = c->scenario;
    made.placement = c->placement;
    made.strided = c->strided;
    made.view = c->view;
    memcpy(made.viewed, c->viewed, sizeof made.viewed);
    made.seed = case_seed(t->suite, c, STREAM_SCENARIO);
    const qc_op_info *op = NULL;
    qc_op_find(p->call.format, p->call.op, &op, NULL);
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (op->outputs[i].flags & QC_ARG_OPTIONAL && !tensor_present(&p->expected[i])) {
            made.omitted |= QC_BIT(i);
        }
    }
    return made;
}

/* Inputs exist as the problem's, the worker's and the kernel's; outputs also as the answer. */
static double bytes_needed(const target *t, const qc_call *call) {
    double tensors = 0;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        tensors += (double)qc_tensor_bytes(&call->inputs[i].tensor);
    }
    double outputs = 0;
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        outputs += (double)qc_tensor_bytes(&call->outputs[i].tensor);
    }
    double copies = subject_is_isolated(t->subject) ? 3 : 2;
    double codes = fmax((double)call->experts, 1) * (double)call->n * (double)call->k *
                   (t->contract.unpacked_codes ? 3 : 1);
    return copies * (tensors + outputs) + 1.5 * outputs + codes;
}

static qc_status judge(const target *t, attempt *a, const qc_tensor *outputs, qc_error *error) {
    free(a->judgement.mask);
    a->judgement = (judgement){0};
    return (t->suite->judge ? t->suite->judge : judge_outputs)(&a->problem, outputs, &a->judgement,
                                                               error);
}

static bool has_outputs(const outcome *result) {
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        if (result->outputs[i].data) {
            return true;
        }
    }
    return false;
}

static void judge_refusal(outcome *result) {
    if (result->verdict == VERDICT_ERROR) {
        *result = (outcome){.seconds = result->seconds};
    } else if (result->verdict == VERDICT_PASSED) {
        result->verdict = VERDICT_NOT_REFUSED;
        qc_describe(&result->message, "it accepted data that the format refuses");
    }
}

/* A layout that the kernel did not promise to take may be refused in any way. */
static bool may_refuse(const target *t, const attempt *a) {
    bool has_batch_axes = a->problem.call.inputs[0].tensor.rank > 2 && !a->c.experts;
    return (a->c.strided && !t->contract.strided) || a->c.view != VIEW_NONE ||
           (has_batch_axes && !t->contract.complete);
}

static qc_status reach_verdict(const target *t, attempt *a, qc_error *error) {
    outcome *result = &a->outcome;
    if (result->verdict == VERDICT_ERROR && may_refuse(t, a)) {
        result->verdict = VERDICT_DECLINED;
    }
    if (a->problem.refusal != QC_OK) {
        judge_refusal(result);
        return QC_OK;
    }
    if (!has_outputs(result)) {
        return QC_OK;
    }
    TRY(judge(t, a, result->outputs, error));
    if (result->verdict == VERDICT_UNREPEATABLE) {
        /* Of two different answers, show the one that is wrong. */
        for (int i = 0; i < QC_MAX_OUTPUTS && !judgement_failed(&a->judgement); i++) {
            qc_tensor later = result->outputs[i];
            result->outputs[i] = result->first_outputs[i];
            result->first_outputs[i] = later;
        }
        TRY(judge(t, a, result->outputs, error));
        if (t->contract.nondeterministic) {
            result->verdict = VERDICT_PASSED;
            result->message = (qc_error){""};
        }
    }
    bool wrong = judgement_failed(&a->judgement);
    /* Where x was rewritten between them, calls that differ are no sign of a race. */
    bool stale = result->verdict == VERDICT_STALE ||
                 (result->verdict == VERDICT_UNREPEATABLE && a->c.scenario == SCENARIO_NEW_X);
    if (wrong && (result->verdict == VERDICT_PASSED || stale)) {
        result->verdict = VERDICT_WRONG;
    }
    if (result->verdict == VERDICT_PASSED && result->differing_batch &&
        t->contract.batch_invariant) {
        result->verdict = VERDICT_BATCH_VARIANT;
        qc_describe(&result->message,
                    "a row has other bits among %" PRId64 " rows than among %" PRId64
                    ", though the contract declares batch_invariant",
                    result->differing_batch, a->c.m);
    }
    return QC_OK;
}

static qc_status build_and_run(const target *t, attempt *a, qc_error *error) {
    problem earlier = {0};
    bool has_earlier = a->c.scenario >= SCENARIO_NEW_WEIGHTS;
    qc_status status = problem_build(t, &a->c, &a->problem, error);
    if (status == QC_OK && has_earlier) {
        check_case before = case_earlier(t, &a->c);
        status = problem_build(t, &before, &earlier, error);
    }
    if (status == QC_OK) {
        trial made = case_trial(t, &a->c, &a->problem);
        made.earlier = has_earlier ? &earlier.call : NULL;
        status = subject_run(t->subject, t->row, &made, &a->outcome, error);
    }
    problem_free(&earlier);
    return status == QC_OK ? reach_verdict(t, a, error) : status;
}

/* A `supports` that says no gives no reason. */
static qc_status decline(const target *t, qc_call call, qc_error *reason) {
    const qc_call own = call_as_declared(t, call);
    const char *limit = contract_excluding_fact(target_own_contract(t), &own);
    if (limit) {
        qc_describe(reason, "the case is outside what the kernel declares as `%s`", limit);
    }
    return QC_ERROR_UNSUPPORTED;
}

static qc_status run_once(const target *t, const check_case *c, attempt *a, qc_error *error) {
    *a = (attempt){.c = *c};
    qc_call call;
    TRY(case_plan(t, c, &call, error));
    qc_error reason = {""};
    qc_status status = kernel_takes(t, call) ? require_memory(bytes_needed(t, &call), &reason)
                                             : decline(t, call, &reason);
    if (status == QC_OK) {
        status = build_and_run(t, a, &reason);
    }
    if (status == QC_ERROR_UNSUPPORTED || status == QC_ERROR_MEMORY) {
        attempt_free(a);
        a->outcome = (outcome){
            .verdict = status == QC_ERROR_MEMORY ? VERDICT_NOT_TRIED : VERDICT_DECLINED,
            .message = reason,
        };
        return QC_OK;
    }
    return status == QC_OK ? QC_OK : QC_FAIL(error, status, "%s", reason.message);
}

/* Lists probes whose data really has what the case's options say, such as uneven zero points: a
 * kernel may decline an option by looking at the data. Returns their number. */
static int list_control_probes(const target *t, const check_case *c, int32_t *probes) {
    case_space space;
    t->suite->describe_space(t, &space);
    int count = 0;
    int32_t exact = c->probe == space.plain_probe ? space.bias_probe : space.plain_probe;
    if (exact != c->probe) {
        probes[count++] = exact;
    }
    if (space.realistic_probe != c->probe && case_cost(c) < COSTLY_CASE) {
        probes[count++] = space.realistic_probe;
    }
    return count;
}

/* A kernel may decline shapes, types and options, but not the values that it gets wrong. */
static qc_status check_decline(const target *t, attempt *a, qc_error *error) {
    int32_t probes[2];
    int count = list_control_probes(t, &a->c, probes);
    for (int i = 0; i < count && a->outcome.verdict == VERDICT_DECLINED; i++) {
        check_case other = a->c;
        other.probe = probes[i];
        attempt control;
        qc_status status =
            case_is_taken(t, &other) ? run_once(t, &other, &control, error) : QC_ERROR_UNSUPPORTED;
        if (status == QC_ERROR_UNSUPPORTED) {
            continue;
        }
        verdict seen = control.outcome.verdict;
        attempt_free(&control);
        TRY(status);
        if (seen == VERDICT_PASSED || seen == VERDICT_WRONG) {
            qc_error reason = a->outcome.message;
            a->outcome.verdict = VERDICT_DECLINED_DATA;
            qc_describe(&a->outcome.message,
                        "it declined this call, but took the same shapes, types and options with "
                        "the values of the probe %s%s%s",
                        t->suite->probes[other.probe], *reason.message ? "; it said: " : "",
                        reason.message);
        }
    }
    return QC_OK;
}

qc_status attempt_run(const target *t, const check_case *c, attempt *a, qc_error *error) {
    TRY(run_once(t, c, a, error));
    /* The problem exists only if the kernel saw its data. */
    a->declined_when_called = a->outcome.verdict == VERDICT_DECLINED && a->problem.call.op;
    if (!a->declined_when_called || c->layer) {
        return QC_OK;
    }
    problem_free(&a->problem);
    return check_decline(t, a, error);
}

bool case_is_run_when_called(const target *t, const check_case *c) {
    attempt a;
    bool taken = run_once(t, c, &a, NULL) == QC_OK && a.outcome.verdict != VERDICT_DECLINED;
    attempt_free(&a);
    return taken;
}

void attempt_free(attempt *a) {
    problem_free(&a->problem);
    outcome_free(&a->outcome);
    free(a->judgement.mask);
    a->judgement = (judgement){0};
}
