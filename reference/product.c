#include "reference/product.h"

#include "reference/exact_sum.h"

#include <stdlib.h>

float *allocate_rows(const qc_call *call, int count) {
    return calloc(call->k, count * sizeof(float));
}

void load_row(const qc_tensor *matrix, int64_t index, float *row) {
    int64_t start = index * tensor_row_stride(matrix);
    for (int64_t k = 0; k < matrix->shape[matrix->rank - 1]; k++) {
        row[k] = tensor_float(matrix, start + k);
    }
}

void store_row(const qc_tensor *matrix, int64_t index, const float *row) {
    for (int64_t k = 0; k < matrix->shape[1]; k++) {
        tensor_set_float(matrix, index * matrix->shape[1] + k, row[k]);
    }
}

static float finish(exact_sum *sum, const qc_tensor *bias, int64_t n, bias_rule rule,
                    qc_dtype dtype) {
    if (rule == BIAS_AFTER_F32_SUM) {
        float value = (float)exact_sum_value(sum);
        return tensor_present(bias) ? value + tensor_float(bias, n) : value;
    }
    if (tensor_present(bias)) {
        float term = tensor_float(bias, n);
        exact_sum_add(sum, rule == BIAS_IN_X_DTYPE ? round_float(dtype, term) : term);
    }
    return round_double(dtype, exact_sum_value(sum));
}

qc_status exact_product(const qc_call *call, weight_row *decode, bias_rule rule, qc_error *error) {
    const qc_tensor *bias = qc_input(call, "bias");
    const qc_tensor *y = qc_output(call, "y");
    qc_tensor x;
    TRY(qc_tensor_convert(qc_input(call, "x"), QC_F32, &x, error));
    float *w = allocate_rows(call, 1);
    if (!w) {
        qc_tensor_free(&x);
        return OUT_OF_MEMORY(error);
    }
    for (int64_t n = 0; n < call->n; n++) {
        decode(call, n, w);
        for (int64_t m = 0; m < call->m; m++) {
            exact_sum sum = {0};
            exact_sum_add_products(&sum, (const float *)x.data + m * call->k, w, call->k);
            tensor_set_float(y, m * call->n + n, finish(&sum, bias, n, rule, y->dtype));
        }
    }
    free(w);
    qc_tensor_free(&x);
    return QC_OK;
}

qc_status write_weight(const qc_call *call, weight_row *decode, qc_error *error) {
    const qc_tensor *weight = qc_output(call, "weight");
    float *row = allocate_rows(call, 1);
    if (!row) {
        return OUT_OF_MEMORY(error);
    }
    for (int64_t n = 0; n < call->n; n++) {
        decode(call, n, row);
        store_row(weight, n, row);
    }
    free(row);
    return QC_OK;
}
