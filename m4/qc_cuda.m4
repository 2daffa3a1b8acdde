dnl QC_CUDA: finds nvcc and cuBLAS, and sets HAVE_CUDA, CUDA_ARCH_FLAGS, CUDA_LIBDIR and cuda_summary.
AC_DEFUN([QC_CUDA], [
AC_ARG_WITH([cuda], [AS_HELP_STRING([--without-cuda], [leave out the CUDA backend even if nvcc is found])],
  [], [with_cuda=auto])
AC_ARG_WITH([cuda-archs],
  [AS_HELP_STRING([--with-cuda-archs=LIST],
    [GPU architectures to build for, or native for those of this machine @<:@80,90a@:>@])],
  [], [with_cuda_archs=80,90a])
AC_ARG_VAR([NVCC], [the CUDA compiler])
AC_ARG_VAR([NVCCFLAGS], [more flags for the CUDA compiler])

have_cuda=no
cuda_summary="no (--without-cuda)"
AS_IF([test "$with_cuda" != no && test "$with_cuda_archs" = native], [
  with_cuda_archs=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    grep -Ex '(8|9|1.)\..' | tr -d . | sed 's/^90$/90a/' | sort -u | paste -sd, -)
  cuda_summary="no (nvidia-smi lists no GPU of compute capability 8.0 or later)"
])
AS_IF([test "$with_cuda" != no && test -n "$with_cuda_archs"], [
  AC_PATH_PROG([NVCC], [nvcc], [], [$PATH$PATH_SEPARATOR${CUDA_HOME:-/usr/local/cuda}/bin])
  cuda_summary="no (nvcc not found: install NVIDIA's CUDA toolkit, version 12 or later)"
  AS_IF([test -n "$NVCC"], [
    CUDA_ARCH_FLAGS=
    for arch in $(echo "$with_cuda_archs" | sed 's/sm_//g; s/\.//g; s/@<:@,;@:>@/ /g'); do
      dnl PTX lets later GPUs run the code, except that of an architecture such as 90a.
      AS_CASE([$arch],
        [@<:@89@:>@? | 1??], [CUDA_ARCH_FLAGS="$CUDA_ARCH_FLAGS -gencode=arch=compute_$arch,code=compute_$arch"],
        [90a | 1??@<:@af@:>@], [],
        [AC_MSG_ERROR([--with-cuda-archs has "$arch"; expected 80 or later, as in 80,89,90a])])
      CUDA_ARCH_FLAGS="$CUDA_ARCH_FLAGS -gencode=arch=compute_$arch,code=sm_$arch"
    done
    CUDA_LIBDIR=$(dirname "$(readlink -f "$(command -v "$NVCC")")")/../lib64
    AC_MSG_CHECKING([whether nvcc builds for $with_cuda_archs and links cuBLAS])
    cat >conftest.cu <<PROGRAM
@%:@include <cublasLt.h>
static_assert(CUDART_VERSION >= 12000, "CUDA 12 or later is needed");
int main() { return cublasLtCreate(0); }
PROGRAM
    AS_IF([$NVCC $NVCCFLAGS $CUDA_ARCH_FLAGS conftest.cu -o conftest -lcublasLt >&AS_MESSAGE_LOG_FD 2>&1],
      [have_cuda=yes; cuda_summary="yes ($with_cuda_archs)"],
      [cuda_summary="no ($NVCC is not CUDA 12 or later with cuBLAS and code for $with_cuda_archs: see config.log)"])
    rm -f conftest conftest.cu
    AC_MSG_RESULT([$have_cuda])
  ])
])
AS_IF([test "$with_cuda" = yes && test "$have_cuda" = no], [AC_MSG_ERROR([cuda: $cuda_summary])])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])
AC_SUBST([CUDA_ARCH_FLAGS])
AC_SUBST([CUDA_LIBDIR])
])
