#!/bin/bash
# quantcheck verify on our own backends: its options, its refusals, and checkpoints.
# shellcheck source=tests/support/tap.sh disable=SC2154
. "$srcdir/tests/support/tap.sh"

data=$srcdir/tests/checkpoint/data

# TEXT OPTION...
refused() {
    local text=$1
    shift
    run 2 "$QUANTCHECK" verify "$@"
    contains err "$text"
}

wrong_calls_are_exit_2() {
    refused 'the backends are' --backend tpu
    refused 'the formats are' --format int5
    refused 'no format has' --op transpose
    refused 'sym4 has' --format sym4 --op pack
    refused 'no kernel has' --format sym4 --bits 3
    refused '2^30' --shape 1,1,9999999999
    refused 'either' kernel.so --backend blas
    refused 'second' a.so b.so
    refused 'either' --checkpoint "$data/sym4" --shape 1,8,8
    refused 'either' --case x --shape 1,8,8
    refused 'no group size' --format orbit --op norm --group-size 64
    refused 'whole row' --group-size 0
    refused 'no type to choose' --format gptq --op pack --dtype f16
    refused 'needs a plug-in' --timeout 5
    refused 'either quick or thorough' --quick --thorough
    refused 'shapes of its own' --quick --shape 1,8,8
    refused 'I/N' --part 3
    refused 'the I of --part' --part 5/4
    refused 'or random' --seed sometimes
    refused 'the facts are' --require speed=high
    refused 'cannot write' --junit absent/report.xml
    refused 'absent' --checkpoint absent
    refused 'cannot write' --junit . --backend reference --op codebook
    lacks out skipped
    run 2 "$QUANTCHECK" vectors --op transpose "$srcdir/vectors/sym4"
    contains err "no vector file has the operation 'transpose'"
}

a_bad_case_name_is_exit_2() {
    run 0 "$QUANTCHECK" verify --backend blas --format sym4 --op gemm --shape 1,8,8 --json
    local start
    start=sym4.gemm/$(jq '.backends[0].kernels[0].row' out)
    run 0 "$QUANTCHECK" verify --backend blas --case "$start/dense/2x8x8/b4/g8/f32/seed1"
    refused 'no kernel here' --case nonsense
    refused "cannot read 'q7'" --backend blas --case "$start/dense/2x8x8/q7"
    refused "cannot read '2x8'" --backend blas --case "$start/dense/2x8"
    refused 'no such case' --backend blas --case "$start/dense/2x8x9/b4/g8/f32"
    refused 'give the checkpoint' --backend blas --case "$start/realistic/2x8x8/layer1/b4/g8/f32"
}

options_narrow_the_run() {
    run 0 "$QUANTCHECK" verify --backend blas --format gptq_v2 --op gemm --bits 3 --dtype bf16 \
        --group-size 16 --shape 5,32,64 --threads 1 --json
    json '.backends[0].kernels | length == 1 and .[0].format == "gptq_v2"'
    json '.backends[0].kernels[0].covered |
        .bits == ["3"] and .dtypes == ["bf16"] and .m == ["5"] and .layers == ["32x64/g16"]'
}

a_line_of_the_first_release_replays_the_same_probe_on_the_same_shape() {
    local name=gptq.gemm/0/sparse-x/1x72x8/b4/g8/f32/bias/seed0
    sed 's/bias\[n\]/bias[n % 64]/' "$srcdir/examples/plugin_cpu.c" >faulty.c
    $CC -O2 -shared -fPIC -I"$srcdir/include" faulty.c -o faulty.so
    # That release saved this file, which still opens, and still counts as one that may be replaced.
    cat "$data/released/case.safetensors" >case.safetensors
    run 0 "$QUANTCHECK" inspect case.safetensors --tensors
    contains out "expected/y [1, 72]"
    run 1 "$QUANTCHECK" verify ./faulty.so --case $name --save-case case.safetensors
    ! cmp -s case.safetensors "$data/released/case.safetensors" || fail "no case was saved"
    contains out "case:    $name"
    contains out '8 of 72 elements of y'
    contains out '[0, 64] is'
}

a_random_seed_is_printed_and_replays() {
    local options=(--backend blas --format sym4 --op gemm --quick --part 1/4 --json) seed
    run 0 "$QUANTCHECK" verify "${options[@]}" --seed random
    seed=$(jq .seed out)
    contains err "the seed is $seed"
    mv out first
    run 0 "$QUANTCHECK" verify "${options[@]}" --seed "$seed"
    cmp out first
}

