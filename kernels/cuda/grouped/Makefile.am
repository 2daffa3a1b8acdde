cuda_so_SOURCES += \
	kernels/cuda/grouped/decode.cuh kernels/cuda/grouped/dense.cu kernels/cuda/grouped/dense.cuh \
	kernels/cuda/grouped/expand.cu kernels/cuda/grouped/gather.cu kernels/cuda/grouped/gemv.cu \
	kernels/cuda/grouped/gemv_f32.cuh kernels/cuda/grouped/gemv_kernel.cuh \
	kernels/cuda/grouped/gemv_mma.cuh kernels/cuda/grouped/general.cu \
	kernels/cuda/grouped/layer.cuh kernels/cuda/grouped/order.cuh kernels/cuda/grouped/pack.cuh \
	kernels/cuda/grouped/prepare.cu kernels/cuda/grouped/product.cu \
	kernels/cuda/grouped/segment.cuh kernels/cuda/grouped/source.cuh \
	kernels/cuda/grouped/source_tensors.cuh kernels/cuda/grouped/tiles.cuh \
	kernels/cuda/grouped/wgmma.cu kernels/cuda/grouped/wgmma_feed.cuh \
	kernels/cuda/grouped/wgmma_job.cuh kernels/cuda/grouped/wgmma_kernel.cuh \
	kernels/cuda/grouped/wgmma_math.cuh

check_PROGRAMS += tests/cuda/grouped.test
TESTS += tests/cuda/grouped.test
