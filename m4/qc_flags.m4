dnl QC_FLAGS: sets WARNING_FLAGS and INSTRUMENT_FLAGS, and leaves CFLAGS to the user.
AC_DEFUN([QC_FLAGS], [
WARNING_FLAGS=
saved_CFLAGS=$CFLAGS
for flag in -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
    -Wno-missing-field-initializers -Wno-format-truncation; do
  CFLAGS="$saved_CFLAGS -Werror $flag"
  AC_COMPILE_IFELSE([AC_LANG_SOURCE([[extern int unused;]])], [WARNING_FLAGS="$WARNING_FLAGS $flag"])
done
CFLAGS=$saved_CFLAGS

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
AS_IF([test "$enable_werror" = yes], [WARNING_FLAGS="$WARNING_FLAGS -Werror"])

INSTRUMENT_FLAGS=
AC_ARG_WITH([sanitizer],
  [AS_HELP_STRING([--with-sanitizer=LIST], [build with -fsanitize=LIST, such as address,undefined])],
  [], [with_sanitizer=no])
AS_IF([test "$with_sanitizer" != no],
  [INSTRUMENT_FLAGS="-fsanitize=$with_sanitizer -fno-sanitize-recover=all -fno-omit-frame-pointer"])
AC_ARG_ENABLE([coverage], [AS_HELP_STRING([--enable-coverage], [build for gcov])])
dnl With OpenMP the compiler would make every counter atomic, which is several times slower.
AS_IF([test "$enable_coverage" = yes],
  [INSTRUMENT_FLAGS="$INSTRUMENT_FLAGS --coverage -fprofile-update=single"])

AC_SUBST([WARNING_FLAGS])
AC_SUBST([INSTRUMENT_FLAGS])
])
