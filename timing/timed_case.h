/* The checker's case that bench times for a shape. */
#ifndef TIMING_TIMED_CASE_H
#define TIMING_TIMED_CASE_H

#include "verify/attempt.h"

/* What all the shapes of a run have in common. */
typedef struct bench_settings {
    const char *format;
    const char *op;
    int32_t bits;
    int64_t group_size;
    qc_dtype dtype;
    bool act_order;
    int32_t expert_count, top_k; /* each 0 if the operation or the routing has none */
    const char *activations;     /* NULL for the kernel's own, or the usual ones */
} bench_settings;

/* It points into itself, so it must not be copied. */
typedef struct timed_case {
    qc_shape shape;
    qc_verify_options options;
    target target;
    check_case c;
    qc_call call; /* planned, with no data */
} timed_case;

/* Finds the plainest case of realistic data for kernel `row`, which need not take it.
 * QC_ERROR_UNSUPPORTED if the settings are not that kernel's; any other error says why the format
 * has no such call. */
qc_status timed_case_find(subject *s, size_t row, const bench_settings *settings, qc_shape shape,
                          timed_case *found, qc_error *error);

bool timed_case_has_act_order(const timed_case *timed);

#endif
