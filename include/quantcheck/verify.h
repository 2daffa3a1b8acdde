/* The checker: whether a kernel is right and, if not, where and why. */
#ifndef QUANTCHECK_VERIFY_H
#define QUANTCHECK_VERIFY_H

#include <quantcheck/ops.h>

QC_BEGIN_DECLS

typedef struct qc_shape {
    int64_t m, n, k;
} qc_shape;

/* Zero is the default in every field. */
typedef struct qc_verify_options {
    /* What to check: `backend`, or else the plug-in file, or else our backend of that name, or
     * else all of ours. A plug-in file runs in a worker process. */
    const qc_backend *backend;
    const char *plugin;
    const char *backend_name;
    const qc_device *device; /* replaces the one that `backend` names */
    /* A command, ending in NULL, whose process calls qc_verify_serve. If given, the kernels run
     * there, and of `backend`, which may be NULL, only `supports` is used. The process inherits
     * the connection as descriptor 3, and its standard output goes to standard error. */
    const char *const *worker_command;
    double timeout_seconds; /* for one call in a worker; by default 300 */

    const char *format; /* only this one */
    const char *op;     /* only this one */
    int32_t bits;       /* only cases of this width, */
    qc_dtype dtype;     /* type of x, */
    int64_t group_size; /* and group size; -1 is a whole row */
    qc_choice act_order;
    const char *checkpoint; /* use its layers' weights and shapes */
    const qc_shape *shapes; /* use these instead of the built-in list */
    size_t shape_count;
    uint64_t seed;         /* draws the data, and the sizes within their classes */
    const char *only_case; /* a case's name, from a report */
    bool thorough;
    bool brief;       /* with `shapes`: only a few cases on each, and the kernel may decline it */
    bool fail_fast;   /* leave a kernel at its first failure */
    int32_t threads;  /* for the kernels; by default all */
    bool try_strided; /* offer a strided x even if not declared; any refusal of it is fine */

    /* A report's replay line is this prefix, a case's name and this suffix. The name holds the
     * seed. By default the line is a quantcheck command. */
    const char *replay_prefix;
    const char *replay_suffix;
    /* Write the first failure's smallest case to this safetensors file. If it exists, and is
     * neither empty nor an earlier saved case, the run is refused with QC_ERROR_STATE. */
    const char *save_case;
    qc_progress progress;
    const char *checkpoint_format; /* of `checkpoint`; see qc_checkpoint_open_as */

    bool quick; /* a dozen layers, in place of every pair of classes of sizes */
    /* Run only this one, counted from 1, of so many shares of the layers. */
    uint32_t part, part_count;
    /* The caller's contract: texts such as "accumulate=f32", ending in NULL. A kernel that declares
     * more liberty, or takes less, fails. docs/checker.md lists the facts. */
    const char *const *requirements;
    /* Only kernels for these activations. One of ours, or another `complete` one, takes every word,
     * and by default is checked on the one that is usual for its format. */
    const char *activations;
    bool python_keywords; /* a declaration that the report offers is spelled for Python, not C */
    /* For `gemm_experts`: only cases with so many experts, and with so many for each row under
     * top-k routing. By default both vary. */
    int32_t expert_count, top_k;
} qc_verify_options;

typedef struct qc_report qc_report;

/* QC_OK means that the check ran, whatever it found. */
QC_API qc_status qc_verify(const qc_verify_options *options, qc_report **report, qc_error *error);

/* The worker's side of `worker_command`: runs what the parent asks on `backend` until the parent
 * is done. `device` may be NULL for the backend's own. */
QC_API qc_status qc_verify_serve(const qc_backend *backend, const qc_device *device,
                                 qc_error *error);

/* The same for a plug-in file, which is all that the installed worker does. */
QC_API qc_status qc_verify_serve_plugin(const char *path, qc_error *error);

/* Nothing failed, and something was tested. */
QC_API bool qc_report_passed(const qc_report *report);
QC_API qc_tally qc_report_tally(const qc_report *report);

typedef enum qc_report_style {
    QC_REPORT_TEXT, /* ends with "N passed, N failed, N skipped" */
    QC_REPORT_COLOUR,
    QC_REPORT_JSON,
    QC_REPORT_JUNIT
} qc_report_style;

/* Text for qc_free, or NULL if memory ran out. */
QC_API char *qc_report_render(const qc_report *report, qc_report_style style);
/* Writes the JUnit report to a file, a pipe or a terminal. A file that exists, and is neither empty
 * nor an earlier report, is QC_ERROR_STATE. An earlier report stays until the new one is whole. */
QC_API qc_status qc_report_write_junit(const qc_report *report, const char *path, qc_error *error);
/* Learns before a run whether that would be refused, or `path` is another file of the run. */
QC_API qc_status qc_verify_check_junit(const qc_verify_options *options, const char *path,
                                       qc_error *error);
/* `report` may be NULL. */
QC_API void qc_report_free(qc_report *report);

QC_END_DECLS
#endif
