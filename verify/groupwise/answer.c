/* The expected output of a groupwise product under the plain probes, whose layers have only codes,
 * zero points and scales. scaled_answer.c has that of the others. */
#include "verify/groupwise/answer.h"

#include "base/status.h"
#include "dispatch/formats.h"

#include <inttypes.h>
#include <stdlib.h>

/* The exact probes' weights need no rounding, which makes this the quicker way to them. */
static void exact_plain_row(const void *context, int64_t n, float *weights, float *parts) {
    (void)parts;
    const probe_operands *o = context;
    const uint8_t *codes = o->codes + n * o->k;
    for (int64_t start = 0, end = 0; start < o->k; start = end) {
        float zero = o->zeros[group_at(o, n, start)];
        float scale = o->scales[group_at(o, n, start)];
        end = run_end(o, n, start);
#pragma omp simd
        for (int64_t k = start; k < end; k++) {
            weights[k] = ((float)codes[k] - zero) * scale;
        }
    }
}

/* A kernel may get a weight as the difference of code * scale and zero * scale, with or without the
 * middle code taken off both. Its part is the most that those two can be together. */
static void write_parts(const probe_operands *o, int64_t n, float *parts) {
    const layer_layout *layout = &o->layer->layout;
    const uint8_t *codes = o->codes + n * o->k;
    float middle = (float)o->model.middle_zero;
    /* Once a scale is subnormal in f16, the error of converting it no longer shrinks with it. */
    bool converts_to_f16 = o->model.dtype == QC_F16 && layout->dims.scale_dtype != QC_F16;
    float least_scale = converts_to_f16 ? ldexpf(1, min_exponent(QC_F16)) : 0;
    for (int64_t start = 0, end = 0; start < o->k; start = end) {
        int64_t group = group_at(o, n, start);
        float zero = fmaxf(fabsf(round_float(layout->step_dtype, o->zeros[group])), middle);
        float scale = fmaxf(fabsf(round_float(layout->step_dtype, o->scales[group])), least_scale);
        end = run_end(o, n, start);
#pragma omp simd
        for (int64_t k = start; k < end; k++) {
            float code = (float)codes[k];
            parts[k] = scale * ((code > middle ? code : middle) + zero);
        }
    }
}

static void rounded_plain_row(const void *context, int64_t n, float *weights, float *parts) {
    const probe_operands *o = context;
    planes_weight_row(o->layer, n, weights);
    if (parts) {
        write_parts(o, n, parts);
    }
}

static qc_status compare_row(const product *terms, const qc_call *call, int64_t n, float *described,
                             float *decoded, qc_error *error) {
    const operation *op = NULL;
    const format_product *own = format_underlying_product(format_find(call->format), call->op);
    TRY(operation_find(call->format, own->op, &op, error));
    terms->row(terms->context, n, described, NULL);
    op->weight_row(call, n, decoded);
    for (int64_t k = 0; k < terms->k; k++) {
        if (described[k] != decoded[k] && !(isnan(described[k]) && isnan(decoded[k]))) {
            return QC_FAIL(error, QC_ERROR_STATE,
                           "internal error: quantcheck packed %.9g as W[%" PRId64 ", %" PRId64
                           "] of a %s layer, but its reference reads %.9g there. The kernel is not "
                           "at fault",
                           (double)described[k], n, k, call->format, (double)decoded[k]);
        }
    }
    return QC_OK;
}

/* The inputs are packed by the format's description, which our own kernels read too, so a mistake
 * in it could cancel itself. The reference shares nothing with it. */
static qc_status compare_with_reference(const product *terms, const qc_call *call, rng random,
                                        qc_error *error) {
    const int64_t rows[] = {rng_below(&random, terms->n), terms->n - 1};
    float *buffer = malloc(2 * (size_t)terms->k * sizeof *buffer);
    qc_status status = buffer ? QC_OK : OUT_OF_MEMORY(error);
    for (size_t i = 0; status == QC_OK && i < LENGTH(rows); i++) {
        status = compare_row(terms, call, rows[i], buffer, buffer + terms->k, error);
    }
    free(buffer);
    return status;
}

qc_status product_of_operands(const probe_operands *o, weight_row_writer *row, const qc_call *call,
                              product *terms, qc_error *error) {
    *terms = (product){o->m, o->n, o->k, .x = o->x, .bias = o->bias, .row = row, .context = o};
    return compare_with_reference(terms, call, o->random, error);
}

arithmetic arithmetic_of_operands(const probe_operands *o) {
    return (arithmetic){.output = o->model.dtype,
                        .accumulate = o->model.accumulate,
                        .bits = o->layer->layout.dims.bits,
                        .group_size = o->group_size,
                        .has_uniform_rows = o->probe == PROBE_REALISTIC_X};
}

static arithmetic plain_arithmetic(const check_case *c, const probe_operands *o) {
    const layer_layout *layout = &o->layer->layout;
    arithmetic allowed = arithmetic_of_operands(o);
    allowed.scale = layout->dims.scale_dtype;
    allowed.has_offset_codes = o->model.dtype != QC_F32;
    allowed.has_independent_scales = !c->layer && !layout->groups_cross_rows;
    if (c->probe == PROBE_REALISTIC_X) {
        return allowed; /* its weights are exact in every type */
    }
    /* The format and the kernel may each round the weight. With a zero point that is a float, each
     * may also round the difference. A kernel that converts the scales to the type of x rounds
     * them, and may round the weight in both types. */
    int32_t roundings_each = layout->fields[ROLE_ZERO].kind == FIELD_FLOAT ? 2 : 1;
    int32_t conversions = layout->dims.scale_dtype != o->model.dtype;
    allowed.weight_roundings = 2 * (roundings_each + conversions);
    allowed.part_roundings = 1 + conversions;
    return allowed;
}

qc_status groupwise_answer(const check_case *c, const probe_operands *o, problem *p,
                           qc_error *error) {
    bool is_exact = !probe_is_realistic(c->probe);
    product terms;
    TRY(product_of_operands(o, is_exact ? exact_plain_row : rounded_plain_row, &p->call, &terms,
                            error));
    if (is_exact) {
        p->by_value = true;
        return oracle_exact(&terms, c->dtype, &p->expected[0], error);
    }
    arithmetic allowed = plain_arithmetic(c, o);
    return bound_product(&terms, &allowed, p, error);
}
