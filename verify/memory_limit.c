#include "verify/memory_limit.h"

#include <math.h>
#include <stdlib.h>

static const double GIB = 0x1p30;
static const double ALWAYS_GRANTED = 0x1p28;

/* The number after `label` on the first line that starts with it; NaN if there is none. */
static double read_figure(const char *path, const char *label) {
    double figure = NAN;
    FILE *file = fopen(path, "re");
    if (file) {
        char line[256];
        while (isnan(figure) && fgets(line, sizeof line, file)) {
            if (strncmp(line, label, strlen(label)) == 0) {
                const char *start = line + strlen(label);
                char *end = NULL;
                double value = strtod(start, &end);
                figure = end == start ? figure : value;
            }
        }
        fclose(file);
    }
    return figure;
}

qc_status require_memory(double bytes, qc_error *error) {
    if (bytes <= ALWAYS_GRANTED) {
        return QC_OK;
    }
    double machine = 1024 * read_figure("/proc/meminfo", "MemAvailable:");
    double container = read_figure("/sys/fs/cgroup/memory.max", "") -
                       read_figure("/sys/fs/cgroup/memory.stat", "anon ");
    double spare = 0.9 * fmin(machine, container);
    return bytes > spare ? QC_FAIL(error, QC_ERROR_MEMORY,
                                   "it needs about %.1f GiB of memory, and %.1f GiB are free",
                                   bytes / GIB, spare / GIB)
                         : QC_OK;
}
