#!/usr/bin/env bash
# An installed tree, moved away from its prefix, and the manual's commands run against it.
. "$srcdir/tests/support/tap.sh"
. "$srcdir/tests/install/projects.sh"

if [ -n "$INSTRUMENT_FLAGS" ]; then
    echo "1..0 # SKIP plain programs cannot link an instrumented library"
    exit
fi
unset QUANTCHECK_MODULE_DIR MAKEFLAGS MAKELEVEL
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
make -s -C "$builddir" install DESTDIR="$stage" >&2 || exit
command=$(find "$stage" -path '*/bin/quantcheck')
prefix=${command%/bin/quantcheck}
library=$(find "$stage" -name libquantcheck.so.1)
PKG_CONFIG_PATH=$(dirname "$(find "$stage" -name quantcheck.pc)")
sed -i "s|^\([a-z_]*\)=/|\1=$stage/|" "$PKG_CONFIG_PATH/quantcheck.pc"
# Debian's own pytest comes first: it has numpy beside it.
export PATH=$prefix/bin:/usr/bin:$PATH PKG_CONFIG_PATH PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=$srcdir/python QUANTCHECK_LIBRARY=$library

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

# blocks PAGE WORD: the text of the page's blocks that open with ```sh WORD.
blocks() {
    awk -v fence="\`\`\`sh${2:+ $2}" '$0 == fence { on = 1; next } /^```/ { on = 0 } on' "$srcdir/$1"
}

commands_run_in() {
    case ${2:-} in
    "") ;;
    gpu) quantcheck vectors --backend cuda --op pack >/dev/null || skip "there is no usable GPU" ;;
    *) command -v "$2" >/dev/null || skip "$2 is not installed" ;;
    esac
    cp -r "$srcdir/examples" .
    cp -r "$srcdir/tests/checkpoint/data/dense-bf16" model
    chmod -R u+w .
    blocks "$1" "${2:-}" >commands
    run 0 bash -ex commands
}

documented=()
while IFS=: read -r page fence; do
    documented+=("commands_run_in $page${fence#\`\`\`sh}")
done < <(cd "$srcdir" && grep -E '^```sh( |$)' README.md docs/*.md | grep -v ' setup$' | sort -u)

run_tests "${project_tests[@]}" \
    the_library_exports_only_qc_symbols "each_header_compiles_alone_as cc c c11" \
    "each_header_compiles_alone_as c++ c++ c++11" the_command_finds_its_vectors_from_any_folder \
    the_man_page_has_every_command "${documented[@]}"
