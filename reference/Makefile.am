libcore_la_SOURCES += reference/beta.c reference/beta.h reference/bit_stream.h reference/dashq.c \
	reference/dense.c reference/exact_sum.c reference/exact_sum.h reference/gptq.c \
	reference/gptq.h reference/gptq_exllama.c reference/gptq_quantize.c reference/gptq_shard.c \
	reference/op.c reference/op.h reference/orbit.c reference/orbit.h reference/orbit_adaln.c \
	reference/orbit_codebook.c reference/orbit_quantize.c reference/orbit_rotation.c \
	reference/orbit_surrogate.c reference/orbit_w4a4.c reference/product.c reference/product.h \
	reference/sym4.c
libcore_la_SOURCES += reference/awq.c reference/int.c
libcore_la_SOURCES += reference/experts.c reference/experts.h
libcore_la_SOURCES += reference/fp4_packing.c reference/fp4_packing.h reference/fp8.c \
	reference/gguf.c reference/gguf.h reference/gguf_quantize.c reference/minifloat.c \
	reference/minifloat.h reference/mx.c reference/nf4.c reference/nvfp4.c
libcore_la_SOURCES += reference/activations.c reference/activations.h \
	reference/activations_quantize.c reference/mx.h

reference_tests = tests/reference/exact_sum.test tests/reference/groupwise.test \
	tests/reference/orbit.test
check_PROGRAMS += $(reference_tests)
TESTS += $(reference_tests)
tests_reference_exact_sum_test_LDADD = $(LDADD) $(MPFR_LIBS)
