"""Loads what `quantcheck quantize` and `dequantize` write with each format's own loader, on a CPU.

    pip install torch transformers optimum gptqmodel orbitquant git+https://github.com/JaeminK/dashq
    pip install compressed-tensors bitsandbytes accelerate
    pip install --no-deps autoawq
    python studies/loaders.py

It takes `quantcheck` from PATH, and exits with 1 if a check fails. A loader that is not installed
is a skip.
"""

import argparse
import importlib.util
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import huggingface_hub
import torch
import transformers as hf

MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
PERPLEXITY_TOLERANCE = 0.02
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOAT_FORMATS = ["fp8", "mxfp8", "mxfp4", "nvfp4", "nf4"]
# These readers round the scales to bf16 before they multiply, and the product too.
ROUNDED_TWICE = 2**-7

# A loader's 16-bit arithmetic moves a small model's outputs by about 1%, and one layer that it
# leaves random by over 10%.
OUTPUT_TOLERANCE = 0.04
# 4-bit codes move a normal matrix by 10% to 13%; a wrong transpose moves it by 141%.
WEIGHT_TOLERANCE = 0.2

TEXT = """\
The ferry left the harbour a little after six, while the lamps along the quay were still burning. \
There were only a few passengers on board: a teacher on her way to the island school, two men with \
a crate of engine parts, and an old farmer who had been to the mainland to see his doctor. Nobody \
spoke much. The sea was calm, and the gulls followed the boat as far as the lighthouse before they \
turned back.

The island had once been home to more than four hundred people. They kept sheep on the hills, grew \
barley and potatoes in the narrow fields behind the beach, and fished for herring in the summer. \
When the herring disappeared, the young people began to leave, first for a season and then for \
good. By the end of the century there were fewer than sixty residents, and the council was talking \
about closing the school.

What saved it was the wind. A group of islanders borrowed the money for three turbines, which they \
put up on the ridge above the village. The electricity that they did not use was sold to the \
mainland through a cable on the sea bed, and the profit was paid into a common fund. The fund \
repaired the pier, built eight new houses, and offered them at a low rent to families with \
children. Within ten years the population had doubled.

Not everything went according to plan. One of the turbines was struck by lightning in its second \
winter, and it took five months to bring a crane across. Some of the newcomers found the dark \
evenings too long and went home again. But the shop is now open six days a week, the school has \
nineteen pupils, and there is a waiting list for the next houses. When the ferry came round the \
point that morning, the teacher could see the children already standing on the pier, waving.
"""


