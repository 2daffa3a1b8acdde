#include "tests/support/suite.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

enum {
    HANG_SECONDS = 600
};

uint64_t test_seed(void) {
    const char *text = getenv("QUANTCHECK_TEST_SEED");
    return text ? strtoull(text, NULL, 10) : 1;
}

bool build_is_instrumented(void) {
    const char *flags = getenv("INSTRUMENT_FLAGS");
    return flags && *flags;
}

const char *source_path(const char *relative) {
    static char path[PATH_MAX];
    const char *root = getenv("srcdir");
    snprintf(path, sizeof path, "%s/%s", root ? root : ".", relative);
    return path;
}

static bool report_result(TestResult *result, int number) {
    const char *message = tr_msg(result);
    if (tr_rtype(result) == CK_PASS) {
        printf("ok %d - %s\n", number, tr_tcname(result));
        return true;
    }
    if (strncmp(message, SKIP_MARKER, strlen(SKIP_MARKER)) == 0) {
        printf("ok %d - %s # SKIP %s\n", number, tr_tcname(result), message + strlen(SKIP_MARKER));
        return true;
    }
    printf("not ok %d - %s\n# %s:%d: %s\n", number, tr_tcname(result), tr_lfile(result),
           tr_lno(result), message);
    return false;
}

int run_tests(const TTest *const *tests) {
    Suite *suite = suite_create("quantcheck");
    for (; *tests; tests++) {
        TCase *test_case = tcase_create((*tests)->name);
        tcase_set_timeout(test_case, HANG_SECONDS);
        tcase_add_test(test_case, *tests);
        suite_add_tcase(suite, test_case);
    }
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_SILENT);

    int count = srunner_ntests_run(runner);
    TestResult **results = srunner_results(runner);
    printf("1..%d\n# QUANTCHECK_TEST_SEED=%" PRIu64 "\n", count, test_seed());
    bool passed = true;
    for (int i = 0; i < count; i++) {
        passed &= report_result(results[i], i + 1);
    }
    free(results);
    srunner_free(runner);
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
