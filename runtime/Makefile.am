libcore_la_SOURCES += runtime/activation_cache.c runtime/activation_cache.h runtime/adaln.c \
	runtime/array.c runtime/array.h runtime/dashq.c runtime/dense.c runtime/engine.c \
	runtime/engine.h runtime/engine_forward.c runtime/forward_context.c \
	runtime/forward_context.h runtime/forward_memory.c runtime/gptq.c runtime/gptq.h \
	runtime/groupwise.c runtime/groupwise.h \
	runtime/hook.c runtime/layer.c runtime/layer.h runtime/meter.c runtime/model.c \
	runtime/model.h runtime/module.c runtime/orbit.c runtime/orbit.h runtime/orbit_policy.c \
	runtime/post_init.c runtime/storage.c runtime/sym4.c runtime/tensors.c runtime/tensors.h \
	runtime/tree.c
pkginclude_HEADERS += include/quantcheck/array.h include/quantcheck/engine.h \
	include/quantcheck/policy.h include/quantcheck/runtime.h

check_LTLIBRARIES += tests/runtime/libsupport.la
tests_runtime_libsupport_la_SOURCES = tests/runtime/devices.c tests/runtime/support.c \
	tests/runtime/support.h
runtime_test_libraries = tests/runtime/libsupport.la $(LDADD)

runtime_tests = tests/runtime/engine.test tests/runtime/failures.test \
	tests/runtime/gptq.test tests/runtime/groupwise.test \
	tests/runtime/model.test tests/runtime/orbit.test \
	tests/runtime/policy_vectors.test tests/runtime/replace.test tests/runtime/storage.test \
	tests/runtime/threads.test
tests_runtime_engine_test_LDADD = $(runtime_test_libraries)
tests_runtime_failures_test_LDADD = $(runtime_test_libraries)
tests_runtime_gptq_test_LDADD = $(runtime_test_libraries)
tests_runtime_groupwise_test_LDADD = $(runtime_test_libraries)
tests_runtime_model_test_LDADD = $(runtime_test_libraries)
tests_runtime_orbit_test_LDADD = $(runtime_test_libraries)
tests_runtime_policy_vectors_test_LDADD = $(runtime_test_libraries)
tests_runtime_replace_test_LDADD = $(runtime_test_libraries)
tests_runtime_storage_test_LDADD = $(runtime_test_libraries)
tests_runtime_threads_test_LDADD = $(runtime_test_libraries)
tests_runtime_failures_test_LDFLAGS = \
	-Wl,--wrap=malloc,--wrap=calloc,--wrap=posix_memalign,--wrap=free
check_PROGRAMS += $(runtime_tests)
TESTS += $(runtime_tests) tests/runtime/example.sh
EXTRA_DIST += tests/runtime/example.sh

noinst_PROGRAMS += examples/runtime_modes
examples_runtime_modes_LDADD = libquantcheck.la
