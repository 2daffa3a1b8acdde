/* Listing the candidates of a hypothesis, and naming those that remain. */
#ifndef VERIFY_DIAGNOSIS_CANDIDATES_H
#define VERIFY_DIAGNOSIS_CANDIDATES_H

#include "verify/diagnosis/call_model.h"

typedef struct candidate_list {
    candidate *items; /* for free() */
    size_t count, capacity;
} candidate_list;

void candidate_list_add(diagnosis_run *run, candidate_list *list, const candidate *tried);

/* Visits each value of the hypothesis's parameters, in each style that a correct kernel may have.
 */
void each_candidate(diagnosis_run *run, const call_model *s, const hypothesis_table *t,
                    const hypothesis *row, void (*visit)(void *context, const candidate *tried),
                    void *context);

/* Writes the list's cause, or "several". False if it has none to name. */
bool name_cause(const call_model *s, const candidate_list *list, message *cause);

#endif
