# shellcheck shell=bash
# Sourced after tap.sh by the tests that take a whole backend through `vectors` and `verify`.

# Options for a whole-backend `verify`. Instrumented code is ten times slower, so it gets three shapes.
# shellcheck disable=SC2034
read -ra verify_scope <<<"${INSTRUMENT_FLAGS:+--shape 1,96,64 --shape 3,32,96 --shape 18,32,256}"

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

# The number of cases comes from the files, and every skip must have one of three reasons:
#  - its operation is a set-up step, which runs on the reference;
#  - so do the quantizers and the packers that have no tuned kernel;
#  - it is a sum that overflows or underflows on purpose.
vectors_pass_on_own_code() {
    local cases
    local is_set_up='(.op | IN("shard", "codebook", "int8_surrogate", "rotation_from_seed"))'
    local is_untuned='(.passed == 0 and (.format | IN("sym4", "gptq", "dashq", "orbit") | not) and
        (.op | IN("quantize", "pack", "unpack", "swizzle", "unswizzle", "expand_absmax")))'
    cases=$(jq -s 'map(.cases | length) | add' "$srcdir"/vectors/*/*.json)
    run_backend vectors "$1"
    json ".failed == 0 and .passed + .skipped == $cases"
    json "all(.files[] | select($is_set_up); .passed == 0)"
    json "[.files[] | select($is_set_up or $is_untuned | not) | .skips[].id] | unique ==
          [\"no-false-overflow\", \"overflow\", \"small-scales\", \"subnormal-result\"]"
    json '[.files[].ran[]] | index("scalar") == null'
}
