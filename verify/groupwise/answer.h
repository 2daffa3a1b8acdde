/* The expected output of a groupwise product. */
#ifndef VERIFY_GROUPWISE_ANSWER_H
#define VERIFY_GROUPWISE_ANSWER_H

#include "verify/bound.h"
#include "verify/probes/probes.h"
#include "verify/suite.h"

/* Gives the problem, whose inputs are written, the product of the operands as its answer.
 * QC_ERROR_STATE if the reference reads other weights from those inputs. */
qc_status groupwise_answer(const check_case *c, const probe_operands *o, problem *p,
                           qc_error *error);
/* The same for the scaled probes. */
qc_status scaled_answer(const probe_operands *o, problem *p, qc_error *error);

/* What those two share. */

/* The product of the operands, with the weights that `row` gives for them. QC_ERROR_STATE if the
 * reference reads other weights from the call. */
qc_status product_of_operands(const probe_operands *o, weight_row_writer *row, const qc_call *call,
                              product *terms, qc_error *error);
/* Sets the members that follow from the operands' types and sizes. The caller adds the roundings.
 */
arithmetic arithmetic_of_operands(const probe_operands *o);

#endif
