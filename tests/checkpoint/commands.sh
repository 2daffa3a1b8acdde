#!/usr/bin/env bash
# inspect, quantize and dequantize as a user runs them.
. "$srcdir/tests/support/tap.sh"

data=$srcdir/tests/checkpoint/data

copy() { cp -R "$data/$1" "$2" && chmod -R u+w "$2"; }

inspect_summarizes_and_lists() {
    run 0 "$QUANTCHECK" inspect "$data/orbit-w4a4" --tensors
    contains out "12 layers  orbit, 4 bits, 4-bit activations"
    contains out "orbit adaln, 4 bits, groups of 64     4.25 bits per weight"
    contains out "BF16  x_embedder.weight [64, 16]"
    contains out "No problems found"
    run 0 "$QUANTCHECK" inspect "$data/gptq-v2-mixed" --json
    json "([.layers[] | {name, bits, in_features, out_features}] | sort) ==
        ($(jq '[.layers[] | del(.sha256)] | sort' "$data/gptq-v2-mixed.expected.json")) and
        .problems == [] and .layers[0].format == \"gptq_v2\" and (.dense_layers | length) == 2"
}

a_stack_of_experts_is_listed_once() {
    run 0 "$QUANTCHECK" inspect "$data/mxfp4-gpt-oss"
    contains out "12 layers  mxfp4, 4 bits, groups of 32"
    contains out "model.layers.1.mlp.experts.down_proj (3 experts)"
    run 0 "$QUANTCHECK" inspect "$data/mxfp4-gpt-oss" --json
    json "[.layers[] | {name, format, bits, experts, in_features, out_features}] ==
        $(jq '[.layers[] | del(.sha256)]' "$data/mxfp4-gpt-oss.expected.json")"
}

options_of_the_floats_reach_the_files() {
    local rows label
    for label in "1:a scale for each row" "-1:one scale" "16:blocks of 16 x 16"; do
        rows=${label%%:*}
        run 0 "$QUANTCHECK" quantize "$data/dense-bf16" "fp8$rows" --format fp8 --block-rows "$rows"
        run 0 "$QUANTCHECK" inspect "fp8$rows"
        contains out "fp8, 8 bits, ${label#*:}"
    done
    run 0 "$QUANTCHECK" quantize "$data/dense-bf16" fp4 --format nf4 --quant-type fp4 --json
    json '.layers[0] | .variant == "fp4" and .group_size == 64'
    run 2 "$QUANTCHECK" quantize "$data/dense-bf16" gguf --format q4_k
    contains err llama.cpp
}

exit_status_says_who_is_at_fault() {
    copy sym4 model
    cp model/model.safetensors model/old.safetensors
    run 0 "$QUANTCHECK" inspect model
    contains out "warning: old.safetensors"
    run 1 "$QUANTCHECK" inspect "$data/files/bad-hole.safetensors" --json
    json '.problems[0] | .severity == "error" and .file != "" and .tensor != "" and .remedy != ""'
    echo '{"quant_method": "hqq"}' >model/quant_config.json
    run 1 "$QUANTCHECK" inspect model
    contains out 'unsupported: quant_config.json: the quant_method "hqq"'
    lacks out corrupt
    run 1 "$QUANTCHECK" dequantize model dense
    run 2 "$QUANTCHECK" inspect absent --json
    json '.class == "io"'
    mkdir empty
    run 2 "$QUANTCHECK" inspect empty
    run 2 "$QUANTCHECK" inspect
    run 2 "$QUANTCHECK" quantize model new
    run 2 "$QUANTCHECK" quantize model new --format sym4 --group-size 0
    run 2 "$QUANTCHECK" dequantize model
}

names_stay_text() {
    run 0 "$QUANTCHECK" inspect "$data/files/ok-name-terminal-escape.safetensors" --tensors
    contains out '\x1b[31mred'
    run 0 "$QUANTCHECK" inspect "$data/files/ok-names-escaped.safetensors" --tensors --json
    json '[.tensor_list[].name] == ["back\\slash", "größe.weight", "quote\".weight",
        "tab\tand\nnewline", "重み.weight", "𝑤.weight"]'
    local long header
    long=$(printf 'é%.0s' {1..200})
    header='{"\u0000\u202ex'$long'":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}'
    printf '\x00\x02\0\0\0\0\0\0%-512s' "$header" >$'odd\xff'
    run 0 "$QUANTCHECK" inspect $'odd\xff' --tensors --json
    contains out '"\u0000\u202ex'"$long"'"'
    contains out 'odd\u00ff'
}

