#!/bin/bash
# What a run writes, and where: output files, and standard streams that are closed.
# shellcheck source=tests/support/tap.sh disable=SC2154
. "$srcdir/tests/support/tap.sh"

plugin=$builddir/tests/verify/.libs/unruly.so
export BEHAVIOUR=is-wrong
check=("$QUANTCHECK" verify --case sym4.gemm/0/dense/3x1x8/b4/g8/f32)

# OPTION
other_files_are_refused_before_the_run() {
    cp "$plugin" kernel.so
    cp "$srcdir/tests/checkpoint/data/sym4/model.safetensors" .
    echo '<?xml version="1.0" encoding="UTF-8"?><testsuites name="pytest"/>' >theirs.xml
    ln -s theirs.xml soft
    ln kernel.so hard
    ln -s absent dangling
    sha256sum kernel.so model.safetensors theirs.xml >sums
    for file in kernel.so model.safetensors theirs.xml soft hard dangling . absent/file ''; do
        BEHAVIOUR=prints run 2 "${check[@]}" kernel.so "$1" "$file"
        contains err 'cannot write'
        lacks err noise
    done
    sha256sum --quiet -c sums
    [ ! -e absent ]
}

# OPTION TEXT
an_earlier_or_empty_output_is_replaced_through_a_link() {
    touch file
    ln -s file link
    run 1 "${check[@]}" "$plugin" "$1" link
    contains file "$2"
    ln file backup
    echo 'left over' >>file
    run 1 "${check[@]}" "$plugin" "$1" link
    [ -L link ]
    contains file "$2"
    lacks file 'left over'
    contains backup 'left over'
}

one_kind_does_not_replace_the_other_or_an_input() {
    run 2 "${check[@]}" "$plugin" --junit both --save-case ./both
    [ ! -e both ]
    run 1 "${check[@]}" "$plugin" --junit report --save-case saved
    run 2 "${check[@]}" "$plugin" --junit saved
    run 2 "${check[@]}" "$plugin" --save-case report
    run 2 "$QUANTCHECK" verify "$plugin" --checkpoint saved --save-case saved
    contains err 'an input of this run'
}

# OPTION STATUS. The limit on a file's size stands for a full disk.
a_failed_write_keeps_the_earlier_file() {
    mkdir folder
    run 1 "${check[@]}" "$plugin" "$1" folder/file
    cp folder/file before
    local status=0 text
    text=$(trap '' XFSZ; ulimit -f 0; "${check[@]}" "$plugin" "$1" folder/file 2>&1) || status=$?
    [[ $status = "$2" && $text = *'too large'* ]] || fail "exit $status: $text"
    cmp before folder/file
    [ "$(ls -A folder)" = file ]
}

a_report_goes_to_a_stream_and_a_case_does_not() {
    echo earlier >log
    BEHAVIOUR=sound "${check[@]}" "$plugin" --junit /dev/stdout >>log
    contains log earlier
    run 1 "${check[@]}" "$plugin" --junit /dev/stdout
    contains out '<testsuites'
    contains out '0 passed, 1 failed'
    mkfifo pipe
    run 2 "${check[@]}" "$plugin" --save-case pipe
    timeout 60 cat pipe >received &
    run 1 "${check[@]}" "$plugin" --junit pipe
    wait $!
    contains received '</testsuites>'
    [ -p pipe ]
}

closed_streams_fail_no_kernel_and_spoil_no_file() {
    export BEHAVIOUR=prints
    for closed in '<&-' '>&-' '2>&-' '<&- >&- 2>&-'; do
        rm -f report.xml
        # shellcheck disable=SC2016 # eval expands them
        run 0 eval '"${check[@]}" "$plugin" --junit report.xml' "$closed"
        contains report.xml '<testsuites name="quantcheck verify" tests="1" failures="0"'
        lacks report.xml noise
    done
}

run_tests 'other_files_are_refused_before_the_run --junit' \
    'other_files_are_refused_before_the_run --save-case' \
    'an_earlier_or_empty_output_is_replaced_through_a_link --junit </testsuites>' \
    'an_earlier_or_empty_output_is_replaced_through_a_link --save-case expected/y' \
    one_kind_does_not_replace_the_other_or_an_input \
    'a_failed_write_keeps_the_earlier_file --junit 2' \
    'a_failed_write_keeps_the_earlier_file --save-case 1' \
    a_report_goes_to_a_stream_and_a_case_does_not closed_streams_fail_no_kernel_and_spoil_no_file
