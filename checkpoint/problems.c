#include "checkpoint/problems.h"

#include "formats/list.h"

#define NAME_AND_COMMA(name) #name ", "
#define FORMAT_NAMES FOR_EACH_SAFETENSORS_FORMAT(NAME_AND_COMMA)

const problem_kind past_limit = {
    QC_PROBLEM_ERROR, "past-limit",
    "No real checkpoint comes near this limit, so check where the file came from."};
const problem_kind bad_header = {
    QC_PROBLEM_ERROR, "bad-header",
    "Download the file again. If it is the same, the program that wrote it is at fault."};
const problem_kind short_file = {QC_PROBLEM_ERROR, "truncated-header",
                                 "The download or copy was cut short; repeat it."};
const problem_kind truncated_data = {QC_PROBLEM_ERROR, "truncated-data",
                                     "The download or copy was cut short; repeat it."};
const problem_kind missing_shard = {QC_PROBLEM_ERROR, "missing-shard",
                                    "Download that shard; some loaders run without it."};
const problem_kind ambiguous_weights = {
    QC_PROBLEM_ERROR, "ambiguous-weights",
    "Give the path of the one that you mean, or move the other out of the folder."};
const problem_kind bad_json = {
    QC_PROBLEM_ERROR, "bad-json",
    "Correct the file, or download it again. It must be UTF-8, not UTF-16, and JSON has no "
    "comments or trailing commas."};
const problem_kind bad_setting = {QC_PROBLEM_ERROR, "bad-setting",
                                  "Correct the setting, or restore the original file."};
const problem_kind missing_file = {QC_PROBLEM_ERROR, "missing-file",
                                   "Download or copy the whole checkpoint again."};
const problem_kind unsupported_format = {
    QC_PROBLEM_UNSUPPORTED, "unsupported-format",
    "quantcheck reads " FORMAT_NAMES
    "and dense weights. Use this format's own tools, or start from the dense model."};
const problem_kind unsupported_container = {
    QC_PROBLEM_UNSUPPORTED, "not-safetensors",
    "Get the model's safetensors files, or convert it. A GGUF file is read if it is named *.gguf."};
const problem_kind duplicate_name = {QC_PROBLEM_WARNING, "duplicate-name",
                                     "Remove all but the last, because readers differ on these."};
const problem_kind bad_tensor = {QC_PROBLEM_ERROR, "bad-tensor",
                                 "Export the model again with the tool that quantized it."};
const problem_kind config_mismatch = {
    QC_PROBLEM_ERROR, "config-mismatch",
    "Use the config that was written with these weights, or correct it to match them."};
const problem_kind missing_layer = {QC_PROBLEM_ERROR, "incomplete-layer",
                                    "Download all of the weights again, or export them again."};
const problem_kind bad_g_idx = {
    QC_PROBLEM_ERROR, "bad-g-idx",
    "Download the file again. If it is the same, quantize the model again."};
const problem_kind not_finite = {
    QC_PROBLEM_ERROR, "not-finite",
    "Download the file again. If it is the same, quantize again with a wider type for scales."};

/* Text is cut, so that a long name in many problems cannot multiply the input's size. */
static const char *keep(problem_log *log, const char *text) {
    return pool_text(&log->memory, text, strnlen(text, sizeof log->error.message));
}

bool log_problem(problem_log *log, const problem_kind *kind, const char *file, const char *tensor,
                 const char *format, ...) {
    char cause[sizeof log->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    qc_problem problem = {kind->severity,    kind->code,       keep(log, file),
                          keep(log, tensor), keep(log, cause), kind->remedy};
    LIST_ADD(&log->memory, log->found, problem);
    log->errors += kind->severity != QC_PROBLEM_WARNING;
    log->foreign |= kind->severity == QC_PROBLEM_UNSUPPORTED;
    return false;
}

bool log_status(problem_log *log, qc_status status) {
    if (log->failure == QC_OK) {
        log->failure = status;
    }
    return status == QC_OK;
}

bool log_stopped(const problem_log *log) {
    return log->failure != QC_OK || log->memory.exhausted;
}

qc_status log_verdict(const problem_log *log, bool refuse_errors, qc_error *error) {
    if (log->memory.exhausted) {
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory while reading the checkpoint");
    }
    if (log->failure != QC_OK) {
        return QC_FAIL(error, log->failure, "%s", log->error.message);
    }
    for (size_t i = 0; refuse_errors && i < log->found.count; i++) {
        const qc_problem *problem = &log->found.items[i];
        if (problem->severity != QC_PROBLEM_WARNING) {
            bool corrupt = problem->severity == QC_PROBLEM_ERROR;
            return QC_FAIL(error, corrupt ? QC_ERROR_CORRUPT : QC_ERROR_UNSUPPORTED,
                           "%.200s%s%.200s%s%s. %s%s", problem->file, *problem->file ? ": " : "",
                           problem->tensor, *problem->tensor ? ": " : "", problem->cause,
                           problem->remedy,
                           log->errors > 1 ? " `quantcheck inspect` lists the other errors." : "");
        }
    }
    return QC_OK;
}
