"""OrbitQuant's Triton kernels for the whole W4A4 layer: pip install orbitquant==0.9.0"""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from orbitquant.codebooks import LloydMaxCodebook
from orbitquant.kernels import triton_cuda

import quantcheck

FUSED_ROW_LIMIT = 2048  # OrbitQuant's own switch between its two products


def prepare(layer: dict[str, Any]) -> dict[str, Any]:
    k, block = len(layer["perm"]), layer["block"]
    # Its own class draws a rotation from a seed, and cannot be given one.
    layer["rotation"] = SimpleNamespace(
        dim=k,
        block_size=block,
        num_blocks=k // block,
        normalization=block**-0.5,
        permutation=layer["perm"],
        signs=layer["signs"],
    )
    layer["codebook"] = LloydMaxCodebook(k, 4, torch.empty(16), layer["boundaries"])
    layer["packed"] = layer["w_native"].T.contiguous()
    layer["options"] = {
        "activation_scale": layer["a_scale"].item(),
        "weight_scale": layer["w_scale"].item(),
        "out_features": len(layer["packed"]),
        "in_features": k,
        "bias": layer["bias"],
    }
    return layer


def kernel(x: torch.Tensor, layer: dict[str, Any]) -> torch.Tensor:
    codes, norms = triton_cuda.quantize_activations_packed_w4_with_triton(
        x, rotation=layer["rotation"], codebook=layer["codebook"], eps=layer["eps"]
    )
    product = triton_cuda.matmul_packed_w4a4_fused_with_triton
    if len(x) >= FUSED_ROW_LIMIT:
        product = triton_cuda.matmul_packed_w4a4_with_int_mm
    operands = (layer["packed"], norms, layer["row_scale"], layer["a_table"], layer["w_table"])
    return product(codes, *operands, output_dtype=x.dtype, **layer["options"])


def supports(n: int, k: int, block: int) -> bool:
    return n % 16 == 0 and k % 64 == 0 and block > 1


DECLARATION: dict[str, Any] = {
    "format": "orbit",
    "op": "linear_int8",
    "device": "cuda",
    "dtype": "bf16",
    "prepare": prepare,
    "supports": supports,
}

if __name__ == "__main__":
    # It compiles for every layer, so the whole run is for parallel jobs with part=(i, n).
    report = quantcheck.verify(kernel, quick=True, **DECLARATION)
    print(report)
    sys.exit(not report.passed)
