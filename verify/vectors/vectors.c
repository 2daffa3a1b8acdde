/* Running the files that the options name. */
#include "base/file.h"
#include "base/status.h"
#include "dispatch/modules.h"
#include "verify/vectors/file_list.h"
#include "verify/vectors/report.h"

#include <stdlib.h>

typedef struct vectors_run {
    const qc_vectors_options *options;
    const char *family; /* of the chosen format, or NULL */
    vector_target target;
    qc_vectors_report *report;
} vectors_run;

static const char *family_of(const char *format) {
    const qc_format_info *info = NULL;
    return qc_format_find(format, &info, NULL) == QC_OK ? info->family : format;
}

static bool is_chosen(const vectors_run *run, const vector_file *file) {
    return (!run->family || strcmp(run->family, family_of(file->format)) == 0) &&
           (!run->options->op || strcmp(run->options->op, file->op) == 0);
}

static qc_status run_cases(vectors_run *run, const char *path, const vector_file *file,
                           qc_error *error) {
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
    qc_status status =
        folder
            ? file_list_collect((const char *[]){folder}, 1, files, error)
            : QC_FAIL(error, QC_ERROR_IO,
                      "the installed vectors are not at %s; run make install, or name their folder",
                      link ? link : "their place");
    free(folder);
    free(link);
    return status;
}

static qc_status run_files(vectors_run *run, qc_error *error) {
    file_list files = {0};
    qc_status status = list_files(run->options, &files, error);
    for (size_t i = 0; status == QC_OK && i < files.count; i++) {
        status = progress_continues(&run->options->progress, (int64_t)i, (int64_t)files.count,
                                    files.paths[i])
                     ? run_file(run, files.paths[i], error)
                     : QC_FAIL(error, QC_ERROR_CANCELLED, "interrupted");
    }
    file_list_free(&files);
    return status;
}

static qc_status choose_family(vectors_run *run, qc_error *error) {
    const char *format = run->options->format;
    if (format && strcmp(format, "policy") != 0) {
        const qc_format_info *info = NULL;
        const qc_op_info *op = NULL;
        TRY(qc_format_find(format, &info, error));
        TRY(run->options->op ? qc_op_find(format, run->options->op, &op, error) : QC_OK);
    }
    run->family = format ? family_of(format) : NULL;
    return QC_OK;
}

qc_status qc_vectors_run(const qc_vectors_options *options, qc_vectors_report **report,
                         qc_error *error) {
    *report = NULL;
    vectors_run run = {.options = options};
    TRY(choose_family(&run, error));
    qc_verify_options chosen = {.backend = options->backend,
                                .plugin = options->plugin,
                                .backend_name =
                                    options->backend_name ? options->backend_name : "reference",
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
    subject_close(run.target.subject);
    if (status != QC_OK) {
        qc_vectors_free(run.report);
        return status;
    }
    *report = run.report;
    return QC_OK;
}
