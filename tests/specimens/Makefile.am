# The kernels that measure the checker, as plug-ins. With -rpath, libtool builds a shared object.
check_LTLIBRARIES += tests/specimens/cpu.la
tests_specimens_cpu_la_SOURCES = tests/specimens/codecs.c tests/specimens/faulty_arithmetic.c \
	tests/specimens/faulty_decoding.c tests/specimens/faulty_state.c tests/specimens/faulty_tiling.c \
	tests/specimens/faulty_confined.c tests/specimens/faulty_partial.c tests/specimens/faulty_dispatch.c \
	tests/specimens/faulty_reported.c tests/specimens/faulty_shortcuts.c tests/specimens/faulty_steps.h \
	tests/specimens/faulty_unseen.c \
	tests/specimens/awq.c tests/specimens/int.c \
	tests/specimens/plugin.c tests/specimens/product.c tests/specimens/product.h \
	tests/specimens/sound_products.c tests/specimens/specimen.h tests/specimens/w4a4.c
tests_specimens_cpu_la_SOURCES += tests/specimens/experts.c
tests_specimens_cpu_la_LIBADD = $(OPENBLAS_LIBS)
tests_specimens_cpu_la_LDFLAGS = -module -avoid-version -rpath /unused
# Never instrumented: some of them read and write out of bounds, for the checker to find.
tests_specimens_cpu_la_CFLAGS = -std=c11 -ffp-contract=off -fopenmp-simd -fvisibility=hidden $(WARNING_FLAGS)

decoder_sources = tests/specimens/block_quantizers.c tests/specimens/block_quantizers.h \
	tests/specimens/decoders.h tests/specimens/float_decoders.c tests/specimens/gguf_decoders.c \
	tests/specimens/product.c
check_LTLIBRARIES += tests/specimens/formats.la
tests_specimens_formats_la_SOURCES = tests/specimens/formats.c $(decoder_sources)
tests_specimens_formats_la_LIBADD = $(OPENBLAS_LIBS)
tests_specimens_formats_la_LDFLAGS = $(tests_specimens_cpu_la_LDFLAGS)
tests_specimens_formats_la_CFLAGS = $(tests_specimens_cpu_la_CFLAGS)

check_LTLIBRARIES += tests/specimens/activations.la
tests_specimens_activations_la_SOURCES = tests/specimens/activations.c \
	tests/specimens/x_kernels.c tests/specimens/x_kernels.h $(decoder_sources)
tests_specimens_activations_la_LIBADD = $(OPENBLAS_LIBS)
tests_specimens_activations_la_LDFLAGS = $(tests_specimens_cpu_la_LDFLAGS)
tests_specimens_activations_la_CFLAGS = $(tests_specimens_cpu_la_CFLAGS)

if HAVE_CUDA
check_PROGRAMS += tests/specimens/gpu.so
endif
tests_specimens_gpu_so_SOURCES = tests/specimens/faulty_gpu_large.cu tests/specimens/gpu.cu \
	tests/specimens/faulty_gpu_unseen.cu \
	tests/specimens/gpu_product.cuh
tests_specimens_gpu_so_LDADD =
tests_specimens_gpu_so_LINK = $(NVCC) -shared $(CUDA_ARCH_FLAGS) -o $@
CLEANFILES += tests/specimens/faulty_gpu_large.d tests/specimens/gpu.d
CLEANFILES += tests/specimens/faulty_gpu_unseen.d

grader_sources = tests/specimens/grade.c tests/specimens/grade.h
check_PROGRAMS += tests/specimens/specimens studies/power
tests_specimens_specimens_SOURCES = tests/specimens/specimens.c $(grader_sources)
studies_power_SOURCES = studies/power.c studies/usual_rules.c studies/usual_rules.h $(grader_sources)
studies_power_LDADD = libcore.la

specimen_tests = tests/specimens/faulty_even.sh tests/specimens/faulty_odd.sh \
	tests/specimens/sound.sh tests/specimens/faulty_gpu.sh \
	tests/specimens/other_seeds.sh tests/specimens/sound_gpu.sh
specimen_tests += tests/specimens/activations.sh tests/specimens/formats.sh \
	tests/specimens/no_hiding.sh tests/specimens/sentences.sh
TESTS += $(specimen_tests)
EXTRA_DIST += $(specimen_tests)

.PHONY: power
POWER_SET = cpu
power: all studies/power tests/specimens/$(POWER_SET).la
	QUANTCHECK_MODULE_DIR=.libs/quantcheck studies/power $(POWER_FLAGS) \
		tests/specimens/.libs/$(POWER_SET).so
