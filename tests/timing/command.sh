#!/usr/bin/env bash
. "$srcdir/tests/support/tap.sh"

a_backend_is_verified_and_timed() {
    run 0 "$QUANTCHECK" bench --backend blas --format sym4 --shape 2,64,128 --threads 1 \
        --group-size 32 --seconds 0.01 --json
    json '.passed and .op == "gemm" and .group_size == 32 and .threads == 1'
    json '.results | length == 1 and (.[0] | [.m, .n, .k] == [2, 64, 128])'
    json '.results[0] | .microseconds > 0 and .baseline_microseconds > 0'
}

wrong_calls_say_what_is_wrong() {
    run 2 "$QUANTCHECK" bench --format awq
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
    run 2 "$QUANTCHECK" bench --shape 1,64,99999999999
    contains err "must each be 1 to"
    run 2 "$QUANTCHECK" bench a.so --backend blas
    contains err "one plug-in or one --backend"
    run 2 "$QUANTCHECK" bench ./missing.so
    contains err missing.so
}

help_has_an_example() {
    run 0 "$QUANTCHECK" bench --help
    contains out "quantcheck bench --backend"
}

run_tests a_backend_is_verified_and_timed wrong_calls_say_what_is_wrong help_has_an_example
