"""A mixture of SwiGLU experts in FP8, checked bit for bit: its product, and then the whole layer.

python swiglu_experts.py [cpu|cuda]

To check a layer of your own, give check_layer a function with the arguments of swiglu_layer.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

import quantcheck

BLOCK = 128
LARGEST_E4M3 = 448
Layer = dict[str, Any]


def kernel(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    """Each expert's rows follow those of the one before. x is quantized in blocks of 128."""
    n, k = layer["codes"].shape[1:]
    blocks = torch.nn.functional.pad(x.float(), (0, -k % BLOCK)).unflatten(1, (-1, BLOCK))
    x_scales = blocks.abs().amax(2, keepdim=True).clamp(min=2**-100) / LARGEST_E4M3
    x_codes = (blocks / x_scales).to(torch.float8_e4m3fn)
    rows = (x_codes.float() * x_scales).flatten(1)[:, :k].split(layer["expert_counts"].tolist())
    scales = layer["scales"].repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :n, :k]
    weights = layer["codes"].float() * scales
    return torch.cat([own @ w.T for own, w in zip(rows, weights, strict=True)]).to(x.dtype)


DECLARATION: dict[str, Any] = {
    "format": "fp8",
    "op": "gemm_experts",
    "experts": "counts",
    "activations": "e4m3/128",
    "block_n": BLOCK,
    "block_k": BLOCK,
    "dtype": "bf16",
    "bias": False,
}


def swiglu_layer(
    x: torch.Tensor, gate: Layer, up: Layer, down: Layer, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    order = ids.flatten().argsort()
    tokens = order // ids.shape[1]
    routing = {"expert_counts": ids.flatten().bincount(minlength=len(gate["codes"]))}
    rows = x[tokens]
    hidden = torch.nn.functional.silu(kernel(rows, gate | routing)) * kernel(rows, up | routing)
    results = kernel(hidden, down | routing) * weights.flatten()[order, None].to(x.dtype)
    return torch.zeros_like(x).index_add_(0, tokens, results)


def choose(values: list[float], *shape: int) -> torch.Tensor:
    return torch.tensor(values)[torch.randint(len(values), shape)]


def sparse_rows(shape: tuple[int, int, int], count: int, free: torch.Tensor) -> torch.Tensor:
    """Each row has `count` values of 1 or 2 in size, in columns that are `free`."""
    places = (torch.rand(shape) + free).topk(count).indices
    return torch.zeros(shape).scatter_(2, places, choose([-2.0, -1.0, 1.0, 2.0], *places.shape))


def pack(weight: torch.Tensor, is_empty: torch.Tensor) -> Layer:
    """Each block has a scale of its own. Those of an expert that gets no token are NaN."""
    experts, n, k = weight.shape
    scales = choose([0.25, 0.5, 1.0, 2.0], experts, n // BLOCK, k // BLOCK)
    codes = weight / scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
    scales[is_empty] = torch.nan
    return {"codes": codes.to(torch.float8_e4m3fn), "scales": scales}


def check_layer(
    layer: Callable[..., torch.Tensor],
    device: str = "cpu",
    *,
    tokens: int = 70,
    width: int = 256,
    inner: int = 384,
    experts: int = 6,
    seed: int = 0,
) -> int:
    """Returns how many outputs are wrong, on top-2 data with which no correct layer rounds.

    Both quantizers find a maximum of 7 times a power of two in each block. As 448 is 7 * 64, their
    scales are powers of two, and every value is a code. This checks the indexing and the scales,
    but not the curve of the activation.
    """
    torch.manual_seed(seed)
    is_pin, is_inner_pin = (torch.arange(size) % BLOCK == 0 for size in (width, inner))
    x = choose([-1.0, 1.0], tokens, width)
    x[:, is_pin] = 7
    x[:, 1] = 4

    # Channel 1 sets each gate to 0 or 32, and the sigmoid of 32 is 1 in f32.
    gate = torch.zeros(experts, inner, width)
    gate[:, :, 1] = 8 * ((torch.rand(experts, inner) < 0.9) | is_inner_pin)
    # The up projection gives whole numbers to 6, and channel 0 puts a 7 in each block.
    up = sparse_rows((experts, inner, width), 3, ~is_pin & (torch.arange(width) != 1))
    up[:, is_inner_pin] = 0
    up[:, is_inner_pin, 0] = 1
    # An expert's output is at most 48 * 32. Two of them, weighted, fit the 8 bits of bf16.
    down = sparse_rows((experts, width, inner), 4, ~is_inner_pin)

    is_empty = torch.arange(experts) == 1
    ids = (torch.rand(tokens, experts) - is_empty.float()).topk(2).indices
    weights = choose([0.5, 1.0], tokens, 2)
    each = ((x @ gate.mT) * (x @ up.mT)) @ down.mT
    expected = (each[ids, torch.arange(tokens)[:, None]] * weights[..., None]).sum(1)

    packed = [{k: v.to(device) for k, v in pack(w, is_empty).items()} for w in (gate, up, down)]
    y = layer(x.to(device, torch.bfloat16), *packed, ids.int().to(device), weights.to(device))
    return int((y.float().cpu() != expected).sum())


if __name__ == "__main__":
    where = [*sys.argv, "cpu"][1]
    # The counts are read on the host, so a graph cannot capture this kernel.
    report = quantcheck.verify(kernel, device=where, quick=True, **DECLARATION)
    print(report)
    wrong = check_layer(swiglu_layer, where)
    print(f"The whole layer has {wrong} wrong outputs.")
    sys.exit(not report.passed or wrong > 0)
