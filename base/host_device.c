#include "base/clock.h"
#include "base/status.h"

#include <pthread.h>
#include <quantcheck/device.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    ALIGNMENT = 256,
    USUAL_CACHE_BYTES = 32 << 20
};

static qc_status host_allocate(const qc_device *self, size_t bytes, void **memory,
                               qc_error *error) {
    (void)self;
    if (posix_memalign(memory, ALIGNMENT, bytes ? bytes : 1) != 0) {
        *memory = NULL;
        return QC_FAIL(error, QC_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
    }
    return QC_OK;
}

static void host_release(const qc_device *self, void *memory) {
    (void)self;
    free(memory);
}

static qc_status host_copy(const qc_device *self, void *to, const void *from, size_t bytes,
                           void *stream, qc_error *error) {
    (void)self, (void)stream, (void)error;
    if (bytes > 0) {
        memcpy(to, from, bytes);
    }
    return QC_OK;
}

static qc_status host_fill(const qc_device *self, void *memory, uint8_t value, size_t bytes,
                           void *stream, qc_error *error) {
    (void)self, (void)stream, (void)error;
    if (bytes > 0) {
        memset(memory, value, bytes);
    }
    return QC_OK;
}

static qc_status host_synchronize(const qc_device *self, void *stream, qc_error *error) {
    (void)self, (void)stream, (void)error;
    return QC_OK;
}

static qc_status host_time(const qc_device *self, void *stream,
                           qc_status (*work)(void *, qc_error *), void *argument, double *seconds,
                           qc_error *error) {
    (void)self, (void)stream;
    double start = monotonic_seconds();
    TRY(work(argument, error));
    *seconds = monotonic_seconds() - start;
    return QC_OK;
}

static char model[128] = "unknown processor";
static qc_device host = {
    .name = "cpu",
    .model = model,
    .is_host = true,
    .allocate = host_allocate,
    .release = host_release,
    .copy = host_copy,
    .fill = host_fill,
    .synchronize = host_synchronize,
    .time = host_time,
};

static void describe_host(void) {
    long cache_bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
    host.cache_bytes = cache_bytes > 0 ? (size_t)cache_bytes : USUAL_CACHE_BYTES;
    FILE *facts = fopen("/proc/cpuinfo", "re");
    if (facts) {
        char line[256];
        while (fgets(line, sizeof line, facts) &&
               sscanf(line, "model name : %127[^\n]", model) != 1) {
        }
        fclose(facts);
    }
}

const qc_device *qc_host_device(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_host);
    return &host;
}
