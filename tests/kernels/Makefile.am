# The kernels that measure the checker, as plug-ins. With -rpath, libtool builds a shared object.
check_LTLIBRARIES += tests/kernels/cpu.la
tests_kernels_cpu_la_SOURCES = tests/kernels/codecs.c tests/kernels/faulty_arithmetic.c \
	tests/kernels/faulty_decoding.c tests/kernels/faulty_state.c tests/kernels/faulty_tiling.c \
	tests/kernels/faulty_confined.c tests/kernels/faulty_partial.c tests/kernels/faulty_dispatch.c \
	tests/kernels/faulty_reported.c tests/kernels/faulty_shortcuts.c tests/kernels/faulty_steps.h \
	tests/kernels/faulty_unseen.c \
	tests/kernels/int.c \
	tests/kernels/plugin.c tests/kernels/product.c tests/kernels/product.h \
	tests/kernels/sound_products.c tests/kernels/specimen.h tests/kernels/w4a4.c
tests_kernels_cpu_la_LIBADD = $(OPENBLAS_LIBS)
tests_kernels_cpu_la_LDFLAGS = -module -avoid-version -rpath /unused
# Never instrumented: some of them read and write out of bounds, for the checker to find.
tests_kernels_cpu_la_CFLAGS = -std=c11 -ffp-contract=off -fopenmp-simd -fvisibility=hidden $(WARNING_FLAGS)

if HAVE_CUDA
check_PROGRAMS += tests/kernels/gpu.so
endif
tests_kernels_gpu_so_SOURCES = tests/kernels/faulty_gpu_large.cu tests/kernels/gpu.cu \
	tests/kernels/faulty_gpu_unseen.cu \
	tests/kernels/gpu_product.cuh
tests_kernels_gpu_so_LDADD =
tests_kernels_gpu_so_LINK = $(NVCC) -shared $(CUDA_ARCH_FLAGS) -o $@
CLEANFILES += tests/kernels/faulty_gpu_large.d tests/kernels/gpu.d
CLEANFILES += tests/kernels/faulty_gpu_unseen.d

grader_sources = tests/kernels/grade.c tests/kernels/grade.h
check_PROGRAMS += tests/kernels/specimens bench/power
tests_kernels_specimens_SOURCES = tests/kernels/specimens.c $(grader_sources)
bench_power_SOURCES = bench/power.c bench/usual_rules.c bench/usual_rules.h $(grader_sources)
bench_power_LDADD = libcore.la

specimen_tests = tests/kernels/faulty.sh tests/kernels/sound.sh tests/kernels/faulty_gpu.sh \
	tests/kernels/sound_gpu.sh
TESTS += $(specimen_tests)
EXTRA_DIST += $(specimen_tests)

.PHONY: power
power: all bench/power tests/kernels/cpu.la
	QUANTCHECK_MODULE_DIR=.libs/quantcheck bench/power $(POWER_FLAGS) tests/kernels/.libs/cpu.so
