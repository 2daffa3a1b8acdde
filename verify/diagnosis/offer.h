/* Trying a kernel under another contract, and telling its author of one that it keeps. */
#ifndef VERIFY_DIAGNOSIS_OFFER_H
#define VERIFY_DIAGNOSIS_OFFER_H

#include "verify/diagnosis/diagnosis_run.h"

/* The run's target with another contract. */
target target_declaring(const diagnosis_run *run, const qc_contract *contract);
/* The options of a case, such as a bias, that the kernel's contract has and `narrower` lacks. */
uint32_t options_left_out(const diagnosis_run *run, const qc_contract *narrower);

/* ANSWER_NONE if the contract has no such case, the kernel declines it, or the time is up. */
answer ask_as(diagnosis_run *run, const target *t, const check_case *c);

typedef struct confirmation {
    bool holds; /* no case failed, and enough passed */
    bool has_failed;
    check_case failing; /* if one has */
    size_t passed, unanswered;
} confirmation;

/* Runs the small cases that had failed, and those of a quick run, up to the first that fails. It
 * does not hold of a kernel that passes only because the contract changes a call's parameter. */
confirmation confirm_contract(diagnosis_run *run, const qc_contract *contract);

/* Writes the diagnosis's declaration: the facts in which `contract` differs from the target's. */
void offer_contract(diagnosis_run *run, const qc_contract *contract, const confirmation *evidence);

#endif
