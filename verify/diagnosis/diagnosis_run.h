/* Running more cases on a kernel that has failed, within a budget of time. */
#ifndef VERIFY_DIAGNOSIS_DIAGNOSIS_RUN_H
#define VERIFY_DIAGNOSIS_DIAGNOSIS_RUN_H

#include "base/status.h"
#include "verify/diagnosis/diagnosis.h"

/* For an output, in place of the poison. It is a small number in every floating-point type. */
enum {
    FINITE_FILL = 0x40,
    /* Likewise for the workspace. It differs, so that a result shows which of the two was read. */
    FINITE_WORKSPACE_FILL = 0x41
};

typedef enum answer {
    ANSWER_NONE, /* no such case, declined, out of time, or another kind of failure */
    ANSWER_PASSES,
    ANSWER_FAILS
} answer;

typedef enum case_axis {
    DIMENSION_M,
    DIMENSION_N,
    DIMENSION_K,
    DIMENSION_GROUP,
    DIMENSION_COUNT
} case_axis;

typedef struct diagnosis_run {
    const failure *failure;
    const target *target;
    diagnosis *diagnosis;
    /* Once it is not QC_OK, every case gives ANSWER_NONE. */
    qc_status status;
    qc_error *error;

    double start, budget, deadline;
    double given_seconds;   /* that the given case took */
    double compile_seconds; /* the longest that a small case has taken */
    case_list shapes;       /* those that the kernel has met */
    int hangs;
    bool saw_other_crash;
    uint64_t last_serial; /* of the candidates made so far */
    double quiet_work;    /* of the soaks that have passed in this step */

    /* The kernel keeps something of the last call, so each case follows one of another shape. */
    bool remembers;
    bool erratic;                  /* equal calls have given different results */
    int warm_up_calls;             /* if not 0, it goes wrong by this call of every run */
    bool placed;                   /* the wrong elements keep to certain rows or columns */
    bool by_row;                   /* to certain rows */
    bool unwritten;                /* the kernel leaves them as they were */
    int64_t tile[DIMENSION_COUNT]; /* if not 0, only sizes that are no multiple of it fail */
} diagnosis_run;

void diagnosis_run_open(diagnosis_run *run, const failure *f, diagnosis *d, qc_error *error);
void diagnosis_run_close(diagnosis_run *run);

/* Starts a step, which may go on until this share of the budget is spent. */
void diagnosis_run_allow(diagnosis_run *run, double share);
/* False once the step's time is up, the kernel may not run again, or the diagnosis has failed. */
bool diagnosis_run_goes_on(const diagnosis_run *run);
/* Whether the step has room for this case. */
bool diagnosis_run_can_afford(const diagnosis_run *run, const check_case *c);
/* Returns false if `pointer` is NULL, which ends the diagnosis. */
static inline bool diagnosis_run_allocated(diagnosis_run *run, const void *pointer) {
    if (!pointer) {
        run->status = OUT_OF_MEMORY(run->error);
    }
    return pointer != NULL;
}

/* Whether a verdict is the failure in question. */
bool diagnosis_run_concerns(const diagnosis_run *run, verdict value);

/* `a` is fit for attempt_free whatever the answer. */
answer diagnosis_run_attempt(diagnosis_run *run, const check_case *c, attempt *a);
/* The same under another declaration. Any failure counts. */
answer diagnosis_run_attempt_as(diagnosis_run *run, const target *t, const check_case *c,
                                attempt *a);
answer diagnosis_run_ask(diagnosis_run *run, const check_case *c);
/* With that many other seeds: ANSWER_NONE unless all agree. */
answer diagnosis_run_ask_often(diagnosis_run *run, const check_case *c, int seeds);

/* Runs an attempt's problem again in an edited trial, and replaces its outcome and judgement. */
answer diagnosis_run_rerun(diagnosis_run *run, attempt *a, const trial *edited);

/* Whether the outputs that both have are equal. */
bool outcomes_match(const outcome *a, const outcome *b);

static inline check_case reseeded(check_case c, int seed_step) {
    c.seed += (uint64_t)seed_step;
    return c;
}

int64_t case_size(const check_case *c, case_axis d);
double case_work(const check_case *c);
/* Such a case has so many elements that it seldom passes by luck, and it gets fewer seeds. */
bool case_is_large(const check_case *c);
/* Changes one size, and with K the group size if it must. False unless the kernel takes the
 * result. */
bool case_resize(const diagnosis_run *run, check_case *c, case_axis d, int64_t size);
/* The same for the least size of at least `size`, among those rounded up to a power of two's
 * multiple. */
bool case_resize_up(const diagnosis_run *run, check_case *c, case_axis d, int64_t size);
/* False unless the contract and the kernel allow the case without that option. */
bool case_drop_option(const diagnosis_run *run, check_case *c, int option);

/* The index of the suite's probe of that name, or -1. */
int32_t probe_named(const diagnosis_run *run, const char *name);

__attribute__((format(printf, 3, 4))) void set_message(message *s, const char *id,
                                                       const char *format, ...);
__attribute__((format(printf, 2, 3))) void append_message(message *s, const char *format, ...);
/* Adds to the diagnosis's patterns, if there is room. */
__attribute__((format(printf, 3, 4))) void add_pattern(diagnosis_run *run, const char *id,
                                                       const char *format, ...);

#endif
