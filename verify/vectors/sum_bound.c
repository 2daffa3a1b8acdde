/* Stored vectors have no random signs, so every rounding is taken at its worst. Let S be |bias|
 * plus the sum of |x * scale| * (|code| + |zero|), and let u be a type's unit roundoff. An output
 * may be off by the total of
 *
 *     ((1 + 2u)^(K + 2) - 1) * S   for additions in any order, with the accumulator's u;
 *     8u * S                       for the weights, with the u of the narrower of x and the scales;
 *     3u * S                       for the result, with the output's u;
 *
 * and by one subnormal step for each rounding. */
#include "verify/vectors/sum_bound.h"

#include "base/status.h"
#include "base/tensor.h"
#include "formats/activations.h"
#include "verify/bound.h"
#include "verify/merged_scales.h"
#include "verify/operations/codebook_products.h"

#include <float.h>
#include <stdlib.h>

enum {
    /* A format rounds a weight up to four times, and a kernel with another route may do so too. */
    OPERAND_ROUNDINGS = 8,
    /* The stored result is rounded once, and the kernel's before and after its bias. */
    OUTPUT_ROUNDINGS = 3,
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
    bool has_nan;    /* in an operand, so every kernel's result is NaN */
} terms;

/* The operands of a groupwise product. Its arrays follow each other in one allocation. */
typedef struct groupwise_operands {
    const planes *layer;
    float *x;             /* [m, k] */
    float *x_zeros;       /* [m, k]: the zero point of each value, times its scale */
    float *scales, *mins; /* for each group */
} groupwise_operands;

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

static void add_groupwise_terms(const qc_call *call, const groupwise_operands *o, int64_t m,
                                int64_t n, terms *t) {
    const planes *layer = o->layer;
    for (int64_t k = 0; k < call->k; k++) {
        int64_t group = planes_index(layer, ROLE_SCALE, n, k);
        double x = o->x[m * call->k + k];
        double level = level_of_code(&layer->layout, layer->codes[n * call->k + k]);
        double zero = layer->values[ROLE_ZERO][planes_index(layer, ROLE_ZERO, n, k)];
        double scale = o->scales[group];
        add_term(t, x, level, zero, scale);
        /* A minimum, and a zero point of x, may be summed apart. */
        if (o->mins[group] != 0) {
            add_term(t, x, 0, 1, o->mins[group]);
        }
        t->size +=
            2 * fabs(o->x_zeros[m * call->k + k] * ((level - zero) * scale - o->mins[group]));
        t->has_nan |= isnan(x) || isnan(level) || isnan(scale) || isnan(o->mins[group]);
    }
}

static void add_codebook_terms(const qc_call *call, int64_t m, int64_t n, terms *t) {
    for (int64_t k = 0; k < call->k; k++) {
        codebook_term term = codebook_term_at(call, m, n, k);
        add_term(t, term.x, term.level, 0, term.scale);
        t->operands += fabs(term.level * term.scale);
    }
}

static double subnormal_step(qc_dtype dtype) {
    return ldexp(1, min_exponent(dtype) - significand_bits(dtype) + 1);
}

static qc_status bound_element(const qc_call *call, const terms *t, double bias,
                               qc_dtype weight_dtype, qc_dtype accumulate, sum_bound *bound,
                               qc_error *error) {
    if (t->has_nan) {
        return QC_OK;
    }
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
    double u = fmax(unit_roundoff(call->dtype), unit_roundoff(weight_dtype));
    double step = fmax(subnormal_step(call->dtype), subnormal_step(weight_dtype));
    bool may_offset = accumulate == QC_F32 && call->dtype != QC_F32;
    /* Each addition may truncate, which costs twice what rounding does. */
    double growth = expm1((double)(call->k + 2) * log1p(2 * unit_roundoff(accumulate)));
    double additions = growth * (size + (may_offset ? t->offsets : 0)) +
                       (double)call->k * subnormal_step(accumulate);
    double operands = OPERAND_ROUNDINGS * (u * size + step * t->operands);
    double outputs =
        OUTPUT_ROUNDINGS * (unit_roundoff(call->dtype) * size + subnormal_step(call->dtype));
    bound->error = additions + operands + outputs;
    bound->near_overflow = fabs(fabs(t->sum + bias) - largest_float(call->dtype)) <= bound->error;
    return QC_OK;
}

