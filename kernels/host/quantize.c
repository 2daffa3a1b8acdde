#include "kernels/host/quantize.h"

#include "base/tensor.h"

#include <inttypes.h>

qc_status weight_range(const host_task *task, const qc_tensor *weight, int64_t first, int64_t count,
                       value_range *range) {
    *range =
        task->use->range(weight->dtype, float_address(weight->data, weight->dtype, first), count);
    if (range->finite) {
        return QC_OK;
    }
    while (isfinite(tensor_float(weight, first))) {
        first++;
    }
    return QC_FAIL(task->error, QC_ERROR_VALUE,
                   "weight[%" PRId64 ", %" PRId64 "] is %g; only finite weights can be quantized",
                   first / weight->shape[1], first % weight->shape[1],
                   (double)tensor_float(weight, first));
}
