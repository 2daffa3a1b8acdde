/* The files that a run writes where its user says. None replaces anything but an empty file or an
 * earlier one of its kind. */
#ifndef VERIFY_OUTPUT_FILE_H
#define VERIFY_OUTPUT_FILE_H

#include <quantcheck/verify.h>

/* Refuses a path where this run may not or cannot save a case, and leaves no trace. Otherwise
 * `*file`, for free(), is the file to replace, with links followed. */
qc_status saved_case_destination(const qc_verify_options *options, const char *path, char **file,
                                 qc_error *error);

#endif
