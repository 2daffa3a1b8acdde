pkginclude_HEADERS += include/quantcheck/vectors.h
libcore_la_SOURCES += verify/vectors/compare.c verify/vectors/compare.h verify/vectors/file_list.c \
	verify/vectors/file_list.h verify/vectors/report.c verify/vectors/report.h \
	verify/vectors/run_case.c verify/vectors/run_case.h verify/vectors/sum_bound.c \
	verify/vectors/sum_bound.h verify/vectors/vector_file.c verify/vectors/vector_file.h \
	verify/vectors/vectors.c
cli_quantcheck_SOURCES += cli/vectors.c

TESTS += tests/vectors/vectors.sh
EXTRA_DIST += tests/vectors/vectors.sh
