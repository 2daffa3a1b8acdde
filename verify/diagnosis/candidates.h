/* Listing the candidates of a hypothesis, and naming those that remain. */
#ifndef VERIFY_DIAGNOSIS_CANDIDATES_H
#define VERIFY_DIAGNOSIS_CANDIDATES_H

#include "verify/diagnosis/scene.h"

typedef struct guess_list {
    guess *items; /* for free() */
    size_t count, capacity;
} guess_list;

void guess_list_add(inquiry *q, guess_list *list, const guess *g);

/* Visits each value of the hypothesis's parameters, in each style that a correct kernel may have.
 */
void each_guess(inquiry *q, const scene *s, const theory *t, const hypothesis *row,
                void (*visit)(void *context, const guess *g), void *context);

/* Writes the list's cause, or "several". False if it has none to name. */
bool state_guesses(const guess_list *list, statement *cause);

#endif
