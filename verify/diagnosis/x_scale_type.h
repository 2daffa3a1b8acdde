#ifndef VERIFY_DIAGNOSIS_X_SCALE_TYPE_H
#define VERIFY_DIAGNOSIS_X_SCALE_TYPE_H

#include "verify/diagnosis/diagnosis_run.h"

/* The type in which a product's quantizer keeps its scales, or QC_NONE if none fits. `c` is a case
 * of the probe `scale`, and the target declares f32 scales. */
qc_dtype find_x_scale_type(diagnosis_run *run, const target *t, const check_case *c);

#endif
