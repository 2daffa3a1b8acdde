#include "verify/oracle.h"

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "base/threads.h"

#include <cblas.h>
#include <stdlib.h>

enum {
    PANEL_ROWS = 64,
    PANEL_WEIGHTS = 1 << 21,
    THREADED_TERMS = 1 << 22
};

/* Some rows of W, and a thread's room to work on them. */
typedef struct row_panel {
    int64_t first, rows;
    float *weights;
    float *parts; /* NULL unless the job is `wide` */
    void *scratch;
} row_panel;

typedef struct panel_job {
    const product *p;
    bool wide; /* wants the parts, and a panel of doubles as scratch; else m floats for a row */
    void (*work)(const struct panel_job *job, const row_panel *rows);
    const double *x, *x_squared, *x_parts_squared;
    void *result;
} panel_job;

static void load_panel(const product *p, const row_panel *rows) {
    for (int64_t i = 0; i < rows->rows; i++) {
        float *weights = rows->weights + i * p->k;
        float *parts = rows->parts ? rows->parts + i * p->k : NULL;
        if (!p->weight) {
            p->row(p->context, rows->first + i, weights, parts);
            continue;
        }
        memcpy(weights, p->weight + (rows->first + i) * p->k, (size_t)p->k * sizeof *weights);
        if (parts) {
            memcpy(parts, weights, (size_t)p->k * sizeof *parts);
        }
    }
}

/* No dense copy of a whole layer is ever held. */
static qc_status for_each_panel(const panel_job *job, qc_error *error) {
    const product *p = job->p;
    int64_t height = min_i64(min_i64(p->n, PANEL_ROWS), max_i64(PANEL_WEIGHTS / p->k, 1));
    size_t bytes = (size_t)(height * p->k) * sizeof(float);
    bool failed = false;
    blas_serial_begin();
#pragma omp parallel if ((double)(p->m + 16) * (double)(p->n * p->k) > THREADED_TERMS)             \
    reduction(||                                                                                   \
              : failed)
    {
        row_panel rows = {.weights = malloc(bytes), .parts = job->wide ? malloc(bytes) : NULL};
        rows.scratch = malloc(job->wide ? 2 * bytes : (size_t)(height * p->m) * sizeof(float));
        failed = !rows.weights || !rows.scratch || (job->wide && !rows.parts);
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < p->n; first += height) {
            rows.first = first;
            rows.rows = min_i64(height, p->n - first);
            if (!failed) {
                load_panel(p, &rows);
                job->work(job, &rows);
            }
        }
        free(rows.weights);
        free(rows.parts);
        free(rows.scratch);
    }
    blas_serial_end();
    return failed ? OUT_OF_MEMORY(error) : QC_OK;
}

static void exact_panel(const panel_job *job, const row_panel *rows) {
    const product *p = job->p;
    const qc_tensor *y = job->result;
    float *sums = rows->scratch;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)p->m, (int)rows->rows, (int)p->k, 1,
                p->x, (int)p->k, rows->weights, (int)p->k, 0, sums, (int)rows->rows);
    for (int64_t m = 0; m < p->m; m++) {
        for (int64_t i = 0; i < rows->rows; i++) {
            float bias = p->bias ? p->bias[rows->first + i] : 0.0f;
            tensor_set_float(y, m * p->n + rows->first + i, sums[m * rows->rows + i] + bias);
        }
    }
}

qc_status oracle_exact(const product *p, qc_dtype dtype, qc_tensor *y, qc_error *error) {
    *y = matrix_view(NULL, dtype, p->m, p->n);
    TRY(qc_tensor_allocate(y, error));
    return for_each_panel(&(panel_job){.p = p, .work = exact_panel, .result = y}, error);
}

/* Multiplies `x` by `values`, or by their squares. */
static void wide_product(const panel_job *job, const row_panel *rows, const double *x,
                         const float *values, bool squares, double *result) {
    const product *p = job->p;
    double *wide = rows->scratch;
#pragma omp simd
    for (int64_t i = 0; i < rows->rows * p->k; i++) {
        wide[i] = (double)values[i] * (squares ? (double)values[i] : 1.0);
    }
    cblas_dgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)p->m, (int)rows->rows, (int)p->k, 1,
                x, (int)p->k, wide, (int)p->k, 0, result + rows->first, (int)p->n);
}

static void sums_panel(const panel_job *job, const row_panel *rows) {
    const product_sums *sums = job->result;
    wide_product(job, rows, job->x, rows->weights, false, sums->sum);
    wide_product(job, rows, job->x_squared, rows->weights, true, sums->weight_square);
    wide_product(job, rows, job->x_parts_squared, rows->parts, true, sums->part_square);
}

qc_status oracle_sums(const product *p, product_sums *sums, qc_error *error) {
    size_t bytes = (size_t)(p->m * p->n) * sizeof(double);
    int64_t count = p->m * p->k;
    *sums = (product_sums){malloc(bytes), malloc(bytes), malloc(bytes)};
    int64_t last = p->x_parts ? 2 : 1;
    double *x = malloc((size_t)((last + 1) * count) * sizeof *x);
    if (!x || !sums->sum || !sums->weight_square || !sums->part_square) {
        free(x);
        product_sums_free(sums);
        return OUT_OF_MEMORY(error);
    }
    for (int64_t i = 0; i < count; i++) {
        x[i] = (double)p->x[i];
        x[count + i] = x[i] * x[i];
    }
    for (int64_t i = 0; p->x_parts && i < count; i++) {
        x[last * count + i] = (double)p->x_parts[i] * (double)p->x_parts[i];
    }
    panel_job job = {p, true, sums_panel, x, x + count, x + last * count, sums};
    qc_status status = for_each_panel(&job, error);
    free(x);
    if (status != QC_OK) {
        product_sums_free(sums);
    }
    return status;
}

void product_sums_free(product_sums *sums) {
    free(sums->sum);
    free(sums->weight_square);
    free(sums->part_square);
    *sums = (product_sums){0};
}
