/* Running a trial on a kernel in this process. */
#ifndef VERIFY_EXECUTE_H
#define VERIFY_EXECUTE_H

#include "verify/region.h"

typedef struct executor {
    const qc_device *device;
    int32_t threads;
    guarding guards;
    /* Whether to look at the floating-point mode of OpenMP's threads after each trial. Waking them
     * takes milliseconds on a busy machine. */
    bool inspects_team;
    /* May be NULL. Told where the tensors lie before the kernel sees them. */
    void (*placed)(const region_set *memory);
    void (*returned)(void); /* may be NULL. Told each time `prepare` or `run` returns */
    void *arena;            /* see region_set; it starts as NULL */
} executor;

void executor_close(executor *how);

/* As subject_run. */
qc_status execute(executor *how, const qc_kernel *kernel, const trial *t, outcome *result,
                  qc_error *error);

static inline bool device_has_streams(const qc_device *device) {
    return device->create_stream && device->delay && device->capture;
}

#endif
