/* From a case to its verdict. */
#ifndef VERIFY_ATTEMPT_H
#define VERIFY_ATTEMPT_H

#include "verify/suite.h"

enum {
    CASE_NAME_SIZE = 256
};

/* Such as "FORMAT.gemm/0/sparse-x/17x64x128/b4/g32/f16/bias/repeat/seed7", where 0 is the kernel's
 * row. A shell needs no quotes around it. Returns `name`. */
const char *case_name(const target *t, const check_case *c, char name[CASE_NAME_SIZE]);
/* QC_ERROR_UNSUPPORTED if the name is another kernel's; QC_ERROR_VALUE if it is malformed. */
qc_status case_parse(const target *t, const char *name, check_case *c, qc_error *error);

/* Describes and plans the case's call, with no data. An error means that there is no such case. */
qc_status case_plan(const target *t, const check_case *c, qc_call *call, qc_error *error);
/* The call, with the kernel's own declared values in the parameters that are facts of a contract,
 * such as `zero_rule`. */
qc_call call_as_declared(const target *t, qc_call call);
/* As the kernel declares it. `t->contract` may be filled in, narrowed, or another that is tried. */
const qc_contract *target_own_contract(const target *t);
/* Cheap: the case exists, and the kernel takes it. */
bool case_is_taken(const target *t, const check_case *c);

/* The same, but for kernels that decline only when called: it may run the case, ahead of its turn.
 * The run keeps the result, unless the kernel declines. */
bool case_scout(const target *t, const check_case *c);

/* The same, but it always runs the case, and no run keeps the result. */
bool case_is_run_when_called(const target *t, const check_case *c);

/* The case whose call comes first in `c`'s scenario. */
check_case case_earlier(const target *t, const check_case *c);

/* Makes the case's inputs and its answer. `p` is fit for problem_free even on failure. */
qc_status problem_build(const target *t, const check_case *c, problem *p, qc_error *error);
/* The same with no row or column repeated, which a timed kernel could use to skip work. */
qc_status problem_build_whole(const target *t, const check_case *c, problem *p, qc_error *error);
void problem_free(problem *p);
/* So many columns hold whole words and whole groups, whether those run along N or along K. */
int64_t case_column_block(const check_case *c);

typedef struct attempt {
    check_case c;
    problem problem;           /* empty if the case was declined before it was built */
    outcome outcome;           /* its verdict is the case's, VERDICT_WRONG included */
    judgement judgement;       /* empty unless the call completed */
    bool declined_when_called; /* and not by its contract or `supports` */
} attempt;

/* Builds, runs in its scenario, and judges. QC_ERROR_SHAPE, QC_ERROR_DTYPE or QC_ERROR_VALUE means
 * that there is no such case. `a` is fit for attempt_free either way. */
qc_status attempt_run(const target *t, const check_case *c, attempt *a, qc_error *error);
void attempt_free(attempt *a);

/* The trial that attempt_run makes of a case, less `earlier`: to be edited, for subject_run. */
trial case_trial(const target *t, const check_case *c, const problem *p);

/* What a run keeps of each case. */
typedef struct case_result {
    check_case c;
    verdict verdict;
    double seconds;
    char *message; /* NULL if it passed. Not escaped */
    char path[sizeof((outcome){0}.path)];
    accuracy accuracy; /* if its problem has units */
    int32_t batches;   /* these two as in outcome */
    int64_t differing_batch;
    bool declined_when_called;
    observation seen;
} case_result;

/* What diagnosis is given: a failed case, and all the kernel's results, for contrast. */
typedef struct failure {
    const target *target;
    check_case c;
    verdict verdict;
    const case_result *results;
    size_t result_count;
    double budget_seconds; /* 0 for --case: explain the case as it is, and do not shrink it */
} failure;

#endif
