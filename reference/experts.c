#include "reference/experts.h"

#include "reference/exact_sum.h"
#include "reference/product.h"

#include <stdlib.h>

enum {
    BY_COUNTS,
    MASKED,
    TOP_K
};
static const char *const ROUTINGS[] = {"counts", "masked", "top-k", NULL};

enum {
    MOST_SLOTS = 256,
    MOST_ALIGNMENT = 1 << 16,
    NO_EXPERT = -1
};

static void describe(qc_op_info *info) {
    op_add_param(info, (qc_param_info)TEXT_PARAM("experts", "counts"));
    op_add_param(info, (qc_param_info)INT_PARAM("expert_alignment", 1));
    op_add_param(info, (qc_param_info)BOOL_PARAM("unrouted_slots", false));
    op_add_input(info, (qc_argument_info)OPTIONAL("expert_counts"));
    op_add_input(info, (qc_argument_info)OPTIONAL("expert_ids"));
    op_add_input(info, (qc_argument_info)OPTIONAL("expert_weights"));
}

static int routing_of(const qc_call *call) {
    int routing = BY_COUNTS;
    param_choice(call, "experts", ROUTINGS, &routing, NULL);
    return routing;
}

static bool is_stacked(const operation *gemm, const qc_argument *input) {
    for (int i = 0; i < QC_MAX_INPUTS && gemm->info.inputs[i].name; i++) {
        if (strcmp(gemm->info.inputs[i].name, input->name) == 0) {
            return (gemm->info.inputs[i].flags & QC_ARG_WEIGHT) && tensor_present(&input->tensor);
        }
    }
    return false;
}

static qc_tensor without_first_axis(const qc_tensor *stacked, int64_t index) {
    qc_tensor part = {.dtype = stacked->dtype, .rank = stacked->rank - 1};
    memcpy(part.shape, stacked->shape + 1, (size_t)part.rank * sizeof *part.shape);
    if (stacked->data) {
        part.data = (char *)stacked->data + (size_t)index * qc_tensor_bytes(&part);
    }
    return part;
}

/* The call with one expert's weights. Its x and y are still those of all the experts. */
static qc_call with_expert(const operation *gemm, const qc_call *call, int64_t expert) {
    qc_call one = *call;
    for (int i = 0; i < QC_MAX_INPUTS && one.inputs[i].name; i++) {
        if (is_stacked(gemm, &one.inputs[i])) {
            one.inputs[i].tensor = without_first_axis(&one.inputs[i].tensor, expert);
        }
    }
    return one;
}

static qc_status plan_expert_count(const operation *gemm, qc_call *call, qc_error *error) {
    const char *first = NULL;
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        const qc_argument *input = &call->inputs[i];
        const qc_tensor *tensor = &input->tensor;
        if (!is_stacked(gemm, input)) {
            continue;
        }
        if (tensor->rank < 2 || tensor->shape[0] < 1 || tensor->shape[0] > INT32_MAX) {
            return QC_FAIL(error, QC_ERROR_SHAPE,
                           "%s has shape %s; expected a leading axis of 1 or more experts before "
                           "the axes that it has in %s",
                           input->name, tensor_shape_text(tensor).text, gemm->info.name);
        }
        if (first && tensor->shape[0] != call->experts) {
            return QC_FAIL(error, QC_ERROR_SHAPE,
                           "%s has shape %s; expected a leading axis of %" PRId64
                           " experts, as in %s",
                           input->name, tensor_shape_text(tensor).text, call->experts, first);
        }
        first = first ? first : input->name;
        call->experts = tensor->shape[0];
    }
    return QC_OK;
}

/* The format's own product checks one expert's tensors, and the type and the width of x. */
static qc_status plan_one_expert(const operation *gemm, qc_call *call, qc_error *error) {
    const qc_tensor *x = qc_input(call, "x");
    if (routing_of(call) == MASKED) {
        TRY(EXPECT(call, error, "x", FLOAT_TYPES, call->experts, ANY, ANY));
    } else {
        TRY(EXPECT(call, error, "x", FLOAT_TYPES, ANY, ANY));
    }
    qc_call one = with_expert(gemm, call, 0);
    qc_set_input(&one, "x",
                 matrix_view(NULL, x->dtype, x->shape[x->rank - 2], x->shape[x->rank - 1]));
    qc_status status = gemm->plan(&one, error);
    if (status == QC_ERROR_SHAPE) {
        error_prefix(error, "in each of the %" PRId64 " experts", call->experts);
    }
    TRY(status);
    call->m = routing_of(call) == MASKED ? call->experts * one.m : one.m;
    call->n = one.n;
    call->k = one.k;
    call->group_size = one.group_size;
    call->bits = one.bits;
    call->dtype = one.dtype;
    qc_tensor y = *x;
    y.shape[y.rank - 1] = call->n;
    declare_output(call, "y", call->dtype, y.rank, y.shape);
    return QC_OK;
}

