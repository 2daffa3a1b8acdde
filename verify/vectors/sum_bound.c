#include "verify/vectors/sum_bound.h"

#include "reference/bit_stream.h"
#include "reference/op.h"
#include "verify/bound.h"
#include "verify/grouped/layer.h"

#include <float.h>
#include <stdlib.h>

enum {
    /* DASH-Q rounds a weight four times; a kernel that takes another route may do so as well. */
    OPERAND_ROUNDINGS = 8,
    /* What a kernel may add to the codes of 16-bit x and take out after each group. */
    VECTOR_CODE_OFFSET = 128
};

/* One element's terms. */
typedef struct terms {
    double sum;
    double size;     /* of the terms, with code and zero point counted apart */
    double offsets;  /* of the terms that a code offset adds */
    double unscaled; /* of the terms before any scale */
    double operands; /* of x and W: what a subnormal step in the other is multiplied by */
    double least;    /* the smallest operand or term that is not 0 */
} terms;

static void note_magnitude(terms *t, double value) {
    if (value != 0) {
        t->least = fmin(t->least, fabs(value));
    }
}

static void add_term(terms *t, double x, double code, double zero, double scale) {
    double parts = fabs(code) + fabs(zero);
    t->sum += x * (code - zero) * scale;
    t->size += fabs(x * scale) * parts;
    t->offsets += fabs(x * scale) * 2 * VECTOR_CODE_OFFSET;
    t->unscaled += fabs(x) * parts;
    t->operands += fabs(x);
    note_magnitude(t, x);
    note_magnitude(t, (code - zero) * scale);
    note_magnitude(t, x * (code - zero) * scale);
}

static void grouped_terms(const qc_call *call, const grouped_layer *layer, int64_t m, int64_t n,
                          terms *t) {
    const qc_tensor *x = qc_input(call, "x");
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = grouped_index(layer, n, k);
        add_term(t, tensor_float(x, m * call->k + k), layer->codes[n * call->k + k],
                 layer->zeros[group], layer->scales[group]);
    }
}

static void table_terms(const qc_call *call, int64_t m, int64_t n, terms *t) {
    const uint8_t *a_packed = input_data(call, "a_packed");
    const uint8_t *native = input_data(call, "w_native");
    const float *a_centroids = input_data(call, "a_centroids");
    const float *w_centroids = input_data(call, "w_centroids");
    double norm = tensor_float(qc_input(call, "token_norms"), m);
    double scale = tensor_float(qc_input(call, "row_scale"), n);
    for (int64_t k = 0; k < call->k; k++) {
        double w = w_centroids[byte_stream_get(native + k / 2 * call->n + n, 4, k % 2)];
        add_term(t, norm * a_centroids[byte_stream_get(a_packed, 4, m * call->k + k)], w, 0, scale);
        t->operands += fabs(w * scale);
    }
}

static double subnormal_step(qc_dtype dtype) {
    return ldexp(1, min_exponent(dtype) - significand_bits(dtype) + 1);
}

static qc_status bound_element(const qc_call *call, const terms *t, double bias,
                               qc_dtype scale_dtype, qc_dtype accumulate, sum_bound *bound,
                               qc_error *error) {
    double size = t->size + fabs(bias);
    if (!(size + t->offsets <= largest_float(accumulate) &&
          t->unscaled <= largest_float(accumulate))) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "the sum can overflow an %s accumulator",
                       qc_dtype_name(accumulate));
    }
    if (t->least < FLT_MIN) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED,
                       "a term is below 2^-126, which a kernel may flush");
    }
    double u = fmax(unit_roundoff(call->dtype), unit_roundoff(scale_dtype));
    double step = fmax(subnormal_step(call->dtype), subnormal_step(scale_dtype));
    bool may_offset = accumulate == QC_F32 && call->dtype != QC_F32;
    /* Each addition may truncate, which costs twice what rounding does. */
    double growth = expm1((double)(call->k + 2) * log1p(2 * unit_roundoff(accumulate)));
    double additions = growth * (size + (may_offset ? t->offsets : 0)) +
                       (double)call->k * subnormal_step(accumulate);
    double operands = OPERAND_ROUNDINGS * (u * size + step * t->operands);
    /* The stored result is rounded once, and the kernel's before and after its bias. */
    double outputs = 3 * (unit_roundoff(call->dtype) * size + subnormal_step(call->dtype));
    bound->error = additions + operands + outputs;
    bound->near_overflow = fabs(fabs(t->sum + bias) - largest_float(call->dtype)) <= bound->error;
    return QC_OK;
}

/* `layer` is NULL for the product of two codebooks. */
static qc_status bound_all(const qc_call *call, const grouped_layer *layer, qc_dtype accumulate,
                           sum_bound *bounds, qc_error *error) {
    const qc_tensor *bias = qc_input(call, "bias");
    for (int64_t i = 0; i < call->m * call->n; i++) {
        int64_t m = i / call->n;
        int64_t n = i % call->n;
        terms t = {.least = INFINITY};
        if (layer) {
            grouped_terms(call, layer, m, n, &t);
        } else {
            table_terms(call, m, n, &t);
        }
        /* DASH-Q's weights take x's type, whatever its scales have. */
        const qc_tensor *scales = qc_input(call, "scales");
        TRY(bound_element(call, &t, tensor_present(bias) ? tensor_float(bias, n) : 0,
                          tensor_present(scales) ? scales->dtype : call->dtype, accumulate,
                          &bounds[i], error));
    }
    return QC_OK;
}

qc_status sum_bounds(const qc_call *call, qc_dtype accumulate, sum_bound **bounds,
                     qc_error *error) {
    bool has_tables = strcmp(call->op, "gemm_lut") == 0;
    if (!has_tables && call->group_size == 0) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "only the reference runs vectors of this sum");
    }
    *bounds = calloc(call->m * call->n + 1, sizeof **bounds);
    if (!*bounds) {
        return OUT_OF_MEMORY(error);
    }
    grouped_layer layer = {0};
    qc_status status = has_tables ? QC_OK : grouped_layer_read(call, &layer, error);
    if (status == QC_OK) {
        status = bound_all(call, has_tables ? NULL : &layer, accumulate, *bounds, error);
    }
    grouped_layer_free(&layer);
    if (status != QC_OK) {
        free(*bounds);
        *bounds = NULL;
    }
    return status;
}
