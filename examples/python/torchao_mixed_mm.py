"""torchao's Triton kernel for signed 4-bit codes: pip install torchao"""

import sys
from typing import Any

import torch
from torchao.prototype.hqq import kernels, pack_2xint4, triton_mixed_mm

import quantcheck


def groups_adjacent(table: torch.Tensor) -> torch.Tensor:
    """The kernel misreads any other strides (studies/faults/torchao_contiguous_scales.py)."""
    return table.T.flatten().view(table.shape[1], -1).T


def prepare(layer: dict[str, Any]) -> dict[str, Any]:
    layer["packed"] = pack_2xint4(layer["q"].T.to(torch.int8) - 8).contiguous()
    layer["scales"] = groups_adjacent(layer["scales"])
    layer["zeros"] = groups_adjacent((layer["zeros"] - 8).to(layer["scales"].dtype))
    return layer


def kernel(x: torch.Tensor, layer: dict[str, Any]) -> torch.Tensor:
    y = triton_mixed_mm(x, layer["packed"], layer["scales"], layer["zeros"], layer["group_size"])
    return y if layer["bias"] is None else y + layer["bias"]


DECLARATION: dict[str, Any] = {
    "format": "gptq_v2",
    "device": "cuda",
    "bits": 4,
    "dtype": "f16",
    "group_sizes": [128],
    "act_order": False,
    "prepare": prepare,
    "supports": lambda k: k % 128 == 0,
}

if __name__ == "__main__":
    del kernels.mixed_mm_kernel_compute_bound.configs[1:]  # or it times 18 for every shape
    # It compiles for every layer, so the whole run is for parallel jobs with part=(i, n).
    report = quantcheck.verify(kernel, quick=True, **DECLARATION)
    print(report)
    sys.exit(not report.passed)
