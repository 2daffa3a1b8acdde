#include "verify/attempt.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/memory_limit.h"

#include <stdlib.h>

enum {
    LARGER_ROWS = 70 /* so that even one row comes after a call on the tiled path */
};

qc_status case_plan(const target *t, const check_case *c, qc_call *call, qc_error *error) {
    *call = (qc_call){.format = t->format->name, .op = t->suite->op};
    TRY(t->suite->describe(t, c, call, error));
    return qc_plan(call, error);
}

/* A target may try a kernel under other rules than it declares, and asks about its own. */
static bool kernel_takes(const target *t, qc_call call) {
    const qc_contract *declared = &subject_backend(t->subject)->kernels[t->row].contract;
    if (!declared->complete && qc_parameter(&call, "zero_rule")->name) {
        qc_set_text(&call, "zero_rule",
                    declared->zero_rule ? declared->zero_rule : t->format->zero_rule);
    }
    if (!declared->complete && qc_parameter(&call, "scale_rule")->name) {
        qc_set_text(&call, "scale_rule", declared->scale_rule ? declared->scale_rule : "divide");
    }
    return subject_takes(t->subject, t->row, &call);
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

qc_status problem_build(const target *t, const check_case *c, problem *p, qc_error *error) {
    *p = (problem){0};
    TRY(case_plan(t, c, &p->call, error));
    for (int i = 0; i < QC_MAX_INPUTS && p->call.inputs[i].name; i++) {
        qc_tensor *input = &p->call.inputs[i].tensor;
        if (tensor_present(input)) {
            TRY(qc_tensor_allocate(input, error));
            memset(input->data, 0, qc_tensor_bytes(input));
        }
    }
    return t->suite->fill(t, c, p, error);
}

void problem_free(problem *p) {
    for (int i = 0; i < QC_MAX_INPUTS; i++) {
        qc_tensor_free(&p->call.inputs[i].tensor);
    }
    for (int i = 0; i < QC_MAX_OUTPUTS; i++) {
        qc_tensor_free(&p->expected[i]);
        qc_tensor_free(&p->bound[i]);
    }
    qc_tensor_free(&p->spread);
    qc_tensor_free(&p->unit);
    free(p->detail);
    *p = (problem){0};
}

trial case_trial(const target *t, const check_case *c, const problem *p) {
    trial made = trial_for(&p->call, &t->contract);
    made.scenario = c->scenario;
    made.placement = c->placement;
    made.strided = c->strided;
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
    double codes = (double)call->n * (double)call->k * (t->contract.unpacked_codes ? 3 : 1);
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

static qc_status reach_verdict(const target *t, attempt *a, qc_error *error) {
    outcome *result = &a->outcome;
    if (a->c.strided && !t->contract.strided && result->verdict == VERDICT_ERROR) {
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
    if (result->verdict == VERDICT_PASSED && judgement_failed(&a->judgement)) {
        result->verdict = VERDICT_WRONG;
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

qc_status attempt_run(const target *t, const check_case *c, attempt *a, qc_error *error) {
    *a = (attempt){.c = *c};
    qc_call call;
    TRY(case_plan(t, c, &call, error));
    qc_error reason = {""};
    qc_status status = kernel_takes(t, call) ? require_memory(bytes_needed(t, &call), &reason)
                                             : QC_ERROR_UNSUPPORTED;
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

void attempt_free(attempt *a) {
    problem_free(&a->problem);
    outcome_free(&a->outcome);
    free(a->judgement.mask);
    a->judgement = (judgement){0};
}
