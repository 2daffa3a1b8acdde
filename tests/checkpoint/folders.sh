#!/usr/bin/env bash
# What a conversion copies from its input's folder, and what it may replace in its output's.
. "$srcdir/tests/support/tap.sh"

data=$srcdir/tests/checkpoint/data

copy() { cp -R "$data/$1" "$2" && chmod -R u+w "$2"; }

# put PATH...: files that hold their own paths.
put() {
    local path
    for path in "$@"; do
        mkdir -p "$(dirname "$path")"
        echo "$path" >"$path"
    done
}

# A quick conversion into q.
convert() { run "$1" "$QUANTCHECK" quantize "$2" q --format sym4 "${@:3}"; }

# left NAME REASON: the JSON report says so.
left() { json "any(.left_files[]; .name == \"$1\" and (.reason | contains(\"$2\")))"; }

# is_refused_for NAME: --force names it, and changes nothing.
is_refused_for() {
    cp -a q before
    convert 2 in --force
    contains err "$1"
    diff -r --no-dereference before q
    [ ! -e .q.partial ]
    rm -r q before
}

force_refuses_what_it_did_not_write() {
    copy dense-bf16 in
    put in/code/model.py
    local name
    for name in benchmark/results.csv 1_runs/a/train.py tokenizer.json code/mine.py .env \
        extra.safetensors model.safetensors.partial config.json; do
        convert 0 in
        put "q/$name"
        is_refused_for "$name"
    done
    convert 0 in
    mkdir q/plans
    is_refused_for plans/
    convert 0 in
    ln -sf ../in/generation_config.json q
    is_refused_for generation_config.json
    convert 0 in
    rm -r q/code && ln -s ../in/code q/code
    is_refused_for code
}

force_sees_an_edit_that_keeps_size_and_time() {
    copy dense-bf16 in
    convert 0 in
    touch -r q/model.safetensors time
    printf edit | dd of=q/model.safetensors bs=1 seek=70000 conv=notrunc status=none
    touch -r time q/model.safetensors
    is_refused_for model.safetensors
}

force_takes_a_copied_or_thinned_output_and_keeps_it_private() {
    copy dense-bf16 in
    put in/a/b/c.txt in/d.txt
    run 0 "$QUANTCHECK" quantize in first --format orbit --bits 2 --activation-bits 2
    cp -R first q
    rm q/d.txt
    chmod 700 q
    convert 0 in --force
    [ "$(stat -c %a q)" = 700 ]
    mv q replaced
    convert 0 in
    diff -r q replaced
}

an_output_without_a_record_is_never_replaced() {
    copy dense-bf16 in
    copy sym4 q
    is_refused_for model.safetensors
    contains err "delete that folder yourself"
}

# The fingerprint was worked out from the rule in checkpoint/digest.h, by a separate program.
a_stored_record_is_understood() {
    mkdir q
    seq 20000 >"q/a b"
    printf 'quantcheck-files/1\r\n19d8413b81e67a36 108894 a b\r\n' >q/.quantcheck-files
    convert 0 "$data/dense-bf16" --force
    [ ! -e "q/a b" ]
}

a_left_over_staging_folder_loses_no_file() {
    copy dense-bf16 in
    put .q.partial/mine .q.partial/old/model.safetensors .q.partial/new/download.partial
    convert 2 in
    contains err download.partial
    rm .q.partial/new/download.partial
    convert 0 in
    contains err ".q.partial was kept"
    [ -f .q.partial/mine ] && [ -f .q.partial/old/model.safetensors ]
}

