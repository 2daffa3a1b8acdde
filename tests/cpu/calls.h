/* Random calls for the CPU backends, and their comparison with the reference. */
#ifndef TESTS_CPU_CALLS_H
#define TESTS_CPU_CALLS_H

#include "base/random.h"
#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "tests/support/suite.h"

#include <quantcheck/ops.h>

/* Defines one test for each backend, so that a level the processor lacks is a counted skip. */
#define BACKEND_TEST(name)                                                                         \
    static void name(void);                                                                        \
    ON_BACKEND(name, blas)                                                                         \
    ON_BACKEND(name, avx2)                                                                         \
    ON_BACKEND(name, avx512)                                                                       \
    ON_BACKEND(name, avx512vnni)                                                                   \
    static void name(void)
#define ON_BACKEND(name, level)                                                                    \
    START_TEST(name##_on_##level) {                                                                \
        begin_on(#level);                                                                          \
        name();                                                                                    \
        free_tensors();                                                                            \
    }                                                                                              \
    END_TEST
#define ON_EACH(name) name##_on_blas, name##_on_avx2, name##_on_avx512, name##_on_avx512vnni

extern const qc_backend *backend;
extern rng generator;
extern const qc_dtype float_dtypes[3];

/* Sets `backend` to blas or to an x86 level, or skips the test. */
void begin_on(const char *name);

/* Tensors have exactly their size, for the sanitizers, and live until free_tensors. With -1
 * columns they are vectors. */
qc_tensor new_tensor(qc_dtype dtype, int64_t rows, int64_t columns);
qc_tensor gaussian(qc_dtype dtype, int64_t rows, int64_t columns);
qc_tensor integers(qc_dtype dtype, int64_t rows, int64_t columns, int64_t low, int64_t high);
qc_tensor random_bits(qc_dtype dtype, int64_t rows, int64_t columns);
qc_tensor permutation(int64_t count);
/* A copy whose rows are further apart, with NaN between them. */
qc_tensor strided(qc_tensor matrix);
void free_tensors(void);

/* Layers whose products with small integers are exact in every type, unless `realistic`. */
qc_call sym4_layer(int64_t n, int64_t k, int64_t group_size, bool realistic);
qc_call gptq_layer(int bits, int64_t n, int64_t k, int64_t group_size, qc_dtype dtype,
                   bool act_order);
qc_call dashq_layer(int bits, int64_t n, int64_t k, int64_t group_size);
/* Adds perm, signs and, if `bits` is not 0, boundaries. */
void add_rotation(qc_call *call, int64_t k, int bits);
/* `op` is gemm_int8 or linear_int8. */
qc_call int8_call(const char *op, int64_t m, int64_t n, int64_t k, qc_dtype dtype);

/* Runs the call on `backend`, which must not leave it to the reference. Free the outputs. */
qc_status run_on_backend(qc_call *call, qc_error *error);

/* The backend gives the reference's outputs. Only in a sum may the sign of a zero differ. */
void expect_same(qc_call call);
/* Both refuse the call, and the backend's message has `part` in it. */
void expect_refusal(qc_call call, qc_status status, const char *part);

#endif
