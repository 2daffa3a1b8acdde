# A Check program AREA/NAME.test is built from AREA/NAME.c. Both it and a script NAME.sh speak TAP,
# so that each test case is counted, and a skip is never counted as a pass.
TEST_EXTENSIONS = .test .sh
tap_driver = env AM_TAP_AWK='$(AWK)' $(SHELL) $(top_srcdir)/build-aux/tap-driver.sh
TEST_LOG_DRIVER = $(tap_driver)
SH_LOG_DRIVER = $(tap_driver)
SH_LOG_COMPILER = bash
AM_TESTS_ENVIRONMENT = \
	export srcdir='$(abs_srcdir)' builddir='$(abs_builddir)' QUANTCHECK='$(abs_builddir)/quantcheck'; \
	export QUANTCHECK_MODULE_DIR='$(abs_builddir)/.libs/quantcheck' OMP_WAIT_POLICY=passive; \
	export CC='$(CC)' INSTRUMENT_FLAGS='$(INSTRUMENT_FLAGS)';

check_LTLIBRARIES += tests/support/libsupport.la
tests_support_libsupport_la_SOURCES = tests/support/suite.c tests/support/suite.h \
	tests/support/tensors.c tests/support/tensors.h tests/support/float_modes.h
EXTRA_DIST += tests/support/backends.sh tests/support/tap.sh
LDADD = tests/support/libsupport.la libcore.la $(CHECK_LIBS)

$(tests_support_libsupport_la_OBJECTS): | test-dependencies
.PHONY: test-dependencies
test-dependencies:
	@test -z "$(MISSING_FOR_TESTS)" || { echo "make check needs these Debian packages:" \
		"$(MISSING_FOR_TESTS). Run scripts/install-deps, then configure again." >&2; exit 1; }

install_tests = tests/install/installed.sh tests/install/tree.sh tests/install/wheel.sh
TESTS += $(install_tests)
EXTRA_DIST += $(install_tests) tests/install/projects.sh
