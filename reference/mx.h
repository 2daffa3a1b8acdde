/* How MX chooses a block's scale, for weights and for activations. */
#ifndef REFERENCE_MX_H
#define REFERENCE_MX_H

#include "reference/op.h"

enum {
    MX_RULE_FLOOR,
    MX_RULE_UP,
    MX_RULE_EVEN
};

/* Reads the parameter `scale_rule`. */
qc_status mx_find_rule(const qc_call *call, bool is_fp4, int *rule, qc_error *error);
/* The exponent of the scale of a block whose largest magnitude is `largest`. */
int mx_scale_exponent(float largest, float largest_element, int rule);

#endif
