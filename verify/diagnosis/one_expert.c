/* A fault inside one expert's product is that of an ordinary kernel. So the kernel of experts is
 * wrapped as one: every expert gets a copy of the layer, and one of them all the rows. No mistake
 * of routing shows then, and all that diagnosis knows of products applies. */
#include "base/clock.h"
#include "base/tensor.h"
#include "verify/diagnosis/experts.h"
#include "verify/experts/experts.h"
#include "verify/experts/stacking.h"

/* The wrapping kernel's context. */
typedef struct one_expert {
    const target *whole;
    const qc_call *like; /* a call whose routing parameters, experts and slots are kept */
    int32_t expert;
} one_expert;

static qc_status plan_stacked(const one_expert *chosen, const qc_call *ordinary, qc_call *call,
                              qc_error *error) {
    const qc_call *like = chosen->like;
    int64_t alignment = row_layout_of(like).alignment;
    qc_call padded = *ordinary;
    qc_set_input(&padded, "x",
                 matrix_view(NULL, ordinary->dtype, round_up(ordinary->m, alignment), ordinary->k));
    *call = stacked_call(&padded, like->experts, routing_of(like),
                         qc_input(like, "expert_ids")->shape[1]);
    qc_set_int(call, "expert_alignment", alignment);
    return qc_plan(call, error);
}

static bool supports(const qc_call *ordinary) {
    const one_expert *chosen = ordinary->context;
    qc_call call;
    return plan_stacked(chosen, ordinary, &call, NULL) == QC_OK &&
           subject_takes(chosen->whole->subject, chosen->whole->row, &call);
}

static int64_t first_row(const one_expert *chosen, const qc_call *call) {
    return chosen->expert * row_layout_of(call).capacity;
}

/* Under top-k the other slots have other experts, and no weight. */
static void route_to_expert(const one_expert *chosen, const qc_call *call, int64_t rows) {
    if (routing_of(call) != ROUTING_TOP_K) {
        ((int32_t *)qc_input(call, "expert_counts")->data)[chosen->expert] = (int32_t)rows;
        return;
    }
    int32_t *ids = qc_input(call, "expert_ids")->data;
    float *weights = qc_input(call, "expert_weights")->data;
    int64_t slots = qc_input(call, "expert_ids")->shape[1];
    for (int64_t i = 0; i < rows * slots; i++) {
        ids[i] = (int32_t)((chosen->expert + i % slots) % call->experts);
        weights[i] = i % slots == 0;
    }
}

static qc_status fill_stacked(const one_expert *chosen, const qc_call *ordinary, qc_call *call,
                              qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_tensor *own = &call->inputs[i].tensor;
        const char *name = call->inputs[i].name;
        const qc_tensor *given = qc_input(ordinary, name);
        if (!tensor_present(own)) {
            continue;
        }
        TRY(qc_tensor_allocate(own, error));
        memset(own->data, 0, qc_tensor_bytes(own));
        if (input_is_stacked(name)) {
            for (int64_t expert = 0; expert < call->experts; expert++) {
                set_expert_part(own, expert, given);
            }
        } else if (tensor_present(given)) {
            int64_t start = strcmp(name, "x") == 0 ? first_row(chosen, call) * call->k : 0;
            memcpy((char *)own->data + (size_t)start * qc_dtype_bytes(own->dtype), given->data,
                   qc_tensor_bytes(given));
        }
    }
    route_to_expert(chosen, call, ordinary->m);
    return QC_OK;
}

static qc_status run_stacked(const one_expert *chosen, const qc_call *ordinary, qc_call *call,
                             outcome *seen, qc_error *error) {
    const target *t = chosen->whole;
    TRY(plan_stacked(chosen, ordinary, call, error));
    TRY(fill_stacked(chosen, ordinary, call, error));
    trial plain = trial_for(call, &t->contract);
    TRY(subject_run(t->subject, t->row, &plain, seen, error));
    if (seen->verdict != VERDICT_PASSED) {
        return QC_FAIL(error,
                       seen->verdict == VERDICT_DECLINED ? QC_ERROR_UNSUPPORTED : QC_ERROR_STATE,
                       "%s", seen->message.message);
    }
    const qc_tensor *y = qc_output(ordinary, "y");
    size_t start = (size_t)(first_row(chosen, call) * call->n) * qc_dtype_bytes(y->dtype);
    memcpy(y->data, (const char *)seen->outputs[0].data + start, qc_tensor_bytes(y));
    return QC_OK;
}

