#include "verify/experts/stacking.h"

#include "base/status.h"
#include "base/tensor.h"

static qc_tensor stack_of(const qc_tensor *part, int64_t experts) {
    qc_tensor stack = {.dtype = part->dtype, .rank = part->rank + 1, .shape = {experts}};
    memcpy(stack.shape + 1, part->shape, (size_t)part->rank * sizeof *part->shape);
    return stack;
}

qc_call stacked_call(const qc_call *ordinary, int64_t experts, routing_kind kind, int64_t slots) {
    qc_call call = {.format = ordinary->format, .op = EXPERTS_OP};
    memcpy(call.params, ordinary->params, sizeof call.params);
    qc_set_text(&call, "experts", routing_names[kind]);
    for (int i = 0; i < QC_MAX_INPUTS && ordinary->inputs[i].name; i++) {
        qc_argument input = ordinary->inputs[i];
        bool is_masked_x = kind == ROUTING_MASKED && strcmp(input.name, "x") == 0;
        if (tensor_present(&input.tensor) && (input_is_stacked(input.name) || is_masked_x)) {
            input.tensor = stack_of(&input.tensor, experts);
        }
        input.tensor.data = NULL;
        call.inputs[i] = input;
    }
    int64_t rows = qc_input(ordinary, "x")->shape[0];
    if (kind == ROUTING_TOP_K) {
        qc_set_input(&call, "expert_ids", matrix_view(NULL, QC_I32, rows, slots));
        qc_set_input(&call, "expert_weights", matrix_view(NULL, QC_F32, rows, slots));
    } else {
        qc_set_input(&call, "expert_counts", vector_view(NULL, QC_I32, experts));
    }
    return call;
}

void set_expert_part(const qc_tensor *stack, int64_t expert, const qc_tensor *part) {
    memcpy(expert_part(stack, expert).data, part->data, qc_tensor_bytes(part));
}

/* `own` has one expert's plain arrays after the inputs of `ordinary`. */
static qc_status add_plain_arrays(const qc_call *ordinary, const qc_call *own, int64_t expert,
                                  unpacked_call *unpacked, qc_error *error) {
    for (int i = 0; i < QC_MAX_INPUTS && own->inputs[i].name; i++) {
        const qc_argument *array = &own->inputs[i];
        if (!tensor_present(&array->tensor) || tensor_present(qc_input(ordinary, array->name))) {
            continue;
        }
        qc_tensor *stack = &unpacked->stacks[i];
        if (expert == 0) {
            *stack = stack_of(&array->tensor, unpacked->call.experts);
            TRY(qc_tensor_allocate(stack, error));
            qc_set_input(&unpacked->call, array->name, *stack);
        }
        set_expert_part(stack, expert, &array->tensor);
    }
    return QC_OK;
}

qc_status stack_plain_arrays(const qc_call *call, unpacked_call *unpacked, qc_error *error) {
    qc_status status = QC_OK;
    for (int64_t expert = 0; status == QC_OK && expert < call->experts; expert++) {
        qc_call ordinary = expert_call(call, expert, 0, 0);
        unpacked_call own;
        status = unpacked_call_make(&ordinary, &own, error);
        if (status == QC_OK) {
            status = add_plain_arrays(&ordinary, &own.call, expert, unpacked, error);
        }
        unpacked_call_free(&own);
    }
    return status;
}
