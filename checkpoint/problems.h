/* Collects what is wrong with a checkpoint. docs/checkpoints.md lists every kind. */
#ifndef CHECKPOINT_PROBLEMS_H
#define CHECKPOINT_PROBLEMS_H

#include <quantcheck/checkpoint.h>

#include "checkpoint/pool.h"

typedef struct problem_kind {
    qc_severity severity;
    const char *code;
    const char *remedy;
} problem_kind;

typedef struct problem_log {
    pool memory; /* also holds whatever the parsers return */
    LIST(qc_problem) found;
    size_t errors;
    bool foreign; /* a format was refused, so its tensors are not judged */
    /* Not the files' fault: reading them failed, or was cancelled. */
    qc_status failure;
    qc_error error;
} problem_log;

/* Kinds that both containers report. */
extern const problem_kind bad_header, short_file, truncated_data, missing_shard, ambiguous_weights;
/* Others that more than one file reports. */
extern const problem_kind past_limit, bad_json, bad_setting, missing_file, unsupported_format,
    unsupported_container, duplicate_name, bad_tensor, config_mismatch, missing_layer, bad_g_idx,
    not_finite;

/* Copies its text, and returns false. */
__attribute__((format(printf, 5, 6))) bool log_problem(problem_log *log, const problem_kind *kind,
                                                       const char *file, const char *tensor,
                                                       const char *format, ...);

/* Records the first status that is not QC_OK, which `log->error` describes. True for QC_OK. */
bool log_status(problem_log *log, qc_status status);
bool log_stopped(const problem_log *log);

/* The failure, or else the first problem that is not a warning, as a status. */
qc_status log_verdict(const problem_log *log, bool refuse_errors, qc_error *error);

#endif
