/* The words that a contract may choose among. Each list ends with NULL. */
#ifndef REFERENCE_FORMATS_H
#define REFERENCE_FORMATS_H

#include "reference/op.h"

extern const char *const gptq_zero_rules[];
extern const char *const sym4_scale_rules[];

#endif
