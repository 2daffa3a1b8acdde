/* The probes: recipes for a layer and its x. docs/checker.md shows why the exact ones are. */
#ifndef VERIFY_GROUPED_PROBE_H
#define VERIFY_GROUPED_PROBE_H

#include "base/random.h"
#include "verify/grouped/format.h"

/* A probe's materials. The layer and x start as zeros. */
typedef struct recipe {
    const check_case *c;
    const grouped_layer *layer;
    float *x; /* [rows, k] */
    int64_t rows;
    const int32_t *order; /* every k, shuffled, with the two ends first */
    int32_t *marks;       /* 2k zeros, for the probe's own use */
    rng random;
    qc_dtype accumulate;
    qc_dtype bias_dtype;
    int32_t top, middle;               /* codes: 2^b - 1 and 2^(b-1) */
    int32_t lowest_zero, highest_zero; /* that the case may use */
    int32_t sum_digits;                /* of the narrower of the output and the accumulator */
} recipe;

void probe_exact(recipe *r);
/* Chooses quantized Gaussian weights. */
void probe_realistic_layer(recipe *r);
/* For the layer as it stands. */
void probe_realistic_x(recipe *r);

static inline float random_sign(rng *random) {
    return rng_bool(random) ? 1.0f : -1.0f;
}

static inline bool probe_is_realistic(int32_t probe) {
    return probe == PROBE_REALISTIC || probe == PROBE_REALISTIC_FEW;
}

/* Whether the case's probe suits its options and the kernel's accumulator. */
bool probe_applies(const target *t, const check_case *c);

bool layer_has_act_order(const qc_loaded_layer *layer);

qc_status grouped_fill(const target *t, const check_case *c, problem *p, qc_error *error);
qc_status grouped_enumerate(const target *t, case_list *list, qc_error *error);

#endif
