#!/usr/bin/env bash
# Rules that the sources keep.
. "$srcdir/tests/support/tap.sh"

# forbid_includes FOLDER PATTERN: fails if a file of the folder includes a header that matches.
forbid_includes() {
    run 1 grep -rnE "^#include [\"<]($2)" "$srcdir/$1" --include='*.[ch]' --include='*.cu' --include='*.cuh'
}

each_folder_uses_only_those_above_it() {
    local later=tests/ folder
    for folder in cli timing verify runtime checkpoint dispatch kernels formats reference base include; do
        forbid_includes "$folder" "$later"
        later+="|$folder/"
    done
    forbid_includes cli "base/|reference/|formats/|kernels/|dispatch/|checkpoint/|runtime/|verify/|timing/"
}

the_descriptions_share_no_code_with_the_reference() {
    forbid_includes formats reference/
}

only_the_cuda_module_includes_cuda() {
    for folder in include base reference formats kernels/{host,blas,x86} dispatch checkpoint runtime verify timing cli; do
        forbid_includes "$folder" "cuda|cublas|kernels/cuda/"
    done
}

# The source files, outside tests and examples, in which a pattern occurs in any case.
sources_that_name() {
    local folder
    for folder in "${@:2}"; do
        grep -rliE "$1" "$srcdir/$folder" --include='*.[ch]' --include='*.cu' --include='*.cuh' --include='*.py' || true
    done | sed "s|^$srcdir/||"
}

# A pattern for the name of every groupwise format in the list. Those that are also the names of
# number types count only in quotes.
groupwise_names() {
    grep -oP ' X\(\K\w+' "$srcdir/formats/list.h" | grep -vx -e orbit -e dense |
        sed -E -e 's/^(int|fp8|mxfp.|nvfp4|q8_0)$/"&"/' -e 's/^dashq$/dash-?q/' | paste -sd'|'
}

the_checker_the_timing_code_and_the_fuzzers_name_no_groupwise_format() {
    local names found
    names=$(groupwise_names)
    [ -n "$(sources_that_name "$names" formats)" ] || fail "$names matches nothing"
    found=$(sources_that_name "$names" verify timing fuzz)
    [ -z "$found" ] || fail "a format is named in: $found"
}

a_format_is_named_in_few_files() {
    local product=(include base reference formats kernels dispatch checkpoint runtime verify timing cli python fuzz)
    local awq dashq
    awq=$(sources_that_name awq "${product[@]}" | wc -l)
    dashq=$(sources_that_name 'dash-?q|W_q_packed|"nbits"' "${product[@]}" | wc -l)
    [ "$awq" -le 10 ] || fail "AWQ is named in $awq files"
    [ "$dashq" -le 25 ] || fail "DASH-Q is named in $dashq files"
}

run_tests each_folder_uses_only_those_above_it the_descriptions_share_no_code_with_the_reference \
    only_the_cuda_module_includes_cuda \
    the_checker_the_timing_code_and_the_fuzzers_name_no_groupwise_format \
    a_format_is_named_in_few_files
