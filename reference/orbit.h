/* OrbitQuant: docs/formats/orbit.md. */
#ifndef REFERENCE_ORBIT_H
#define REFERENCE_ORBIT_H

#include "reference/op.h"

enum {
    ORBIT_WIDTHS = QC_BIT(2) | QC_BIT(3) | QC_BIT(4) | QC_BIT(6) | QC_BIT(8)
};

/* f32(1 / sqrt(block)). */
float orbit_rotation_scale(int64_t block);

/* Both use the planned call's perm, signs and block on k values. The second overwrites `y`. */
void orbit_rotate(const qc_call *call, const float *x, float *y);
void orbit_unrotate(const qc_call *call, float *y, float *x);

/* The root of the exact sum of squares, rounded once. The values are finite. */
float orbit_norm(const float *x, int64_t count);

typedef void token_consumer(const qc_call *call, int64_t m, const uint8_t *codes, float norm);

/* Quantizes each row of the call's x, and hands its k codes and its norm to `consume`. */
qc_status orbit_quantize_tokens(const qc_call *call, token_consumer *consume, qc_error *error);

/* Given `k`: checks perm, signs and block, and replaces a block of 0 with the default. */
qc_status orbit_plan_rotation(qc_call *call, qc_error *error);
qc_status orbit_check_rotation(const qc_call *call, qc_error *error);
/* Sets `m`, `k` and `dtype` from "x". */
qc_status orbit_plan_tokens(qc_call *call, uint32_t dtypes, qc_error *error);
/* Given `k` and `bits`: the rotation, boundaries and eps of a quantizer. */
qc_status orbit_plan_quantizer(qc_call *call, qc_error *error);
qc_status orbit_check_quantizer(const qc_call *call, qc_error *error);

static inline int64_t orbit_stream_bytes(int bits, int64_t count) {
    return ceil_div(count * bits, 8);
}

#define ORBIT_BITS INT_PARAM("bits", 4)
#define ORBIT_BLOCK INT_PARAM("block", 0)
#define ORBIT_EPS REAL_PARAM("eps", 1e-10)
#define ORBIT_DTYPE TEXT_PARAM("dtype", "f32")
#define ORBIT_ROTATION WEIGHT("perm"), WEIGHT("signs")

extern const operation orbit_rotation_from_seed_operation, orbit_rotate_operation;
extern const operation orbit_codebook_operation, orbit_int8_surrogate_operation;
extern const operation orbit_norm_operation, orbit_quantize_weight_operation,
    orbit_quantize_activation_operation;
extern const operation orbit_expand_int8_operation, orbit_gemm_lut_operation,
    orbit_gemm_int8_operation, orbit_linear_int8_operation;
extern const operation orbit_adaln_quantize_operation, orbit_adaln_dequantize_operation;

#endif
