libcore_la_SOURCES += timing/baselines.c timing/baselines.h timing/bench.c timing/choose.c \
	timing/operands.c timing/operands.h timing/patterns.c timing/report.c timing/report.h \
	timing/runner.c timing/runner.h timing/workload.c timing/workload.h
pkginclude_HEADERS += include/quantcheck/bench.h
cli_quantcheck_SOURCES += cli/bench.c

check_PROGRAMS += tests/timing/bench.test
TESTS += tests/timing/bench.test tests/timing/command.sh
EXTRA_DIST += tests/timing/command.sh
