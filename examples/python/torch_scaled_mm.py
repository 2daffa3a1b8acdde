"""PyTorch's FP8, INT8 and grouped products on a GPU."""

import functools
from typing import Any

import torch

import checks

Layer = dict[str, Any]
BLOCK = 128
E4M3_LARGEST = 448
# _int_mm refuses 16 rows or fewer.
LEAST_INT_ROWS = 32


def scaled_mm(x: torch.Tensor, layer: Layer, fast: bool = False) -> torch.Tensor:
    x_scales, scales = layer["x_scales"], layer["scales"]
    if layer["activations"] == "e4m3/tensor":
        x_scales, scales = x_scales.reshape(()), scales.reshape(())
    elif layer["activations"] == "e4m3/row":
        scales = scales.reshape(1, -1)
    else:
        x_scales, scales = x_scales.T.contiguous().T, scales.T
    return torch._scaled_mm(
        x, layer["codes"].T, x_scales, scales, layer["bias"], None, layer["out_dtype"], fast
    )


def int_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    padded = torch.nn.functional.pad(x, (0, 0, 0, max(LEAST_INT_ROWS - len(x), 0)))
    sums = torch._int_mm(padded, layer["q"].T)[: len(x)]
    return (sums * layer["x_scales"] * layer["scales"].T).to(layer["out_dtype"])


def scaled_grouped_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    x_scales = x.float().abs().amax(1).clamp(min=1e-4) / E4M3_LARGEST
    codes = (x / x_scales[:, None]).clamp(-E4M3_LARGEST, E4M3_LARGEST).to(torch.float8_e4m3fn)
    ends = layer["expert_counts"].cumsum(0, dtype=torch.int32)
    weights, scales = layer["codes"].mT, layer["scales"].squeeze(2)
    return torch._scaled_grouped_mm(codes, weights, x_scales, scales, ends, out_dtype=x.dtype)


def dequantize_experts(layer: Layer) -> None:
    scales = layer["scales"].float().repeat_interleave(32, 2)
    layer["weights"] = (layer["levels"].view(-1)[layer["q"].long()] * scales).bfloat16()


def grouped_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    ends = layer["expert_counts"].cumsum(0, dtype=torch.int32)
    return torch._grouped_mm(x, layer["weights"].mT, ends)


def is_aligned(n: int, k: int) -> bool:
    return n % 16 == 0 and k % 16 == 0


GPU: Layer = {"device": "cuda", "supports": is_aligned}
FP8 = GPU | {"format": "fp8", "op": "gemm_quantized", "dtype": "bf16"}
TENSOR = FP8 | {"activations": "e4m3/tensor", "block_size": (-1, -1)}
ROW = FP8 | {"activations": "e4m3/row", "block_size": (1, -1)}
BLOCKS = FP8 | {"activations": "e4m3/128", "block_size": (BLOCK, BLOCK), "bias": False}
BLOCKS["supports"] = lambda m, n, k: m % 4 == 0 and n % BLOCK == 0 and k % (4 * BLOCK) == 0
INT8 = GPU | {"format": "int", "op": "gemm_quantized", "activations": "int8/row", "bits": 8}
INT8 |= {"group_sizes": [-1], "symmetric": True, "act_order": False, "scale_dtype": "f32"}
EXPERTS = GPU | {"op": "gemm_experts", "experts": "counts", "dtype": "bf16", "bias": False}
PROMOTED = {"sum_span": BLOCK}

CHECKS: checks.Checks = {
    "tensor": (scaled_mm, TENSOR | PROMOTED),
    "row": (scaled_mm, ROW | PROMOTED),
    "blocks": (scaled_mm, BLOCKS | PROMOTED),
    "fast": (functools.partial(scaled_mm, fast=True), TENSOR),
    "int8": (int_mm, INT8 | {"bias": False}),
    "fp8-experts": (scaled_grouped_mm, ROW | EXPERTS | PROMOTED),
    "bf16-experts": (grouped_mm, EXPERTS | {"format": "mxfp4", "prepare": dequantize_experts}),
}

if __name__ == "__main__":
    checks.main(CHECKS)