static qc_status run_one_expert(const qc_call *ordinary, qc_error *error) {
    problem stacked = {0};
    outcome seen = {0};
    qc_status status = run_stacked(ordinary->context, ordinary, &stacked.call, &seen, error);
    outcome_free(&seen);
    problem_free(&stacked);
    return status;
}

/* The whole kernel is given its plain arrays when it is called, and no call has a stride. */
static qc_contract wrapped_contract(qc_contract contract) {
    contract.experts = NULL;
    contract.expert_alignment = 0;
    contract.unrouted_slots = contract.unpacked_codes = contract.strided = contract.views = false;
    return contract;
}

static bool gives_wrong_result(const target *t, const check_case *c) {
    attempt a;
    bool is_wrong = attempt_run(t, c, &a, NULL) == QC_OK && a.outcome.verdict == VERDICT_WRONG;
    attempt_free(&a);
    return is_wrong;
}

static qc_status diagnose_wrapped(const diagnosis_run *run, one_expert *chosen, const check_case *c,
                                  diagnosis *d) {
    const target *whole = run->target;
    target one = one_expert_target(whole);
    const qc_kernel *own = &subject_backend(whole->subject)->kernels[whole->row];
    const qc_kernel kernel = {
        own->format,          one.suite->op,         wrapped_contract(own->contract),
        .supports = supports, .run = run_one_expert, .context = chosen};
    const qc_backend backend = {QC_ABI_VERSION, "one expert", "cpu", &kernel, 1};
    TRY(subject_open(&(qc_verify_options){.backend = &backend}, &one.subject, run->error));
    one.row = 0;
    one.contract = wrapped_contract(whole->contract);
    failure f = {&one, *c, VERDICT_WRONG, .budget_seconds = run->deadline - monotonic_seconds()};
    bool goes_on = f.budget_seconds > 0 && gives_wrong_result(&one, c);
    qc_status status = goes_on ? diagnose(&f, d, run->error) : QC_OK;
    subject_close(one.subject);
    return status;
}

static bool diagnose_expert(diagnosis_run *run, const attempt *a, const routing *r,
                            int32_t expert) {
    one_expert chosen = {run->target, &a->problem.call, expert};
    check_case c = one_expert_case(run->target, &a->c, r->counts[chosen.expert]);
    diagnosis d = {0};
    run->status = diagnose_wrapped(run, &chosen, &c, &d);
    if (run->status != QC_OK || !d.cause.id || strcmp(d.cause.id, "none") == 0) {
        return false;
    }
    set_message(&run->diagnosis->cause, d.cause.id, "With all the rows sent to expert %d: %s",
                chosen.expert, d.cause.text);
    return true;
}

/* Any of the first wrong row's experts may be the one. */
static bool diagnose_suspects(diagnosis_run *run, const attempt *a, const routing *r) {
    int64_t first = a->judgement.first / a->c.n * r->slots;
    for (int64_t i = first; i < first + r->slots && diagnosis_run_goes_on(run); i++) {
        if (r->ids[i] != NO_EXPERT && r->weights[i] != 0 && diagnose_expert(run, a, r, r->ids[i])) {
            return true;
        }
    }
    return false;
}

bool find_cause_in_one_expert(diagnosis_run *run, const check_case *failing) {
    attempt a;
    routing r = {0};
    if (diagnosis_run_attempt(run, failing, &a) == ANSWER_FAILS) {
        run->status = routing_read(&a.problem.call, &r, run->error);
    }
    bool found = run->status == QC_OK && r.counts && diagnose_suspects(run, &a, &r);
    routing_free(&r);
    attempt_free(&a);
    return found;
}
