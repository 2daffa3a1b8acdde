/* OrbitQuant's steps for one row, shared by its quantizers and its products. */
#ifndef KERNELS_HOST_ORBIT_H
#define KERNELS_HOST_ORBIT_H

#include "kernels/host/loop.h"

/* The codes and the norm of a row of x. It uses 2 * k of the task's values. */
qc_status quantize_activation_row(const host_task *task, int bits, int64_t row, uint8_t *codes,
                                  float *norm);

/* A row of `packed` in the rotated basis, as dtype(row_norm * centroid). It uses k of the task's
 * bytes. */
void decode_weight_row(const host_task *task, qc_dtype dtype, int64_t row, float *values);

#endif
