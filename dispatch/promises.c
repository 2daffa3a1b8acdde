/* The parts of a kernel's contract that only the data can settle. */
#include "dispatch/promises.h"

#include "dispatch/formats.h"
#include "reference/gptq.h"

static bool gptq_is_symmetric(const qc_call *call) {
    const qc_tensor *qzeros = qc_input(call, "qzeros");
    if (!qzeros->data || !qc_parameter(call, "zero_rule")->name) {
        return true;
    }
    gptq_zero_rule rule = gptq_rule_of(call);
    for (int64_t group = 0; group < qzeros->shape[0]; group++) {
        const uint32_t *row = (const uint32_t *)qzeros->data + group * qzeros->shape[1];
        for (int64_t n = 0; n < call->n; n++) {
            if (gptq_read_zero(row, call->bits, rule, n) != 1 << (call->bits - 1)) {
                return false;
            }
        }
    }
    return true;
}

static bool dashq_is_symmetric(const qc_call *call) {
    const qc_tensor *zero = qc_input(call, "zero");
    for (int64_t i = 0; zero->data && i < qc_tensor_count(zero); i++) {
        if (tensor_value(zero, i) != 1 << (call->bits - 1)) {
            return false;
        }
    }
    return true;
}

/* What the kernel needs and the call lacks, or NULL. */
static const char *broken_promise(const qc_contract *contract, const qc_call *call) {
    const qc_tensor *g_idx = qc_input(call, "g_idx");
    bool is_gptq_layer = tensor_present(qc_input(call, "qzeros")) && call->group_size > 0;
    if (contract->symmetric == QC_ALWAYS &&
        !(gptq_is_symmetric(call) && dashq_is_symmetric(call))) {
        return "symmetric zero points";
    }
    if (contract->act_order == QC_NEVER && g_idx->data && !gptq_is_sequential(call)) {
        return "a layer without act-order";
    }
    if (contract->act_order == QC_ALWAYS && is_gptq_layer && !tensor_present(g_idx)) {
        return "a g_idx";
    }
    const operation *op = NULL;
    if (contract->unpacked_codes && call->group_size > 0 &&
        operation_find(call->format, call->op, &op, NULL) == QC_OK && op->is_product &&
        !tensor_present(qc_input(call, "q"))) {
        return "the unpacked codes as the input q";
    }
    return NULL;
}

qc_status kernel_check_promises(const qc_kernel *kernel, const qc_call *call, qc_error *error) {
    const char *need = broken_promise(&kernel->contract, call);
    return need ? QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                          "the kernel's contract asks for %s; qc_reference() takes any call", need)
                : QC_OK;
}