static qc_status require_table(const qc_call *call, const char *name, bool wanted,
                               qc_error *error) {
    if (tensor_present(qc_input(call, name)) == wanted) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_VALUE, "the input %s is %s; experts is '%s', which %s", name,
                   wanted ? "missing" : "given", ROUTINGS[routing_of(call)],
                   wanted ? "needs it" : "has none");
}

static qc_status plan_routing_params(const qc_call *call, qc_error *error) {
    int routing = BY_COUNTS;
    TRY(param_choice(call, "experts", ROUTINGS, &routing, error));
    int64_t alignment = int_param(call, "expert_alignment");
    if (alignment < 1 || alignment > MOST_ALIGNMENT) {
        return QC_FAIL(error, QC_ERROR_VALUE, "expert_alignment is %" PRId64 "; expected 1 to %d",
                       alignment, MOST_ALIGNMENT);
    }
    if (alignment > 1 && routing != BY_COUNTS) {
        return QC_FAIL(error, QC_ERROR_VALUE, "expert_alignment goes only with experts 'counts'");
    }
    if (int_param(call, "unrouted_slots") && routing != TOP_K) {
        return QC_FAIL(error, QC_ERROR_VALUE, "unrouted_slots goes only with experts 'top-k'");
    }
    TRY(require_table(call, "expert_counts", routing != TOP_K, error));
    TRY(require_table(call, "expert_ids", routing == TOP_K, error));
    return require_table(call, "expert_weights", routing == TOP_K, error);
}

static qc_status plan(const operation *gemm, qc_call *call, qc_error *error) {
    TRY(plan_routing_params(call, error));
    TRY(plan_expert_count(gemm, call, error));
    TRY(plan_one_expert(gemm, call, error));
    TRY(EXPECT(call, error, "expert_counts", QC_BIT(QC_I32), call->experts));
    TRY(EXPECT(call, error, "expert_ids", QC_BIT(QC_I32), call->m, SOME));
    int64_t slots = input_length(call, "expert_ids", 1);
    if (slots > MOST_SLOTS) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "expert_ids has %" PRId64 " slots in a row; expected at most %d", slots,
                       MOST_SLOTS);
    }
    return EXPECT(call, error, "expert_weights", QC_BIT(QC_F32), call->m, slots);
}

static qc_status check_tables(const operation *gemm, const qc_call *call, qc_error *error) {
    for (int64_t expert = 0; gemm->check_tables && expert < call->experts; expert++) {
        qc_call one = with_expert(gemm, call, expert);
        qc_status status = gemm->check_tables(&one, error);
        if (status != QC_OK) {
            error_prefix(error, "expert %" PRId64, expert);
            return status;
        }
    }
    return QC_OK;
}

/* Where the rows of the expert after this one start. */
static int64_t next_start(const qc_call *call, int64_t start, int64_t count) {
    if (routing_of(call) == MASKED) {
        return start + call->m / call->experts;
    }
    return round_up(start + count, max_i64(int_param(call, "expert_alignment"), 1));
}

static qc_status check_counts(const qc_call *call, const int32_t *counts, qc_error *error) {
    bool is_masked = routing_of(call) == MASKED;
    int64_t start = 0;
    for (int64_t expert = 0; expert < call->experts; expert++) {
        int64_t room = is_masked ? call->m / call->experts : max_i64(call->m - start, 0);
        if (counts[expert] < 0 || counts[expert] > room) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "expert_counts[%" PRId64 "] is %d; expected 0 to %" PRId64
                           ", the rows that x has %s that expert",
                           expert, counts[expert], room, is_masked ? "for" : "left for");
        }
        start = next_start(call, start, counts[expert]);
    }
    return QC_OK;
}

static qc_status check_ids_of_row(const qc_call *call, int64_t m, qc_error *error) {
    int64_t slots = input_length(call, "expert_ids", 1);
    const int32_t *ids = (const int32_t *)input_data(call, "expert_ids") + m * slots;
    int32_t least = int_param(call, "unrouted_slots") ? NO_EXPERT : 0;
    for (int64_t slot = 0; slot < slots; slot++) {
        if (ids[slot] < least || ids[slot] >= call->experts) {
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "expert_ids[%" PRId64 ", %" PRId64 "] is %d; expected %d to %" PRId64
                           "%s",
                           m, slot, ids[slot], least, call->experts - 1,
                           ids[slot] == NO_EXPERT ? ", or else unrouted_slots" : "");
        }
        for (int64_t earlier = 0; ids[slot] != NO_EXPERT && earlier < slot; earlier++) {
            if (ids[earlier] == ids[slot]) {
                return QC_FAIL(error, QC_ERROR_VALUE,
                               "row %" PRId64
                               " of expert_ids has expert %d twice; expected distinct experts",
                               m, ids[slot]);
            }
        }
    }
    return QC_OK;
}