def quantcheck(*arguments: str | Path) -> None:
    subprocess.run(["quantcheck", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def load_whole(kind: Any, folder: Path, **options: Any) -> Any:
    """transformers fills a missing weight at random and carries on, so that must be an error."""
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    faults = {name: sorted(keys)[:3] for name, keys in info.items() if keys}
    if faults:
        raise ValueError(f"{folder.name} did not load whole: {faults}")
    return model


def perplexity(folder: Path, **options: Any) -> float:
    tokens = hf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    model = load_whole(hf.AutoModelForCausalLM, folder, **options)
    return math.exp(model(tokens, labels=tokens).loss.item())


def check_perplexity(name: str, work: Path) -> tuple[bool, str]:
    dense = Path(huggingface_hub.snapshot_download(name, allow_patterns=MODEL_FILES))
    quantcheck("quantize", dense, work / "quantized", "--format", "gptq", "--bits", "8")
    quantcheck("dequantize", work / "quantized", work / "back")
    before = perplexity(dense)
    after = {step: perplexity(work / step) for step in ("quantized", "back")}
    passed = all(abs(value / before - 1) <= PERPLEXITY_TOLERANCE for value in after.values())
    changes = [f"{step} {value:.3f} ({value / before - 1:+.2%})" for step, value in after.items()]
    return passed, f"perplexity {before:.3f}, " + ", ".join(changes)


def check_real_model(options: str, work: Path) -> tuple[bool, str]:
    """The loader's weights are compared as it loads, and its logits here."""
    dense = Path(huggingface_hub.snapshot_download(REAL_MODEL, allow_patterns=MODEL_FILES))
    quantcheck("quantize", dense, work / "quantized", *options.split())
    quantcheck("dequantize", work / "quantized", work / "back", "--dtype", "bf16")
    tokens = hf.AutoTokenizer.from_pretrained(dense)(TEXT, return_tensors="pt").input_ids
    back = load_whole(hf.AutoModelForCausalLM, work / "back")
    loaded = LOADERS[options.split()[1]][1](work / "quantized", back)
    theirs, ours = (model(tokens, labels=tokens) for model in (loaded, back))
    outputs = distance(theirs.logits, ours.logits)
    values = [math.exp(result.loss.item()) for result in (theirs, ours)]
    passed = outputs <= OUTPUT_TOLERANCE and abs(values[0] / values[1] - 1) <= PERPLEXITY_TOLERANCE
    text = f"perplexity {values[0]:.3f}, dequantized {values[1]:.3f}; logits {outputs:.1%} apart"
    return passed, text


def load_gptq(folder: Path, back: Any) -> Any:
    return load_whole(type(back), folder)


def load_dashq(folder: Path, back: Any) -> Any:
    import dashq

    with mock.patch("dashq.loader.AutoTokenizer"):  # A random model has no tokenizer.
        return dashq.load_quantized(folder, compile_dequantization=False)[0].eval()


def load_orbit(folder: Path, back: Any) -> Any:
    from orbitquant.artifacts import load_orbitquant_artifact, validate_orbitquant_artifact

    validate_orbitquant_artifact(folder)
    model = type(back)(back.config).eval()
    # Unquantized activations leave only the weights to differ from the dequantized model.
    load_orbitquant_artifact(model, folder, runtime_mode="debug_no_activation_quant")
    return model


def expect_same_weight(name: str, weight: torch.Tensor, back: Any) -> None:
    """A reader rounds W to the type of the scales, and so must agree with us to the last bit."""
    if not torch.equal(weight, back.get_submodule(name).weight.to(weight.dtype)):
        raise ValueError(f"the reader's W of {name} differs from ours")


def load_int(folder: Path, back: Any) -> Any:
    model = load_whole(type(back), folder)
    packed = [name for name, module in model.named_modules() if hasattr(module, "weight_packed")]
    if not packed:
        raise ValueError("the reader found no quantized layer")
    model(torch.ones((1, 1), dtype=torch.long))  # The first call decompresses the weights.
    for name in packed:
        expect_same_weight(name, model.get_submodule(name).weight, back)
    return model


def load_floats(folder: Path, back: Any) -> Any:
    model = load_whole(type(back), folder)
    layers = [name for name, module in model.named_modules() if hasattr(module, "weight_scale")]
    if not layers:
        raise ValueError("the reader found no quantized layer")
    model(torch.ones((1, 1), dtype=torch.long))
    is_exact = "mxfp" in hf.AutoConfig.from_pretrained(folder).quantization_config["format"]
    for name in layers:
        weight = model.get_submodule(name).weight
        ours = back.get_submodule(name).weight.to(weight.dtype)
        if not torch.allclose(weight, ours, rtol=0 if is_exact else ROUNDED_TWICE, atol=0):
            raise ValueError(f"the reader's W of {name} differs from ours")
    return model


def load_nf4(folder: Path, back: Any) -> Any:
    import bitsandbytes as bnb

    model = load_whole(type(back), folder)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, bnb.nn.Linear4bit)}
    if not layers:
        raise ValueError("bitsandbytes found no quantized layer")
    for name, layer in layers.items():
        weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        is_conv1d = isinstance(back.get_submodule(name), hf.Conv1D)
        expect_same_weight(name, weight.T if is_conv1d else weight, back)
    return model


def check_autoawq(folder: Path, back: Any) -> None:
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    # Without a GPU it would repack the layers for Intel's extension, instead of keeping its own.
    with mock.patch("awq.models.base.get_best_device", return_value="cuda:0"):
        loaded = AutoAWQForCausalLM.from_quantized(
            folder, fuse_layers=False, device_map={"": "cpu"}
        )
    layers = {name: m for name, m in loaded.model.named_modules() if isinstance(m, WQLinear_GEMM)}
    if not layers:
        raise ValueError("AutoAWQ found no quantized layer")
    for name, layer in layers.items():
        weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, layer.group_size)
        expect_same_weight(name, weight.T, back)


