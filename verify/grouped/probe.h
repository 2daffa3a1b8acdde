/* The probes: recipes for a layer and its x. docs/checker.md shows why the exact ones are. */
#ifndef VERIFY_GROUPED_PROBE_H
#define VERIFY_GROUPED_PROBE_H

#include "base/random.h"
#include "verify/bound.h"
#include "verify/grouped/format.h"

enum {
    F32_INTEGERS = (1 << 24) - 1
};

/* A probe's materials. The layer and x start as zeros. */
typedef struct recipe {
    const check_case *c;
    const grouped_layer *layer;
    float *x;             /* [m, k] */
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
/* The exact probes whose x looks like real data. */
void probe_gaussian(recipe *r);
void probe_gaussian_x(recipe *r);
void probe_dense_scale(recipe *r);
/* Chooses quantized Gaussian weights, whose scales have so many significant bits. */
void probe_realistic_layer(recipe *r, int scale_digits);
/* The most that leave every q * s, z * s and weight exact in each of the case's types. */
int probe_exact_scale_digits(const recipe *r);
/* A kernel may decline zero points by looking at them, so an asymmetric case has to have one. */
void probe_show_asymmetry(const recipe *r);
/* For the layer as it stands. */
void probe_realistic_x(recipe *r);

static inline float random_sign(rng *random) {
    return rng_bool(random) ? 1.0f : -1.0f;
}

static inline bool probe_is_realistic(int32_t probe) {
    return probe == PROBE_REALISTIC || probe == PROBE_REALISTIC_FEW || probe == PROBE_REALISTIC_X;
}

/* Whether the case's probe suits its options and the kernel's accumulator. */
bool probe_applies(const target *t, const check_case *c);

bool layer_has_act_order(const qc_loaded_layer *layer);

qc_status grouped_fill(const target *t, const check_case *c, problem *p, qc_error *error);
void grouped_describe_space(const target *t, case_space *space);
uint32_t grouped_draw_options(const target *t, uint32_t given, rng *random);
void grouped_fit(const target *t, check_case *c);
qc_status grouped_plan_layer(const target *t, case_list *list, qc_error *error);

#endif
