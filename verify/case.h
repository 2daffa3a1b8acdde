/* A case: all that is needed to make one check's data again. */
#ifndef VERIFY_CASE_H
#define VERIFY_CASE_H

#include <quantcheck/ops.h>

/* What surrounds the call whose result is judged. */
typedef enum scenario {
    SCENARIO_PLAIN,
    SCENARIO_REPEAT,      /* the same call a few times */
    SCENARIO_SOAK,        /* the same call SOAK_CALLS times */
    SCENARIO_NEW_WEIGHTS, /* other weights were at the same addresses just before */
    SCENARIO_AFTER_LARGE, /* a call with more rows used the same state and workspace */
    SCENARIO_STREAM,      /* the inputs arrive behind slow work on a stream of our own */
    SCENARIO_GRAPH,       /* captured after a warm-up call, and replayed on new inputs */
    SCENARIO_COUNT
} scenario;

enum {
    REPEAT_CALLS = 3,
    SOAK_CALLS = 400
};

/* A plain value. A suite leaves at 0 the fields that it has no use for. */
typedef struct check_case {
    int32_t probe;    /* an index into the suite's probes */
    uint32_t options; /* QC_BIT(i) for each of the suite's options that is on */
    int64_t m, n, k;
    int64_t group_size;
    int32_t bits;
    qc_dtype dtype;
    qc_dtype scale_dtype;
    scenario scenario;
    bool strided;  /* the rows of x lie apart, with NaN between them */
    int32_t layer; /* 1 + the index of the checkpoint layer whose weights it uses; else 0 */
    uint64_t seed;
} check_case;

typedef struct case_list {
    check_case *cases;
    size_t count, capacity;
} case_list;

const char *scenario_name(scenario value);

bool case_equal(const check_case *a, const check_case *b);

/* A seed for the case's data, different for each `stream`. It ignores the scenario and the stride,
 * so that a case keeps its data when those are dropped. */
uint64_t case_seed(const check_case *c, uint64_t stream);

/* Does nothing if the list has the case already. */
qc_status case_list_add(case_list *list, const check_case *c, qc_error *error);
void case_list_free(case_list *list);

#endif
