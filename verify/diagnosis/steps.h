/* The steps of a diagnosis. Each writes its findings into the run's diagnosis. */
#ifndef VERIFY_DIAGNOSIS_STEPS_H
#define VERIFY_DIAGNOSIS_STEPS_H

#include "verify/diagnosis/diagnosis_run.h"

/* Replaces a failed attempt with the smallest and plainest that still fails. */
void shrink(diagnosis_run *run, attempt *smallest);
/* A case that fails and is large enough to show a pattern; at worst `c` itself. */
check_case enlarge(diagnosis_run *run, const check_case *c);

/* Which sizes, options and surroundings the failure needs. */
void find_conditions(diagnosis_run *run, const check_case *smallest, const check_case *large);
void find_size_condition(diagnosis_run *run, const check_case *steady, case_axis d);
/* The one condition that takes no more runs. */
void find_huge(diagnosis_run *run);

/* What the wrong values are like, and whether they depend on memory that is not the kernel's. */
void find_symptoms(diagnosis_run *run, const check_case *c);
/* The map, and the rows and columns that the wrong elements keep to. */
void find_places(diagnosis_run *run, const check_case *large);
/* What one-hot rows of x show of the weights that a product really uses. */
void find_weight_patterns(diagnosis_run *run, const check_case *large);
/* What a quantizer inside the kernel makes of the values that it has to round. */
void find_read_back_pattern(diagnosis_run *run, const check_case *large);

void find_cause(diagnosis_run *run, const check_case *smallest, const check_case *large);
/* The searches that find_cause is made of. Each returns whether it wrote the cause. */
bool find_cause_in_part(diagnosis_run *run, const check_case *large);
bool find_cause_of_nan(diagnosis_run *run, const check_case *failing);
bool find_ignored_strides(diagnosis_run *run, const check_case *large);
bool find_narrow_running_sum(diagnosis_run *run, const check_case *large, bool even_in_16_bits);
bool find_stale_x(diagnosis_run *run, const check_case *large);

void find_declaration(diagnosis_run *run, const check_case *smallest);
/* Each returns whether it wrote the declaration. The first finds that `activations` is missing, or
 * should not be there, and writes the cause too. The second is a part of find_declaration. */
bool find_whether_x_is_quantized(diagnosis_run *run, const check_case *smallest);
bool find_other_facts(diagnosis_run *run, const check_case *smallest);

#endif
