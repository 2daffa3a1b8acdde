#include "base/status.h"

#include "base/float_mode.h"

#include <stdlib.h>

const char *qc_version(void) {
    return PACKAGE_VERSION;
}

const char *qc_status_name(qc_status status) {
    static const char *const names[] = {
        [QC_OK] = "ok",
        [QC_ERROR_SHAPE] = "shape",
        [QC_ERROR_DTYPE] = "dtype",
        [QC_ERROR_VALUE] = "value",
        [QC_ERROR_STATE] = "state",
        [QC_ERROR_MEMORY] = "memory",
        [QC_ERROR_IO] = "io",
        [QC_ERROR_CORRUPT] = "corrupt",
        [QC_ERROR_UNSUPPORTED] = "unsupported",
        [QC_ERROR_UNAVAILABLE] = "unavailable",
        [QC_ERROR_DEVICE] = "device",
        [QC_ERROR_CANCELLED] = "cancelled",
    };
    return (size_t)status < LENGTH(names) ? names[status] : "unknown";
}

void qc_free(void *text) {
    free(text);
}

void error_prefix(qc_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    qc_error cause = *error;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error_append(error, ": %s", cause.message);
}

void error_append(qc_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

bool progress_continues(const qc_progress *progress, int64_t done, int64_t total,
                        const char *what) {
    USE_DEFAULT_FLOAT_MODE();
    return !progress->report || progress->report(progress->context, done, total, what);
}
