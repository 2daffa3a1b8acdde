/* Timing a kernel that has passed the checker. docs/bench.md has the method. */
#ifndef QUANTCHECK_BENCH_H
#define QUANTCHECK_BENCH_H

#include <quantcheck/verify.h>

QC_BEGIN_DECLS

/* How one timed call follows another on a GPU. */
typedef enum qc_spacing {
    QC_APART = 0, /* in a graph, each after a small ordinary kernel whose time is taken off */
    QC_CHAINED,   /* in a graph with nothing between them, so that they may overlap */
    QC_EAGER      /* launched one by one, so that the host's time counts where it is the longer */
} qc_spacing;

/* Zero is the default in every field. */
typedef struct qc_bench_options {
    /* What to time: `backend`, or else the plug-in file, or else our backend of that name, or else
     * the fastest of ours that runs here. A plug-in file is loaded only in a worker process. */
    const qc_backend *backend;
    const char *plugin;
    const char *backend_name;
    const qc_device *device;    /* replaces the one that the backend names */
    const qc_backend *baseline; /* has dense gemm; by default "cuda" or "blas", by the device */

    /* Each defaults to a usual value that the kernel takes: gptq, the format's product, 4 bits,
     * the format's usual groups, and f32 on the host or 16 bits elsewhere. */
    const char *format;
    const char *op;
    int32_t bits;
    int64_t group_size; /* -1 is one group */
    qc_dtype dtype;
    bool act_order;

    const qc_shape *shapes; /* by default a few m at n = k = 4096 */
    size_t shape_count;
    int32_t threads; /* host threads; by default, and at most, all that our backends use */
    double seconds;  /* of timing for each shape; by default 1 on the host and 0.15 elsewhere */
    uint64_t seed;   /* of the checker's cases. The timed data are new in each run */
    /* The kernel makes outputs of its own. If `store_outputs` is given too, timed calls get NULL
     * for the outputs' data. */
    bool own_outputs;

    const char *replay_prefix; /* as in qc_verify_options */
    const char *replay_suffix;
    qc_progress progress;

    /* For `own_outputs`. It is called once the clock has stopped, with a call that `run` was given,
     * at the same address, whose outputs now have data. It stores there what the last `run` with
     * that address made, or what a replay of it has made since. */
    qc_status (*store_outputs)(const qc_call *call, qc_error *error);
    /* These two as in qc_verify_options. */
    double timeout_seconds;
    const char *const *requirements;
    qc_spacing spacing; /* on the host, only the default */
    /* These two as in qc_verify_options. */
    const char *activations;
    bool python_keywords;
    int32_t expert_count, top_k; /* for `gemm_experts`; by default 8 and, with top-k routing, 2 */
} qc_bench_options;

/* Of one call, over the rounds. */
typedef struct qc_timing {
    double microseconds; /* the median */
    double fastest_microseconds;
    double spread;    /* the interquartile range over the median */
    const char *path; /* the code that ran, or "" */
} qc_timing;

typedef struct qc_bench_result {
    qc_shape shape;
    bool declined; /* a default shape, or one too large to check; then nothing below is set */
    qc_timing kernel;
    qc_timing baseline;
    int32_t rounds;
    double bytes;              /* that a call must read and write */
    double operations;         /* 2mnk for a product, else 0 */
    double floor_microseconds; /* the longer of the two at this machine's measured limits */
    bool memory_bound;         /* `bytes` sets the floor */
    bool cached;               /* all the copies of the data together fit the cache */
    bool graph;                /* the calls were replayed from a graph */
    int64_t timed_calls;
    int64_t checked_calls; /* of those, how many had rows whose outputs were judged */
} qc_bench_result;

typedef struct qc_bench_report qc_bench_report;

/* Verifies the kernel on the shapes, then times it and checks the timed calls. QC_OK means that the
 * checks ran; a kernel that failed one, or declined one of `shapes`, has no results.
 * QC_ERROR_UNSUPPORTED if no kernel is for these options, or takes any of the default shapes. */
QC_API qc_status qc_bench(const qc_bench_options *options, qc_bench_report **report,
                          qc_error *error);

/* The verdict, on the timed calls too. It lives as long as `report`. */
QC_API const qc_report *qc_bench_verification(const qc_bench_report *report);
/* One for each shape, in order; NULL after the last. */
QC_API const qc_bench_result *qc_bench_result_at(const qc_bench_report *report, size_t index);
/* Text for qc_free, or NULL if memory ran out. */
QC_API char *qc_bench_render(const qc_bench_report *report, bool json);
/* `report` may be NULL. */
QC_API void qc_bench_free(qc_bench_report *report);

/* NULL, unless OpenBLAS did not know this processor and fell back to kernels that are several times
 * slower. Then a fair baseline needs OPENBLAS_CORETYPE set to this before the process starts. */
QC_API const char *qc_bench_better_blas_core(void);

QC_END_DECLS
#endif
