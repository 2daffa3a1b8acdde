/* Tensors for tests. They live until the process ends, so a test never frees one. */
#ifndef TESTS_SUPPORT_TENSORS_H
#define TESTS_SUPPORT_TENSORS_H

#include "base/random.h"
#include "base/status.h"
#include "base/tensor.h"
#include "tests/support/suite.h"

#include <quantcheck/ops.h>

/* Filled with zeros. */
qc_tensor zero_vector(qc_dtype dtype, int64_t count);
qc_tensor zero_matrix(qc_dtype dtype, int64_t rows, int64_t columns);

/* Each fills the tensor and returns it. Integers are in [low, high]. */
qc_tensor fill_gaussian(qc_tensor tensor, rng *generator);
qc_tensor fill_integers(qc_tensor tensor, rng *generator, int64_t low, int64_t high);

/* A copy of the call, with one change. */
static inline qc_call with_input(qc_call call, const char *name, qc_tensor tensor) {
    qc_set_input(&call, name, tensor);
    return call;
}

static inline qc_call with_int(qc_call call, const char *name, int64_t value) {
    qc_set_int(&call, name, value);
    return call;
}

static inline qc_call with_text(qc_call call, const char *name, const char *value) {
    qc_set_text(&call, name, value);
    return call;
}

/* Runs the call on the reference, and asserts that it succeeds. */
void run_on_reference(qc_call *call);

/* Makes the named outputs of one call inputs of another. */
#define PASS_ON(from, to, ...) pass_on(from, to, (const char *const[]){__VA_ARGS__, NULL})
void pass_on(const qc_call *from, qc_call *to, const char *const *names);

/* Asserts that the reference refuses the call with this class, and a message that has `part`. */
#define ASSERT_REFUSED(call, expected, part)                                                       \
    do {                                                                                           \
        qc_call copy_ = (call);                                                                    \
        qc_error error = {""};                                                                     \
        ASSERT_STATUS(qc_run(qc_reference(), &copy_, NULL, &error), expected);                     \
        ASSERT_CONTAINS(error.message, part);                                                      \
    } while (0)

/* Asserts equal dtypes, shapes and bits. */
#define ASSERT_SAME(a, b) ck_assert_msg(tensors_identical(a, b), "%s differs from %s", #a, #b)
bool tensors_identical(const qc_tensor *a, const qc_tensor *b);

#endif
