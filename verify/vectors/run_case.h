/* One golden vector on one backend. */
#ifndef VERIFY_VECTORS_RUN_CASE_H
#define VERIFY_VECTORS_RUN_CASE_H

#include "verify/subject.h"
#include "verify/vectors/vector_file.h"

typedef enum vector_verdict {
    VECTOR_PASSED,
    VECTOR_FAILED,
    VECTOR_SKIPPED
} vector_verdict;

typedef struct vector_result {
    vector_verdict verdict;
    qc_error why;   /* unless it passed */
    char path[64];  /* the code that ran, if any did */
    bool ends_file; /* the kernel hung, and each further case could take as long */
} vector_result;

typedef struct vector_target {
    const qc_backend *backend;
    subject *subject;
    bool is_ours; /* then planning's refusals and the runtime's policy are its own too */
} vector_target;

/* A status other than QC_OK is the runner's own trouble, or a cancellation. */
qc_status vector_run_case(const vector_target *tested, const vector_file *file, const cJSON *item,
                          vector_result *result, qc_error *error);

#endif
