"""DeepGEMM's block FP8 products on Hopper: pip install sgl-deep-gemm"""

from typing import Any

import deep_gemm
import torch
from deep_gemm.utils import per_token_cast_to_fp8

import checks

Layer = dict[str, Any]
BLOCK = 128
TALLEST_TILE = 256
ALIGNMENT = deep_gemm.get_mk_alignment_for_contiguous_layout()
# By default it compiles for each N and K.
ANY_SHAPE = {"compiled_dims": ""}


def weights_of(layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    return layer["codes"], layer["scales"]


def dense(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    y = x.new_empty(len(x), len(layer["codes"]), dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((x, layer["x_scales"]), weights_of(layer), y, **ANY_SHAPE)
    return y


def contiguous(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    counts = layer["expert_counts"]
    ends = (-(-counts // ALIGNMENT) * ALIGNMENT).cumsum(0)
    rows = torch.arange(len(x), device=x.device)
    experts = torch.searchsorted(ends, rows, right=True).int()
    y = x.new_empty(len(x), layer["codes"].shape[1])
    quantized = per_token_cast_to_fp8(x, use_ue8m0=False)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
        quantized, weights_of(layer), y, experts, **ANY_SHAPE
    )
    return y


def masked(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    given_rows = x.shape[1]
    # An expert's last tile would otherwise be written over the next expert's first rows.
    x = torch.nn.functional.pad(x, (0, 0, 0, -given_rows % TALLEST_TILE))
    experts, rows, _ = x.shape
    codes, scales = per_token_cast_to_fp8(x.flatten(0, 1), use_ue8m0=False)
    quantized = codes.view_as(x), scales.view(experts, rows, -1)
    y = x.new_empty(experts, rows, layer["codes"].shape[1])
    deep_gemm.fp8_m_grouped_gemm_nt_masked(
        quantized, weights_of(layer), y, layer["expert_counts"], rows, **ANY_SHAPE
    )
    return y[:, :given_rows]


FP8: Layer = {"format": "fp8", "device": "cuda", "dtype": "bf16", "bias": False}
FP8 |= {"block_size": (BLOCK, BLOCK), "activations": "e4m3/128", "sum_span": BLOCK}
FP8["supports"] = lambda n, k: n % 8 == 0 and k % 16 == 0

CHECKS: checks.Checks = {
    "dense": (dense, FP8 | {"op": "gemm_quantized"}),
    "contiguous": (contiguous, FP8 | {"experts": "counts", "expert_alignment": ALIGNMENT}),
    "masked": (masked, FP8 | {"experts": "masked"}),
}

if __name__ == "__main__":
    checks.main(CHECKS, quick=True)
