#!/usr/bin/env bash
# The other scripts use one seed. These kernels fail on some probes only by luck, so on other seeds
# a condition can look necessary when it is not.
. "$srcdir/tests/support/tap.sh"

no_option_or_type_is_blamed_falsely() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    run 0 "$builddir/studies/power" -f 4 -s 0 -k int-quantize-zero-last,overflow-before-scaling \
        "$builddir/tests/specimens/.libs/cpu.so"
    contains out '| built-with | 2 | 2 | 2 | 2 | 0 |'
}

run_tests no_option_or_type_is_blamed_falsely
