#!/bin/bash
# A plug-in runs in a worker, whatever it does there.
# shellcheck source=tests/support/tap.sh disable=SC2154
. "$srcdir/tests/support/tap.sh"

plugin=$builddir/tests/verify/.libs/unruly.so
shapes=(--shape '3,8,32' --shape '2,8,32')
one_case=sym4.gemm/0/dense/3x8x32/b4/g32/f32

# verify STATUS BEHAVIOUR OPTION...
verify() {
    local status=$1
    export BEHAVIOUR=$2
    shift 2
    run "$status" "$QUANTCHECK" verify "$plugin" "$@"
}

a_sound_plugin_passes_and_says_what_was_covered() {
    verify 0 sound "${shapes[@]}"
    contains out 'sparse-x'
    contains out '8x32/g32'
    contains out 'not tried'
    lacks out $'\033'
    tail -n 1 out | grep -Eq '^[1-9][0-9]* passed, 0 failed, 0 skipped$'
}

its_output_does_not_reach_the_json() {
    verify 0 prints "${shapes[@]}" --json
    json '.ok and .backends[0].isolated'
    contains err 'noise from the kernel'
}

# BEHAVIOUR VERDICT TEXT
the_run_goes_on_after() {
    verify 1 "$1-twice" --shape 3,8,32 --json
    json ".passed >= 15 and .findings[0].verdict == \"$2\" and .findings[0].m == 3"
    json ".findings[0].message | contains(\"$3\")"
}

a_guard_page_names_the_tensor() {
    verify 1 over-reads --shape 3,8,32
    contains out 'crashes'
    contains out 'past the end of x'
}

# BEHAVIOUR TEXT
the_finding_says() {
    verify 1 "$1-twice" --shape 3,8,32
    contains out "$2"
}

# A product may flush; an exact operation may not.
a_plugin_runs_in_the_mode_that_its_loading_sets() {
    verify 0 flushes-on-loading --shape 3,8,32
    verify 0 dequantizes --shape 3,64,256
    verify 1 dequantizes-flushing --shape 3,64,256 --json
    json '.findings[0].verdict == "wrong"'
}

# The 400 calls sleep for 2.4 s together.
the_timeout_is_for_one_call() {
    verify 0 is-slow --case $one_case/repeat-400 --timeout 2
}

# INDENT: `out` has the message of a kernel that complains or backs out.
has_the_story() {
    grep -q ' Traceback:$' out
    grep -qxF "$(printf "%$1s")"'    line 7\x0d\x1b[2J' out
    grep -qxF "$(printf "%$1s")9 passed, 0 failed" out
    lacks out '\x0a'
}

a_message_keeps_its_lines_and_stays_text() {
    verify 1 complains --case $one_case
    has_the_story 11
    local vectors=("$QUANTCHECK" vectors --plugin "$plugin" "$srcdir/vectors/sym4/gemm.json")
    BEHAVIOUR=complains-always run 1 "${vectors[@]}"
    has_the_story 7
    BEHAVIOUR=backs-out-always run 1 "${vectors[@]}"
    has_the_story 7
}

a_declined_shape_is_listed_with_the_kernels_reason() {
    verify 1 backs-out "${shapes[@]}" --json
    json '[.findings[] | .verdict, .m] == ["untested", 3]'
    json '.backends[0].kernels[0] | .not_tried.cases == 0 and
        .declined.m == ["3"] and .declined.reasons == ["Traceback:"]'
}

a_width_without_qc_bit_gets_a_hint() {
    verify 1 forgets-qc-bit --case gptq.gemm/0/dense/1x16x16/b2/g16/f32
    contains out 'write QC_BIT(4)'
}

a_kernel_that_always_hangs_is_given_up() {
    verify 1 hangs-always "${shapes[@]}" --timeout 0.1 --json
    json '.failed == 5 and .skipped > 0 and .findings[0].verdict == "hang"'
    json '.findings[0].replay | contains("--timeout 0.1")'
}

