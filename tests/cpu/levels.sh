#!/usr/bin/env bash
# The vectors and the checker on blas and on every x86 level, and the choice of the level.
. "$srcdir/tests/support/tap.sh"
. "$srcdir/tests/support/backends.sh"

unset QUANTCHECK_X86_LEVEL

# From the kernel's list of features, so that a fault in our own detection cannot hide as a skip.
has_level() {
    local flag flags="avx2 fma f16c"
    [ "$1" = avx2 ] || flags+=" avx512f avx512bw"
    [ "$1" != avx512vnni ] || flags+=" avx512_vnni"
    for flag in $flags; do grep -qw "$flag" /proc/cpuinfo || return 1; done
}

# Sets `backend`, and `path` to the code that an exact operation should report.
choose() {
    backend=blas path=portable
    [ "$1" != blas ] || return 0
    has_level "$1" || skip "this processor lacks $1"
    backend=x86 path=$1
    export QUANTCHECK_X86_LEVEL=$1
}

vectors_pass_on() {
    choose "$1"
    vectors_pass_on_own_code "$backend"
    json "any(.files[]; .format == \"sym4\" and .op == \"quantize\" and .ran == [\"$path\"])"
}

# The programs beside this script take each level through the sanitizers.
verify_passes_on() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    choose "$1"
    run 0 "$QUANTCHECK" verify --backend "$backend"
    grep -q "sym4.quantize .* ran $path\$" out || fail "$path did not run: $(cat out)"
}

# Every pair of classes of sizes, which the self-test leaves out.
the_whole_run_passes_on() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    choose "$1"
    run 0 "$QUANTCHECK" verify --backend "$backend" --format gptq --op gemm --bits 4
}

a_cap_above_the_processor_gives_its_best_level() {
    local best level cap
    for level in avx2 avx512 avx512vnni; do
        if has_level $level; then best=$level; fi
    done
    [ -n "$best" ] || skip "this processor lacks avx2"
    for cap in "" avx512vnni; do
        run 0 env QUANTCHECK_X86_LEVEL=$cap "$QUANTCHECK" vectors --backend x86 --json \
            "$srcdir/vectors/sym4/quantize.json"
        json ".files[0].ran == [\"$best\"]"
    done
}

an_unknown_cap_is_an_error() {
    [ "$(uname -m)" = x86_64 ] || skip "the x86 backend is not built"
    run 2 env QUANTCHECK_X86_LEVEL=sse2 "$QUANTCHECK" vectors --backend x86
    contains err "QUANTCHECK_X86_LEVEL is 'sse2'"
    contains err "avx2 avx512 avx512vnni"
}

run_tests {vectors_pass_on,verify_passes_on}\ {blas,avx2,avx512,avx512vnni} \
    "the_whole_run_passes_on avx2" a_cap_above_the_processor_gives_its_best_level an_unknown_cap_is_an_error
