"""Runs a quantized language model on our kernels, beside the same weights made dense.

quantcheck quantize SmolLM2-135M-Instruct smol-nf4 --format nf4
quantcheck dequantize smol-nf4 smol-dense
python swap_layers.py smol-nf4 smol-dense [cpu|cuda]
"""

import copy
import sys
import time

import torch
from transformers import AutoModelForCausalLM

import quantcheck

PROMPT_TOKENS, NEW_TOKENS = 32, 64


class QuantizedLinear(torch.nn.Module):
    def __init__(self, stored: quantcheck.StoredLayer) -> None:
        super().__init__()
        self.product = quantcheck.Prepared(stored.layer, stored.format, op=stored.op)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.product(x)


def swap_layers(model: torch.nn.Module, checkpoint: str) -> int:
    """Returns how many layers it replaced."""
    count = 0
    for stored in quantcheck.layers(checkpoint):
        model.set_submodule(stored.name, QuantizedLinear(stored), strict=True)
        count += 1
    return count


def tokens_a_second(model: torch.nn.Module, prompt: torch.Tensor) -> float:
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    model.generate(prompt, **options)  # the first run prepares and plans
    start = time.perf_counter()
    model.generate(prompt, **options).tolist()
    return NEW_TOKENS / (time.perf_counter() - start)


def distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float((logits.double() - expected).norm() / expected.norm())


@torch.inference_mode()
def main(checkpoint: str, dense_checkpoint: str, device: str = "cpu") -> bool:
    exact = AutoModelForCausalLM.from_pretrained(dense_checkpoint, dtype=torch.float64).to(device)
    dense = copy.deepcopy(exact).to(torch.float32 if device == "cpu" else torch.float16)
    ours = copy.deepcopy(dense)
    print(f"replaced {swap_layers(ours, checkpoint)} layers")

    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(exact.config.vocab_size, (1, PROMPT_TOKENS), generator=generator)
    prompt = prompt.to(device)
    expected = exact(prompt).logits.double()
    errors = {}
    for name, model in (("dense", dense), ("ours", ours)):
        errors[name] = distance(model(prompt).logits, expected)
        speed = tokens_a_second(model, prompt)
        print(f"{name:5}  {speed:6.1f} tokens/s, logits off by {errors[name]:.1e} from float64's")
    # Some formats round W to bf16, which a kernel need not do. So the dense model in bf16, as such
    # models ship, is the measure.
    allowed = distance(dense.bfloat16()(prompt).logits, expected)
    print(f"in bf16, the dense model's are off by {allowed:.1e}")
    return errors["ours"] <= allowed


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
