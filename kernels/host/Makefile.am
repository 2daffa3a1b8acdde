libcore_la_SOURCES += \
	kernels/host/activations.c kernels/host/adaln.c kernels/host/bits.c kernels/host/bits.h \
	kernels/host/code_blocks.c kernels/host/code_blocks.h kernels/host/code_reader.c \
	kernels/host/code_reader.h kernels/host/codecs.c kernels/host/codecs.h kernels/host/dashq.c \
	kernels/host/derived.h kernels/host/experts_product.c kernels/host/float_formats.c \
	kernels/host/gptq.c kernels/host/gptq_layout.c kernels/host/groupwise.c \
	kernels/host/groupwise.h kernels/host/input_groups.c kernels/host/input_groups.h \
	kernels/host/loop.c kernels/host/loop.h kernels/host/minifloat.c kernels/host/minifloat.h \
	kernels/host/nf4.c kernels/host/orbit.c kernels/host/orbit.h kernels/host/orbit_layout.c \
	kernels/host/portable.c kernels/host/portable.h kernels/host/primitives.h \
	kernels/host/products.c kernels/host/products.h kernels/host/quantize.c \
	kernels/host/quantize.h kernels/host/quantized_product.c kernels/host/rows.c \
	kernels/host/rows.h kernels/host/sym4.c kernels/host/table.c kernels/host/table.h \
	kernels/host/value_reader.c kernels/host/value_reader.h kernels/host/w4a4.c \
	kernels/host/w4a4.h

cpu_tests = tests/cpu/exact.test tests/cpu/formats.test tests/cpu/products.test \
	tests/cpu/threads.test tests/cpu/derived.test
check_PROGRAMS += $(cpu_tests)
TESTS += $(cpu_tests) tests/cpu/includes.sh tests/cpu/levels.sh
EXTRA_DIST += tests/cpu/includes.sh tests/cpu/levels.sh
cpu_test_support = tests/cpu/calls.c tests/cpu/calls.h
tests_cpu_exact_test_SOURCES = tests/cpu/exact.c $(cpu_test_support)
cpu_test_layers = tests/cpu/layers.c tests/cpu/layers.h $(cpu_test_support)
tests_cpu_derived_test_SOURCES = tests/cpu/derived.c $(cpu_test_layers)
tests_cpu_formats_test_SOURCES = tests/cpu/formats.c $(cpu_test_layers)
tests_cpu_products_test_SOURCES = tests/cpu/products.c $(cpu_test_support)
tests_cpu_threads_test_SOURCES = tests/cpu/threads.c $(cpu_test_support)
