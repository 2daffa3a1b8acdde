/* Random calls of the operations in kernels/cuda/codec and kernels/cuda/orbit. */
#ifndef TESTS_CUDA_CALLS_H
#define TESTS_CUDA_CALLS_H

#include "base/random.h"

#include <quantcheck/ops.h>

/* What is wished for. Each operation moves it to the nearest call that its format takes. */
typedef struct sample {
    int64_t m, n, k, group_size;
    int bits;
    qc_dtype dtype;
    bool option;  /* the operation's own choice: symmetry, act-order, a bias, the inverse */
    bool extreme; /* ties, zeros and all magnitudes, in place of Gaussian values */
    int round;    /* its number in a series */
    rng random;
} sample;

/* Sums get inputs on which nothing rounds, so every call has one right answer. */
qc_call random_call(const char *format, const char *op, sample *wish);

#endif
