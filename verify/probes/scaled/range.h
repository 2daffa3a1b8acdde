#ifndef VERIFY_PROBES_SCALED_RANGE_H
#define VERIFY_PROBES_SCALED_RANGE_H

#include "verify/probes/scaled/survey.h"

/* Finds the move, nearest to the wanted one, after which nothing that a correct kernel computes
 * leaves the range of its type. False if there is none. */
bool find_move_into_range(const probe_operands *o, const case_survey *s,
                          const audit_request *request, operand_move *move);

#endif
