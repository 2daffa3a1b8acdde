#!/usr/bin/env bash
# The runtime's example, on a small model.
. "$srcdir/tests/support/tap.sh"

example=$builddir/examples/runtime_modes
dense=$srcdir/tests/checkpoint/data/dense-bf16

# column MODE NUMBER
column() { awk -v mode="$1" -v number="$2" '$1 == mode { print $number + 0 }' out; }
holds() { awk "BEGIN { exit !($1) }" || fail "not $1:"$'\n'"$(cat out)"; }

modes_differ_in_memory_and_distance() {
    "$QUANTCHECK" quantize "$dense" orbit --format orbit >/dev/null 2>&1
    "$example" orbit "$dense" model.layers.0 "$1" >out 2>err || {
        [ "$1" = cuda ] && ! "$QUANTCHECK" vectors --backend cuda --format sym4 >/dev/null 2>&1 &&
            skip "$(cat err)"
        fail "$(cat err)"
    }
    local packed
    packed=$(column native_packed_matmul 4)
    holds "$(column native+offload 4) == 0 && $packed > 0"
    holds "$(column native+int8_cache 4) > $packed && $(column dequant_bf16 4) > $packed"
    holds "$(column native+int8_cache 5) == $(column native_packed_matmul 5)"
    holds "$(column debug_no_quant 5) < 1"
    holds "$(column debug_no_quant 5) < $(column debug_no_activation_quant 5)"
    holds "$(column debug_no_activation_quant 5) < $(column dequant_bf16 5)"
    holds "$(column native_packed_matmul 5) < 20 && $(column w4a4_engine 5) < 20"
    contains out "ran 7 layers and quantized 1 inputs"
}

a_dense_model_is_refused() {
    run 2 "$example" "$dense" "$dense" model.layers.0 reference
    contains err "--format orbit"
}

help_has_an_example() {
    run 0 "$example" --help
    contains out "example:"
}

run_tests "modes_differ_in_memory_and_distance "{reference,blas,cuda} a_dense_model_is_refused \
    help_has_an_example
