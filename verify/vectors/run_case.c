#include "verify/vectors/run_case.h"

#include "base/status.h"
#include "base/tensor.h"
#include "formats/experts.h"
#include "formats/packing.h"
#include "runtime/vectors/policy_vectors.h"
#include "verify/family.h"
#include "verify/operations/operations.h"
#include "verify/vectors/compare.h"
#include "verify/vectors/expert_bounds.h"

#include <stdlib.h>

#define OUTSIDE_CONTRACT "outside the kernel's contract"

#define CONCLUDE(result, value, ...)                                                               \
    (qc_describe(&(result)->why, __VA_ARGS__), (result)->verdict = (value), QC_OK)

static qc_status run_policy_case(const vector_target *tested, const vector_file *file,
                                 const cJSON *item, vector_result *result) {
    if (!tested->is_ours) {
        return CONCLUDE(result, VECTOR_SKIPPED, "policy belongs to the runtime, not to a kernel");
    }
    bool passed = false;
    qc_status status = policy_case_run(file->op, item, tested->backend, &passed, &result->why);
    result->verdict = status == QC_OK && passed ? VECTOR_PASSED : VECTOR_FAILED;
    snprintf(result->path, sizeof result->path, "runtime");
    return QC_OK;
}

static qc_status judge_refusal(const vector_case *test, qc_status status, const qc_error *message,
                               vector_result *result) {
    if (status == test->refusal) {
        result->verdict = VECTOR_PASSED;
        return QC_OK;
    }
    return CONCLUDE(result, VECTOR_FAILED, "expected %s%s; got a %s error: %s",
                    test->refusal ? "a refusal of class " : "a result",
                    test->refusal ? qc_status_name(test->refusal) : "", qc_status_name(status),
                    message->message);
}

static qc_status judge_results(const qc_kernel *kernel, const vector_case *test,
                               const qc_tensor *actual, const sum_bound *bounds,
                               vector_result *result, qc_error *error) {
    if (test->refusal) {
        return CONCLUDE(result, VECTOR_FAILED, "expected a refusal of class %s; got a result",
                        qc_status_name(test->refusal));
    }
    bool right = outputs_match(&test->call, actual, test->expected, bounds, &result->why);
    if (!right && !kernel->contract.complete) {
        TRY(operation_within_allowance(&test->call, actual, &right, error));
    }
    result->verdict = right ? VECTOR_PASSED : VECTOR_FAILED;
    return QC_OK;
}

static qc_status judge_outcome(const qc_kernel *kernel, const vector_case *test,
                               const outcome *seen, const sum_bound *bounds, vector_result *result,
                               qc_error *error) {
    snprintf(result->path, sizeof result->path, "%s", seen->path);
    result->ends_file = seen->verdict == VERDICT_HANG;
    switch (seen->verdict) {
    case VERDICT_PASSED:
        return judge_results(kernel, test, seen->outputs, bounds, result, error);
    case VERDICT_DECLINED:
        return CONCLUDE(result, VECTOR_SKIPPED, "the kernel declined it%s%s",
                        *seen->message.message ? ": " : "", seen->message.message);
    case VERDICT_NOT_TRIED:
        return CONCLUDE(result, VECTOR_SKIPPED, "%s", seen->message.message);
    case VERDICT_ERROR:
        return judge_refusal(test, seen->status, &seen->message, result);
    default:
        return CONCLUDE(result, VECTOR_FAILED, "%s", seen->message.message);
    }
}

static qc_status execute(const vector_target *tested, size_t row, const vector_case *test,
                         const sum_bound *bounds, vector_result *result, qc_error *error) {
    const qc_kernel *kernel = &tested->backend->kernels[row];
    trial plain = trial_for(&test->call, &kernel->contract);
    outcome seen;
    qc_status status = subject_run(tested->subject, row, &plain, &seen, error);
    if (status == QC_OK) {
        status = judge_outcome(kernel, test, &seen, bounds, result, error);
    }
    outcome_free(&seen);
    return status;
}

static bool choice_admits(qc_choice choice, bool fact) {
    return choice == QC_EITHER || fact == (choice == QC_ALWAYS);
}

/* The part of a groupwise product's contract that depends on the data. A kernel for zero points of
 * any value takes symmetric ones too. */
