# shellcheck shell=bash
# Sourced by shell tests. Each test is a function that runs under `set -e` in an empty folder:
#
#     bad_flag_is_refused() { run 2 "$QUANTCHECK" verify --bad; contains err --bad; }
#     run_tests bad_flag_is_refused

SKIP_STATUS=77

fail() { echo "$*"; exit 1; }

skip() { echo "$*"; exit $SKIP_STATUS; }

# run STATUS COMMAND...: leaves the command's output in the files `out` and `err`.
run() {
    local expected=$1 actual=0
    shift
    "$@" >out 2>err || actual=$?
    [ "$actual" = "$expected" ] || fail "exit $actual, not $expected: $*"$'\n'"$(tail -n 60 out err)"
}

# contains FILE TEXT, and its opposite.
contains() { grep -qF -- "$2" "$1" || fail "$1 lacks '$2':"$'\n'"$(tail -n 60 "$1")"; }
lacks() { if grep -qF -- "$2" "$1"; then fail "$1 has '$2':"$'\n'"$(tail -n 60 "$1")"; fi; }

# json FILTER: the file `out` is one JSON object for which the jq filter is true.
json() {
    jq -es "length == 1 and (.[0] | $1)" out >/dev/null || fail "not $1:"$'\n'"$(head -c 3000 out)"
}

# Each argument is a function's name, perhaps followed by its arguments.
run_tests() {
    local number=0 name folder log status
    echo "1..$#"
    for name in "$@"; do
        number=$((number + 1))
        folder=$(mktemp -d)
        log=$(set -e; cd "$folder"; $name 2>&1)
        status=$?
        rm -rf "$folder"
        case $status in
        0) echo "ok $number - $name" ;;
        "$SKIP_STATUS") echo "ok $number - $name # SKIP ${log##*$'\n'}" ;;
        *) echo "not ok $number - $name"; echo "# ${log//$'\n'/$'\n'# }" ;;
        esac
    done
}
