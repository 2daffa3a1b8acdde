/* The steps of a diagnosis that are particular to `gemm_experts`. */
#ifndef VERIFY_DIAGNOSIS_EXPERTS_H
#define VERIFY_DIAGNOSIS_EXPERTS_H

#include "verify/diagnosis/diagnosis_run.h"

/* Says which experts the attempt's first wrong row belongs to, and how the call is routed. It says
 * nothing of other operations. */
void describe_routing(diagnosis_run *run, const attempt *a);

void find_cause_among_experts(diagnosis_run *run, const check_case *smallest,
                              const check_case *large);

/* The searches that it is made of. Each returns whether it wrote the cause. */
bool find_routing_mistake(diagnosis_run *run, const check_case *large);
bool find_cause_in_one_expert(diagnosis_run *run, const check_case *failing);

#endif
