/* Running golden vectors. docs/vectors.md describes the files and how results are judged. */
#ifndef QUANTCHECK_VECTORS_H
#define QUANTCHECK_VECTORS_H

#include <quantcheck/ops.h>

QC_BEGIN_DECLS

/* Zero is the default in every field. */
typedef struct qc_vectors_options {
    const char *const *paths; /* files and folders; by default the installed set */
    size_t path_count;
    /* What runs them: `backend`, or else the plug-in file, in a worker process, or else our backend
     * of that name, or else the reference. */
    const qc_backend *backend;
    const char *plugin;
    const char *backend_name;
    const qc_device *device; /* replaces the one that `backend` names */
    double timeout_seconds;  /* for one call in a worker; by default 300 */
    const char *format;      /* only this one */
    const char *op;          /* only this one */
    qc_progress progress;
} qc_vectors_options;

typedef struct qc_vectors_report qc_vectors_report;

/* QC_OK means that the run took place. A malformed file or an unknown operation is a failure in the
 * report; a path that cannot be read is an error. */
QC_API qc_status qc_vectors_run(const qc_vectors_options *options, qc_vectors_report **report,
                                qc_error *error);

/* Nothing failed, and something was tested. */
QC_API bool qc_vectors_passed(const qc_vectors_report *report);
QC_API qc_tally qc_vectors_tally(const qc_vectors_report *report);
/* Text for qc_free, or NULL if memory ran out. Without `json` it ends with the tally. */
QC_API char *qc_vectors_render(const qc_vectors_report *report, bool json);
/* `report` may be NULL. */
QC_API void qc_vectors_free(qc_vectors_report *report);

QC_END_DECLS
#endif
