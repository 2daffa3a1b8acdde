#!/usr/bin/env bash
. "$srcdir/tests/support/tap.sh"

vectors=$srcdir/vectors

every_case_passes_on_the_reference() {
    run 0 "$QUANTCHECK" vectors
    local cases
    cases=$(jq -s 'map(.cases | length) | add' "$vectors"/*/*.json)
    [ "$cases" -ge 794 ] || fail "only $cases cases are left"
    [ "$(tail -n 1 out)" = "$cases passed, 0 failed, 0 skipped" ] || fail "$(tail -n 1 out)"
}

# edit FILE FILTER: writes case.json, with the first case that has outputs, changed by the filter.
edit() {
    jq "def flip(\$at): .hex |= .[:\$at] + (if .[\$at:\$at+1] == \"0\" then \"1\" else \"0\" end) + .[\$at+1:];
        .cases |= [first(.[] | select(.out))] | $2" "$vectors/$1" >case.json
}

one_wrong_digit_fails_in_every_file() {
    mkdir wrong
    for file in "$vectors"/{sym4,gptq,dashq,orbit}/*.json; do
        edit "${file#"$vectors/"}" '.cases[0].out |= (.[keys[-1]] |= flip(1))'
        mv case.json "wrong/$(basename "$(dirname "$file")")-$(basename "$file")"
    done
    run 1 "$QUANTCHECK" vectors wrong --json
    json ".passed == 0 and .failed == $(find wrong -type f | wc -l) and .failed >= 32"
}

a_failure_shows_the_place_and_both_values() {
    edit sym4/dequantize.json '.cases[0].out.weight.hex |= .[:16] + "0000c942" + .[24:]'
    run 1 "$QUANTCHECK" vectors case.json
    contains out "case every-code: weight[0, 2] is "
    contains out "expected 100.5 (0x42c90000). 1 of 16 elements are wrong"
}

a_wrong_sum_is_outside_the_bound_of_a_fast_kernel() {
    edit sym4/gemm.json '.cases[0].out.y |= flip(4)'
    run 1 "$QUANTCHECK" vectors case.json --backend blas
    contains out " within "
    edit orbit/gemm_lut.json '.cases[0].out.y.hex |= "007f" + .[4:]'
    run 1 "$QUANTCHECK" vectors case.json --backend blas
    edit orbit/gemm_lut.json '.cases[0].out.y.hex |= "807f" + .[4:]'
    run 1 "$QUANTCHECK" vectors case.json --backend blas
}

malformed_files_fail_and_say_why() {
    while IFS='@' read -r filter message; do
        edit sym4/quantize.json "$filter"
        run 1 "$QUANTCHECK" vectors case.json
        contains out "$message"
        contains out "0 passed, 1 failed"
    done <<'EDITS'
.op = "frobnicate"@unknown operation 'frobnicate'
.format = "int5"@unknown format 'int5'
.format = "policy"@case gaussian-f32
.schema = "quantcheck-vectors/2"@its schema is
del(.op)@needs a "format" and an "op"
.cases = []@at least one case
del(.cases[0].id)@case number 1 has no "id"
del(.cases[0].out)@either "out" or "error"
.cases[0].out = {}@q_weight is i32 [3, 48]; the file has none
.cases[0].out.extra = .cases[0].out.scales@no output extra
.cases[0].out.scales.shape = [9]@the file has f32 [9]
.cases[0].in = []@"in" is not an object
.cases[0].in.weight.hex += "00"@its hex has 9218 digits
.cases[0].in.weight.hex |= "zz" + .[2:]@byte 0 of its hex
.cases[0].in.weight.dtype = "f8"@unknown dtype 'f8'
del(.cases[0].in.weight.hex)@needs a "dtype" and a "hex"
del(.cases[0].in.weight.shape)@no "shape" list
.cases[0].in.weight.shape = [1.5]@whole numbers
.cases[0].in.weight.shape = [4e15, 4e15]@too large
.cases[0].params.group_size = [1]@is not a number, a bool or text
.cases[0].params.group_size = 100@expected a result; got a shape error
.cases[0] |= (del(.out) | .error = "value")@expected a refusal of class value; got a result
.cases[0] |= (del(.out) | .error = "value" | .params.group_size = 100)@got a shape error
.cases[0] |= (del(.out) | .error = "value" | .params.typo = 1)@has no parameter 'typo'
.cases[0] |= (del(.out) | .error = "other")@is not shape, dtype, value or state
.cases[0].id = "\u001b[2J" | .cases[0].out = {}@case \x1b[2J
EDITS
    head -c 500 "$vectors/sym4/gemm.json" >cut.json
    run 1 "$QUANTCHECK" vectors cut.json
    contains out "not valid JSON at line 2"
    sed -E 's/"bits": ?2/&, "bits": 2/' "$vectors/orbit/pack.json" >twice.json
    run 1 "$QUANTCHECK" vectors twice.json
    contains out "has bits twice"
    truncate -s 17M huge.json
    run 1 "$QUANTCHECK" vectors huge.json
    contains out "the limit is"
}

many_failures_are_cut_short_in_text_only() {
    jq '.cases[].out = {} | del(.cases[].error)' "$vectors/orbit/pack.json" >case.json
    run 1 "$QUANTCHECK" vectors case.json
    contains out "--json lists the rest"
    run 1 "$QUANTCHECK" vectors case.json --json
    json '.files[0].failures | length == 28'
}

a_bom_and_crlf_change_nothing() {
    { printf '\xef\xbb\xbf'; sed 's/$/\r/' "$vectors/sym4/gemm.json"; } >"windows é.json"
    run 0 "$QUANTCHECK" vectors "windows é.json"
    contains out "11 passed, 0 failed, 0 skipped"
}

a_file_that_is_reached_twice_counts_once() {
    mkdir links
    ln -s "$vectors/sym4" links/sym4
    ln -s . links/loop
    touch links/notes.txt
    run 0 "$QUANTCHECK" vectors links "$vectors/sym4/gemm.json" "$vectors/sym4"
    contains out "40 passed, 0 failed, 0 skipped"
}

filters_choose_files() {
    run 0 "$QUANTCHECK" vectors --format gptq_v2 --op pack
    contains out "31 passed, 0 failed, 0 skipped"
    run 0 "$QUANTCHECK" vectors --format policy
    contains out "178 passed, 0 failed, 0 skipped"
}

a_run_with_only_skips_fails() {
    run 1 "$QUANTCHECK" vectors --backend blas --op codebook
    contains out "skipped 13: a set-up step"
    contains out "No case ran"
}

a_wrong_call_is_exit_2() {
    mkdir empty
    while IFS='@' read -r line message; do
        read -ra arguments <<<"$line"
        run 2 "$QUANTCHECK" vectors "${arguments[@]}" --json
        contains err "$message"
        json '.error and .class'
    done <<'CALLS'
missing.json@cannot read missing.json
empty@there is no .json file
/dev/null@not a regular file
--backend gpu@the backends are reference, blas, x86, cuda
--format int5@the formats are sym4
--format sym4 --op pack@unknown operation 'pack'
--backend blas --plugin a.so@not both
--plugin missing.so@missing.so
--timeout 0@positive number
--timeout 5@needs --plugin
--tolerance 1@unknown option --tolerance
-x@unknown option -x
CALLS
    QUANTCHECK_MODULE_DIR=$PWD run 2 "$QUANTCHECK" vectors
    contains err "the installed vectors are not at"
}

specimen() {
    QUANTCHECK_SPECIMEN=$2 run "$1" "$QUANTCHECK" vectors --plugin "$builddir/tests/specimens/.libs/cpu.so" --json
}

a_plug_in_passes_only_what_it_ran() {
    specimen 0 sym4-quantize
    json '[.files[] | select(.passed > 0) | .op] == ["quantize"]'
    json '[.files[] | select(.format == "sym4") | .skips[] | select(.id == "nan" or .id == "ragged-group")] | length == 2'
    specimen 0 w4a4-fused-epilogue
    specimen 0 declared-f16-accumulator
}

a_faulty_plug_in_fails() {
    specimen 1 sym4-ties-away
    specimen 1 high-nibble-first
    specimen 1 misaligned-x-traps
    json '[.files[].failures[].reason] | any(test("SIGILL|llegal|trap"))'
}

run_tests every_case_passes_on_the_reference \
    one_wrong_digit_fails_in_every_file a_failure_shows_the_place_and_both_values \
    a_wrong_sum_is_outside_the_bound_of_a_fast_kernel malformed_files_fail_and_say_why \
    many_failures_are_cut_short_in_text_only a_bom_and_crlf_change_nothing \
    a_file_that_is_reached_twice_counts_once filters_choose_files a_run_with_only_skips_fails \
    a_wrong_call_is_exit_2 a_plug_in_passes_only_what_it_ran a_faulty_plug_in_fails
