// nvcc parses CUDA's headers once for each file and architecture, which takes longer than the rest
// of the work on these files. So they are compiled as one.
#include "kernels/cuda/groupwise/dense.cu"
#include "kernels/cuda/groupwise/dequantize.cu"
#include "kernels/cuda/groupwise/exllama.cu"
#include "kernels/cuda/groupwise/experts.cu"
#include "kernels/cuda/groupwise/fp8_product.cu"
#include "kernels/cuda/groupwise/gather.cu"
#include "kernels/cuda/groupwise/prepare.cu"
#include "kernels/cuda/groupwise/product.cu"
#include "kernels/cuda/groupwise/quantized.cu"
#include "kernels/cuda/groupwise/source.cu"
