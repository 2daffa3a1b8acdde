/* What the policy operations share. Each builds a model from a case's `in`, makes its call, and
 * writes what it then observes in the form of the case's `out`. */
#ifndef RUNTIME_VECTORS_CASE_H
#define RUNTIME_VECTORS_CASE_H

#include "base/json.h"
#include "base/status.h"
#include "base/tensor.h"

#include <quantcheck/engine.h>
#include <quantcheck/policy.h>

typedef struct policy_case {
    const cJSON *in;
    qc_placement placement;
    qc_model *model;
    cJSON *observed;
    /* Of the call under test. */
    qc_status outcome;
    qc_error refusal;
    bool refusal_changed_model;
} policy_case;

/* QC_ERROR_CORRUPT for a malformed case; any other failure is of building the model. */
typedef qc_status (*policy_op)(policy_case *test, qc_error *error);

#define MALFORMED(error, ...) QC_FAIL(error, QC_ERROR_CORRUPT, __VA_ARGS__)

/* Read a member of an object. One that is absent or null leaves `value` as it is. */
qc_status policy_integer(const cJSON *object, const char *name, int64_t most, int64_t *value,
                         qc_error *error);
qc_status policy_flag(const cJSON *object, const char *name, bool *value, qc_error *error);
/* These must be present. */
qc_status policy_text(const cJSON *object, const char *name, const char **text, qc_error *error);
qc_status policy_list(const cJSON *object, const char *name, const cJSON **list, qc_error *error);

/* Appends a new object to a list, and returns it. */
cJSON *policy_append(cJSON *list);

enum {
    POLICY_WIDTH = 64,
    POLICY_MOST_BITS = 8,
    POLICY_MOST_LEVELS = 1 << POLICY_MOST_BITS
};

/* A valid rotation for any width up to POLICY_WIDTH, and evenly spaced codebooks. The real ones
 * take seconds to compute, and no policy depends on their values. */
typedef struct policy_tables {
    int32_t perm[POLICY_WIDTH];
    int8_t signs[POLICY_WIDTH];
    float centroids[POLICY_MOST_LEVELS], boundaries[POLICY_MOST_LEVELS];
} policy_tables;

/* Fills `tables`, and returns views of them. */
qc_rotation policy_rotation(policy_tables *tables, int64_t width, int64_t bits);

qc_status policy_int8_weight_cache(policy_case *test, qc_error *error);
qc_status policy_runtime_mode(policy_case *test, qc_error *error);
qc_status policy_compute_dtype(policy_case *test, qc_error *error);
qc_status policy_disable_cache(policy_case *test, qc_error *error);
qc_status policy_activation_cache(policy_case *test, qc_error *error);
qc_status policy_post_init(policy_case *test, qc_error *error);
qc_status policy_replace_linear(policy_case *test, qc_error *error);

#endif
