cuda_so_SOURCES += \
	kernels/cuda/groupwise/any_reader.cuh kernels/cuda/groupwise/batch.cuh \
	kernels/cuda/groupwise/coded.cuh kernels/cuda/groupwise/coding.cuh \
	kernels/cuda/groupwise/decode.cuh kernels/cuda/groupwise/dense.cuh \
	kernels/cuda/groupwise/expand.cu kernels/cuda/groupwise/fp4.cuh \
	kernels/cuda/groupwise/fp8_product.cuh kernels/cuda/groupwise/gemv.cu \
	kernels/cuda/groupwise/gemv_coded.cu kernels/cuda/groupwise/gemv_f32.cuh \
	kernels/cuda/groupwise/gemv_kernel.cuh kernels/cuda/groupwise/gemv_mma.cuh \
	kernels/cuda/groupwise/gemv_spread.cuh \
	kernels/cuda/groupwise/general.cu kernels/cuda/groupwise/layer.cuh \
	kernels/cuda/groupwise/levels.cuh kernels/cuda/groupwise/order.cuh \
	kernels/cuda/groupwise/pack.cuh kernels/cuda/groupwise/pack_coded.cuh \
	kernels/cuda/groupwise/plan.cuh kernels/cuda/groupwise/prepare.cuh \
	kernels/cuda/groupwise/product.cuh kernels/cuda/groupwise/reader.cuh \
	kernels/cuda/groupwise/routing.cuh kernels/cuda/groupwise/segment.cuh \
	kernels/cuda/groupwise/small_files.cu kernels/cuda/groupwise/source.cuh \
	kernels/cuda/groupwise/survey.cuh kernels/cuda/groupwise/tiles.cuh \
	kernels/cuda/groupwise/wgmma.cu kernels/cuda/groupwise/wgmma_affine.cu \
	kernels/cuda/groupwise/wgmma_coded.cu kernels/cuda/groupwise/wgmma_decoded.cuh \
	kernels/cuda/groupwise/wgmma_feed.cuh kernels/cuda/groupwise/wgmma_fp4.cu \
	kernels/cuda/groupwise/wgmma_fp8.cu kernels/cuda/groupwise/wgmma_job.cuh \
	kernels/cuda/groupwise/wgmma_kernel.cuh kernels/cuda/groupwise/wgmma_output.cuh \
	kernels/cuda/groupwise/wgmma_schedule.cuh kernels/cuda/groupwise/wgmma_sums.cuh
# small_files.cu includes these.
EXTRA_DIST += \
	kernels/cuda/groupwise/dense.cu kernels/cuda/groupwise/dequantize.cu \
	kernels/cuda/groupwise/exllama.cu kernels/cuda/groupwise/experts.cu \
	kernels/cuda/groupwise/fp8_product.cu kernels/cuda/groupwise/gather.cu \
	kernels/cuda/groupwise/prepare.cu kernels/cuda/groupwise/product.cu \
	kernels/cuda/groupwise/quantized.cu kernels/cuda/groupwise/source.cu

cuda_product_tests = tests/cuda/coded.test tests/cuda/derived.test tests/cuda/groupwise.test
check_PROGRAMS += $(cuda_product_tests)
TESTS += $(cuda_product_tests)
cuda_product_support = tests/cuda/exact.c tests/cuda/exact.h tests/cuda/gpu.h tests/cuda/layers.c \
	tests/cuda/layers.h
tests_cuda_coded_test_SOURCES = tests/cuda/coded.c $(cuda_product_support)
tests_cuda_derived_test_SOURCES = tests/cuda/derived.c $(cuda_product_support)
tests_cuda_groupwise_test_SOURCES = tests/cuda/groupwise.c $(cuda_product_support)
