#!/usr/bin/env bash
# Replays each fuzz target's seeds, fixed mutants of them, and every past finding. The finding
# header-ends-one-byte-past-the-file comes from a fault that was planted to test the search: the
# check in checkpoint/signature.c that a header fits its file, loosened by one byte.
. "$srcdir/tests/support/tap.sh"

corpus=$builddir/fuzz/corpus

# Inputs on both sides of validity show that the mutants get past the first checks.
inputs_keep_the_properties() {
    local findings=$srcdir/fuzz/findings/$1 valid refused
    "$corpus" write "$1" inputs 150
    [ -s inputs.dict ] || fail "no dictionary"
    [ ! -d "$findings" ] || cp "$findings"/* inputs
    run 0 "$corpus" replay "$1" inputs/*
    read -r valid _ refused _ <out
    ((valid >= 10 && refused >= 5)) || fail "$(cat out)"
}

every_finding_belongs_to_a_target() {
    local folder
    "$corpus" list >targets
    for folder in "$srcdir"/fuzz/findings/*/; do
        grep -qxF "$(basename "$folder")" targets || fail "$folder is never replayed"
    done
}

a_checkpoint_input_unpacks_to_a_folder() {
    "$corpus" write checkpoint inputs/
    run 0 "$corpus" unpack inputs/seed-0 model
    run 0 "$QUANTCHECK" inspect model --json
    json '.layers | length > 0'
    printf '../outside\n\1\0\0\0x' >escaping
    run 0 "$corpus" unpack escaping safe
    [ ! -e outside ] || fail "a file was written outside the folder"
}

# A sample that inspection came to refuse would silently take its config's target with it.
every_config_has_a_target() {
    local name
    "$corpus" list >targets
    for name in model_config shard_index quantize_config quant_config dashq_config \
        quantization_config orbitquant_manifest hf_quant_config; do
        grep -qxF $name targets || fail "there is no target $name"
    done
}

wrong_calls_are_refused() {
    run 2 "$corpus" write nonesuch inputs
    contains err safetensors
    run 2 "$corpus" replay safetensors absent
    run 2 "$corpus" write safetensors inputs many
    contains err usage
}

mapfile -t targets < <("$corpus" list)
run_tests "${targets[@]/#/inputs_keep_the_properties }" every_finding_belongs_to_a_target \
    every_config_has_a_target a_checkpoint_input_unpacks_to_a_folder wrong_calls_are_refused