def load_awq(folder: Path, back: Any) -> Any:
    # AutoAWQ's list of dense layers cannot tell one block from another.
    dense = hf.AutoConfig.from_pretrained(folder).quantization_config["modules_to_not_convert"]
    if back.config.model_type == "llama" and not any("layers." in name for name in dense):
        check_autoawq(folder, back)
    return load_whole(type(back), folder)


LOADERS: dict[str, tuple[str, Callable[[Path, Any], Any]]] = {
    "gptq": ("gptqmodel", load_gptq),
    "gptq_v2": ("gptqmodel", load_gptq),
    "dashq": ("dashq", load_dashq),
    "int": ("compressed_tensors", load_int),
    "awq": ("awq", load_awq),
    "orbit": ("orbitquant", load_orbit),
    "fp8": ("compressed_tensors", load_floats),
    "mxfp8": ("compressed_tensors", load_floats),
    "mxfp4": ("compressed_tensors", load_floats),
    "nvfp4": ("compressed_tensors", load_floats),
    "nf4": ("bitsandbytes", load_nf4),
}
FORMATS_OF_TRANSFORMERS = ["gptq", "int", "awq", *FLOAT_FORMATS]


@dataclass
class Case:
    """A small model with random weights, and how it is quantized."""

    name: str
    kind: Any
    config: Any
    options: str = "--format gptq"
    runs: bool = True  # False if no loader takes it quantized, which leaves the round trip.


def cases() -> Iterator[Case]:
    size = {"vocab_size": 256, "hidden_size": 192, "intermediate_size": 256}
    size |= {"num_hidden_layers": 2, "num_attention_heads": 3}
    grouped = size | {"num_key_value_heads": 3}
    llama = hf.LlamaForCausalLM, hf.LlamaConfig(**grouped)
    tied = hf.LlamaForCausalLM, hf.LlamaConfig(**grouped, tie_word_embeddings=True)
    for name in LOADERS:
        yield Case("llama", *llama, f"--format {name}")
        yield Case("llama, tied", *tied, f"--format {name}")
    yield Case("llama", *llama, "--format gptq_v2 --asymmetric")
    yield Case("llama", *llama, "--format gptq --bits 8 --group-size -1")
    yield Case("llama", *llama, "--format gptq --include lm_head")
    yield Case("llama", *llama, "--format int --asymmetric")
    yield Case("llama", *llama, "--format int --asymmetric --bits 8 --group-size -1")
    yield Case("llama", *llama, "--format int --include lm_head")
    for blocks in ["-1", "64", "256", "1 --group-size 64", "128"]:
        yield Case("llama", *llama, f"--format fp8 --block-rows {blocks}")
    yield Case("llama", *llama, "--format nf4 --quant-type fp4 --group-size 128")
    odd = hf.LlamaConfig(**grouped | {"intermediate_size": 200})
    experts = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    qwen = hf.Qwen2MoeConfig(**grouped, **experts)
    projected = hf.OPTConfig(**size, ffn_dim=256, word_embed_proj_dim=64)
    vision = {**size, "image_size": 28, "patch_size": 14}
    llava = hf.LlavaConfig(text_config=grouped, vision_config=vision, image_token_index=255)
    for name in FORMATS_OF_TRANSFORMERS:
        plain = f"--format {name}"
        yield Case("llama", *llama, f"{plain} --skip *.down_proj")
        yield Case("llama", *llama, f"{plain} --skip *.1.mlp.up_proj")
        yield Case("llama, K = 200", hf.LlamaForCausalLM, odd, plain)
        yield Case("mixtral", hf.MixtralForCausalLM, hf.MixtralConfig(**grouped), plain)
        yield Case("qwen2_moe", hf.Qwen2MoeForCausalLM, qwen, plain)
        yield Case("opt, projected embedding", hf.OPTForCausalLM, projected, plain)
        yield Case("gpt_neox", hf.GPTNeoXForCausalLM, hf.GPTNeoXConfig(**size), plain)
        yield Case("gpt_bigcode", hf.GPTBigCodeForCausalLM, hf.GPTBigCodeConfig(**size), plain)
        yield Case("mpt", hf.MptForCausalLM, hf.MptConfig(**size), plain)
        yield Case("bert", hf.BertForMaskedLM, hf.BertConfig(**size), plain)
        yield Case("mamba", hf.MambaForCausalLM, hf.MambaConfig(**size), plain)
        yield Case("llava", hf.LlavaForConditionalGeneration, llava, plain)
        yield Case("bloom", hf.BloomForCausalLM, hf.BloomConfig(**size), plain)
    yield Case("falcon", hf.FalconForCausalLM, hf.FalconConfig(**size), "--format awq")

    gpt2 = hf.GPT2Config(**size)
    yield Case("gpt2", hf.GPT2LMHeadModel, gpt2)
    yield Case("gpt2", hf.GPT2LMHeadModel, gpt2, "--format dashq")
    yield Case("gpt2", hf.GPT2LMHeadModel, gpt2, "--format nf4")
    yield Case("openai-gpt", hf.OpenAIGPTLMHeadModel, hf.OpenAIGPTConfig(**size))
    yield Case("imagegpt", hf.ImageGPTModel, hf.ImageGPTConfig(**size), runs=False)
    decisions = hf.DecisionTransformerConfig(hidden_size=128, n_layer=1)
    yield Case("decision_transformer", hf.DecisionTransformerModel, decisions, runs=False)
    speech = hf.ClvpConfig(text_config=size, speech_config=size, decoder_config=size)
    yield Case("clvp", hf.ClvpModelForConditionalGeneration, speech, runs=False)
    nested = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**vision), hf.GPT2Config(**size)
    )
    yield Case("vit and gpt2", hf.VisionEncoderDecoderModel, nested, runs=False)


