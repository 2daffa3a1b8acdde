/* Checking and copying the tensors that callers hand in. */
#ifndef RUNTIME_TENSORS_H
#define RUNTIME_TENSORS_H

#include "base/sizes.h"
#include "base/status.h"
#include "base/tensor.h"
#include "base/text.h"

#include <quantcheck/base.h>
#include <quantcheck/device.h>

static inline bool is_half_dtype(qc_dtype dtype) {
    return dtype == QC_F16 || dtype == QC_BF16;
}

static inline bool is_contiguous(const qc_tensor *tensor) {
    return tensor->row_stride == 0 || tensor->row_stride == tensor->shape[1];
}

/* Its dtype, rank, shape and stride make sense, and its size does not overflow. */
qc_status check_layout(const char *name, const qc_tensor *tensor, qc_error *error);
/* The same, and it has data unless it is empty. */
qc_status check_values(const char *name, const qc_tensor *tensor, qc_error *error);

qc_status check_input_dtype(qc_dtype dtype, qc_error *error);

/* Copy between a tensor that may have a row stride and contiguous memory. */
qc_status gather_rows(const qc_device *device, void *stream, void *to, const qc_tensor *from,
                      qc_error *error);
qc_status scatter_rows(const qc_device *device, void *stream, const qc_tensor *to, const void *from,
                       qc_error *error);

#endif
