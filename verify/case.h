/* A case: all that is needed to make one check's data again. */
#ifndef VERIFY_CASE_H
#define VERIFY_CASE_H

#include <quantcheck/ops.h>

typedef struct check_suite check_suite;

/* What surrounds the call whose result is judged. */
typedef enum scenario {
    SCENARIO_PLAIN,
    SCENARIO_REPEAT, /* the same call a few times */
    SCENARIO_SOAK,   /* the same call SOAK_CALLS times */
    SCENARIO_BATCH,  /* then fewer of the same rows, which should give the same bits */
    /* From here on, the case has an earlier call with other data. */
    SCENARIO_NEW_WEIGHTS, /* other weights were at the same addresses just before */
    SCENARIO_AFTER_LARGE, /* a call with more rows used the same state and workspace */
    SCENARIO_NEW_X,       /* x is rewritten in place between NEW_X_CALLS calls */
    /* The rest need a device with streams. */
    SCENARIO_STREAM, /* the inputs arrive behind slow work on a stream of our own */
    SCENARIO_GRAPH,  /* captured after a warm-up call, and replayed on new inputs */
    SCENARIO_COUNT
} scenario;

/* Where each tensor lies. Only the host has guard pages. */
typedef enum placement {
    PLACEMENT_MARGINS,     /* between poisoned margins, with the least alignment allowed */
    PLACEMENT_GUARD_END,   /* its end against a guard page; on a device, aligned to 256 */
    PLACEMENT_GUARD_START, /* likewise its start */
    PLACEMENT_COUNT
} placement;

/* How a tensor lies in memory, for a kernel that declares `views`. */
typedef enum view_kind {
    VIEW_NONE,
    VIEW_PADDED,     /* a gap follows each row, and each batch of rows */
    VIEW_STEPPED,    /* a gap follows each element */
    VIEW_TRANSPOSED, /* the first axis varies fastest */
    VIEW_COUNT
} view_kind;

enum {
    REPEAT_CALLS = 3,
    NEW_X_CALLS = 11,
    SOAK_CALLS = 400,
    TENSOR_NAME_SIZE = 16,
    MAX_NOTES = 8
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
    placement placement; /* the runner chooses it */
    bool strided;        /* the rows of x lie apart, with NaN between them */
    int32_t layer;       /* 1 + the index of the checkpoint layer whose weights it uses; else 0 */
    uint64_t seed;
    view_kind view;
    char viewed[TENSOR_NAME_SIZE]; /* the one tensor that is a view; "" if all are */
    int32_t experts;
    /* With top-k routing, the experts of each row. In a case that has no experts, so many outputs
     * will be added up, and share the budget of one. */
    int32_t slots;
    int32_t block_rows; /* the rows of W that share a scale; -1 is all. See verify/block_rows.h */
} check_case;

/* A note that starts with this says why there is no case at all. */
#define NOTE_ON_ALL "all: "

typedef struct case_list {
    check_case *cases;
    size_t count, capacity;
    const char *notes[MAX_NOTES]; /* what the list leaves out, and why; ends at a NULL */
} case_list;

/* Each ends in NULL. */
extern const char *const scenario_names[];
extern const char *const placement_names[];
extern const char *const view_names[];

/* About how many times the scenario calls the kernel on all of a case's rows. */
int scenario_calls(scenario what);

bool case_equal(const check_case *a, const check_case *b);

/* A seed for the case's data, different for each `stream`. It ignores the scenario, the placement
 * and the views, so that a case keeps its data when those are dropped. */
uint64_t case_seed(const check_suite *suite, const check_case *c, uint64_t stream);

bool case_list_has(const case_list *list, const check_case *c);
/* Does nothing if the list has the case already. */
qc_status case_list_add(case_list *list, const check_case *c, qc_error *error);
/* `note` is static. */
void case_list_note(case_list *list, const char *note);
void case_list_free(case_list *list);

#endif
