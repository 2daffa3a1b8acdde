# shellcheck shell=bash
# Sourced after tap.sh by the tests that take a whole backend through `vectors` and `verify`.

# Options for a whole-backend `verify`. Instrumented code is ten times slower, so it gets three shapes.
# shellcheck disable=SC2034
read -ra verify_scope <<<"${INSTRUMENT_FLAGS:+--shape 1,96,64 --shape 3,32,96 --shape 50,32,128}"

# run_backend COMMAND BACKEND [OPTION...]: leaves the JSON in `out`. Only a missing GPU is a skip:
# a CPU backend that wrongly calls itself unavailable must fail.
run_backend() {
    local status=0
    "$QUANTCHECK" "$1" --backend "${@:2}" --json >out 2>err || status=$?
    if [ "$2" = cuda ] && [ $status = 2 ] && [ "$(jq -r .class out)" = unavailable ]; then
        skip "$(jq -r .error out)"
    fi
    [ $status = 0 ] || fail "exit $status: $(cat err; jq '.findings // [.files[]?.failures[]]' out)"
}

# A case may be skipped only if it is one of three sums that overflow or underflow on purpose, or if
# its whole operation is left to the reference. A backend may leave it the set-up steps, and the
# quantizer and packers of a format for which it has no tuned codec. The totals come from the files.
vectors_pass_on_own_code() {
    local cases set_up='"shard", "codebook", "int8_surrogate", "rotation_from_seed"'
    local tuned_codecs='"sym4", "gptq", "dashq", "orbit"'
    cases=$(jq -s 'map(select(.format != "policy") | .cases | length) | add' "$srcdir"/vectors/*/*.json)
    run_backend vectors "$1"
    json ".failed == 0 and .passed + .skipped == $cases"
    json "all(.files[] | select(.op | IN($set_up)); .passed == 0)"
    json "[.files[] | select(.op | IN($set_up) | not)
           | select((.format | IN($tuned_codecs)) or .passed > 0 or
                    (.op | IN(\"quantize\", \"pack\", \"unpack\") | not))
           | .format + \" \" + .op + \" \" + .skips[].id | select(startswith(\"sym4 gemm\") | not)] == []"
    json '[.files[] | select(.format == "sym4" and .op == "gemm") | .skips[].id] ==
          ["no-false-overflow", "overflow", "subnormal-result"]'
    json '[.files[].ran[]] | index("scalar") == null'
}