all_but_weights_training_state_and_hidden_files_are_copied() {
    copy dense-bf16 in
    local name copied=(README.md normalizer.json modeling.py optimizer.py bpe.codes "größe 1.txt"
        templates/tools/use.jinja scheduler/scheduler_config.json 2_Dense/pytorch_model.bin
        speech_tokenizer/model.safetensors prompts.json)
    local weights=(pytorch_model.bin pytorch_model.bin.index.json flax_model.msgpack m.Q4_0.GGUF
        onnx/model.onnx original/consolidated.00.pth model.fp16.safetensors adapter_config.json
        1_backup.safetensors)
    local training=(optimizer.pt rng_state_0.pth trainer_state.json training_args.bin
        runs/a/events.out.tfevents.1)
    (cd in && put "${copied[@]}" "${weights[@]}" "${training[@]}" .env .git/config templates/.key \
        checkpoint-500/config.json SHA256SUMS model.safetensors.sha256 $'two\nlines' a.partial)
    mkfifo in/pipe
    chmod 600 in/bpe.codes
    convert 0 in --json
    for name in "${copied[@]}"; do
        cmp "in/$name" "q/$name"
        json "any(.copied_files[]; . == \"$name\")"
    done
    # The others are the weights, two configs and the record.
    [ "$(find q -type f | wc -l)" = $((${#copied[@]} + 4)) ]
    [ "$(stat -c %a q/bpe.codes)" = 600 ]
    for name in "${weights[@]}"; do left "$name" "other weights"; done
    for name in "${training[@]}" checkpoint-500/; do left "$name" training; done
    for name in .env .git/ templates/.key; do left "$name" hidden; done
    left SHA256SUMS describes
    left pipe pipe
    left 'two\nlines' name
    convert 0 in --force
    contains out "Not copied (hidden): .env, .git/, templates/.key"
    contains out 'two\x0alines'
    contains out "Copied: 2_Dense/pytorch_model.bin, README.md"
}

links_are_followed_but_not_in_circles_or_to_secrets() {
    local blobs=.cache/models--a--b/blobs snapshot=.cache/models--a--b/snapshots/c0ffee
    put $blobs/2 $snapshot/sub/own.txt base/tokenizer/vocab.txt dataset/rows.csv .ssh/key
    cp "$data/dense-bf16/model.safetensors" $blobs/1
    ln -s ../../blobs/1 $snapshot/model.safetensors
    ln -s ../../../blobs/2 $snapshot/sub/linked.txt
    ln -s sub $snapshot/alias
    ln -s .. $snapshot/sub/up
    ln -s circle $snapshot/circle
    ln -s gone $snapshot/dangling
    ln -s "$PWD"/{base/tokenizer,dataset,.ssh/key} $snapshot
    convert 0 .cache/models--a--b --json
    json '.copied_files == ["alias/linked.txt", "alias/own.txt", "sub/linked.txt", "sub/own.txt",
        "tokenizer/vocab.txt"]'
    cmp $blobs/2 q/sub/linked.txt
    [ -z "$(find q -type l)" ]
    left sub/up/ "holds it"
    left circle nowhere
    left dangling nowhere
    left dataset/ outside
    left key hidden
}

an_output_inside_the_input_is_not_copied() {
    copy dense-bf16 in
    run 0 "$QUANTCHECK" quantize in in/outputs/a --format sym4
    run 0 "$QUANTCHECK" quantize in in/outputs/b --format sym4
    run 0 "$QUANTCHECK" quantize in in/outputs/b --format sym4 --force --json
    json '.copied_files == ["generation_config.json"]'
    left outputs/a/ output
}

a_lone_file_does_not_bring_its_neighbours() {
    put downloads/taxes.pdf
    cp "$data/dense-bf16/model.safetensors" downloads
    convert 0 downloads/model.safetensors --json
    json '.copied_files == []'
    left taxes.pdf "give the folder"
    convert 0 "$data/dense-bf16/model.safetensors" --force --json
    json '.copied_files == ["generation_config.json"]'
}

an_artifact_keeps_the_model_card_and_sheds_its_own_files() {
    copy dense-bf16 in
    local options=(--format orbit --bits 2 --activation-bits 2)
    run 0 "$QUANTCHECK" quantize in bare "${options[@]}"
    run 0 "$QUANTCHECK" dequantize bare bare-dense --json
    json '.copied_files == ["generation_config.json"]'
    put in/README.md in/SHA256SUMS in/prompts.json in/benchmark/results.csv
    run 0 "$QUANTCHECK" quantize in q "${options[@]}" --json
    left prompts.json "its own"
    (cd q && sha256sum --quiet -c SHA256SUMS)
    lacks q/orbitquant_manifest.json README
    run 0 "$QUANTCHECK" inspect q --json
    json '.problems == []'
    run 0 "$QUANTCHECK" dequantize q dense --json
    json '.copied_files == ["README.md", "benchmark/results.csv", "generation_config.json"]'
    cmp in/README.md dense/README.md
}

a_path_settles_two_sets_of_weights() {
    copy gptq-8bit-sharded in
    run 0 "$QUANTCHECK" dequantize in expected
    cp in/model-00001-of-00002.safetensors in/model.safetensors
    run 1 "$QUANTCHECK" dequantize in dense
    contains err "model.safetensors: "
    contains err model.safetensors.index.json
    run 0 "$QUANTCHECK" dequantize in/model.safetensors.index.json dense
    diff -r expected dense
}

a_stale_index_or_weights_name_does_not_travel() {
    copy dense-bf16 in
    mv in/model.safetensors in/best.safetensors
    echo '{"transformers_weights": "best.safetensors"}' >in/config.json
    echo '{"weight_map": {"a": "gone"}}' >in/model.safetensors.index.json
    convert 0 in
    lacks q/config.json best
    [ ! -e q/model.safetensors.index.json ]
}

dense_weights_get_the_name_that_their_loader_takes() {
    local base=diffusion_pytorch_model header
    header='{"a.bias":{"dtype":"F32","shape":[300000],"data_offsets":[0,1200000]},
        "b.bias":{"dtype":"F32","shape":[1],"data_offsets":[1200000,1200004]}}'
    mkdir large
    printf '\x00\x01\0\0\0\0\0\0%-256s%1200004s' "$header" "" >large/$base.safetensors
    run 0 "$QUANTCHECK" dequantize large sharded --shard-size 1
    contains sharded/$base.safetensors.index.json "\"b.bias\": \"$base-00002-of-00002.safetensors\""
    [ -f sharded/$base-00001-of-00002.safetensors ]
    copy sym4 in
    echo '{"_class_name": "WanModel", "_diffusers_version": "0.30", "model_type": "t2v"}' \
        >in/config.json
    run 0 "$QUANTCHECK" dequantize in dense
    [ "$(echo dense/*.safetensors)" = dense/$base.safetensors ]
    convert 0 dense
    [ "$(echo q/*.safetensors)" = q/model.safetensors ]
    echo '{"_diffusers_version": "0.30", "architectures": ["CLIPTextModel"]}' >in/config.json
    run 0 "$QUANTCHECK" dequantize in dense --force
    [ "$(echo dense/*.safetensors)" = dense/model.safetensors ]
}

run_tests force_refuses_what_it_did_not_write force_sees_an_edit_that_keeps_size_and_time \
    force_takes_a_copied_or_thinned_output_and_keeps_it_private \
    an_output_without_a_record_is_never_replaced a_stored_record_is_understood \
    a_left_over_staging_folder_loses_no_file \
    all_but_weights_training_state_and_hidden_files_are_copied \
    links_are_followed_but_not_in_circles_or_to_secrets an_output_inside_the_input_is_not_copied \
    a_lone_file_does_not_bring_its_neighbours \
    an_artifact_keeps_the_model_card_and_sheds_its_own_files a_path_settles_two_sets_of_weights \
    a_stale_index_or_weights_name_does_not_travel dense_weights_get_the_name_that_their_loader_takes
