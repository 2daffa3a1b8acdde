/* The worker's side of the connection. */
#ifndef VERIFY_WORKER_SERVE_H
#define VERIFY_WORKER_SERVE_H

#include "verify/worker/wire.h"

/* Has the connection from a TAG_TIME request until it returns. */
typedef void timing_server(wire *w, const qc_kernel *kernel, const qc_device *device,
                           int32_t threads);

/* Loads a plug-in file, and runs what the parent asks until the parent is done. */
qc_status serve_plugin(const char *path, timing_server *serve_timing, qc_error *error);

/* Tells the parent that the kernel has not hung so far. */
void send_returned(void);

#endif
