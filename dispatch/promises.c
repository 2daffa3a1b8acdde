/* The parts of a kernel's contract that only the data can settle. */
#include "dispatch/promises.h"

#include "dispatch/formats.h"
#include "formats/experts.h"
#include "formats/packing.h"

static const char SYMMETRIC_ZEROS[] = "symmetric zero points";

/* What the kernel needs and the call's layer lacks, or NULL. */
static const char *broken_by_layer(const qc_contract *contract, const packed_layer *layer) {
    if (contract->symmetric == QC_ALWAYS && !packed_layer_is_symmetric(layer)) {
        return SYMMETRIC_ZEROS;
    }
    if (contract->act_order == QC_NEVER && packed_layer_has_act_order(layer)) {
        return "a layer without act-order";
    }
    if (contract->act_order == QC_ALWAYS && layer->format->group_index != NEVER_STORED &&
        !layer->layout.dims.has_group_index && layer->tensors[0].data) {
        return "a g_idx";
    }
    return NULL;
}

static const char *broken_by_any_layer(const qc_contract *contract, const qc_call *call) {
    const char *need = NULL;
    for (int64_t expert = 0; !need && expert < max_i64(call->experts, 1); expert++) {
        qc_call one = call->experts ? expert_call(call, expert, 0, 0) : *call;
        packed_layer layer;
        if (packed_layer_of(&one, &layer, NULL) == QC_OK) {
            need = broken_by_layer(contract, &layer);
        }
    }
    return need;
}

/* `unpack` has no group size, but its zero points lie as they do in any layer with as many groups.
 * The codes of that layer must not be read. */
static bool unpacks_asymmetric_zeros(const qc_call *call) {
    const qc_tensor *zeros = qc_output(call, "zeros");
    if (strcmp(call->op, "unpack") != 0 || !tensor_present(zeros)) {
        return false;
    }
    qc_call similar = *call;
    similar.group_size = WORD_BITS;
    similar.k = qc_tensor_count(zeros) / call->n * similar.group_size;
    packed_layer layer;
    return packed_layer_of(&similar, &layer, NULL) == QC_OK && !packed_layer_is_symmetric(&layer);
}

/* What the kernel needs and the call lacks, or NULL. */
static const char *broken_promise(const qc_contract *contract, const qc_call *call) {
    if (contract->symmetric == QC_ALWAYS && unpacks_asymmetric_zeros(call)) {
        return SYMMETRIC_ZEROS;
    }
    const char *need = broken_by_any_layer(contract, call);
    if (need) {
        return need;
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
