/* Each format's widths, rules and operations. A list ends with NULL. */
#ifndef REFERENCE_FORMATS_H
#define REFERENCE_FORMATS_H

#include "reference/op.h"

enum {
    SYM4_WIDTHS = QC_BIT(4),
    GPTQ_WIDTHS = QC_BIT(2) | QC_BIT(3) | QC_BIT(4) | QC_BIT(8),
    DASHQ_WIDTHS = QC_BIT(9) - QC_BIT(1),
    ORBIT_WIDTHS = QC_BIT(2) | QC_BIT(3) | QC_BIT(4) | QC_BIT(6) | QC_BIT(8)
};

extern const char *const gptq_zero_rules[];
extern const char *const sym4_scale_rules[];

extern const operation *const sym4_operations[];
extern const operation *const gptq_operations[];
extern const operation *const dashq_operations[];
extern const operation *const orbit_operations[];
extern const operation *const dense_operations[];

#endif
