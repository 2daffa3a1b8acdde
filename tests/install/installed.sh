#!/usr/bin/env bash
# An installed tree, moved away from its prefix.
. "$srcdir/tests/support/tap.sh"
. "$srcdir/tests/support/install.sh"
. "$srcdir/tests/install/projects.sh"

if [ -n "$INSTRUMENT_FLAGS" ]; then
    echo "1..0 # SKIP plain programs cannot link an instrumented library"
    exit
fi
stage_install

the_library_exports_only_qc_symbols() {
    nm -D --defined-only "$library" | awk '{ print $3 }' >symbols
    contains symbols qc_verify
    run 1 grep -v '^qc_' symbols
}

each_header_compiles_alone_as() {
    command -v "$1" >/dev/null || skip "$1 is not installed"
    for header in "$srcdir"/include/quantcheck/*.h; do
        echo "#include <quantcheck/${header##*/}>" >source
        # shellcheck disable=SC2046
        run 0 "$1" -x "$2" -std="$3" -Wall -Wextra -pedantic -Werror -fsyntax-only $(pkg-config --cflags quantcheck) source
    done
}

the_command_finds_its_vectors_from_any_folder() {
    run 0 quantcheck vectors --format sym4 --json
    json ".passed == 40 and (.files[0].path | startswith(\"$(realpath "$stage")\"))"
}

the_man_page_has_every_command() {
    for name in VERIFY VECTORS INSPECT QUANTIZE DEQUANTIZE BENCH; do
        contains "$(find "$stage" -name quantcheck.1)" ".SH $name"
    done
}

run_tests "${project_tests[@]}" \
    the_library_exports_only_qc_symbols "each_header_compiles_alone_as cc c c11" \
    "each_header_compiles_alone_as c++ c++ c++11" the_command_finds_its_vectors_from_any_folder \
    the_man_page_has_every_command
