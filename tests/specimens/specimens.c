/* Runs the checker on each specimen of a plug-in, with one seed, and reports as TAP.
 * usage: specimens PLUGIN.so faulty|sound|both [I/N]
 * With I/N it takes every Nth specimen, from the Ith on. */
#include "tests/specimens/grade.h"
#include "tests/support/suite.h"

#include <quantcheck/device.h>

enum {
    LEAST_PERCENT_WITH_CAUSE = 85
};

typedef struct counts {
    int tests, miscalculating, with_cause;
} counts;

static void check(const specimen_set *set, const specimen *s, bool sound, counts *seen) {
    const qc_device *device = NULL;
    qc_error error = {"it needs --thorough"};
    seen->tests++;
    if (s->needs_thorough || qc_device_open(set->device, &device, &error) != QC_OK) {
        printf("ok %d - %s # SKIP %s\n", seen->tests, s->name, error.message);
        return;
    }
    grade result = {0};
    /* A sound kernel meets every probe in a quick run. `make power` gives it the default one. */
    bool ran = grade_specimen(set, s, test_seed(), sound, &result, &error) == QC_OK;
    bool right = ran && result.failed != sound && !result.misnamed;
    printf("%s %d - %s %s: %s\n", right ? "ok" : "not ok", seen->tests, s->name,
           sound ? "passes" : "is caught", ran ? result.said : error.message);
    fflush(stdout);
    seen->miscalculating += result.miscalculates;
    seen->with_cause += result.miscalculates && result.has_cause;
}

static void check_part(const specimen_set *set, bool sound, long part, long part_count,
                       counts *seen) {
    long index = 0;
    for (const specimen *const *list = sound ? set->sound : set->faulty; *list; list++) {
        for (const specimen *s = *list; s->name; s++, index++) {
            if (!s->only_in_study && index % part_count == part - 1) {
                check(set, s, sound, seen);
            }
        }
    }
}

int main(int argc, char **argv) {
    specimen_set set;
    qc_error error = {"usage: specimens PLUGIN.so faulty|sound|both [I/N]"};
    if (argc < 3 || argc > 4 || specimen_set_open(argv[1], &set, &error) != QC_OK) {
        printf("Bail out! %s\n", error.message);
        return EXIT_FAILURE;
    }
    char *slash = argc > 3 ? strchr(argv[3], '/') : NULL;
    long part = slash ? strtol(argv[3], NULL, 10) : 1;
    long part_count = slash ? strtol(slash + 1, NULL, 10) : 1;
    counts seen = {0};
    if (strcmp(argv[2], "sound") != 0) {
        check_part(&set, false, part, part_count, &seen);
    }
    if (strcmp(argv[2], "faulty") != 0) {
        check_part(&set, true, part, part_count, &seen);
    }
    if (seen.miscalculating > 0) {
        bool enough = 100 * seen.with_cause >= LEAST_PERCENT_WITH_CAUSE * seen.miscalculating;
        printf("%s %d - %d%% of the faults that give wrong values get their cause: %d of %d\n",
               enough ? "ok" : "not ok", ++seen.tests, LEAST_PERCENT_WITH_CAUSE, seen.with_cause,
               seen.miscalculating);
    }
    printf("1..%d\n", seen.tests);
    return EXIT_SUCCESS;
}
