/* Preparing sym4, GPTQ and DASH-Q layers for the one family of kernels. */
#ifndef KERNELS_X86_REPACK_H
#define KERNELS_X86_REPACK_H

#include "kernels/x86/blocks.h"

typedef struct grouped_state {
    grouped_weights weights;
    const int32_t *order;  /* the inputs by group; NULL if they are in that order already */
    bool finite;           /* every scale and zero point is */
    qc_dtype weight_dtype; /* to which the scales and zero points were rounded */
    kept_inputs kept;
} grouped_state;

/* It needs only the call's shapes. */
int64_t most_segments(const qc_call *call);

qc_status grouped_repack(const qc_call *call, void **state, qc_error *error);

#endif
