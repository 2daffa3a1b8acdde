#!/usr/bin/env bash
# compare as a user runs it.
. "$srcdir/tests/support/tap.sh"

data=$srcdir/tests/checkpoint/data

a_sound_copy_passes() {
    run 0 "$QUANTCHECK" compare "$data/dense-bf16" "$data/dashq-mixed"
    contains out "bf16, dashq        model.layers.0.mlp.gate_proj"
    contains out "Compared 9 layers, and 7 norms and biases: none stands out."
    run 0 "$QUANTCHECK" compare "$data/gguf/dense-bf16.gguf" "$data/gguf/pure-q4_0.gguf" --json
    json '[.layers[].relative_error] | length == 9 and . == (sort | reverse) and max < 0.1'
    json '.marked == 0 and .only_in_a == [] and .layers[0].name == "output"'
}

a_wrong_label_is_measured_and_named() {
    "$QUANTCHECK" quantize "$data/dense-bf16" model --format gptq_v2 >/dev/null
    sed -i 's/gptq_v2/gptq/' model/*config.json
    run 1 "$QUANTCHECK" compare "$data/dense-bf16" model
    contains out "! model.layers.0.mlp.up_proj: B's zero points are off by one: each is one too high"
    run 1 "$QUANTCHECK" compare "$data/dense-bf16" model --json
    json '.marked == 7 and (.layers[0] | .mistake == "zero-point" and .error_without_mistake < 0.13)'
    run 0 "$QUANTCHECK" compare "$data/dense-bf16" model --checkpoint-format gptq_v2
}

what_only_one_has_is_listed() {
    run 1 "$QUANTCHECK" compare "$data/gptq-4bit-g32" "$data/int-actorder"
    contains out "Only in A:"
    contains out "  model.layers.1.mlp.up_proj"
    run 1 "$QUANTCHECK" compare "$data/int-actorder" "$data/gptq-4bit-g32" --json
    json '.only_in_b | index("model.layers.1.mlp.up_proj")'
    run 2 "$QUANTCHECK" compare "$data/dense-bf16" "$data/gguf/align-8.gguf"
    contains out "Only in B, unless under a name that could not be matched:"
    contains out "nothing could be measured"
}

what_cannot_be_decoded_is_no_pass() {
    local file=$data/gguf/every-type.gguf
    run 2 "$QUANTCHECK" compare "$file" "$file"
    contains out "iq2_xs: B has it as iq2_xs, which quantcheck does not decode"
    run 2 "$QUANTCHECK" compare "$file" "$file" --json
    json '(.not_compared | length) == 11 and .marked == 0'
}

broken_files_are_blamed() {
    run 1 "$QUANTCHECK" compare "$data/gguf/files/"{ok-plain,values-nan-scale}.gguf --json
    json '.layers[0] | .name == "blk.0.attn_k" and .relative_error == null and .mistake == "not-finite"'
    run 1 "$QUANTCHECK" compare "$data/gguf/files/"{ok-plain,bad-hole}.gguf
    contains err "B: bad-hole.gguf"
    run 2 "$QUANTCHECK" compare absent "$data/sym4"
    run 2 "$QUANTCHECK" compare "$data/sym4"
}

run_tests a_sound_copy_passes a_wrong_label_is_measured_and_named what_only_one_has_is_listed \
    what_cannot_be_decoded_is_no_pass broken_files_are_blamed
