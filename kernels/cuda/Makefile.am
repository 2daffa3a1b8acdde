# Fragments add their .cu and .cuh files to cuda_so_SOURCES, outside any conditional.
cuda_so_SOURCES = \
	kernels/cuda/async.cuh kernels/cuda/device.cu kernels/cuda/dtype.cuh kernels/cuda/gpu.cu \
	kernels/cuda/gpu.cuh kernels/cuda/mma.cuh kernels/cuda/module.cu kernels/cuda/module.cuh \
	kernels/cuda/prepared.cuh kernels/cuda/tensor_map.cu kernels/cuda/tensor_map.cuh \
	kernels/cuda/wgmma.cuh kernels/cuda/codec/dashq.cu kernels/cuda/codec/dequantize.cuh \
	kernels/cuda/codec/divide.cuh kernels/cuda/codec/floats.cuh kernels/cuda/codec/gptq_pack.cu \
	kernels/cuda/codec/gptq_quantize.cu kernels/cuda/codec/gptq_unpack.cu \
	kernels/cuda/codec/gptq_zeros.cuh kernels/cuda/codec/quantize.cu \
	kernels/cuda/codec/quantize.cuh kernels/cuda/codec/stream.cu kernels/cuda/codec/stream.cuh \
	kernels/cuda/codec/sym4.cu kernels/cuda/orbit/adaln.cu kernels/cuda/orbit/cells.cuh \
	kernels/cuda/orbit/coded_rows.cuh kernels/cuda/orbit/float_products.cu \
	kernels/cuda/orbit/hadamard.cuh kernels/cuda/orbit/int8.cu kernels/cuda/orbit/int8.cuh \
	kernels/cuda/orbit/int8_schedule.cuh kernels/cuda/orbit/int8_sm80.cu \
	kernels/cuda/orbit/int8_sm90.cu kernels/cuda/orbit/layout.cu kernels/cuda/orbit/layout.cuh \
	kernels/cuda/orbit/norm.cuh kernels/cuda/orbit/quantize.cu kernels/cuda/orbit/quantize.cuh \
	kernels/cuda/orbit/quantize_rows.cu kernels/cuda/orbit/quantizer.cu \
	kernels/cuda/orbit/rotate.cu kernels/cuda/orbit/row_writers.cuh \
	kernels/cuda/orbit/weight_table.cuh
cuda_so_SOURCES += kernels/cuda/codec/activation_scales.cuh kernels/cuda/codec/activations.cu

if HAVE_CUDA
module_PROGRAMS += cuda.so
BUILT_MODULES += .libs/quantcheck/cuda.so
endif
# libtool cannot drive nvcc, so the link names the archive behind libformats.la. In an instrumented
# build, its objects need the instrumentation's own libraries.
cuda_so_LDADD = .libs/libformats.a
cuda_so_DEPENDENCIES = libformats.la
cuda_so_LINK = $(NVCC) -shared $(CUDA_ARCH_FLAGS) -lcublasLt \
	-forward-unknown-to-host-compiler $(INSTRUMENT_FLAGS) \
	-Xlinker -rpath,$(CUDA_LIBDIR) -Xlinker --exclude-libs,ALL -o $@

# nvcc's -O governs only the host code, which does little; device code is always optimized.
.cu.o:
	$(AM_V_CC)$(NVCC) -std=c++17 -O1 $(CUDA_ARCH_FLAGS) -I$(srcdir)/include -I$(srcdir) \
		-Xcompiler -fPIC,-fvisibility=hidden,-Wall $(NVCCFLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
-include $(cuda_so_OBJECTS:.o=.d)
CLEANFILES += $(cuda_so_OBJECTS:.o=.d)

.libs/quantcheck/cuda.so: cuda.so
	$(AM_V_GEN)$(MKDIR_P) $(@D) && ln -sf ../../cuda.so $@

cuda_tests = tests/cuda/codecs.test tests/cuda/device.test
check_PROGRAMS += $(cuda_tests)
TESTS += $(cuda_tests)
tests_cuda_codecs_test_SOURCES = tests/cuda/codecs.c tests/cuda/calls.c tests/cuda/calls.h \
	tests/cuda/gpu.h tests/cuda/layers.c tests/cuda/layers.h
