/* A report is its JSON object, which docs/diagnosis.md describes. The text and JUnit forms are made
 * from that, so all three hold the same facts. */
#ifndef VERIFY_REPORT_REPORT_H
#define VERIFY_REPORT_REPORT_H

#include "verify/kernel_run.h"
#include "verify/report/members.h"

struct qc_report {
    qc_tally tally; /* the verdict rests on this, and not on the allocation of the JSON */
    cJSON *root;
    cJSON *groups; /* for JUnit: each has a "name" and "cases" */
    bool case_saved;
    int64_t tested;    /* cases that ran */
    int64_t not_tried; /* skips that are no kernel's choice */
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
void batches_add(cJSON *kernel, const kernel_run *run);
void measured_add(cJSON *kernel, const kernel_run *run);

/* Each appends sentences on what was not covered. */
void gaps_add_run(cJSON *gaps, const qc_verify_options *options);
void gaps_add_kernel(cJSON *gaps, const kernel_run *run);
void gaps_add_skips(cJSON *gaps, const qc_report *report);

void render_text(FILE *out, const qc_report *report, bool colour);
void render_finding(FILE *out, const cJSON *finding, bool colour);
/* By this, a later run knows a file for a report that it may replace. */
#define JUNIT_OPENING                                                                              \
    "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"quantcheck verify\""
void render_junit(FILE *out, const qc_report *report);

#endif
