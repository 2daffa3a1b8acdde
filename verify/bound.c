/* The names follow the derivation in docs/checker.md. */
#include "verify/bound.h"

#include "base/status.h"
#include "base/tensor.h"

/* How many of its own scales each kind of error may reach: a sub-Gaussian sum, and a product of
 * two. Each is exceeded with a probability below 2e-13. */
static const double GAUSSIAN_TAIL = 8;
static const double PRODUCT_TAIL = 35;
/* The rms exceeds its limit with a probability below exp(-RMS_TAIL). */
static const double RMS_TAIL = 25;

/* What one rounding may lose of a tiny value. Only f16 has to keep its subnormals. */
static double least_step(qc_dtype dtype) {
    return dtype == QC_F16 ? 0x1p-24 : 0x1p-126;
}

/* What multiplies each quantity of an element, in the three kinds of error. */
typedef struct row_factors {
    double weights, parts, bias, floor;  /* sub-Gaussian */
    double narrow_sums, narrow_floor;    /* of a 16-bit accumulator */
    double output_rounding, output_step; /* certain */
} row_factors;

static row_factors factors_of(const arithmetic *a, const float *x, int64_t k) {
    double terms = 0; /* adding a zero never rounds */
    double square = 0;
    for (int64_t i = 0; i < k; i++) {
        terms += x[i] != 0;
        square += (double)x[i] * (double)x[i];
    }
    double u =
        fmax(fmax(unit_roundoff(a->output), unit_roundoff(a->scale)), unit_roundoff(a->accumulate));
    double step =
        fmax(fmax(least_step(a->output), least_step(a->scale)), least_step(a->accumulate));
    double truncation = 2 * unit_roundoff(QC_F32);
    double offset_terms = 2 * a->offset * sqrt(fmin((double)a->group_size, terms) * terms);
    row_factors f = {
        .weights = u * a->weight_roundings,
        .parts = u * a->part_roundings + truncation * (M_SQRT2 * (terms + 2) + offset_terms),
        .bias = truncation * (terms + 2),
        .floor = step * sqrt(square) * (a->weight_roundings + 2 * a->part_roundings) / 2 +
                 2 * terms * least_step(QC_F32),
        .output_rounding = fmax(unit_roundoff(a->output), unit_roundoff(a->accumulate)),
        .output_step = least_step(a->output),
    };
    if (a->accumulate != QC_F32) {
        f.narrow_sums = unit_roundoff(a->accumulate) * (sqrt(terms) + 2);
        f.narrow_floor = least_step(a->accumulate) * (sqrt(terms) + 2);
    }
    return f;
}

static void bound_row(const product *terms, const arithmetic *a, const product_sums *sums,
                      int64_t m, const problem *p) {
    row_factors f = factors_of(a, terms->x + m * terms->k, terms->k);
    double output_u = unit_roundoff(a->output);
    for (int64_t n = 0; n < terms->n; n++) {
        int64_t i = m * terms->n + n;
        double bias = terms->bias ? (double)terms->bias[n] : 0;
        double y = sums->sum[i] + bias;
        double weights = sqrt(sums->weight_square[i]);
        double gaussian = f.weights * weights + f.parts * sqrt(sums->part_square[i]) +
                          f.bias * fabs(bias) + f.floor;
        double narrow = f.narrow_sums * (weights + fabs(bias)) + f.narrow_floor;
        double certain =
            f.output_rounding * (fabs(sums->sum[i]) + fabs(bias) + fabs(y)) + 2 * f.output_step;
        ((double *)p->expected[0].data)[i] = y;
        tensor_set_float(&p->bound[0], i,
                         (float)(GAUSSIAN_TAIL * gaussian + PRODUCT_TAIL * narrow + certain));
        tensor_set_float(&p->spread, i, (float)(gaussian + narrow + certain));
        tensor_set_float(&p->unit, i, (float)(output_u * hypot(weights, bias)));
    }
}

qc_status bound_product(const product *terms, const arithmetic *a, problem *p, qc_error *error) {
    p->expected[0] = matrix_view(NULL, QC_F64, terms->m, terms->n);
    p->bound[0] = p->spread = p->unit = matrix_view(NULL, QC_F32, terms->m, terms->n);
    qc_tensor *tensors[] = {&p->expected[0], &p->bound[0], &p->spread, &p->unit};
    for (size_t i = 0; i < LENGTH(tensors); i++) {
        TRY(qc_tensor_allocate(tensors[i], error));
    }
    product_sums sums;
    TRY(oracle_sums(terms, &sums, error));
    for (int64_t m = 0; m < terms->m; m++) {
        bound_row(terms, a, &sums, m, p);
    }
    product_sums_free(&sums);
    /* Rows are independent, but one row's errors may all move together. */
    double tail = RMS_TAIL / (double)terms->m;
    p->rms_limit = sqrt(1 + 2 * sqrt(tail) + 2 * tail);
    return QC_OK;
}
