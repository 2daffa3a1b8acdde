#!/usr/bin/env bash
. "$srcdir/tests/support/tap.sh"

commands=(verify vectors inspect quantize dequantize compare bench)

every_help_has_an_example() {
    run 0 "$QUANTCHECK" --help
    cp out overview
    for command in "${commands[@]}"; do
        contains overview "  $command "
        run 0 "$QUANTCHECK" "$command" --help
        contains out "example:"
        contains out "  quantcheck $command "
        contains out --json
    done
    run 0 "$QUANTCHECK" help inspect
    contains out "usage: quantcheck inspect"
}

every_command_points_to_its_help_on_a_bad_option() {
    for command in "${commands[@]}"; do
        run 2 "$QUANTCHECK" "$command" --tolerance 1 --json
        contains err "unknown option --tolerance; see 'quantcheck $command --help'"
        json '.error and .class == "value"'
    done
}

version_is_the_packages() {
    run 0 "$QUANTCHECK" --version
    contains out "quantcheck $(sed -n 's/^AC_INIT(\[quantcheck\], \[\(.*\)\])$/\1/p' "$srcdir/configure.ac")"
}

a_missing_or_unknown_command_is_exit_2() {
    run 2 "$QUANTCHECK"
    contains err "usage: quantcheck COMMAND"
    run 2 "$QUANTCHECK" $'che\eck'
    contains err "unknown command 'che\\x1bck'; see 'quantcheck --help'"
    run 2 "$QUANTCHECK" --json inspect
    contains err "give the command first"
}

bad_values_are_named() {
    for shape in 1,2 1,2,3,4 0,8,8 1,8,x 1,8,99999999999999999999; do
        run 2 "$QUANTCHECK" verify --shape "$shape"
        contains err "not '$shape'"
    done
    run 2 "$QUANTCHECK" verify --seed -1
    contains err "--seed takes a whole number"
    run 2 "$QUANTCHECK" verify --seed
    contains err "--seed needs a value"
    run 2 "$QUANTCHECK" inspect --thorough=yes
    contains err "--thorough=yes has a value, but takes none"
}

output_that_cannot_be_written_is_exit_2() {
    local status=0
    "$QUANTCHECK" vectors --format sym4 >/dev/full 2>err || status=$?
    [ $status = 2 ] || fail "exit $status"
    contains err "cannot write the output"
}

run_tests every_help_has_an_example every_command_points_to_its_help_on_a_bad_option \
    version_is_the_packages a_missing_or_unknown_command_is_exit_2 bad_values_are_named \
    output_that_cannot_be_written_is_exit_2
