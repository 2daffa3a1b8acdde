AC_PREREQ([2.69])
AC_INIT([quantcheck], [0.2.0])
AC_CONFIG_SRCDIR([include/quantcheck/kernel.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([m4])
AC_REQUIRE_AUX_FILE([tap-driver.sh])
AC_CANONICAL_HOST
AM_INIT_AUTOMAKE([1.16 foreign subdir-objects tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_AWK
AC_PROG_LN_S
AM_PROG_AR
LT_INIT([disable-static pic-only])

m4_ifndef([PKG_PROG_PKG_CONFIG],
  [m4_fatal([pkg-config is missing: install the package pkg-config, or run scripts/install-deps])])
PKG_PROG_PKG_CONFIG

missing=
PKG_CHECK_MODULES([CJSON], [libcjson], [], [missing="$missing libcjson-dev"])
PKG_CHECK_MODULES([OPENBLAS], [openblas], [], [missing="$missing libopenblas-dev"])
PKG_CHECK_MODULES([MD], [libmd], [], [missing="$missing libmd-dev"])
PKG_CHECK_MODULES([PCRE2], [libpcre2-8], [], [missing="$missing libpcre2-dev"])
AC_OPENMP
AS_IF([test -z "$OPENMP_CFLAGS"], [missing="$missing libomp-dev"])
AS_IF([test -n "$missing"],
  [AC_MSG_ERROR([these Debian packages are missing:$missing
Install them, or run scripts/install-deps.])])
AC_SEARCH_LIBS([dladdr], [dl])
AC_SEARCH_LIBS([pthread_once], [pthread])
AC_SEARCH_LIBS([fma], [m])

missing_for_tests=
PKG_CHECK_MODULES([CHECK], [check], [], [missing_for_tests="$missing_for_tests check"])
PKG_CHECK_MODULES([MPFR], [mpfr], [], [missing_for_tests="$missing_for_tests libmpfr-dev"])
AC_CHECK_PROG([JQ], [jq], [jq])
AS_IF([test -z "$JQ"], [missing_for_tests="$missing_for_tests jq"])
AC_SUBST([MISSING_FOR_TESTS], [$missing_for_tests])
AS_IF([test -z "$missing_for_tests"], [tests_summary=yes],
  [tests_summary="no (install:$missing_for_tests)"])

AS_IF([test "$host_cpu" = x86_64], [x86_summary=yes], [x86_summary="no (needs x86-64)"])
AM_CONDITIONAL([HAVE_X86], [test "$x86_summary" = yes])
AM_COND_IF([HAVE_X86], [AC_DEFINE([HAVE_X86], [1])])

AM_CONDITIONAL([CROSS_COMPILING], [test "$cross_compiling" = yes])

QC_CUDA
QC_FLAGS

AC_CONFIG_FILES([Makefile packaging/quantcheck.pc])
AC_OUTPUT

cat <<SUMMARY

quantcheck $PACKAGE_VERSION
  prefix        $prefix
  compiler      $CC $CFLAGS $INSTRUMENT_FLAGS
  reference     yes
  blas          yes
  x86           $x86_summary
  cuda          $cuda_summary
  make check    $tests_summary

SUMMARY
