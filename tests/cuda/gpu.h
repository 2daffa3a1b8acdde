/* What the CUDA tests share. */
#ifndef TESTS_CUDA_GPU_H
#define TESTS_CUDA_GPU_H

#include "tests/support/suite.h"

#include <quantcheck/ops.h>

/* Skips the test where there is none. */
static inline const qc_device *require_gpu(void) {
    const qc_device *device = NULL;
    qc_error error;
    qc_status status = qc_device_open("cuda", &device, &error);
    if (status == QC_ERROR_UNAVAILABLE) {
        SKIP_TEST(error.message);
    }
    ASSERT_OK(status);
    return device;
}

static inline void free_inputs(qc_call *call) {
    for (int i = 0; i < QC_MAX_INPUTS && call->inputs[i].name; i++) {
        qc_tensor_free(&call->inputs[i].tensor);
    }
}

#endif
