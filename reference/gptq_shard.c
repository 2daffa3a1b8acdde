/* One part of a GPTQ layer that is split for tensor parallelism. */
#include "reference/gptq.h"

enum {
    AXIS_COLUMN,
    AXIS_ROW
};
static const char *const axes[] = {"column", "row", NULL};

static const char *const tensor_names[] = {"qweight", "qzeros", "scales", "g_idx", "bias"};

enum {
    WHOLE = -1
};

/* The dimension along which a tensor is cut, or WHOLE. */
static int cut_dimension(const qc_call *call, int axis, const char *name) {
    if (axis == AXIS_COLUMN) {
        return strcmp(name, "g_idx") == 0 ? WHOLE : qc_input(call, name)->rank - 1;
    }
    if (strcmp(name, "qweight") == 0 || strcmp(name, "g_idx") == 0) {
        return 0;
    }
    int64_t groups = input_length(call, "scales", 0);
    bool groups_follow_rows =
        groups > 1 && groups == ceil_div(call->k, call->group_size) && gptq_is_sequential(call);
    return groups_follow_rows && strcmp(name, "bias") != 0 ? 0 : WHOLE;
}

static qc_status check_split(const qc_call *call, int axis, int64_t parts, qc_error *error) {
    const char *letter = axis == AXIS_COLUMN ? "N" : "K";
    int64_t length = axis == AXIS_COLUMN ? call->n : call->k;
    if (length % parts != 0 || length / parts * call->bits % 32 != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "%s = %" PRId64 " does not split into %" PRId64
                       " equal parts of whole words at %d bits",
                       letter, length, parts, call->bits);
    }
    if (axis == AXIS_ROW && parts > 1 && input_length(call, "scales", 0) > 1 &&
        length / parts % call->group_size != 0) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "parts of %" PRId64 " inputs would cut a group of %" PRId64, length / parts,
                       call->group_size);
    }
    return QC_OK;
}

static qc_status plan_shard(qc_call *call, qc_error *error) {
    int axis;
    TRY(param_choice(call, "axis", axes, &axis, error));
    int64_t parts = int_param(call, "parts");
    int64_t rank = int_param(call, "rank");
    if (rank < 0 || rank >= parts) {
        return QC_FAIL(error, QC_ERROR_VALUE,
                       "rank is %" PRId64 " and parts is %" PRId64 "; expected 0 <= rank < parts",
                       rank, parts);
    }
    TRY(gptq_plan_layer(call, error));
    TRY(EXPECT(call, error, "bias", FLOAT_TYPES, call->n));
    TRY(check_split(call, axis, parts, error));

    for (size_t i = 0; i < LENGTH(tensor_names); i++) {
        const char *name = tensor_names[i];
        qc_tensor part = *qc_input(call, name);
        /* Row parts are summed, so only one of them may add the bias. */
        if (!tensor_present(&part) || (axis == AXIS_ROW && rank > 0 && strcmp(name, "bias") == 0)) {
            continue;
        }
        int dimension = cut_dimension(call, axis, name);
        if (dimension != WHOLE) {
            part.shape[dimension] /= parts;
        }
        declare_output(call, name, part.dtype, part.rank, part.shape);
    }
    return QC_OK;
}

static void copy_part(const qc_tensor *whole, const qc_tensor *part, int dimension, int64_t rank) {
    int64_t runs = dimension == 1 ? whole->shape[0] : 1;
    size_t whole_run = qc_tensor_bytes(whole) / runs;
    size_t part_run = qc_tensor_bytes(part) / runs;
    size_t offset = dimension == WHOLE ? 0 : rank * part_run;
    for (int64_t run = 0; run < runs; run++) {
        memcpy((char *)part->data + run * part_run,
               (const char *)whole->data + run * whole_run + offset, part_run);
    }
}

static qc_status shard(const qc_call *call, qc_error *error) {
    int axis;
    TRY(param_choice(call, "axis", axes, &axis, error));
    for (size_t i = 0; i < LENGTH(tensor_names); i++) {
        const char *name = tensor_names[i];
        if (tensor_present(qc_output(call, name))) {
            copy_part(qc_input(call, name), qc_output(call, name), cut_dimension(call, axis, name),
                      int_param(call, "rank"));
        }
    }
    int32_t *g_idx = output_data(call, "g_idx");
    if (g_idx && cut_dimension(call, axis, "scales") == 0) {
        int32_t first_group = g_idx[0];
        int64_t count = qc_tensor_count(qc_output(call, "g_idx"));
        for (int64_t k = 0; k < count; k++) {
            g_idx[k] -= first_group;
        }
    }
    return QC_OK;
}

const operation gptq_shard_operation = {
    .info = {.name = "shard",
             .kind = QC_OP_SETUP,
             .params = {GPTQ_GROUPS, REQUIRED_TEXT("axis"), REQUIRED_INT("parts"),
                        REQUIRED_INT("rank")},
             .inputs = {{"qweight"}, {"qzeros"}, {"scales"}, OPTIONAL("g_idx"), OPTIONAL("bias")},
             .outputs = {{"qweight"}, {"qzeros"}, {"scales"}, {"g_idx"}, {"bias"}}},
    .plan = plan_shard,
    .check_tables = gptq_check_g_idx,
    .run = shard,
};
