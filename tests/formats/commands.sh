#!/usr/bin/env bash
# Every format in the list works in every command.
. "$srcdir/tests/support/tap.sh"

quantized_formats() {
    "$QUANTCHECK" verify --help | sed '1,/^formats:/d' | tr ' ' '\n' | grep -vx -e dense -e ''
}

each_format_quantizes_a_model_that_the_other_commands_read() {
    local format count=0
    for format in $(quantized_formats); do
        local quantize=("$QUANTCHECK" quantize "$srcdir/tests/checkpoint/data/dense-bf16" "$format"
            --format "$format")
        case $format in
        q[0-9]_* | iq[0-9]_* | gguf_*)
            run 2 "${quantize[@]}"
            contains err llama.cpp
            continue
            ;;
        nvfp4) run 0 "${quantize[@]}" ;;
        *) run 0 "${quantize[@]}" --group-size 32 ;;
        esac
        run 0 "$QUANTCHECK" inspect "$format" --json
        contains out "\"$format\""
        run 0 "$QUANTCHECK" dequantize "$format" "$format-dense"
        run 0 "$QUANTCHECK" verify --checkpoint "$format" --backend blas
        contains out "ok   ${format%_v2}."
        count=$((count + 1))
    done
    [ $count -ge 12 ]
}

each_format_has_vectors() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    local format
    for format in $(quantized_formats); do
        run 0 "$QUANTCHECK" vectors --backend reference --format "$format"
        contains out " 0 failed, 0 skipped"
    done
}

# Each run measures the machine's limits, so these few stand for the kinds of defaults.
bench_has_defaults_that_suit_the_format() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    local format
    for format in awq fp8 nf4 q6_k; do
        run 0 "$QUANTCHECK" bench --backend blas --format "$format" --shape 2,64,256 --seconds 0.001 --json
        contains out '"microseconds"'
    done
}

run_tests each_format_quantizes_a_model_that_the_other_commands_read \
    each_format_has_vectors bench_has_defaults_that_suit_the_format