static qc_status check_routing(const qc_call *call, qc_error *error) {
    const int32_t *counts = input_data(call, "expert_counts");
    if (counts) {
        return check_counts(call, counts, error);
    }
    for (int64_t m = 0; input_data(call, "expert_ids") && m < call->m; m++) {
        TRY(check_ids_of_row(call, m, error));
    }
    return QC_OK;
}

/* x or y, from row `first` on. */
static qc_tensor rows_of(const qc_tensor *all, int64_t first, int64_t count) {
    size_t offset = (size_t)(first * tensor_row_stride(all)) * qc_dtype_bytes(all->dtype);
    qc_tensor rows =
        matrix_view((char *)all->data + offset, all->dtype, count, all->shape[all->rank - 1]);
    rows.row_stride = all->row_stride;
    return rows;
}

/* Padding rows may hold anything. Here they are NaN, so that nothing comes to rely on them. */
static qc_status multiply_by_counts(const operation *gemm, const qc_call *call, qc_error *error) {
    const int32_t *counts = input_data(call, "expert_counts");
    for (int64_t i = 0; i < call->m * call->n; i++) {
        tensor_set_float(qc_output(call, "y"), i, NAN);
    }
    int64_t start = 0;
    for (int64_t expert = 0; expert < call->experts; expert++) {
        if (counts[expert] > 0) {
            qc_call one = with_expert(gemm, call, expert);
            one.m = counts[expert];
            qc_set_input(&one, "x", rows_of(qc_input(call, "x"), start, one.m));
            one.outputs[0].tensor = rows_of(qc_output(call, "y"), start, one.m);
            TRY(gemm->run(&one, error));
        }
        start = next_start(call, start, counts[expert]);
    }
    return QC_OK;
}

/* The product has more bits than a double, so what its rounding loses is a term too. */
static void add_weighted(exact_sum *sum, double term, float weight) {
    double rounded = term * (double)weight;
    exact_sum_add(sum, rounded);
    if (isfinite(rounded)) {
        exact_sum_add(sum, fma(term, (double)weight, -rounded));
    }
}

/* Adds one slot's share of output n to the sum of each row that has the expert. */
static void add_expert(const operation *gemm, const qc_call *call, int64_t expert, int64_t n,
                       float *w, exact_sum *sums) {
    const qc_tensor *x = qc_input(call, "x");
    const int32_t *ids = input_data(call, "expert_ids");
    const float *weights = input_data(call, "expert_weights");
    int64_t slots = input_length(call, "expert_ids", 1);
    qc_call one = with_expert(gemm, call, expert);
    const qc_tensor *bias = qc_input(&one, "bias");
    bool is_decoded = false;
    for (int64_t i = 0; i < call->m * slots; i++) {
        if (ids[i] != expert) {
            continue;
        }
        if (!is_decoded) {
            gemm->weight_row(&one, n, w);
            is_decoded = true;
        }
        int64_t m = i / slots;
        for (int64_t k = 0; k < call->k; k++) {
            float value = tensor_float(x, m * tensor_row_stride(x) + k);
            add_weighted(&sums[m], (double)value * (double)w[k], weights[i]);
        }
        if (tensor_present(bias)) {
            add_weighted(&sums[m], tensor_float(bias, n), weights[i]);
        }
    }
}

static qc_status multiply_top_k(const operation *gemm, const qc_call *call, qc_error *error) {
    const qc_tensor *y = qc_output(call, "y");
    float *w = allocate_rows(call, 1);
    exact_sum *sums = calloc((size_t)call->m + 1, sizeof *sums);
    qc_status status = w && sums ? QC_OK : OUT_OF_MEMORY(error);
    for (int64_t n = 0; status == QC_OK && n < call->n; n++) {
        for (int64_t expert = 0; expert < call->experts; expert++) {
            add_expert(gemm, call, expert, n, w, sums);
        }
        for (int64_t m = 0; m < call->m; m++) {
            tensor_set_float(y, m * call->n + n, round_double(y->dtype, exact_sum_value(&sums[m])));
            sums[m] = (exact_sum){0};
        }
    }
    free(w);
    free(sums);
    return status;
}

static qc_status run(const operation *gemm, const qc_call *call, qc_error *error) {
    return routing_of(call) == TOP_K ? multiply_top_k(gemm, call, error)
                                     : multiply_by_counts(gemm, call, error);
}

const derived_operation gemm_experts_operation = {.name = "gemm_experts",
                                                  .describe = describe,
                                                  .plan = plan,
                                                  .check_tables = check_tables,
                                                  .check_call_tables = check_routing,
                                                  .run = run};
