ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -D_GNU_SOURCE -I$(srcdir)/include -I$(srcdir) \
	$(CJSON_CFLAGS) $(OPENBLAS_CFLAGS) $(MD_CFLAGS) $(PCRE2_CFLAGS)
# Every format rounds each step on its own, so the compiler may not fuse a multiply and an add.
AM_CFLAGS = -std=c11 -ffp-contract=off -fvisibility=hidden $(OPENMP_CFLAGS) \
	$(WARNING_FLAGS) $(INSTRUMENT_FLAGS)

# All of the library's code. Tests link it directly, to reach hidden symbols.
noinst_LTLIBRARIES = libcore.la
libcore_la_SOURCES =
libcore_la_LIBADD = $(CJSON_LIBS) $(OPENBLAS_LIBS) $(MD_LIBS) $(PCRE2_LIBS)

lib_LTLIBRARIES = libquantcheck.la
libquantcheck_la_SOURCES =
libquantcheck_la_LIBADD = libcore.la
libquantcheck_la_LDFLAGS = -version-info 1:0:0 -export-symbols-regex '^qc_'
pkginclude_HEADERS = include/quantcheck/base.h include/quantcheck/device.h \
	include/quantcheck/kernel.h include/quantcheck/ops.h

bin_PROGRAMS = cli/quantcheck
cli_quantcheck_SOURCES =
cli_quantcheck_LDADD = libquantcheck.la $(CJSON_LIBS)
cli_quantcheck_LDFLAGS = -Wl,-rpath,'$$ORIGIN/../lib'

# The library finds its modules, its worker and the vectors in the folder quantcheck/ beside it,
# so an installed tree can be moved. BUILT_MODULES links the same names into the build tree.
moduledir = $(pkglibdir)
module_PROGRAMS =
BUILT_MODULES =
all-local: quantcheck
quantcheck: cli/quantcheck | $(BUILT_MODULES)
	$(AM_V_GEN)ln -sf cli/quantcheck $@

noinst_PROGRAMS =
check_PROGRAMS =
check_LTLIBRARIES =
TESTS =
EXTRA_DIST = CHANGELOG.md LICENSE NOTICE README.md .ci docs scripts .clang-format .clang-tidy
CLEANFILES = quantcheck $(BUILT_MODULES)

include base/Makefile.am
include reference/Makefile.am
include formats/Makefile.am
include kernels/host/Makefile.am
include kernels/blas/Makefile.am
include kernels/x86/Makefile.am
include kernels/cuda/Makefile.am
include kernels/cuda/groupwise/Makefile.am
include dispatch/Makefile.am
include checkpoint/Makefile.am
include runtime/Makefile.am
include runtime/vectors/Makefile.am
include verify/Makefile.am
include verify/operations/Makefile.am
include verify/x_quantizer/Makefile.am
include verify/diagnosis/Makefile.am
include verify/experts/Makefile.am
include verify/vectors/Makefile.am
include timing/Makefile.am
include cli/Makefile.am
include packaging/Makefile.am
include python/Makefile.am
include vectors/Makefile.am
include tests/Makefile.am
include tests/manual/Makefile.am
include tests/specimens/Makefile.am
include tests/runtime/tsan.am
include fuzz/Makefile.am
include coverage/Makefile.am
include examples/Makefile.am
