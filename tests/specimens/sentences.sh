#!/usr/bin/env bash
# Where no hypothesis names a fault, the report has to say what the kernel does instead. Each
# expected text follows from the flaw that the specimen was given.
. "$srcdir/tests/support/tap.sh"

# Arguments: the plug-in and the specimen. It leaves the report on one line, in `report`.
diagnose() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    QUANTCHECK_SPECIMEN=$2 run 1 "$QUANTCHECK" verify --quick --fail-fast \
        "$builddir/tests/specimens/.libs/$1.so"
    tr -s ' \n' ' ' <out >report
}

a_wrong_level_is_given_with_its_code() {
    diagnose formats iq4_nl-one-wrong-level
    contains report '11 is read as 39, not 38'
}

a_misread_scale_is_given_with_its_byte() {
    diagnose formats nvfp4-scale-loses-last-bit
    contains report '0x01 is read as 0, not 0.001953125'
}

a_scale_inside_a_block_is_shown_as_a_scale() {
    diagnose formats q4_0-quantize-peak-loses-sign
    contains report 'scales of blocks'
    contains report 'the right one times the same factor, -1'
}

the_places_that_a_maximum_misses_are_listed() {
    diagnose activations max-skips-two-lanes
    contains report 'one of the places 5, 22 of the block'
}

a_running_sum_is_measured() {
    diagnose activations sum-of-12-bits
    contains report 'The running sum keeps 12 bits: it loses'
}

a_failed_read_back_has_examples() {
    diagnose activations codes-truncated
    contains report 'so the fault is in the quantizer. In steps of the right scale,'
}

run_tests a_wrong_level_is_given_with_its_code a_misread_scale_is_given_with_its_byte \
    a_scale_inside_a_block_is_shown_as_a_scale the_places_that_a_maximum_misses_are_listed \
    a_running_sum_is_measured a_failed_read_back_has_examples
