#ifndef BASE_STATUS_H
#define BASE_STATUS_H

#include <quantcheck/base.h>

/* Returns from the calling function unless the expression gives QC_OK. */
#define TRY(expression)                                                                            \
    do {                                                                                           \
        qc_status try_status_ = (expression);                                                      \
        if (try_status_ != QC_OK) {                                                                \
            return try_status_;                                                                    \
        }                                                                                          \
    } while (0)

#define OUT_OF_MEMORY(error) QC_FAIL(error, QC_ERROR_MEMORY, "out of memory")

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))

/* Puts "CONTEXT: " before the error's message. */
__attribute__((format(printf, 2, 3))) void error_prefix(qc_error *error, const char *format, ...);

/* Adds to the end of the error's message. */
__attribute__((format(printf, 2, 3))) void error_append(qc_error *error, const char *format, ...);

bool progress_continues(const qc_progress *progress, int64_t done, int64_t total, const char *what);

#endif
