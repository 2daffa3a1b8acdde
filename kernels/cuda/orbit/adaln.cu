#include "kernels/cuda/codec/dequantize.cuh"
#include "kernels/cuda/codec/quantize.cuh"
#include "kernels/cuda/module.cuh"

namespace {

struct Rule {
    bf16 *scales;

    __device__ Fit fit(float lo, float hi) const {
        return {__fdiv_rn(fmaxf(fmaxf(-lo, hi), 1e-12f), 7), 0, 8, 15, 0};
    }

    __device__ bool keep(Fit fit, int64_t group) const {
        scales[group] = narrow<bf16>(fit.scale);
        return true;
    }
};

struct Decoder {
    using Group = float;
    const bf16 *scales;

    template <typename T> __device__ float group(int64_t number) const {
        return widen(scales[number]);
    }

    template <typename T> __device__ float weight(float scale, uint2 codes, int i) const {
        return __fmul_rn(float_code_at(codes, i) - 8, scale);
    }
};

Groups groups_of(const qc_call *call) {
    return {*qc_input(call, "weight"), call->n, call->k, call->group_size, true};
}

qc_status quantize(const qc_call *call, qc_error *error) {
    return quantize_groups(call, groups_of(call), Rule{output_data<bf16>(call, "scales")},
                           {*qc_output(call, "packed"), 4}, error);
}

qc_status dequantize(const qc_call *call, qc_error *error) {
    return dequantize_groups(call, {*qc_input(call, "packed"), 4},
                             Decoder{input_data<bf16>(call, "scales")}, call->group_size,
                             round_up(call->k, call->group_size) - call->k, error);
}

} // namespace

void add_adaln_codecs(KernelTable &table) {
    add_group_quantizer<groups_of>(table, "orbit", "adaln_quantize", quantize);
    table.add("orbit", "adaln_dequantize", dequantize, ONLY_PATH("stream"));
}
