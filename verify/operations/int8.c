#include "verify/operations/int8.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "verify/bound.h"
#include "verify/operations/codebook_products.h"
#include "verify/operations/orbit.h"

#include <float.h>
#include <stdlib.h>

enum {
    /* So many terms of at most 255 * 128 stay below 2^24, so f32 sums them exactly. */
    SLICE = 512,
    /* Six roundings to f32 reach the product, in any order of its factors. Two more are spare. */
    EPILOGUE_ROUNDINGS = 8,
    THREADED_OUTPUTS = 1 << 14
};

/* Columns [start, start + width) of both operands. With `doubt`, each activation is how far its
 * code's value may be off and each weight its magnitude, so that the product bounds acc's error. */
typedef struct slice {
    const qc_call *call;
    const uint8_t *weights; /* the codes, [N, K] */
    const int8_t *a_table, *w_table;
    int64_t start, width;
    bool doubt;
} slice;

static void weight_row(const void *context, int64_t n, float *weights, float *parts) {
    const slice *s = context;
    (void)parts;
    float levels[W4A4_LEVELS];
    for (int code = 0; code < W4A4_LEVELS; code++) {
        levels[code] = (float)(s->doubt ? abs(s->w_table[code]) : s->w_table[code]);
    }
    const uint8_t *codes = s->weights + n * s->call->k + s->start;
    for (int64_t i = 0; i < s->width; i++) {
        weights[i] = levels[codes[i]];
    }
}

static float activation(const slice *s, code_range range) {
    int value = (int)s->a_table[range.code];
    if (!s->doubt) {
        return (float)value;
    }
    int farthest = 0;
    for (int code = range.low; code <= range.high; code++) {
        farthest = (int)max_i64(farthest, abs(s->a_table[code] - value));
    }
    return (float)farthest;
}

static qc_status add_slice(const slice *s, const code_range *codes, float *x, int32_t *sums,
                           qc_error *error) {
    const qc_call *call = s->call;
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t i = 0; i < s->width; i++) {
            x[m * s->width + i] = activation(s, codes[m * call->k + s->start + i]);
        }
    }
    product terms = {call->m, call->n, s->width, x, .row = weight_row, .context = s};
    qc_tensor partial;
    TRY(oracle_exact(&terms, QC_F32, &partial, error));
    for (int64_t i = 0; i < call->m * call->n; i++) {
        sums[i] += (int32_t)((const float *)partial.data)[i];
    }
    qc_tensor_free(&partial);
    return QC_OK;
}

static qc_status integer_product(const qc_call *call, const code_range *codes,
                                 const uint8_t *weights, bool doubt, qc_tensor *sums,
                                 qc_error *error) {
    *sums = matrix_view(NULL, QC_I32, call->m, call->n);
    TRY(qc_tensor_allocate(sums, error));
    memset(sums->data, 0, qc_tensor_bytes(sums));
    qc_tensor x = matrix_view(NULL, QC_F32, call->m, min_i64(call->k, SLICE));
    qc_status status = qc_tensor_allocate(&x, error);
    slice s = {call, weights, qc_input(call, "a_table")->data, qc_input(call, "w_table")->data,
               .doubt = doubt};
    for (; status == QC_OK && s.start < call->k; s.start += SLICE) {
        s.width = min_i64(SLICE, call->k - s.start);
        status = add_slice(&s, codes, x.data, sums->data, error);
    }
    qc_tensor_free(&x);
    return status;
}

static double table_scales(const qc_call *call) {
    return tensor_value(qc_input(call, "a_scale"), 0) * tensor_value(qc_input(call, "w_scale"), 0);
}

static void finish_exactly(const qc_call *call, const float *norms, const int32_t *acc,
                           const qc_tensor *y) {
    const float *row_scale = qc_input(call, "row_scale")->data;
    const qc_tensor *bias = qc_input(call, "bias");
    float scale = (float)table_scales(call);
    for (int64_t m = 0; m < call->m; m++) {
        for (int64_t n = 0; n < call->n; n++) {
            float value = (float)acc[m * call->n + n] * norms[m] * row_scale[n] * scale;
            tensor_set_float(y, m * call->n + n,
                             bias->data ? value + tensor_float(bias, n) : value);
        }
    }
}

/* `value` is the exact product, and `doubt` how far other codes of x can move it. A kernel may
 * round it to the output's type before it adds the bias, and may convert the bias to that type. */
static double epilogue_bound(qc_dtype dtype, double value, double doubt, double norm_error,
                             const qc_tensor *bias, double offset) {
    double error =
        doubt + (fabs(value) + doubt) * (EPILOGUE_ROUNDINGS * unit_roundoff(QC_F32) + norm_error) +
        FLT_MIN;
    if (bias->data) {
        error += half_ulp(dtype, fabs(value) + error);
        error += bias->dtype == dtype ? 0 : half_ulp(dtype, fabs(offset));
        error += half_ulp(QC_F32, fabs(value + offset) + error);
    }
    return error + half_ulp(dtype, fabs(value + offset) + error);
}

static void finish_with_bound(const int8_rows *rows, const int32_t *acc, const int32_t *doubt,
                              problem *p, int output) {
    const qc_call *call = &p->call;
    const float *row_scale = qc_input(call, "row_scale")->data;
    const qc_tensor *bias = qc_input(call, "bias");
    qc_dtype dtype = call->outputs[output].tensor.dtype;
    double *y = p->expected[output].data;
    double *bound = p->bound[output].data;
    double scale = table_scales(call);
#pragma omp parallel for if (call->m * call->n > THREADED_OUTPUTS)
    for (int64_t i = 0; i < call->m * call->n; i++) {
        double factor = scale * rows->norms[i / call->n] * row_scale[i % call->n];
        double offset = bias->data ? tensor_float(bias, i % call->n) : 0;
        y[i] = acc[i] * factor + offset;
        bound[i] = epilogue_bound(dtype, acc[i] * factor, doubt ? doubt[i] * fabs(factor) : 0,
                                  rows->norm_error, bias, offset);
    }
}

static qc_status finish(const int8_rows *rows, const uint8_t *weights, const int32_t *acc,
                        problem *p, qc_error *error) {
    int output = strcmp(p->call.outputs[0].name, "y") != 0;
    p->expected[output] = p->call.outputs[output].tensor;
    if (rows->bounded) {
        p->expected[output].dtype = QC_F64;
    }
    TRY(qc_tensor_allocate(&p->expected[output], error));
    if (!rows->bounded) {
        finish_exactly(&p->call, rows->norms, acc, &p->expected[output]);
        return QC_OK;
    }
    TRY(allocate_bound(p, output, error));
    qc_tensor doubt = {0};
    qc_status status = rows->norm_error > 0
                           ? integer_product(&p->call, rows->codes, weights, true, &doubt, error)
                           : QC_OK;
    if (status == QC_OK) {
        finish_with_bound(rows, acc, doubt.data, p, output);
    }
    qc_tensor_free(&doubt);
    return status;
}

qc_status int8_answer(const int8_rows *rows, bool with_acc, problem *p, qc_error *error) {
    qc_tensor weights = {0};
    TRY(unpack_codebook_weights(&p->call, &weights, error));
    qc_tensor acc;
    qc_status status = integer_product(&p->call, rows->codes, weights.data, false, &acc, error);
    if (status == QC_OK) {
        status = finish(rows, weights.data, acc.data, p, error);
    }
    qc_tensor_free(&weights);
    if (with_acc) {
        p->expected[0] = acc;
    } else {
        qc_tensor_free(&acc);
    }
    return status;
}
