#!/usr/bin/env bash
# The commands on GGUF files, as a user runs them.
. "$srcdir/tests/support/tap.sh"

data=$srcdir/tests/checkpoint/data/gguf

inspect_lists_formats_and_tensors() {
    run 0 "$QUANTCHECK" inspect "$data/llama-q4_k_m.gguf" --tensors
    contains out "q6_k, 6 bits, groups of 16            6.56 bits per weight"
    contains out "q8_0  blk.0.ffn_down.weight [256, 96]"
    contains out "No problems found"
    run 0 "$QUANTCHECK" inspect "$data/split-00001-of-00003.gguf" --json
    json '.files == 3 and .tensors == 12 and .problems == [] and .layers[0].name == "blk.0.attn_k"'
    run 2 "$QUANTCHECK" inspect "$data/pure-q4_0.gguf" --checkpoint-format gptq
}

a_type_that_is_not_decoded_is_named() {
    run 0 "$QUANTCHECK" inspect "$data/every-type.gguf"
    contains out "iq2_xxs.weight: quantcheck does not decode the type iq2_xxs"
    run 1 "$QUANTCHECK" dequantize "$data/every-type.gguf" dense
    contains err "iq1_m.weight has the type iq1_m"
    [ ! -e dense ] || fail "something was written"
}

a_folder_stands_for_its_one_model() {
    local snapshot=models--a--b/snapshots/c0ffee
    mkdir -p $snapshot models--a--b/blobs
    ln -s "$data"/split-*.gguf $snapshot
    echo '{"model_type": "llama"}' >$snapshot/config.json
    run 0 "$QUANTCHECK" dequantize models--a--b dense --dtype bf16
    [ "$(ls dense)" = model.safetensors ] || fail "it holds $(ls dense)"
    ln -s "$data/pure-q4_0.gguf" $snapshot/Other.GGUF
    run 1 "$QUANTCHECK" inspect models--a--b
    contains out "2 GGUF models: Other.GGUF, split-00001-of-00003.gguf"
    rm $snapshot/Other.GGUF $snapshot/split-00001*
    run 1 "$QUANTCHECK" inspect models--a--b
    contains out "split-00001-of-00003.gguf: the file is missing"
}

parts_must_have_their_own_names() {
    run 1 "$QUANTCHECK" inspect "$data/split-00002-of-00003.gguf"
    contains out "part 2 of 3, not the first"
    cp "$data/split-00001-of-00003.gguf" renamed.gguf
    run 1 "$QUANTCHECK" inspect renamed.gguf
    contains out "must end in -00001-of-00003.gguf"
    mv renamed.gguf m-00001-of-00003.gguf
    ln -s "$data/split-00003-of-00003.gguf" m-00002-of-00003.gguf
    run 1 "$QUANTCHECK" inspect m-00001-of-00003.gguf
    contains out "it is not part 2"
}

the_contents_decide_unless_the_name_is_safetensors() {
    cp "$data/pure-q4_0.gguf" sha256-0123
    run 0 "$QUANTCHECK" inspect sha256-0123
    mv sha256-0123 model.safetensors
    run 1 "$QUANTCHECK" inspect model.safetensors
    contains out "this is a GGUF file, not safetensors"
    head -c 100 /dev/zero >blank.gguf
    run 1 "$QUANTCHECK" inspect blank.gguf
    contains out "this is not GGUF"
}

names_stay_text() {
    LC_ALL=C sed 's/blk\.0\.attn_q/\x1b[31m"\x00\xff<\&>q/' "$data/files/ok-plain.gguf" >odd.gguf
    run 0 "$QUANTCHECK" inspect odd.gguf --tensors
    contains out '\x1b[31m"\xc0\x80\xff<&>q'
    lacks out $'\x1b'
    run 0 "$QUANTCHECK" inspect odd.gguf --json
    json '.layers[0].name == "\u001b[31m\"\u0000\u00ff<&>q"'
}

quantize_leaves_gguf_to_llama_cpp() {
    run 2 "$QUANTCHECK" quantize "$data/dense-bf16.gguf" new --format sym4
    contains err llama-quantize
}

run_tests inspect_lists_formats_and_tensors a_type_that_is_not_decoded_is_named \
    a_folder_stands_for_its_one_model parts_must_have_their_own_names \
    the_contents_decide_unless_the_name_is_safetensors names_stay_text \
    quantize_leaves_gguf_to_llama_cpp
