#!/usr/bin/env bash
# Rules that the sources and the manual keep.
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

every_link_in_the_manual_leads_somewhere() {
    local page link count=0
    for page in "$srcdir"/README.md "$srcdir"/docs/*.md "$srcdir"/docs/*/*.md; do
        while read -r link; do
            [ -e "$(dirname "$page")/$link" ] || fail "$page links to $link"
            count=$((count + 1))
        done < <(grep -oP '\]\(\K(?!https?:)[^)#]+' "$page")
    done
    [ $count -gt 50 ]
}

run_tests each_folder_uses_only_those_above_it the_descriptions_share_no_code_with_the_reference \
    only_the_cuda_module_includes_cuda every_link_in_the_manual_leads_somewhere
