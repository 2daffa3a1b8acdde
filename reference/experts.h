/* `gemm_experts`: the product of each of E layers with the rows that are routed to it. It is
 * derived from a format's own product, `gemm`. docs/experts.md defines it. */
#ifndef REFERENCE_EXPERTS_H
#define REFERENCE_EXPERTS_H

#include "reference/op.h"

extern const derived_operation gemm_experts_operation;

#endif
