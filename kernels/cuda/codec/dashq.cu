#include "kernels/cuda/codec/dequantize.cuh"
#include "kernels/cuda/codec/quantize.cuh"
#include "kernels/cuda/module.cuh"

namespace {

struct Rule {
    f16 *scales, *zeros;
    int top;

    __device__ Fit fit(float lo, float hi) const {
        const float scale = round_to<f16>(fmaxf(__fdiv_rn(__fsub_rn(hi, lo), top), 0x1p-24f));
        return {scale, round_to<f16>(__fdiv_rn(fabsf(lo), scale)), 0, top, 0};
    }

    __device__ bool keep(Fit fit, int64_t group) const {
        scales[group] = narrow<f16>(fit.scale);
        zeros[group] = narrow<f16>(fit.before);
        return isfinite(fit.scale);
    }
};

struct Decoder {
    struct Group {
        float scale, zero;
    };
    const void *scales, *zeros;
    qc_dtype scale_type, zero_type;

    template <typename T> __device__ Group group(int64_t number) const {
        return {round_to<T>(load_float(scales, scale_type, number)),
                round_to<T>(load_float(zeros, zero_type, number))};
    }

    template <typename T> __device__ float weight(Group group, uint2 codes, int i) const {
        return __fmul_rn(round_to<T>(__fsub_rn(float_code_at(codes, i), group.zero)), group.scale);
    }
};

CodeStream stream_of(const qc_call *call, const qc_tensor *packed) {
    return {*packed, call->bits, false};
}

// Groups may run across rows, so the matrix counts as one row.
Groups groups_of(const qc_call *call) {
    Groups groups(*qc_input(call, "weight"), 1, call->n * call->k, call->group_size);
    groups.codes_fill_words = 32 % call->bits == 0;
    return groups;
}

qc_status pack(const qc_call *call, qc_error *error) {
    return pack_codes(call, input_data<uint8_t>(call, "codes"), qc_input(call, "codes")->shape[0],
                      stream_of(call, qc_output(call, "W_q_packed")), error);
}

qc_status unpack(const qc_call *call, qc_error *error) {
    return unpack_codes(call, stream_of(call, qc_input(call, "W_q_packed")), error);
}

qc_status quantize(const qc_call *call, qc_error *error) {
    const Rule rule = {output_data<f16>(call, "scale"), output_data<f16>(call, "zero"),
                       (1 << call->bits) - 1};
    return quantize_groups(call, groups_of(call), rule,
                           stream_of(call, qc_output(call, "W_q_packed")), error);
}

qc_status dequantize(const qc_call *call, qc_error *error) {
    const qc_tensor *scale = qc_input(call, "scale"), *zero = qc_input(call, "zero");
    return dequantize_groups(call, stream_of(call, qc_input(call, "W_q_packed")),
                             Decoder{scale->data, zero->data, scale->dtype, zero->dtype},
                             call->group_size, 0, error);
}

} // namespace

void add_dashq_codecs(KernelTable &table) {
    table.add("dashq", "pack", pack, ONLY_PATH("stream"));
    table.add("dashq", "unpack", unpack, ONLY_PATH("stream"));
    add_group_quantizer<groups_of>(table, "dashq", "quantize", quantize);
    table.add("dashq", "dequantize", dequantize, ONLY_PATH("stream"));
}
