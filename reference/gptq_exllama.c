/* The exllama path: an act-order layer made sequential, and a product through scratch buffers. */
#include "reference/bit_stream.h"
#include "reference/gptq.h"
#include "reference/product.h"

#include <stdlib.h>

/* Lists the inputs by group, equal ones in index order; `x_map` may be NULL. It refuses a layer
 * that this would not make sequential. */
static qc_status sort_inputs(const qc_call *call, int32_t *x_map, qc_error *error) {
    const int32_t *g_idx = input_data(call, "g_idx");
    int64_t groups = ceil_div(call->k, call->group_size);
    int64_t *filled = calloc(groups, sizeof *filled);
    if (!filled) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = g_idx ? g_idx[k] : k / call->group_size;
        if (group >= groups || filled[group] == call->group_size ||
            group * call->group_size + filled[group] == call->k) {
            free(filled);
            return QC_FAIL(error, QC_ERROR_VALUE,
                           "g_idx puts too many inputs in group %" PRId64
                           " for even groups of %" PRId64 "; use gemm, which reads g_idx",
                           group, call->group_size);
        }
        if (x_map) {
            x_map[group * call->group_size + filled[group]] = (int32_t)k;
        }
        filled[group]++;
    }
    free(filled);
    return QC_OK;
}

static qc_status check_even_groups(const qc_call *call, qc_error *error) {
    TRY(gptq_check_g_idx(call, error));
    return sort_inputs(call, NULL, error);
}

static void gather_columns(const qc_call *call, const int32_t *x_map, uint16_t *gathered) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t m = 0; m < call->m; m++) {
        const uint16_t *row = (const uint16_t *)x->data + m * tensor_row_stride(x);
        for (int64_t i = 0; i < call->k; i++) {
            gathered[m * call->k + i] = row[x_map[i]];
        }
    }
}

static qc_status plan_make_sequential(qc_call *call, qc_error *error) {
    TRY(gptq_plan_qweight(call, error));
    TRY(plan_group_size_or_row(call, error));
    TRY(EXPECT(call, error, "g_idx", QC_BIT(QC_I32), call->k));
    TRY(EXPECT(call, error, "x", QC_BIT(QC_F16), ANY, call->k));
    call->m = input_length(call, "x", 0);
    call->dtype = QC_F16;
    DECLARE(call, "x_map", QC_I32, call->k);
    DECLARE(call, "qweight", QC_I32, input_length(call, "qweight", 0), call->n);
    DECLARE(call, "x", QC_F16, call->m, call->k);
    return QC_OK;
}

static qc_status make_sequential(const qc_call *call, qc_error *error) {
    int32_t *x_map = output_data(call, "x_map");
    TRY(sort_inputs(call, x_map, error));
    const uint32_t *old_words = input_data(call, "qweight");
    uint32_t *new_words = output_data(call, "qweight");
    clear_output(call, "qweight");
    for (int64_t i = 0; i < call->k; i++) {
        for (int64_t n = 0; n < call->n; n++) {
            uint32_t code = word_stream_get(old_words + n, call->n, call->bits, x_map[i]);
            word_stream_put(new_words + n, call->n, call->bits, i, code);
        }
    }
    gather_columns(call, x_map, output_data(call, "x"));
    return QC_OK;
}

static qc_status require_scratch(const qc_call *call, const char *name, int64_t rows,
                                 qc_error *error) {
    int64_t count = qc_tensor_count(qc_input(call, name));
    if (count / call->k < rows) {
        return QC_FAIL(error, QC_ERROR_STATE,
                       "the scratch tensor %s has %" PRId64 " elements; this call needs %" PRId64
                       " x %" PRId64,
                       name, count, rows, call->k);
    }
    return QC_OK;
}

static qc_status plan_exllama(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", QC_BIT(4), error));
    const char *const halves[] = {"x", "scales", "temp_dq", "temp_state"};
    for (size_t i = 0; i < LENGTH(halves); i++) {
        TRY(expect_dtype(call, halves[i], QC_BIT(QC_F16), error));
    }
    TRY(gptq_plan_gemm(call, error));
    if (int_param(call, "matmul_recons_thd") < 0) {
        return QC_FAIL(error, QC_ERROR_VALUE, "matmul_recons_thd is negative; expected 0 or more");
    }
    return require_scratch(call, "temp_dq", call->n, error);
}

static qc_status reconstruct(const qc_call *call, const int32_t *x_map, qc_error *error) {
    const qc_tensor *temp_dq = qc_input(call, "temp_dq");
    float *row = allocate_rows(call, 1);
    if (!row) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t n = 0; n < call->n; n++) {
        gptq_dequantize_row(call, n, row);
        for (int64_t i = 0; i < call->k; i++) {
            tensor_set_float(temp_dq, i * call->n + n, row[x_map[i]]);
        }
    }
    free(row);
    return QC_OK;
}

/* The exact sum has no order, so both paths give gemm's result, and differ only in what they leave
 * in the scratch tensors. */
static qc_status exllama(const qc_call *call, qc_error *error) {
    int64_t threshold = int_param(call, "matmul_recons_thd");
    bool fused = threshold == 0 || call->m < threshold;
    bool gathers = !gptq_is_sequential(call) && !(fused && int_param(call, "matmul_fused_remap"));
    if (gathers) {
        TRY(require_scratch(call, "temp_state", call->m, error));
    }
    int32_t *x_map = calloc(call->k, sizeof *x_map);
    qc_status status = x_map ? sort_inputs(call, x_map, error) : OUT_OF_MEMORY(error);
    if (status == QC_OK && gathers) {
        gather_columns(call, x_map, input_data(call, "temp_state"));
    }
    if (status == QC_OK && !fused) {
        status = reconstruct(call, x_map, error);
    }
    free(x_map);
    TRY(status);
    return exact_product(call, gptq_dequantize_row, BIAS_AS_GIVEN, error);
}

const operation gptq_make_sequential_operation = {
    .info = {.name = "make_sequential",
             .kind = QC_OP_EXACT,
             .params = {GPTQ_GROUPS},
             .inputs = {{"qweight"}, {"g_idx"}, {"x"}},
             .outputs = {{"x_map"}, {"qweight"}, {"x"}}},
    .plan = plan_make_sequential,
    .check_tables = check_even_groups,
    .run = make_sequential,
};

const operation gptq_exllama_operation = {
    .info = {.name = "exllama",
             .kind = QC_OP_SUM,
             .params = {GPTQ_GROUPS, GPTQ_ZERO_RULE, INT_PARAM("matmul_recons_thd", 8),
                        BOOL_PARAM("matmul_fused_remap", false),
                        BOOL_PARAM("matmul_no_half2", false)},
             .inputs = {{"x"}, GPTQ_WEIGHTS, SCRATCH("temp_dq"), SCRATCH("temp_state")},
             .outputs = {{"y"}}},
    .is_product = true,
    .plan = plan_exllama,
    .check_tables = check_even_groups,
    .has_usual_dtypes = scales_and_bias_have_usual_dtype,
    .run = exllama,
    .weight_row = gptq_dequantize_row,
};
