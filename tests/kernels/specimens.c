/* Runs the checker on each specimen of a plug-in, with one seed, and reports as TAP.
 * usage: specimens PLUGIN.so faulty|sound */
#include "tests/kernels/grade.h"
#include "tests/support/suite.h"

#include <quantcheck/device.h>

typedef struct counts {
    int tests, graded, named;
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
    seen->graded++;
    seen->named += result.named;
}

int main(int argc, char **argv) {
    specimen_set set;
    qc_error error = {"usage: specimens PLUGIN.so faulty|sound"};
    if (argc != 3 || specimen_set_open(argv[1], &set, &error) != QC_OK) {
        printf("Bail out! %s\n", error.message);
        return EXIT_FAILURE;
    }
    bool sound = strcmp(argv[2], "sound") == 0;
    counts seen = {0};
    for (const specimen *const *list = sound ? set.sound : set.faulty; *list; list++) {
        for (const specimen *s = *list; s->name; s++) {
            check(&set, s, sound, &seen);
        }
    }
    if (!sound && seen.graded > 0) {
        printf("%s %d - four in five faults are named: %d of %d\n",
               5 * seen.named >= 4 * seen.graded ? "ok" : "not ok", ++seen.tests, seen.named,
               seen.graded);
    }
    printf("1..%d\n", seen.tests);
    return EXIT_SUCCESS;
}