hub_cache_is_read_through_its_links() {
    local model="hub é/models--a--b" snapshot file blob=0
    snapshot=$model/snapshots/c0ffee
    mkdir -p "$model/blobs" "$model/refs" "$snapshot" "$model/snapshots/0ld"
    for file in "$data"/gptq-8bit-sharded/*; do
        cp "$file" "$model/blobs/blob$((++blob))"
        ln -s "../../blobs/blob$blob" "$snapshot/${file##*/}"
    done
    run 2 "$QUANTCHECK" inspect "$model"
    printf c0ffee >"$model/refs/main"
    for file in "$model" "$snapshot/" "$snapshot"/{model.safetensors.index,config}.json; do
        run 0 "$QUANTCHECK" inspect "$file" --json
        json '.problems == [] and (.layers | length) == 14'
    done
    run 0 "$QUANTCHECK" inspect "$snapshot/model-00002-of-00002.safetensors" --json
    json '[.problems[].code] == ["one-shard"]'
    run 2 "$QUANTCHECK" dequantize "$snapshot/model-00002-of-00002.safetensors" dense
    run 2 "$QUANTCHECK" dequantize "$snapshot" "$model/blobs" --force
    contains err "holds the input"
    rm -f "$model"/blobs/*
    run 1 "$QUANTCHECK" inspect "$model"
    contains out "[dangling-link]"
}

a_shard_without_its_index_is_not_taken_for_the_model() {
    cp "$data/dense-bf16/model.safetensors" model-00001-of-00002.safetensors
    run 0 "$QUANTCHECK" inspect model-00001-of-00002.safetensors --json
    json '[.problems[].code] == ["one-shard"]'
    run 2 "$QUANTCHECK" quantize model-00001-of-00002.safetensors new --format sym4
}

other_kinds_of_file_are_not_called_corrupt() {
    printf '\x08\x07\x12\x07pytorch' >model.onnx
    run 1 "$QUANTCHECK" inspect model.onnx --json
    json '.problems[0] | .severity == "unsupported" and (.cause | contains(".onnx"))'
}

pipes_and_folders_are_not_files() {
    mkdir -p model/config.json
    mkfifo model/model.safetensors
    run 1 "$QUANTCHECK" inspect model --json
    json '[.problems[].code] == ["not-a-file", "not-a-file"]'
    run 2 "$QUANTCHECK" inspect model/model.safetensors
}

more_shards_than_open_files_are_read() {
    local shard map=
    for shard in {100..399}; do
        printf '\x40\0\0\0\0\0\0\0%-64sxx' \
            '{"'"$shard"'.bias":{"dtype":"F16","shape":[1],"data_offsets":[0,2]}}' >"$shard"
        map+=",\"$shard.bias\":\"$shard\""
    done
    echo "{\"weight_map\":{${map#,}}}" >model.safetensors.index.json
    ulimit -n 256
    run 0 "$QUANTCHECK" dequantize . dense --dtype f16
    [ "$(tail -c 601 dense/model.safetensors | tr -cd x | wc -c)" = 600 ]
}

sym4_is_reproduced_byte_for_byte() {
    run 0 "$QUANTCHECK" quantize "$data/dense-bf16" a/b/ --format sym4 --skip lm_head
    cmp a/b/model.safetensors "$data/sym4/model.safetensors"
    cmp a/b/config.json "$data/dense-bf16/config.json"
    cmp a/b/generation_config.json "$data/dense-bf16/generation_config.json"
    contains out "model.layers.0.mlp.up_proj [128, 128]"
    contains out "Quantized 7 of 8"
}

options_reach_the_files() {
    run 0 "$QUANTCHECK" quantize "$data/dense-bf16" q --format gptq_v2 --bits 3 --group-size 32 \
        --asymmetric --include lm_head --skip nothing --shard-size 1 --json
    json '(.layers | all(.bits == 3 and .group_size == 32 and .relative_error > 0.1)) and
        (.dense_layers[0].reason | contains("N = 48")) and (.warnings[0] | contains("nothing"))'
    contains q/quantize_config.json '"sym": false'
    run 0 "$QUANTCHECK" dequantize q d --dtype bf16 --conv1d
    rm q/config.json q/quantize_config.json
    run 1 "$QUANTCHECK" dequantize q settled --dtype bf16
    contains err "--checkpoint-format gptq_v2"
    run 0 "$QUANTCHECK" dequantize q settled --dtype bf16 --checkpoint-format gptq_v2
    cmp d/model.safetensors settled/model.safetensors
    run 0 "$QUANTCHECK" inspect q --checkpoint-format gptq_v2 --json
    json '.problems == [] and .layers[0].format == "gptq_v2"'
    run 1 "$QUANTCHECK" verify --backend reference --op dequantize --checkpoint q
    run 0 "$QUANTCHECK" verify --backend reference --op dequantize --checkpoint q \
        --checkpoint-format gptq_v2
    run 0 "$QUANTCHECK" quantize d o --format orbit --activation-bits 3 --skip nothing
    contains err "warning: --skip nothing"
    contains o/quantization_config.json '"activation_bits": 3'
    (cd o && sha256sum --quiet -c SHA256SUMS)
}

nothing_is_overwritten_unasked() {
    copy sym4 model
    mkdir empty notes
    touch notes/mine file
    run 0 "$QUANTCHECK" dequantize model empty
    cp empty/model.safetensors first
    run 2 "$QUANTCHECK" dequantize model empty --dtype f16
    contains err --force
    cmp first empty/model.safetensors
    run 0 "$QUANTCHECK" dequantize model empty --dtype f16 --force
    contains empty/config.json '"float16"'
    ln -s model link
    for target in model link notes file . ""; do
        run 2 "$QUANTCHECK" dequantize model "$target" --force
    done
    diff -r model "$data/sym4"
    [ -f notes/mine ]
    touch empty/thesis.pdf
    run 2 "$QUANTCHECK" dequantize model empty --force
    contains err "holds thesis.pdf"
    [ -f empty/thesis.pdf ]
    mkdir .busy.partial
    run 2 flock .busy.partial "$QUANTCHECK" dequantize model busy
    contains err "another run"
}

a_failed_write_leaves_nothing() {
    (ulimit -f 100 && run 2 "$QUANTCHECK" dequantize "$data/sym4" dense)
    contains err "cannot write dense/model.safetensors"
    [ ! -e dense ] && [ ! -e .dense.partial ]
}

every_problem_is_documented() {
    local code
    cat "$srcdir"/checkpoint/{,formats/,gguf/}*.c | tr -d '\n' |
        grep -oE 'QC_PROBLEM_[A-Z]+, +"[a-z-]+"' | cut -d'"' -f2 >codes
    contains codes missing-shard
    contains codes gguf-version
    while read -r code; do
        contains "$srcdir/docs/checkpoints.md" "\`$code\`"
    done <codes
}

# A source file and its header count as one module.
no_modules_include_each_other() {
    (cd "$srcdir" && grep -ro '^#include "checkpoint/[^"]*' checkpoint --include='*.[ch]') |
        sed -E 's/\.[ch]:#include "/ /; s/\.h$//' >edges
    contains edges "checkpoint/layers checkpoint/format"
    run 0 tsort edges
    run 1 grep -E '^checkpoint/[a-z0-9_]+ checkpoint/formats/' edges
}

run_tests inspect_summarizes_and_lists exit_status_says_who_is_at_fault names_stay_text \
    hub_cache_is_read_through_its_links a_shard_without_its_index_is_not_taken_for_the_model \
    other_kinds_of_file_are_not_called_corrupt pipes_and_folders_are_not_files \
    more_shards_than_open_files_are_read sym4_is_reproduced_byte_for_byte options_reach_the_files \
    nothing_is_overwritten_unasked a_failed_write_leaves_nothing every_problem_is_documented \
    no_modules_include_each_other a_stack_of_experts_is_listed_once \
    options_of_the_floats_reach_the_files
