#include "formats/experts.h"

#include "base/tensor.h"

const char *const routing_names[ROUTING_KINDS + 1] = {
    [ROUTING_COUNTS] = "counts", [ROUTING_MASKED] = "masked", [ROUTING_TOP_K] = "top-k"};

routing_kind routing_named(const char *name) {
    int kind = ROUTING_COUNTS;
    while (name && kind < ROUTING_KINDS && strcmp(routing_names[kind], name) != 0) {
        kind++;
    }
    return (routing_kind)kind;
}

routing_kind routing_of(const qc_call *call) {
    return routing_named(qc_parameter(call, "experts")->text);
}

int64_t slots_per_row(const qc_call *call) {
    const qc_tensor *ids = qc_input(call, "expert_ids");
    return tensor_present(ids) ? ids->shape[1] : 1;
}

row_layout row_layout_of(const qc_call *call) {
    return (row_layout){
        .alignment = qc_parameter(call, "expert_alignment")->integer,
        .capacity = routing_of(call) == ROUTING_MASKED ? call->m / call->experts : 0,
    };
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_about_routing(const char *name) {
    return starts_with(name, "expert") || strcmp(name, "unrouted_slots") == 0;
}

bool input_is_stacked(const char *name) {
    return strcmp(name, "x") != 0 && !starts_with(name, "x_") && !is_about_routing(name);
}

/* The CUDA module links this file, but not qc_dtype_bytes. */
static int64_t element_bytes(qc_dtype dtype) {
    if (dtype == QC_I8 || dtype == QC_U8) {
        return 1;
    }
    return dtype == QC_F64 || dtype == QC_I64 ? (int64_t)sizeof(double)
                                              : float_bits(dtype) / BYTE_BITS;
}

static void *element_at(const qc_tensor *tensor, int64_t index) {
    return tensor->data ? (char *)tensor->data + index * element_bytes(tensor->dtype) : NULL;
}

qc_tensor expert_part(const qc_tensor *stacked, int64_t expert) {
    if (!tensor_present(stacked)) {
        return *stacked;
    }
    qc_tensor part = {.data = element_at(stacked, expert * qc_stride(stacked, 0)),
                      .dtype = stacked->dtype,
                      .rank = stacked->rank - 1};
    memcpy(part.shape, stacked->shape + 1, (size_t)part.rank * sizeof *part.shape);
    return part;
}

static qc_tensor rows_of(const qc_tensor *all, int64_t first, int64_t count) {
    qc_tensor rows = matrix_view(element_at(all, first * tensor_row_stride(all)), all->dtype, count,
                                 all->shape[all->rank - 1]);
    rows.row_stride = all->row_stride;
    return rows;
}

qc_call expert_call(const qc_call *call, int64_t expert, int64_t first, int64_t count) {
    qc_call one = *call;
    one.op = format_fullest_product(format_find(call->format))->op;
    one.m = count;
    one.experts = 0;
    one.outputs[0].tensor = rows_of(qc_output(call, "y"), first, count);
    memset(one.params, 0, sizeof one.params);
    for (int i = 0, kept = 0; i < QC_MAX_PARAMS && call->params[i].name; i++) {
        if (!is_about_routing(call->params[i].name)) {
            one.params[kept++] = call->params[i];
        }
    }
    memset(one.inputs, 0, sizeof one.inputs);
    for (int i = 0, kept = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_argument input = call->inputs[i];
        if (input_is_stacked(input.name)) {
            input.tensor = expert_part(&input.tensor, expert);
        } else if (strcmp(input.name, "x") == 0) {
            input.tensor = rows_of(&input.tensor, first, count);
        }
        if (!is_about_routing(input.name)) {
            one.inputs[kept++] = input;
        }
    }
    return one;
}
