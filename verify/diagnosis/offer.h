/* Trying a kernel under another contract, and telling its author of one that it keeps. */
#ifndef VERIFY_DIAGNOSIS_OFFER_H
#define VERIFY_DIAGNOSIS_OFFER_H

#include "verify/diagnosis/diagnosis_run.h"

/* The run's target with another contract. */
target target_declaring(const diagnosis_run *run, const qc_contract *contract);

/* ANSWER_NONE if the contract has no such case, the kernel declines it, or the time is up. */
answer ask_as(diagnosis_run *run, const target *t, const check_case *c);

/* Runs the small cases that had failed, and those of a quick run. With ANSWER_FAILS, `*failing` is
 * the first that failed. ANSWER_NONE means that too little could be run. */
answer confirm_contract(diagnosis_run *run, const qc_contract *contract, check_case *failing);

/* Writes the diagnosis's declaration: the facts in which `contract` differs from the target's. */
void offer_contract(diagnosis_run *run, const qc_contract *contract);

#endif
