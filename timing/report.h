#ifndef TIMING_REPORT_H
#define TIMING_REPORT_H

#include "timing/runner.h"

#include <quantcheck/bench.h>

/* Names are copied, since a caller's backend need not outlive the report. */
typedef struct bench_cell {
    qc_bench_result result;
    char path[LABEL_SIZE];
    char baseline_path[LABEL_SIZE];
} bench_cell;

struct qc_bench_report {
    qc_report *verification;
    char backend[LABEL_SIZE];
    char device[LABEL_SIZE];
    char processor[LABEL_SIZE];
    char baseline[LABEL_SIZE];
    const char *better_blas_core; /* NULL unless the baseline is unfairly slow */
    char format[LABEL_SIZE];
    char op[LABEL_SIZE];
    int32_t bits;       /* 0 if the operation has none */
    int64_t group_size; /* likewise */
    qc_dtype dtype;     /* likewise */
    bool act_order;
    int32_t expert_count, top_k; /* each 0 if the operation or the routing has none */
    qc_spacing spacing;
    char activations[LABEL_SIZE]; /* "" unless x is quantized */
    int32_t threads;              /* 0 off the host */
    double bytes_per_second;
    double operations_per_second; /* 0 unless a product was timed */
    size_t cell_count;
    bench_cell *cells;
};

#endif
