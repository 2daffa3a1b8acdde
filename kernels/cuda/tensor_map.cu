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

qc_status make_tensor_map(const TiledMatrix &matrix, CUtensorMap *map, qc_error *error) {
    static const Encoder encode = find_encoder();
    if (!encode) {
        return QC_FAIL(error, QC_ERROR_DEVICE, "the NVIDIA driver has no tensor maps; update it");
    }
    const cuuint64_t shape[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
    const cuuint64_t row_bytes = matrix.pitch * sizeof(uint16_t);
    const cuuint32_t box[] = {BOX, cuuint32_t(matrix.box_rows)};
    const cuuint32_t steps[] = {1, 1};
    const CUresult result =
        encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void *>(matrix.data), shape,
               &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS) {
        return QC_FAIL(error, QC_ERROR_DEVICE,
                       "cuTensorMapEncodeTiled failed with code %d; set "
                       "QUANTCHECK_CUDA_LEVEL=sm_80 to run without tensor maps",
                       static_cast<int>(result));
    }
    return QC_OK;
}
