/* Kernels made by tampering with a sound one, and running the checker on them. */
#ifndef TESTS_DIAGNOSIS_HARNESS_H
#define TESTS_DIAGNOSIS_HARNESS_H

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "tests/support/suite.h"
#include "verify/diagnosis/diagnosis.h"

typedef struct tampering {
    /* Edits a copy of the call and its inputs. `given` is the call as the kernel got it. */
    void (*before)(qc_call *call, const qc_call *given);
    /* NULL to copy them, or else writes the outputs of `given` from those of `done`. */
    void (*after)(const qc_call *done, const qc_call *given);
} tampering;

/* A kernel's `run`, whose context is a tampering. */
qc_status run_tampered(const qc_call *call, qc_error *error);
void copy_outputs(const qc_call *done, const qc_call *given);

/* A kernel under test, in this process. */
typedef struct bench {
    qc_kernel kernel;
    qc_backend backend;
    qc_verify_options options;
    target target;
    int64_t most_terms; /* bench_run leaves out larger cases */
    case_result results[2048];
    failure failure; /* the first; its verdict is VERDICT_PASSED if there is none */
} bench;

/* Valid until the next call. */
bench *bench_open(qc_kernel kernel);
/* Runs the kernel's small cases, but for the soak, as far as the first failure. */
verdict bench_run(bench *b);
void bench_close(bench *b);

/* Of the kernel's first failure, which it must have. The first of these closes the bench. */
diagnosis bench_diagnose(bench *b);
diagnosis diagnose_kernel(qc_kernel kernel);

/* The diagnosis as text; valid until the next call. */
const char *text_of(const diagnosis *d);
/* The sentence of the pattern with this id, or "". */
const char *pattern_of(const diagnosis *d, const char *id);

#define ASSERT_CAUSE(d, wanted)                                                                    \
    ck_assert_msg((d).cause.id &&strcmp((d).cause.id, wanted) == 0, "not %s:\n%s", wanted,         \
                  text_of(&(d)))
#define ASSERT_PATTERN(d, wanted)                                                                  \
    ck_assert_msg(*pattern_of(&(d), wanted), "no %s:\n%s", wanted, text_of(&(d)))
#define ASSERT_NO_PATTERN(d, wanted)                                                               \
    ck_assert_msg(!*pattern_of(&(d), wanted), "has %s:\n%s", wanted, text_of(&(d)))

#endif
