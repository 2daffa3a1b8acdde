/* The suites of the grouped products. */
#ifndef VERIFY_GROUPED_GROUPED_H
#define VERIFY_GROUPED_GROUPED_H

#include "verify/suite.h"

typedef enum grouped_probe {
    PROBE_SPARSE_X,
    PROBE_SPARSE_W,
    PROBE_DENSE,
    PROBE_DENSE_WIDE,
    PROBE_DENSE_TOP,
    PROBE_BITS_X,
    PROBE_BITS_SCALE,
    PROBE_BITS_BIAS,
    PROBE_BITS_ZERO,
    PROBE_HIGH_X,
    PROBE_HIGH_SCALE,
    PROBE_LOW_X,
    PROBE_LOW_SCALE,
    PROBE_ISOLATION,
    PROBE_REALISTIC,
    PROBE_REALISTIC_FEW,
    /* A case's data depends on its probe's number, so new probes come last. */
    PROBE_OUTLIERS,
    PROBE_SPREAD,
    PROBE_GAUSSIAN,
    PROBE_GAUSSIAN_X,
    PROBE_DENSE_SCALE,
    PROBE_REALISTIC_X,
    PROBE_COUNT
} grouped_probe;

/* With none on, a case is the plainest that the format has. */
typedef enum grouped_option {
    OPTION_BIAS,
    OPTION_ASYMMETRIC,
    OPTION_ACT_ORDER,
    OPTION_SHARD, /* with act-order: half the inputs of a layer, so groups are uneven */
    /* exllama's tuning */
    OPTION_ALWAYS_FUSED,
    OPTION_NEVER_FUSED,
    OPTION_FUSED_REMAP,
    OPTION_NO_HALF2,
    /* The next four are for complete kernels only. */
    OPTION_NO_G_IDX,
    OPTION_V1_ADD,
    OPTION_V1_WORD,
    OPTION_V2,
    OPTION_BATCHED, /* x has rank 3 */
    OPTION_COUNT
} grouped_option;

static inline bool has_option(const check_case *c, grouped_option option) {
    return c->options & QC_BIT(option);
}

/* Enumeration ends with NULL. */
const check_suite *grouped_suite_at(size_t index);

bool suite_is_grouped(const check_suite *suite);

#endif
