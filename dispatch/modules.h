#ifndef DISPATCH_MODULES_H
#define DISPATCH_MODULES_H

#include <quantcheck/ops.h>

/* The path of a module, the worker or the vectors, for free(); NULL if memory ran out. They lie in
 * the folder quantcheck/ beside the library, or in $QUANTCHECK_MODULE_DIR. */
char *installed_path(const char *name);

/* Loads the module NAME.so, and gives its backend and its device. */
qc_status module_open(const char *name, const qc_backend **backend, const qc_device **device,
                      qc_error *error);

/* Refuses a table that is of another version, incomplete, or names something unknown. */
qc_status backend_validate(const qc_backend *backend, qc_error *error);

/* As qc_plugin_open, but the thread stays in whatever floating-point mode the loading set. */
qc_status plugin_load(const char *path, const qc_backend **backend, bool *links_openmp,
                      qc_error *error);

#endif
