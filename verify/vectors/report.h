#ifndef VERIFY_VECTORS_REPORT_H
#define VERIFY_VECTORS_REPORT_H

#include "verify/vectors/run_case.h"

#include <quantcheck/vectors.h>

qc_status vectors_report_create(const char *backend, qc_vectors_report **report, qc_error *error);

/* Starts a file's entry. `format` and `op` are NULL if it could not be parsed. */
qc_status vectors_report_file(qc_vectors_report *report, const char *path, const char *format,
                              const char *op, cJSON **entry, qc_error *error);

/* `id` is NULL for a fault of the whole file. */
qc_status vectors_report_case(qc_vectors_report *report, cJSON *entry, const char *id,
                              const vector_result *result, qc_error *error);

#endif
