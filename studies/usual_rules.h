/* The pass rules of other test suites, on Gaussian data. */
#ifndef STUDIES_USUAL_RULES_H
#define STUDIES_USUAL_RULES_H

#include "tests/specimens/specimen.h"

enum {
    USUAL_RULE_COUNT = 4
};
extern const char *const usual_rule_names[USUAL_RULE_COUNT];

/* The rules judge floats, so they serve the groupwise products. */
bool usual_rules_apply(const specimen *s);

/* Runs the kernel in this process, and sets failed[i] if rule i rejects any of its outputs. */
qc_status apply_usual_rules(const specimen *s, const char *device, uint64_t seed,
                            bool failed[USUAL_RULE_COUNT], qc_error *error);

#endif
