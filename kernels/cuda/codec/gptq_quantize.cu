#include "kernels/cuda/codec/quantize.cuh"
#include "kernels/cuda/module.cuh"

#include <float.h>

namespace {

struct Rule {
    void *scales;
    qc_dtype scale_type;
    int32_t *zeros;
    int64_t n;
    IndexDivisor groups_per_row;
    int top;
    bool symmetric;

    __device__ Fit fit(float lo, float hi) const {
        if (symmetric) {
            hi = fmaxf(-lo, hi);
            lo = lo < 0 ? -hi : lo;
        }
        if (lo == 0 && hi == 0) {
            lo = -1;
            hi = 1;
        }
        const float scale = __fdiv_rn(__fsub_rn(hi, lo), top);
        const int zero = symmetric ? (top + 1) / 2 : __float2int_rn(__fdiv_rn(-lo, scale));
        return {scale, 0, zero, top, 0};
    }

    __device__ bool keep(Fit fit, int64_t group) const {
        const int64_t row = groups_per_row.quotient(group);
        const int64_t index = (group - row * groups_per_row.value) * n + row;
        store_float(scales, scale_type, index, fit.scale);
        zeros[index] = fit.after;
        return fit.scale >= FLT_MIN && fit.scale <= FLT_MAX;
    }
};

Groups groups_of(const qc_call *call) {
    return {*qc_input(call, "weight"), call->n, call->k, call->group_size};
}

qc_status quantize(const qc_call *call, qc_error *error) {
    const Groups groups = groups_of(call);
    const Rule rule = {output_data(call, "scales"),
                       groups.dtype,
                       output_data<int32_t>(call, "zeros"),
                       call->n,
                       IndexDivisor(groups.per_row),
                       (1 << call->bits) - 1,
                       qc_parameter(call, "sym")->integer != 0};
    return quantize_groups(call, groups, rule, {*qc_output(call, "q"), 8}, error);
}

} // namespace

void add_gptq_quantizer(KernelTable &table) {
    add_group_quantizer<groups_of>(table, "gptq", "quantize", quantize);
}
