#!/usr/bin/env bash
# Declaring that a kernel quantizes x must not hide a fault in its weights.
. "$srcdir/tests/support/tap.sh"

# Arguments: the plug-in, the word, and the kernels' names.
are_caught_under() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    run 0 "$builddir/studies/power" -q -f 1 -s 0 -a "$2" -k "$(IFS=,; echo "${*:3}")" \
        "$builddir/tests/specimens/.libs/$1.so"
    count=$(($# - 2))
    contains out "| built-with | $count | $count | $count | $count | 0 |"
}

faults_in_codes_and_zero_points_are_caught_under_int8() {
    are_caught_under cpu int8/32 one-wrong-code zero-of-0-wraps group-switched-late \
        subnormal-scales-flushed
}

faults_in_tables_and_scales_are_caught_under_other_words() {
    are_caught_under formats e4m3/row fp8-subnormals-flushed nf4-one-wrong-level
    are_caught_under formats q8_k q4_k-scale-high-bits-of-min
    are_caught_under formats uint8/row iq4_nl-one-wrong-level
}

run_tests faults_in_codes_and_zero_points_are_caught_under_int8 \
    faults_in_tables_and_scales_are_caught_under_other_words
