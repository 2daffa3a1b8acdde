#include "kernels/host/quantize.h"

#include "base/sizes.h"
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

void widen_weights(const host_task *task, int64_t first, int64_t count) {
    const qc_tensor *weight = qc_input(task->call, "weight");
    task->use->widen(weight->dtype, float_address(weight->data, weight->dtype, first), task->values,
                     count);
}

host_loop flat_group_loop(qc_status (*run)(const host_task *), const qc_call *call) {
    int64_t groups = ceil_div(call->n * call->k, call->group_size);
    int64_t grain = host_grain(groups, call->group_size, 1);
    return (host_loop){run, groups, grain, grain * call->group_size, grain * call->group_size};
}
