#!/bin/bash
# The default run on the reference and on CUDA; tests/cpu/levels.sh has blas and each x86 level.
# shellcheck source=tests/support/tap.sh disable=SC2154
. "$srcdir/tests/support/tap.sh"

passes_the_default_run() {
    local status=0
    "$QUANTCHECK" verify --backend "$1" "${verify_scope[@]}" --json >out 2>err || status=$?
    if [ $status = 2 ] && [ "$(jq -r .class out)" = unavailable ]; then
        skip "$(jq -r .error out)"
    fi
    [ $status = 0 ] || fail "exit $status: $(cat err; jq '.findings' out)"
    json '.passed > 1000 and (.backends[0].kernels | all(.passed > 0))'
}

run_tests 'passes_the_default_run reference' 'passes_the_default_run cuda'
