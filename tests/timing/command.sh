#!/usr/bin/env bash
. "$srcdir/tests/support/tap.sh"

FICKLE_PLUGIN=$builddir/tests/timing/.libs/fickle.so

a_backend_is_verified_and_timed() {
    run 0 "$QUANTCHECK" bench --backend blas --format sym4 --shape 2,64,128 --threads 1 \
        --group-size 32 --seconds 0.01 --json
    json '.passed and .op == "gemm" and .group_size == 32 and .threads == 1'
    json '.results | length == 1 and (.[0] | [.m, .n, .k] == [2, 64, 128])'
    json '.results[0] | .microseconds > 0 and .baseline_microseconds > 0'
}

wrong_calls_say_what_is_wrong() {
    run 2 "$QUANTCHECK" bench --format int5
    contains err gptq_v2
    run 2 "$QUANTCHECK" bench --backend blas --format gptq --op matmul
    contains err dequantize
    run 2 "$QUANTCHECK" bench --backend blas --op matmul
    contains err "no format has the operation 'matmul'"
    run 2 "$QUANTCHECK" bench --backend blas --op shard
    contains err "set-up operation"
    run 2 "$QUANTCHECK" bench --backend blas --format orbit --group-size 64
    contains err 'linear_int8 has no group size'
    run 2 "$QUANTCHECK" bench --backend blas --format orbit --op norm --bits 3
    contains err 'norm has no width'
    run 2 "$QUANTCHECK" bench --backend blas --format gptq --op pack --dtype f16
    contains err 'pack has no tensor of that dtype'
    run 2 "$QUANTCHECK" bench --backend blas --format sym4 --bits 3
    contains err "sym4 has no 3-bit codes"
    run 2 "$QUANTCHECK" bench --backend blas --format sym4 --act-order
    contains err "no act-order"
    run 2 "$QUANTCHECK" bench --backend blas --format sym4 --shape 1,64,100 --json
    json '.class == "shape"'
    run 2 "$QUANTCHECK" bench --backend blas --format gptq --shape 1,33,128
    contains err "choose another shape"
    run 2 "$QUANTCHECK" bench --backend blas --format q4_k --op dequantize --shape 1,32,128
    contains err "needs a multiple of 256"
    run 2 "$QUANTCHECK" bench --shape 1,64,99999999999
    contains err "must each be 1 to"
    run 2 "$QUANTCHECK" bench a.so --backend blas
    contains err "one plug-in or one --backend"
    run 2 "$QUANTCHECK" bench ./missing.so
    contains err missing.so
}

# fickle STATUS HABIT [OPTION]...: times the plug-in, which takes up the habit once it is verified.
fickle() {
    run "$1" env FICKLE="$2" "$QUANTCHECK" bench "$FICKLE_PLUGIN" --threads 1 --seconds 0.01 \
        --json --shape 2,8,128 "${@:3}"
}

what_a_plug_in_prints_stays_out_of_the_json() {
    fickle 0 prints
    json '.passed and (.results[0] | .checked_calls > 0 and .checked_calls <= .timed_calls)'
    contains err chatter
}

a_plug_in_is_loaded_only_in_the_worker() {
    fickle 0 names-its-process
    contains err 'loaded by worker'
    [ "$(grep 'loaded by' err | sort -u | wc -l)" = 1 ]
}

a_plug_in_that_is_lost_while_timed_is_a_finding() {
    fickle 1 exits
    json '(.passed | not) and .results == [] and .verification.failed == 1'
    json '.verification.findings[0] | .verdict == "crash" and (.message | contains("status 0"))'
    fickle 1 crashes
    json '.verification.findings[0] | .verdict == "crash" and .state == "timing"'
    fickle 1 crashes-on-release
    json '.verification.findings[0].verdict == "crash"'
    fickle 1 hangs --timeout 2
    json '.verification.findings[0].verdict == "hang"'
}

a_plug_in_that_stops_working_is_a_finding() {
    fickle 1 idles
    json '.verification.findings[0] | .verdict == "wrong" and (.message | contains("not been written"))'
    fickle 1 cancels
    json '.verification.findings[0].verdict == "error"'
}

only_a_default_shape_may_be_declined() {
    fickle 1 none --shape 16,8,128
    json '.verification.findings[0].verdict == "declined" and .results == []'
    run 0 env FICKLE=none "$QUANTCHECK" bench "$FICKLE_PLUGIN" --seconds 0.01 --json
    json '[.results[].m] == [1] and [.declined[].m] == [16, 512]'
}

help_has_an_example() {
    run 0 "$QUANTCHECK" bench --help
    contains out "quantcheck bench --backend"
}

run_tests a_backend_is_verified_and_timed wrong_calls_say_what_is_wrong \
    what_a_plug_in_prints_stays_out_of_the_json a_plug_in_is_loaded_only_in_the_worker \
    a_plug_in_that_is_lost_while_timed_is_a_finding a_plug_in_that_stops_working_is_a_finding \
    only_a_default_shape_may_be_declined help_has_an_example
