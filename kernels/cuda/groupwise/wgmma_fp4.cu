// The Hopper kernels of MXFP4 and NVFP4.
#include "kernels/cuda/groupwise/fp4.cuh"
#include "kernels/cuda/groupwise/wgmma_decoded.cuh"

// Each kernel costs build time, and these formats are served in bf16, so f16 has few heights.
WgmmaKernel fp4_wgmma_kernel(const Layer &layer, int rows) {
    return with_fp4_decoder(layer.dtype, layer.tiles, [&](auto *decoder) -> WgmmaKernel {
        using Decoder = std::remove_pointer_t<decltype(decoder)>;
        if constexpr (std::is_same_v<typename Decoder::Element, bf16>) {
            return Decoded<Decoder>::template kernel<16, 32, 48, 64, 96, 128, 160>(rows);
        } else {
            return Decoded<Decoder>::template kernel<32, 64, 128>(rows);
        }
    });
}
