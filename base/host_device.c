#include "base/clock.h"
#include "base/pages.h"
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
    advise_huge_pages(*memory, bytes);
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

/* The number that a file about a processor's L3 cache starts with, or -1. */
static long l3_fact(long cpu, const char *name) {
    char path[96];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%ld/cache/index3/%s", cpu, name);
    FILE *file = fopen(path, "re");
    if (!file) {
        return -1;
    }
    char text[32];
    long value = fgets(text, sizeof text, file) ? strtol(text, NULL, 10) : -1;
    fclose(file);
    return value;
}

/* Counts each cache once, at its first processor. On AMD, sysconf gives the whole package's size
 * even to a virtual machine that has one slice of it. */
static size_t l3_bytes(void) {
    size_t bytes = 0;
    for (long cpu = 0, count = sysconf(_SC_NPROCESSORS_CONF); cpu < count; cpu++) {
        long kibibytes = l3_fact(cpu, "shared_cpu_list") == cpu ? l3_fact(cpu, "size") : 0;
        bytes += kibibytes > 0 ? (size_t)kibibytes << 10 : 0;
    }
    return bytes ? bytes : USUAL_CACHE_BYTES;
}

static void describe_host(void) {
    host.cache_bytes = l3_bytes();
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