with_no_kernel_named_it_says_that_it_was_short() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    run 0 "$QUANTCHECK" verify --backend reference --format dense
    contains out 'this was the short self-test'
}

a_quick_self_test_has_fewer_cases_of_every_kernel() {
    [ -z "$INSTRUMENT_FLAGS" ] || skip "too slow in an instrumented build"
    run 0 "$QUANTCHECK" verify --backend reference --format sym4 --json
    local whole
    whole=$(jq -c '{passed, kernels: .backends[0].kernels | length}' out)
    run 0 "$QUANTCHECK" verify --backend reference --format sym4 --json --quick
    json ".passed < $whole.passed and
          (.backends[0].kernels | map(select(.passed > 0)) | length) == $whole.kernels"
}

a_requirement_is_exit_1() {
    local options=(--backend blas --format sym4 --op gemm --shape '1,8,128')
    run 0 "$QUANTCHECK" verify "${options[@]}" --require accumulate=f32 --require bits=4
    run 1 "$QUANTCHECK" verify "${options[@]}" --require dtype=f16 --junit report.xml
    contains out 'dtype=f16 is required'
    contains report.xml '<failure'
    run 1 "$QUANTCHECK" bench "${options[@]}" --require batch_invariant=true
    contains out 'batch_invariant=true is required'
}

a_shape_that_the_format_cannot_hold_says_why() {
    run 1 "$QUANTCHECK" verify --backend blas --format gptq --op gemm --shape 1,3,64
    contains out 'N is 3; at this width and group size, gptq needs a multiple of 8'
    contains out 'nothing was tested'
}

a_backend_that_cannot_run_is_a_skip_unless_named() {
    export QUANTCHECK_MODULE_DIR=$PWD
    run 0 "$QUANTCHECK" verify --format sym4 --op gemm --shape 1,8,8
    contains out 'cuda: skipped: quantcheck was built without cuda'
    lacks out ' 0 skipped'
    refused 'without cuda' --backend cuda
}

a_set_up_operation_is_never_a_pass() {
    run 1 "$QUANTCHECK" verify --backend reference --op codebook
    contains out 'golden vectors'
}

# FOLDER FORMAT
real_layers_are_checked_in() {
    run 0 "$QUANTCHECK" verify --backend blas --checkpoint "$data/$1" --json
    json "[.backends[0].kernels[] | select(.format == \"$2\") | .accuracy[]] |
        length > 0 and all(.relative_rms > 0 and .relative_rms < 0.02)"
}

a_plugin_meets_real_layers_too() {
    local plugin=$builddir/tests/verify/.libs/unruly.so
    BEHAVIOUR=complains-always run 1 "$QUANTCHECK" verify "$plugin" --checkpoint "$data/sym4" --json
    json '.passed == 0 and (.findings[0].found_in.case | contains("/layer"))'
    run 1 "$QUANTCHECK" verify "$plugin" --checkpoint "$data/gptq-3bit"
    contains out 'no layer'
}

a_broken_checkpoint_is_exit_1() {
    run 1 "$QUANTCHECK" verify --checkpoint "$data/files/bad-truncated-data.safetensors"
}

run_tests a_quick_self_test_has_fewer_cases_of_every_kernel \
    a_line_of_the_first_release_replays_the_same_probe_on_the_same_shape a_random_seed_is_printed_and_replays \
    with_no_kernel_named_it_says_that_it_was_short a_requirement_is_exit_1 \
    wrong_calls_are_exit_2 a_bad_case_name_is_exit_2 options_narrow_the_run \
    a_shape_that_the_format_cannot_hold_says_why a_backend_that_cannot_run_is_a_skip_unless_named \
    a_set_up_operation_is_never_a_pass 'real_layers_are_checked_in sym4 sym4' \
    'real_layers_are_checked_in gptq-4bit-actorder gptq' \
    'real_layers_are_checked_in gptq-v2-mixed gptq' 'real_layers_are_checked_in dashq-mixed dashq' \
    'real_layers_are_checked_in orbit-w4a4 orbit' a_plugin_meets_real_layers_too \
    a_broken_checkpoint_is_exit_1
