#include "kernels/cuda/codec/dequantize.cuh"
#include "kernels/cuda/codec/quantize.cuh"
#include "kernels/cuda/module.cuh"

namespace {

// A code in two's complement is q + 8 with its top bit flipped.
constexpr uint32_t SIGN = 8;

struct Rule {
    float *scales;
    bool reciprocal;

    __device__ Fit fit(float lo, float hi) const {
        const float reach = fmaxf(fmaxf(-lo, hi), 1e-9f);
        return {reciprocal ? __fmul_rn(reach, 1.0f / 7) : __fdiv_rn(reach, 7), 0, 8, 15, SIGN};
    }

    __device__ bool keep(Fit fit, int64_t group) const {
        scales[group] = fit.scale;
        return true;
    }
};

struct Decoder {
    using Group = float;
    const void *scales;
    qc_dtype scale_type;

    template <typename T> __device__ float group(int64_t number) const {
        return load_float(scales, scale_type, number);
    }

    template <typename T> __device__ float weight(float scale, uint2 codes, int i) const {
        constexpr uint32_t signs = SIGN * 0x01010101u;
        return __fmul_rn(float_code_at({codes.x ^ signs, codes.y ^ signs}, i) - 8, scale);
    }
};

Groups groups_of(const qc_call *call) {
    return {*qc_input(call, "weight"), call->n, call->k, call->group_size};
}

qc_status quantize(const qc_call *call, qc_error *error) {
    const Rule rule = {output_data<float>(call, "scales"),
                       strcmp(qc_parameter(call, "scale_rule")->text, "reciprocal") == 0};
    return quantize_groups(call, groups_of(call), rule, {*qc_output(call, "q_weight"), 4}, error);
}

qc_status dequantize(const qc_call *call, qc_error *error) {
    const qc_tensor *scales = qc_input(call, "scales");
    return dequantize_as<float>(call, {*qc_input(call, "q_weight"), 4},
                                Decoder{scales->data, scales->dtype}, call->group_size, 0, error);
}

} // namespace

void add_sym4_codecs(KernelTable &table) {
    add_group_quantizer<groups_of>(table, "sym4", "quantize", quantize);
    table.add("sym4", "dequantize", dequantize, ONLY_PATH("stream"));
}
