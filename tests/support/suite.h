/* Runs Check tests, each in its own process, and reports them as TAP.
 *
 *     START_TEST(ties_round_to_even) { ... }
 *     END_TEST
 *     int main(void) { return RUN_TESTS(ties_round_to_even); } */
#ifndef TESTS_SUPPORT_SUITE_H
#define TESTS_SUPPORT_SUITE_H

#include <check.h>
#include <quantcheck/base.h>

#define SKIP_MARKER "skipped: "

/* Ends the test as a skip. */
#define SKIP_TEST(reason) ck_abort_msg(SKIP_MARKER "%s", reason)

/* Sanitizers and counters make the checker many times slower. */
#define SKIP_IF_INSTRUMENTED()                                                                     \
    do {                                                                                           \
        if (build_is_instrumented()) {                                                             \
            SKIP_TEST("too slow in an instrumented build");                                        \
        }                                                                                          \
    } while (0)
bool build_is_instrumented(void);

/* Both show the message of a `qc_error error` that is in scope. */
#define ASSERT_STATUS(expression, expected)                                                        \
    do {                                                                                           \
        qc_status actual_ = (expression);                                                          \
        ck_assert_msg(actual_ == (expected), "%s gave %s: %s", #expression,                        \
                      qc_status_name(actual_), actual_ == QC_OK ? "" : error.message);             \
    } while (0)
#define ASSERT_OK(expression) ASSERT_STATUS(expression, QC_OK)

#define ASSERT_CONTAINS(text, part)                                                                \
    ck_assert_msg(strstr(text, part) != NULL, "\"%.900s\" lacks \"%s\"", text, part)

#define RUN_TESTS(...) run_tests((const TTest *const[]){__VA_ARGS__, NULL})
int run_tests(const TTest *const *tests);

/* QUANTCHECK_TEST_SEED, or 1. The run prints it. */
uint64_t test_seed(void);

/* A path in the source tree; valid until the next call. */
const char *source_path(const char *relative);

#endif
