"""PyTorch's int4 kernels, which compute (q - 8) * scale + offset.

python torch_int4.py [cpu|cuda]
"""

import sys
from typing import Any

import torch

import quantcheck


def prepare(layer: dict[str, Any]) -> dict[str, Any]:
    q, scales = layer["q"], layer["scales"]
    offsets = ((8 - layer["zeros"]) * scales.float()).to(scales.dtype)
    layer["scales_and_offsets"] = torch.stack([scales, offsets], dim=-1)
    if q.is_cuda:
        pairs = (q[:, 0::2] << 4) | q[:, 1::2]
        layer["packed"] = torch._convert_weight_to_int4pack(pairs, 8)
    else:
        layer["packed"] = torch._convert_weight_to_int4pack_for_cpu(q.int(), 1)
    return layer


def kernel(x: torch.Tensor, layer: dict[str, Any]) -> torch.Tensor:
    product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    y = product(x, layer["packed"], layer["group_size"], layer["scales_and_offsets"])
    return y if layer["bias"] is None else y + layer["bias"]


def declaration(device: str) -> dict[str, Any]:
    n_multiple, k_multiple = (8, 128) if device == "cuda" else (16, 32)

    def supports(n: int, k: int, group_size: int) -> bool:
        return n % n_multiple == 0 and k % k_multiple == 0 and k % group_size == 0

    return {
        "format": "gptq_v2",
        "device": device,
        "bits": 4,
        "dtype": "bf16" if device == "cuda" else None,
        "group_sizes": [32, 64, 128, 256],
        "act_order": False,
        "prepare": prepare,
        "supports": supports,
    }


if __name__ == "__main__":
    report = quantcheck.verify(kernel, **declaration([*sys.argv, "cpu"][1]))
    print(report)
    sys.exit(not report.passed)
