libcore_la_SOURCES += base/call.c base/call.h base/clock.h base/file.c base/file.h base/half.h \
	base/host_device.c base/json.c base/json.h base/pages.h base/random.h base/sizes.h base/status.c base/status.h \
	base/tensor.c base/tensor.h base/text.c base/text.h base/threads.c base/threads.h
libcore_la_SOURCES += base/descriptor.c base/descriptor.h base/float8.h base/float_mode.c base/float_mode.h \
	base/fork.c base/fork.h

base_tests = tests/base/half.test tests/base/utilities.test
check_PROGRAMS += $(base_tests)
TESTS += $(base_tests)

# The version reaches this file through a flag, so the compiler lists no dependency on it.
base/status.lo: $(srcdir)/configure.ac
