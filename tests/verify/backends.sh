#!/usr/bin/env bash
# The default run on the reference and on CUDA; tests/cpu/levels.sh has blas and each x86 level.
. "$srcdir/tests/support/tap.sh"
. "$srcdir/tests/support/backends.sh"

passes_the_default_run() {
    run_backend verify "$1" "${verify_scope[@]}"
    json '.passed > 1000 and (.backends[0].kernels | all(.passed > 0))'
}

run_tests "passes_the_default_run "{reference,cuda} "vectors_pass_on_own_code cuda"