/* `operands` is NULL for the product of two codebooks. */
static qc_status bound_all(const qc_call *call, const groupwise_operands *operands,
                           qc_dtype accumulate, sum_bound *bounds, qc_error *error) {
    const qc_tensor *bias = qc_input(call, "bias");
    qc_dtype weight_dtype = operands ? operands->layer->layout.weight_dtype : call->dtype;
    for (int64_t i = 0; i < call->m * call->n; i++) {
        int64_t m = i / call->n;
        int64_t n = i % call->n;
        terms t = {.least = INFINITY};
        if (operands) {
            add_groupwise_terms(call, operands, m, n, &t);
        } else {
            add_codebook_terms(call, m, n, &t);
        }
        TRY(bound_element(call, &t, tensor_present(bias) ? tensor_float(bias, n) : 0, weight_dtype,
                          accumulate, &bounds[i], error));
    }
    return QC_OK;
}

static qc_status read_x(const qc_call *call, const groupwise_operands *o, qc_error *error) {
    if (!qc_parameter(call, "activations")->name) {
        for (int64_t i = 0; i < call->m * call->k; i++) {
            o->x[i] = tensor_float(qc_input(call, "x"), i);
        }
        return QC_OK;
    }
    quantized_x x;
    TRY(quantized_x_of(call, &x, error));
    for (int64_t m = 0; m < call->m; m++) {
        quantized_x_read_row(&x, m, o->x + m * call->k);
        for (int64_t k = 0; tensor_present(&x.zeros) && k < call->k; k++) {
            double zero = tensor_value(&x.zeros, activation_scale_index(&x.scheme, x.k, m, k));
            o->x_zeros[m * call->k + k] = (float)zero * quantized_x_scale(&x, m, k);
        }
    }
    return QC_OK;
}

static qc_status bound_layer(const qc_call *call, const planes *layer, qc_dtype accumulate,
                             sum_bound *bounds, qc_error *error) {
    int64_t values = call->m * call->k;
    int64_t groups = plane_length(&layer->layout, ROLE_SCALE);
    float *room = calloc(2 * (size_t)(values + groups), sizeof *room);
    if (!room) {
        return OUT_OF_MEMORY(error);
    }
    groupwise_operands o = {layer, room, room + values, room + 2 * values,
                            room + 2 * values + groups};
    merge_levels(layer, ROLE_SCALE, o.scales);
    merge_levels(layer, ROLE_MIN, o.mins);
    qc_status status = read_x(call, &o, error);
    if (status == QC_OK) {
        status = bound_all(call, &o, accumulate, bounds, error);
    }
    free(room);
    return status;
}

static qc_status bound_groupwise(const qc_call *call, qc_dtype accumulate, sum_bound *bounds,
                                 qc_error *error) {
    packed_layer packed;
    TRY(packed_layer_of(call, &packed, error));
    planes layer;
    qc_status status = planes_read(&packed, &layer, error);
    if (status == QC_OK) {
        status = bound_layer(call, &layer, accumulate, bounds, error);
    }
    planes_free(&layer);
    return status;
}

qc_status sum_bounds(const qc_call *call, qc_dtype accumulate, sum_bound **bounds,
                     qc_error *error) {
    bool is_groupwise = format_underlying_product(format_find(call->format), call->op);
    if (!is_groupwise && !multiplies_two_codebooks(call)) {
        return QC_FAIL(error, QC_ERROR_UNSUPPORTED, "only the reference runs vectors of this sum");
    }
    *bounds = calloc(call->m * call->n + 1, sizeof **bounds);
    if (!*bounds) {
        return OUT_OF_MEMORY(error);
    }
    qc_status status = is_groupwise ? bound_groupwise(call, accumulate, *bounds, error)
                                    : bound_all(call, NULL, accumulate, *bounds, error);
    if (status != QC_OK) {
        free(*bounds);
        *bounds = NULL;
    }
    return status;
}