def distance(value: torch.Tensor, expected: torch.Tensor) -> float:
    difference = value.float() - expected.float()
    return float(difference.norm() / expected.float().norm().clamp(min=1e-30))


def check_case(case: Case, work: Path) -> tuple[bool, str]:
    torch.manual_seed(0)
    dense = case.kind(case.config).eval()
    dense.to(torch.bfloat16).save_pretrained(work / "dense")
    quantcheck("quantize", work / "dense", work / "quantized", *case.options.split())
    quantcheck("dequantize", work / "quantized", work / "back")
    back = load_whole(case.kind, work / "back")
    weights = max(distance(p, dense.get_parameter(name)) for name, p in back.named_parameters())
    text = f"round trip moves a weight by {weights:.1%}"
    if not case.runs:
        return 0 < weights <= WEIGHT_TOLERANCE, text
    tokens = torch.randint(1, 255, (1, 32))
    loaded = LOADERS[case.options.split()[1]][1](work / "quantized", back)
    outputs = distance(loaded(tokens).logits, back(tokens).logits)
    passed = 0 < weights <= WEIGHT_TOLERANCE and outputs <= OUTPUT_TOLERANCE
    return passed, f"{text}; the loader's outputs are {outputs:.1%} from it"


def report(
    name: str, package: str, check: Callable[[Any, Path], tuple[bool, str]], on: Any
) -> bool:
    if not importlib.util.find_spec(package):
        print(f"skip  {name}: {package} is not installed", flush=True)
        return True
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        try:
            passed, text = check(on, Path(work))
        except Exception as error:
            passed, text = False, repr(error)
    print(f"{'pass' if passed else 'FAIL'}  {name}: {text}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "only", nargs="?", default="", help="run the checks that match this pattern"
    )
    only = parser.parse_args().only
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    results = [
        report(name, "gptqmodel", check_perplexity, name)
        for name in MODELS
        if re.search(only, name)
    ]
    for options in (f"--format {name}" for name in FLOAT_FORMATS):
        name, package = f"{REAL_MODEL} {options}", LOADERS[options.split()[1]][0]
        if re.search(only, name):
            results.append(report(name, package, check_real_model, options))
    for case in cases():
        name = f"{case.name} {case.options}"
        package = LOADERS[case.options.split()[1]][0] if case.runs else "transformers"
        if re.search(only, name):
            results.append(report(name, package, check_case, case))
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
