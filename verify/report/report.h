/* A report is its JSON object, which docs/checker.md describes. The text and JUnit forms are made
 * from that, so all three hold the same facts. */
#ifndef VERIFY_REPORT_REPORT_H
#define VERIFY_REPORT_REPORT_H

#include "base/json.h"
#include "verify/kernel_run.h"

struct qc_report {
    qc_tally tally; /* the verdict rests on this, and not on the allocation of the JSON */
    cJSON *root;
    cJSON *groups; /* for JUnit: each has a "name" and "cases" */
    bool case_saved;
};

/* `checkpoint` may be NULL. `*report` is fit for qc_report_free even on failure. */
qc_status report_create(const qc_verify_options *options, const qc_checkpoint *checkpoint,
                        qc_report **report, qc_error *error);
/* `s` is NULL for a backend that cannot run here, and `reason` then says why. */
cJSON *report_add_backend(qc_report *report, const char *name, const subject *s,
                          const char *reason);
/* Counts an operation of the backend as skipped. */
void report_skip(qc_report *report, cJSON *backend, const char *format, const char *op,
                 const char *reason);
/* Adds what the run covered and declined, its accuracy, and its tally. */
void report_add_kernel(qc_report *report, cJSON *backend, const kernel_run *run);
/* Diagnoses the run's failures. */
qc_status report_add_findings(qc_report *report, kernel_run *run, qc_error *error);
qc_status report_finish(qc_report *report, qc_error *error);

void coverage_add(cJSON *kernel, const kernel_run *run);
void accuracy_add(cJSON *kernel, const kernel_run *run);

void render_text(FILE *out, const qc_report *report, bool colour);
void render_finding(FILE *out, const cJSON *finding, bool colour);
void render_junit(FILE *out, const qc_report *report);

/* Appends a new object to an array that is a member of `parent`. */
cJSON *json_append_object(cJSON *parent, const char *array);

/* A member that json_add_integer or cJSON_AddNumberToObject made; 0 if it is absent. */
double json_number(const cJSON *object, const char *name);

static inline const char *json_text_or_empty(const cJSON *object, const char *name) {
    const char *text = json_text(object, name);
    return text ? text : "";
}

/* Adds text that a kernel or a file wrote, made safe line by line. */
void json_add_foreign_text(cJSON *object, const char *name, const char *text);

#endif
