/* The Lloyd-Max codebook for one coordinate of a random unit vector, and its INT8 surrogate. */
#include "reference/orbit.h"

enum {
    MOST_POSITIVE_CENTROIDS = 128,
    MOST_FRACTION_TERMS = 10000
};

/* The coordinate's density is constant * (1 - t^2)^(b - 1). */
typedef struct density {
    double b;
    double log_constant;
} density;

static density coordinate_density(int64_t dim) {
    int sign;
    double b = (double)(dim - 1) / 2;
    return (density){b, lgamma_r((double)dim / 2, &sign) - lgamma_r(b, &sign) - log(M_PI) / 2};
}

/* The continued fraction of the incomplete beta function (DLMF 8.17.22), by Lentz's method. It
 * converges quickly, and no denominator vanishes, for x < (a + 1) / (a + b + 2). */
static double beta_fraction(double x, double a, double b) {
    double value = 1;
    double c = 1;
    double d = 0;
    for (int term = 1; term < MOST_FRACTION_TERMS; term++) {
        int m = term / 2;
        double numerator = term % 2 ? -(a + m) * (a + b + m) : m * (b - m);
        double coefficient = numerator * x / ((a + term - 1) * (a + term));
        d = 1 / (1 + coefficient * d);
        c = 1 + coefficient / c;
        value *= c * d;
        if (term % 2 && fabs(c * d - 1) < 0x1p-51) {
            break;
        }
    }
    return 1 / value;
}

/* The probabilities that the coordinate's magnitude lies below and above t. */
typedef struct split_mass {
    double below, above;
} split_mass;

static split_mass mass_around(density shape, double t) {
    double x = t * t;
    double front = t * exp(shape.log_constant + shape.b * log1p(-x));
    if (x < 1.5 / (shape.b + 2.5)) {
        double below = 2 * front * beta_fraction(x, 0.5, shape.b);
        return (split_mass){below, 1 - below};
    }
    double above = front / shape.b * beta_fraction(1 - x, shape.b, 0.5);
    return (split_mass){1 - above, above};
}

static double quantile(density shape, double probability) {
    double low = 0;
    double high = 1;
    for (int i = 0; i < 64; i++) {
        double middle = (low + high) / 2;
        if (mass_around(shape, middle).below < probability) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return (low + high) / 2;
}

/* Each cell's mean, the cells being split halfway between the centroids. */
static void lloyd_step(density shape, const double *centroids, int count, double *next) {
    double constant = exp(shape.log_constant);
    double left_log = 0;
    split_mass left = {0, 1};
    for (int i = 0; i + 1 < count; i++) {
        double edge = (centroids[i] + centroids[i + 1]) / 2;
        double right_log = shape.b * log1p(-edge * edge);
        split_mass right = mass_around(shape, edge);
        double moment = -exp(left_log) * expm1(right_log - left_log);
        next[i] = constant * moment / (shape.b * (right.below - left.below));
        left_log = right_log;
        left = right;
    }
    next[count - 1] = constant * exp(left_log) / (shape.b * left.above);
}

/* Moves 1.9 times as far as Lloyd's step would, if that keeps the centroids in order. */
static void over_relax(const double *centroids, int count, double *next) {
    double relaxed[MOST_POSITIVE_CENTROIDS];
    for (int i = 0; i < count; i++) {
        relaxed[i] = centroids[i] + 1.9 * (next[i] - centroids[i]);
        if (relaxed[i] <= (i ? relaxed[i - 1] : 0) || relaxed[i] >= 1) {
            return;
        }
    }
    memcpy(next, relaxed, count * sizeof *next);
}

static void positive_centroids(int64_t dim, int count, double *centroids) {
    density shape = coordinate_density(dim);
    for (int i = 0; i < count; i++) {
        centroids[i] = quantile(shape, (i + 0.5) / count);
    }
    int64_t levels = 2 * (int64_t)count;
    bool settled = false;
    for (int64_t round = 0; !settled && round < max_i64(1024, 6 * levels * levels); round++) {
        double next[MOST_POSITIVE_CENTROIDS];
        lloyd_step(shape, centroids, count, next);
        settled = true;
        for (int i = 0; i < count; i++) {
            settled &= fabs(next[i] - centroids[i]) < 1e-13;
        }
        if (!settled) {
            over_relax(centroids, count, next);
        }
        memcpy(centroids, next, count * sizeof *next);
    }
}

static qc_status plan_codebook(qc_call *call, qc_error *error) {
    TRY(plan_bits(call, "bits", ORBIT_WIDTHS, error));
    call->k = int_param(call, "dim");
    if (call->k < 2 || call->k > INT32_MAX) {
        return QC_FAIL(error, QC_ERROR_SHAPE, "dim is %" PRId64 "; expected 2 to 2^31 - 1",
                       call->k);
    }
    DECLARE(call, "centroids", QC_F32, 1 << call->bits);
    DECLARE(call, "boundaries", QC_F32, (1 << call->bits) - 1);
    return QC_OK;
}

static qc_status codebook(const qc_call *call, qc_error *error) {
    (void)error;
    int half = 1 << (call->bits - 1);
    double table[2 * MOST_POSITIVE_CENTROIDS] = {0};
    positive_centroids(call->k, half, table + half);
    for (int i = 0; i < half; i++) {
        table[half - 1 - i] = -table[half + i];
    }
    float *centroids = output_data(call, "centroids");
    float *boundaries = output_data(call, "boundaries");
    for (int i = 0; i < 2 * half; i++) {
        centroids[i] = (float)table[i];
        if (i > 0) {
            boundaries[i - 1] = (float)((table[i - 1] + table[i]) / 2);
        }
    }
    return QC_OK;
}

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

const operation orbit_codebook_operation = {
    .info = {.name = "codebook",
             .kind = QC_OP_SETUP,
             .params = {REQUIRED_INT("dim"), ORBIT_BITS},
             .outputs = {{"centroids"}, {"boundaries"}}},
    .plan = plan_codebook,
    .run = codebook,
};

const operation orbit_int8_surrogate_operation = {
    .info = {.name = "int8_surrogate",
             .kind = QC_OP_SETUP,
             .inputs = {{"centroids"}},
             .outputs = {{"codes"}, {"scale"}}},
    .plan = plan_int8_surrogate,
    .run = int8_surrogate,
};
