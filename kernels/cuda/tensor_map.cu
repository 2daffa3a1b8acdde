#include "kernels/cuda/tensor_map.cuh"

#include <cuda_runtime.h>

namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

// Found at run time: linking libcuda would stop the module from loading where there is no driver.
Encoder find_encoder() {
    constexpr const char *name = "cuTensorMapEncodeTiled";
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
#else
    cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr);
#endif
    return reinterpret_cast<Encoder>(function);
}

} // namespace

qc_status make_tensor_map_of_axes(const TiledTensor &tensor, CUtensorMap *map, qc_error *error) {
    static const Encoder encode = find_encoder();
    if (!encode) {
        return QC_FAIL(error, QC_ERROR_DEVICE, "the NVIDIA driver has no tensor maps; update it");
    }
    const cuuint32_t steps[MOST_MAP_AXES] = {1, 1, 1, 1, 1};
    const CUresult result = encode(
        map,
        tensor.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
        tensor.axes, const_cast<void *>(tensor.data), tensor.shape, tensor.stride_bytes + 1,
        tensor.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        tensor.is_streamed ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                           : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) {
        return QC_FAIL(error, QC_ERROR_DEVICE,
                       "cuTensorMapEncodeTiled failed with code %d; set "
                       "QUANTCHECK_CUDA_LEVEL=sm_80 to run without tensor maps",
                       static_cast<int>(result));
    }
    return QC_OK;
}

qc_status make_tensor_map(const TiledMatrix &matrix, CUtensorMap *map, qc_error *error) {
    const cuuint64_t size = matrix.element_bytes;
    return make_tensor_map_of_axes({matrix.data,
                                    matrix.element_bytes,
                                    2,
                                    {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)},
                                    {size, matrix.pitch * size},
                                    {cuuint32_t(BOX_BYTES / size), cuuint32_t(matrix.box_rows)}},
                                   map, error);
}
