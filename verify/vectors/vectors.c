/* Running the files that the options name. */
#include "base/file.h"
#include "base/float_mode.h"
#include "base/status.h"
#include "base/text.h"
#include "dispatch/modules.h"
#include "verify/family.h"
#include "verify/vectors/file_list.h"
#include "verify/vectors/report.h"

#include <stdlib.h>

typedef struct vectors_run {
    const qc_vectors_options *options;
    vector_target target;
    qc_vectors_report *report;
    bool op_was_met;
} vectors_run;

static bool is_chosen(const vectors_run *run, const vector_file *file) {
    return (!run->options->format || same_family(run->options->format, file->format)) &&
           (!run->options->op || strcmp(run->options->op, file->op) == 0);
}

static qc_status run_cases(vectors_run *run, const char *path, const vector_file *file,
                           qc_error *error) {
    run->op_was_met = true;
    cJSON *entry = NULL;
    TRY(vectors_report_file(run->report, path, file->format, file->op, &entry, error));
    vector_result result = {0};
    for (const cJSON *item = file->cases->child; item; item = item->next) {
        if (result.ends_file) {
            result = (vector_result){
                VECTOR_SKIPPED, {"the kernel hung on an earlier case"}, .ends_file = true};
        } else {
            TRY(vector_run_case(&run->target, file, item, &result, error));
        }
        TRY(vectors_report_case(run->report, entry, json_text(item, "id"), &result, error));
    }
    return QC_OK;
}

static qc_status run_file(vectors_run *run, const char *path, qc_error *error) {
    char *text = NULL;
    size_t size = 0;
    vector_file file = {0};
    vector_result fault = {.verdict = VECTOR_FAILED};
    qc_status status = file_read(path, VECTOR_FILE_LIMIT_BYTES, &text, &size, &fault.why);
    if (status == QC_ERROR_IO) {
        return QC_FAIL(error, status, "%s", fault.why.message);
    }
    if (status == QC_OK) {
        status = vector_file_parse(text, size, &file, &fault.why);
        free(text);
    }
    if (status != QC_OK) {
        cJSON *entry = NULL;
        TRY(vectors_report_file(run->report, path, NULL, NULL, &entry, error));
        return vectors_report_case(run->report, entry, NULL, &fault, error);
    }
    status = is_chosen(run, &file) ? run_cases(run, path, &file, error) : QC_OK;
    vector_file_free(&file);
    return status;
}

static qc_status list_files(const qc_vectors_options *options, file_list *files, qc_error *error) {
    if (options->path_count > 0) {
        return file_list_collect(options->paths, options->path_count, files, error);
    }
    char *link = installed_path("vectors");
    char *folder = link ? realpath(link, NULL) : NULL;
    qc_status status = QC_ERROR_IO;
    if (folder) {
        status = file_list_collect((const char *[]){folder}, 1, files, error);
    } else {
        qc_describe(error,
                    "the installed vectors are not at %s; run make install, or name their folder",
                    link ? link : "their place");
    }
    free(folder);
    free(link);
    return status;
}

static qc_status run_files(vectors_run *run, qc_error *error) {
    file_list files = {0};
    qc_status status = list_files(run->options, &files, error);
    for (size_t i = 0; status == QC_OK && i < files.count; i++) {
        subject_set_progress(run->target.subject, (int64_t)i, (int64_t)files.count, files.paths[i]);
        status = subject_continues(run->target.subject)
                     ? run_file(run, files.paths[i], error)
                     : QC_FAIL(error, QC_ERROR_CANCELLED, "interrupted");
    }
    file_list_free(&files);
    return status;
}

static bool names_a_format(const qc_vectors_options *options) {
    return options->format && strcmp(options->format, "policy") != 0;
}

static qc_status validate(const qc_vectors_options *options, qc_error *error) {
    if (!names_a_format(options)) {
        return QC_OK;
    }
    const qc_format_info *format = NULL;
    const qc_op_info *op = NULL;
    TRY(qc_format_find(options->format, &format, error));
    return options->op ? qc_op_find(options->format, options->op, &op, error) : QC_OK;
}

/* Without a format, only the files can tell whether an operation's name is misspelt. */
static qc_status require_op(const vectors_run *run, qc_error *error) {
    if (!run->options->op || names_a_format(run->options) || run->op_was_met ||
        qc_vectors_tally(run->report).failed > 0) {
        return QC_OK;
    }
    return QC_FAIL(error, QC_ERROR_VALUE,
                   "no vector file has the operation '%s'; a run without it lists those there are",
                   escaped(run->options->op).text);
}

qc_status qc_vectors_run(const qc_vectors_options *options, qc_vectors_report **report,
                         qc_error *error) {
    USE_DEFAULT_FLOAT_MODE_IN_TEAM();
    *report = NULL;
    vectors_run run = {.options = options};
    TRY(validate(options, error));
    qc_verify_options chosen = {.backend = options->backend,
                                .plugin = options->plugin,
                                .backend_name = options->backend_name,
                                .device = options->device,
                                .timeout_seconds = options->timeout_seconds,
                                .progress = options->progress};
    TRY(subject_open(&chosen, &run.target.subject, error));
    run.target.backend = subject_backend(run.target.subject);
    run.target.is_ours = !options->backend && !options->plugin;
    qc_status status = vectors_report_create(run.target.backend->name, &run.report, error);
    if (status == QC_OK) {
        status = run_files(&run, error);
    }
    if (status == QC_OK) {
        status = require_op(&run, error);
    }
    subject_close(run.target.subject);
    if (status != QC_OK) {
        qc_vectors_free(run.report);
        return status;
    }
    *report = run.report;
    return QC_OK;
}
