#ifndef VERIFY_LEEWAY_H
#define VERIFY_LEEWAY_H

#include "verify/suite.h"

bool problem_has_leeway(const problem *p);

/* Whether element i of the first output is one of the answers that the problem allows. */
bool is_within_leeway(const problem *p, const qc_tensor *output, int64_t i);
/* The same for a value that it might have. */
bool leeway_admits(const problem *p, qc_dtype dtype, float actual, int64_t i);

observation observe_choices(const problem *p, const qc_tensor *output);
void observation_add(observation *total, const observation *more);

#endif
