/* The Lloyd-Max codebook for one coordinate of a random unit vector. As in beta.h, the order of the
 * f64 operations is part of the format. */
#include "reference/beta.h"
#include "reference/orbit.h"

enum {
    MOST_POSITIVE_CENTROIDS = 128,
    BISECTIONS = 96
};

/* The coordinate t has the density constant * (1 - t^2)^(b - 1). */
typedef struct density {
    double b, constant;
    beta_shape square, complement; /* the distributions of t^2 and of 1 - t^2 */
} density;

static density coordinate_density(int64_t dim) {
    double b = (double)(dim - 1) / 2;
    return (density){.b = b,
                     .constant = exp(log_gamma(b + 0.5) - log(M_PI) / 2 - log_gamma(b)),
                     .square = beta_shape_of(0.5, b),
                     .complement = beta_shape_of(b, 0.5)};
}

/* The value that the coordinate's magnitude lies below with this probability. */
static double quantile(const density *shape, double probability) {
    double low = 0;
    double high = 1;
    for (int i = 0; i < BISECTIONS; i++) {
        double middle = (low + high) / 2;
        if (incomplete_beta(&shape->square, middle * middle) < probability) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return (low + high) / 2;
}

/* Each cell's mean, the cells being split halfway between the centroids. */
static void lloyd_step(const density *shape, const double *centroids, int count, double *next) {
    double edge = 0;
    double left_log = 0;
    double left_mass = 0;
    for (int i = 0; i + 1 < count; i++) {
        edge = (centroids[i] + centroids[i + 1]) / 2;
        double right_log = shape->b * log1p(-edge * edge);
        double right_mass = incomplete_beta(&shape->square, edge * edge);
        double moment = -exp(left_log) * expm1(right_log - left_log);
        next[i] = shape->constant * moment / shape->b / (right_mass - left_mass);
        left_log = right_log;
        left_mass = right_mass;
    }
    double tail_mass = incomplete_beta(&shape->complement, 1 - edge * edge);
    next[count - 1] = shape->constant * exp(left_log) / shape->b / tail_mass;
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

/* A codebook of 8 bits needs about 100,000 rounds to settle, which take seconds. */
static void positive_centroids(int64_t dim, int count, double *centroids) {
    density shape = coordinate_density(dim);
    for (int i = 0; i < count; i++) {
        centroids[i] = quantile(&shape, (i + 0.5) / count);
    }
    int64_t levels = 2 * (int64_t)count;
    bool settled = false;
    for (int64_t round = 0; !settled && round < max_i64(1024, 6 * levels * levels); round++) {
        double next[MOST_POSITIVE_CENTROIDS];
        lloyd_step(&shape, centroids, count, next);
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

const operation orbit_codebook_operation = {
    .info = {.name = "codebook",
             .kind = QC_OP_SETUP,
             .params = {REQUIRED_INT("dim"), ORBIT_BITS},
             .outputs = {{"centroids"}, {"boundaries"}}},
    .plan = plan_codebook,
    .run = codebook,
};
