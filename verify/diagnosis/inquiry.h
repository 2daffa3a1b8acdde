/* Asking a kernel that has failed more questions, within a budget of time. */
#ifndef VERIFY_DIAGNOSIS_INQUIRY_H
#define VERIFY_DIAGNOSIS_INQUIRY_H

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

typedef enum dimension {
    DIMENSION_M,
    DIMENSION_N,
    DIMENSION_K,
    DIMENSION_GROUP,
    DIMENSION_COUNT
} dimension;

typedef struct inquiry {
    const failure *failure;
    const target *target;
    diagnosis *diagnosis;
    /* Once it is not QC_OK, every question is ANSWER_NONE. */
    qc_status status;
    qc_error *error;

    double start, budget, deadline;
    double given_seconds;   /* that the given case took */
    double compile_seconds; /* the longest that a small case has taken */
    case_list shapes;       /* those that the kernel has met */
    int hangs;
    uint64_t last_serial; /* of the guesses made so far */
    double quiet_work;    /* of the soaks that have passed in this step */

    /* The kernel keeps something of the last call, so each question starts with another shape. */
    bool remembers;
    bool erratic;                  /* equal calls have given different results */
    int warm_up_calls;             /* if not 0, it goes wrong by this call of every run */
    bool placed;                   /* the wrong elements keep to certain rows or columns */
    bool by_row;                   /* to certain rows */
    bool unwritten;                /* the kernel leaves them as they were */
    int64_t tile[DIMENSION_COUNT]; /* if not 0, only sizes that are no multiple of it fail */
} inquiry;

void inquiry_open(inquiry *q, const failure *f, diagnosis *d, qc_error *error);
void inquiry_close(inquiry *q);

/* Starts a step, which may go on until this share of the budget is spent. */
void inquiry_allow(inquiry *q, double share);
/* False once the step's time is up, the kernel may not run again, or the inquiry has failed. */
bool inquiry_goes_on(const inquiry *q);
/* Whether the step has room for this case. */
bool inquiry_can_afford(const inquiry *q, const check_case *c);
/* Returns false if `pointer` is NULL, which ends the inquiry. */
static inline bool inquiry_allocated(inquiry *q, const void *pointer) {
    if (!pointer) {
        q->status = OUT_OF_MEMORY(q->error);
    }
    return pointer != NULL;
}

/* Whether a verdict is the failure in question. */
bool inquiry_concerns(const inquiry *q, verdict value);

/* `a` is fit for attempt_free whatever the answer. */
answer inquiry_run(inquiry *q, const check_case *c, attempt *a);
/* The same under another declaration. Any failure counts. */
answer inquiry_run_as(inquiry *q, const target *t, const check_case *c, attempt *a);
answer inquiry_ask(inquiry *q, const check_case *c);
/* With that many other seeds: ANSWER_NONE unless all agree. */
answer inquiry_ask_often(inquiry *q, const check_case *c, int seeds);

/* Runs an attempt's problem again in an edited trial, and replaces its outcome and judgement. */
answer inquiry_rerun(inquiry *q, attempt *a, const trial *edited);

/* Whether the outputs that both have are equal. */
bool outcomes_match(const outcome *a, const outcome *b);

static inline check_case reseeded(check_case c, int turn) {
    c.seed += (uint64_t)turn;
    return c;
}

int64_t case_size(const check_case *c, dimension d);
double case_work(const check_case *c);
/* Such a case has so many elements that it seldom passes by luck, and it gets fewer seeds. */
bool case_is_large(const check_case *c);
/* Changes one size, and with K the group size if it must. False unless the kernel takes the
 * result. */
bool case_resize(const inquiry *q, check_case *c, dimension d, int64_t size);
/* The same for the least size of at least `size`, among those rounded up to a power of two's
 * multiple. */
bool case_resize_up(const inquiry *q, check_case *c, dimension d, int64_t size);
/* False unless the contract and the kernel allow the case without that option. */
bool case_drop_option(const inquiry *q, check_case *c, int option);

/* The index of the suite's probe of that name, or -1. */
int32_t probe_named(const inquiry *q, const char *name);

__attribute__((format(printf, 3, 4))) void state(statement *s, const char *id, const char *format,
                                                 ...);
__attribute__((format(printf, 2, 3))) void state_more(statement *s, const char *format, ...);
/* Adds to the diagnosis's patterns, if there is room. */
__attribute__((format(printf, 3, 4))) void state_pattern(inquiry *q, const char *id,
                                                         const char *format, ...);

#endif
