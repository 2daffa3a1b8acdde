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

# The skips are the 56 set-up cases, and three sums that overflow or underflow on purpose.
vectors_pass_on_own_code() {
    run_backend vectors "$1"
    json '.failed == 0 and .skipped == 59 and .passed == 735'
    json '[.files[] | select(.op == "codebook") | .passed] == [0]'
    json '[.files[].ran[]] | index("scalar") == null'
}
