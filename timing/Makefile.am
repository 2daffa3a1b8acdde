libcore_la_SOURCES += timing/baselines.c timing/baselines.h timing/bench.c timing/choose.c \
	timing/choose.h timing/finding.c timing/finding.h timing/remote.c timing/remote.h \
	timing/report.c timing/report.h timing/runner.c timing/runner.h timing/separator.c timing/separator.h \
	timing/slots.c timing/slots.h \
	timing/timed_case.c timing/timed_case.h timing/timed_kernel.c timing/timed_kernel.h \
	timing/weights.c timing/weights.h timing/workload.c timing/workload.h
pkginclude_HEADERS += include/quantcheck/bench.h
cli_quantcheck_SOURCES += cli/bench.c

check_PROGRAMS += tests/timing/bench.test tests/timing/shortcuts.test
TESTS += tests/timing/bench.test tests/timing/shortcuts.test tests/timing/command.sh
EXTRA_DIST += tests/timing/command.sh
tests_timing_shortcuts_test_SOURCES = tests/timing/shortcuts.c tests/verify/product.h \
	tests/verify/queue_device.c tests/verify/queue_device.h
check_LTLIBRARIES += tests/timing/fickle.la
tests_timing_fickle_la_LDFLAGS = -module -avoid-version -shared -rpath $(abs_builddir)
