/* A codebook as INT8 codes times one scale, for the integer product. */
#include "reference/orbit.h"

static qc_status plan_int8_surrogate(qc_call *call, qc_error *error) {
    TRY(EXPECT(call, error, "centroids", QC_BIT(QC_F32), ANY));
    int64_t count = input_length(call, "centroids", 0);
    if (count != 4 && count != 8 && count != 16 && count != 64) {
        return QC_FAIL(error, QC_ERROR_SHAPE,
                       "centroids has %" PRId64 " entries; expected 4, 8, 16 or 64", count);
    }
    call->k = count;
    DECLARE(call, "codes", QC_I8, count);
    DECLARE(call, "scale", QC_F64, 1);
    return QC_OK;
}

static double surrogate_code(float centroid, double scale) {
    return fmin(fmax(rint(centroid / scale), -127), 127);
}

/* Tries 3001 scales from half to twice the plain one, spaced as torch.linspace spaces them. */
static double best_surrogate_scale(const float *centroids, int64_t count, double largest) {
    const double step = 1.5 / 3000;
    double best_scale = 0;
    double least_error = INFINITY;
    for (int i = 0; i <= 3000; i++) {
        double scale = largest / 127 * (i < 1500 ? fma(step, i, 0.5) : fma(-step, 3000 - i, 2.0));
        double squared_error = 0;
        for (int64_t j = 0; j < count; j++) {
            double gap = surrogate_code(centroids[j], scale) * scale - centroids[j];
            squared_error += gap * gap;
        }
        if (squared_error < least_error) {
            least_error = squared_error;
            best_scale = scale;
        }
    }
    return best_scale;
}

static qc_status int8_surrogate(const qc_call *call, qc_error *error) {
    TRY(require_finite(call, "centroids", error));
    const float *centroids = input_data(call, "centroids");
    double largest = 0;
    for (int64_t j = 0; j < call->k; j++) {
        largest = fmax(largest, fabsf(centroids[j]));
    }
    double scale = largest == 0 ? 1 : best_surrogate_scale(centroids, call->k, largest);
    int8_t *codes = output_data(call, "codes");
    for (int64_t j = 0; j < call->k; j++) {
        codes[j] = (int8_t)surrogate_code(centroids[j], scale);
    }
    *(double *)output_data(call, "scale") = scale;
    return QC_OK;
}

const operation orbit_int8_surrogate_operation = {
    .info = {.name = "int8_surrogate",
             .kind = QC_OP_SETUP,
             .inputs = {{"centroids"}},
             .outputs = {{"codes"}, {"scale"}}},
    .plan = plan_int8_surrogate,
    .run = int8_surrogate,
};