the_replay_line_fails_again_and_passes_once_mended() {
    cp "$plugin" "it's mine.so"
    plugin="./it's mine.so"
    verify 1 is-wrong --shape 3,1,8 --fail-fast --seed 7 --json --save-case case.safetensors
    json '.findings[0].saved == "case.safetensors" and (.findings[0].case | endswith("/seed7"))'
    local replay
    replay=$(jq -r '.findings[0].replay' out)
    # shellcheck disable=SC2317 # the replay line calls it
    quantcheck() { "$QUANTCHECK" "$@"; }
    run 1 eval "$replay"
    contains out '0 passed, 1 failed, 0 skipped'
    BEHAVIOUR=sound run 0 eval "$replay"
    run 0 "$QUANTCHECK" inspect case.safetensors
}

junit_has_each_case_and_the_diagnosis() {
    verify 1 faults-twice --shape 3,8,32 --json --junit report.xml
    [ "$(grep -c '<failure' report.xml)" = "$(jq .failed out)" ]
    [ "$(grep -c '<testcase' report.xml)" = "$(jq '.passed + .failed + .skipped' out)" ]
    contains report.xml '&#60;address&#62; &#38; \x1b[2J'
    contains report.xml 'replay'
}

declining_everything_fails() {
    verify 1 declines-always "${shapes[@]}" --junit report.xml
    contains out 'nothing was tested'
    contains report.xml '<failure'
}

fail_fast_stops_at_the_first_failure() {
    verify 1 complains-always "${shapes[@]}" --fail-fast --json
    json '.failed == 1 and .skipped > 30'
}

a_plugin_that_cannot_load_is_exit_2() {
    verify 2 is-newer
    contains err 'rebuild'
    verify 2 aborts-on-loading
    contains err 'signal 6'
    verify 2 sound --format gptq
    contains err 'there is sym4.gemm'
    run 2 "$QUANTCHECK" verify "$builddir/.libs/libquantcheck.so"
    contains err 'no symbol qc_plugin'
    run 2 "$QUANTCHECK" verify absent.so --json
    json '.error | contains("absent.so")'
    QUANTCHECK_MODULE_DIR=$PWD verify 2 sound
    contains err 'cannot start the worker'
    run 2 "$builddir/.libs/quantcheck/worker" 3</dev/null
    contains err 'only the checker'
}

a_signal_ends_a_run_that_waits_for_a_hang() {
    BEHAVIOUR=hangs "$QUANTCHECK" verify "$plugin" "${shapes[@]}" >out 2>err &
    local checker=$! status=0
    until [ -e hanging ] || ! kill -0 $checker; do sleep 0.02; done
    kill -TERM $checker
    wait $checker || status=$?
    [ $status = 143 ] || fail "exit $status"
}

run_tests a_sound_plugin_passes_and_says_what_was_covered its_output_does_not_reach_the_json \
    'the_run_goes_on_after exits crash status' 'the_run_goes_on_after supports-aborts crash supports' \
    'the_run_goes_on_after faults device-fault illegal' a_guard_page_names_the_tensor \
    'the_finding_says wants-negative-room negative' 'the_finding_says returns-true QC_OK' \
    'the_finding_says misnames NULL' 'the_finding_says segfaults stack' the_timeout_is_for_one_call \
    'the_run_goes_on_after leaves-flushing float-mode-changed subnormals' \
    a_plugin_runs_in_the_mode_that_its_loading_sets \
    a_message_keeps_its_lines_and_stays_text a_declined_shape_is_listed_with_the_kernels_reason \
    a_width_without_qc_bit_gets_a_hint a_kernel_that_always_hangs_is_given_up \
    the_replay_line_fails_again_and_passes_once_mended \
    junit_has_each_case_and_the_diagnosis declining_everything_fails \
    fail_fast_stops_at_the_first_failure a_plugin_that_cannot_load_is_exit_2 \
    a_signal_ends_a_run_that_waits_for_a_hang