static qc_status weights_admitted(const qc_contract *contract, const qc_call *call, bool *admitted,
                                  qc_error *error) {
    packed_layer layer;
    TRY(packed_layer_of(call, &layer, error));
    *admitted = (layer.format->group_index == NEVER_STORED ||
                 choice_admits(contract->act_order, packed_layer_has_act_order(&layer))) &&
                (contract->symmetric != QC_ALWAYS || packed_layer_is_symmetric(&layer));
    return QC_OK;
}

static qc_status run_on_kernel(const vector_target *tested, size_t row, const vector_case *test,
                               vector_result *result, qc_error *error) {
    const qc_contract *contract = &tested->backend->kernels[row].contract;
    if (test->refusal && !contract->complete) {
        return CONCLUDE(result, VECTOR_SKIPPED, "a kernel need not refuse bad data");
    }
    const qc_op_info *op = NULL;
    TRY(qc_op_find(test->call.format, test->call.op, &op, error));
    bool admitted = true;
    if (format_find_product(format_find(test->call.format), test->call.op)) {
        TRY(weights_admitted(contract, &test->call, &admitted, error));
    }
    for (int64_t expert = 0; admitted && expert < test->call.experts; expert++) {
        qc_call one = expert_call(&test->call, expert, 0, 0);
        TRY(weights_admitted(contract, &one, &admitted, error));
    }
    if (!admitted) {
        return CONCLUDE(result, VECTOR_SKIPPED, OUTSIDE_CONTRACT);
    }
    sum_bound *bounds = NULL;
    if (op->kind == QC_OP_SUM && !test->refusal && tested->backend != qc_reference()) {
        qc_status status = (test->call.experts ? expert_sum_bounds : sum_bounds)(
            &test->call, contract->accumulate ? contract->accumulate : QC_F32, &bounds,
            &result->why);
        if (status == QC_ERROR_UNSUPPORTED) {
            result->verdict = VECTOR_SKIPPED;
            return QC_OK;
        }
        if (status != QC_OK) {
            return QC_FAIL(error, status, "%s", result->why.message);
        }
    }
    qc_status status = execute(tested, row, test, bounds, result, error);
    free(bounds);
    return status;
}

static const char *why_no_kernel(const vector_target *tested, const qc_call *call) {
    if (!tested->is_ours) {
        return "no kernel for this operation";
    }
    const qc_op_info *op = NULL;
    bool is_setup =
        qc_op_find(call->format, call->op, &op, NULL) == QC_OK && op->kind == QC_OP_SETUP;
    return is_setup ? "a set-up step, which runs on the reference"
                    : "this backend leaves the operation to the reference";
}

static qc_status run_format_case(const vector_target *tested, vector_case *test,
                                 vector_result *result, qc_error *error) {
    if (!backend_has_operation(tested->backend, test->call.format, test->call.op)) {
        return CONCLUDE(result, VECTOR_SKIPPED, "%s", why_no_kernel(tested, &test->call));
    }
    qc_error message;
    qc_status status = qc_plan(&test->call, &message);
    if (status == QC_OK) {
        status = qc_check_tables(&test->call, &message);
    }
    if (status != QC_OK) {
        if (status == test->refusal && !tested->is_ours) {
            return CONCLUDE(result, VECTOR_SKIPPED, "quantcheck refuses it before any kernel runs");
        }
        return judge_refusal(test, status, &message, result);
    }
    if (!test->refusal && !outputs_are_as_planned(&test->call, test->expected, &result->why)) {
        result->verdict = VECTOR_FAILED;
        return QC_OK;
    }
    for (size_t row = 0; row < tested->backend->kernel_count; row++) {
        if (subject_takes(tested->subject, row, &test->call)) {
            return run_on_kernel(tested, row, test, result, error);
        }
    }
    return CONCLUDE(result, VECTOR_SKIPPED, OUTSIDE_CONTRACT);
}

qc_status vector_run_case(const vector_target *tested, const vector_file *file, const cJSON *item,
                          vector_result *result, qc_error *error) {
    *result = (vector_result){.verdict = VECTOR_FAILED};
    if (!subject_is_usable(tested->subject)) {
        return CONCLUDE(result, VECTOR_SKIPPED, "the device is unusable after its fault");
    }
    if (vector_file_is_policy(file)) {
        return run_policy_case(tested, file, item, result);
    }
    vector_case test;
    qc_status status = QC_OK;
    if (vector_case_read(file, item, &test, &result->why) == QC_OK) {
        status = run_format_case(tested, &test, result, error);
    } else {
        error_prefix(&result->why, "malformed case");
    }
    vector_case_free(&test);
    return status;
}
