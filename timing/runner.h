/* One kernel on one workload, set up so that batches of calls can be timed. */
#ifndef TIMING_RUNNER_H
#define TIMING_RUNNER_H

#include "timing/workload.h"

#include <quantcheck/bench.h>

enum {
    LABEL_SIZE = 128
};

/* Where calls run, and how. */
typedef struct run_context {
    const qc_device *device;
    void *stream;
    int32_t threads;
    qc_spacing spacing;
    /* NULL unless the kernel makes its own outputs; see qc_bench_options. */
    qc_status (*store_outputs)(const qc_call *call, qc_error *error);
    /* May be NULL. Told each time that the kernel returns while the runner is set up. */
    void (*returned)(void);
} run_context;

/* Gives the context a stream of its own, if the device has streams. */
qc_status run_context_open(run_context *where, qc_error *error);
void run_context_close(const run_context *where);

typedef struct runner runner;

typedef struct runner_facts {
    char path[LABEL_SIZE];
    bool graph;           /* a batch is a graph's replay */
    bool cached;          /* the copies together fit the cache */
    double round_seconds; /* an estimate, with the untimed work */
    int32_t least_rounds; /* for enough checks, if a batch has room for few */
} runner_facts;

/* Where one of the probe's slices was planted. */
typedef struct planting {
    int64_t round;
    int64_t call;  /* in the batch */
    int64_t slice; /* in the call */
} planting;

/* The probe's slices that a round may plant. */
typedef struct round_request {
    int64_t first, count;
} round_request;

typedef struct round_result {
    double call_seconds;
    double round_seconds;  /* with the untimed work */
    int64_t calls;         /* that were timed */
    int64_t planted;       /* slices, from the request's first on */
    int64_t planted_calls; /* that had any */
} round_result;

/* What the kernel made of the planted slices. */
typedef struct answers {
    qc_tensor outputs[QC_MAX_OUTPUTS]; /* shaped like the probe's */
    planting *plantings;               /* one for each of the probe's slices */
} answers;

/* `a` is fit for answers_free even on failure. */
qc_status answers_allocate(const workload *w, answers *a, qc_error *error);
void answers_free(answers *a);

/* Places copies of the data on the device until they are well past its cache, prepares each, and
 * sizes a batch. QC_ERROR_UNSUPPORTED if the kernel declines. The probe's data must outlive the
 * runner. */
qc_status runner_open(const run_context *where, const qc_kernel *kernel, const workload *w,
                      runner **opened, qc_error *error);
/* `r` may be NULL. */
void runner_close(runner *r);

runner_facts runner_describe(const runner *r);

/* Times a batch on new inputs, and writes the outputs of the planted slices to `collected`, which
 * may be NULL if none is requested. */
qc_status runner_round(runner *r, round_request request, answers *collected, round_result *result,
                       qc_error *error);

/* A seed that the kernel cannot know, as it could one from the options. */
uint64_t secret_seed(void);

#endif
