/* Two E2M1 codes to a byte, the first in the low nibble, as MXFP4 and NVFP4 both store them. */
#ifndef REFERENCE_FP4_PACKING_H
#define REFERENCE_FP4_PACKING_H

#include "reference/op.h"

static inline uint8_t fp4_get(const uint8_t *packed, int64_t index) {
    return packed[index / 2] >> index % 2 * 4 & 0xf;
}

/* The nibble must be clear. */
static inline void fp4_put(uint8_t *packed, int64_t index, uint8_t code) {
    packed[index / 2] |= (uint8_t)(code << index % 2 * 4);
}

/* Sets `n`, `k` and `bits` from the input "packed". */
qc_status plan_fp4_codes(qc_call *call, qc_error *error);

extern const operation fp4_pack_operation, fp4_unpack_operation;

#endif
