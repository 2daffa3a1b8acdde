"""The simplest GPTQ kernel: decode the packed tensors with torch, then call matmul.

python dequantize_matmul.py [cpu|cuda]
"""

import sys
from typing import Any

import torch

import quantcheck


def unpack_rows(words: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[:, None, :] >> shifts[:, None]) & (2**bits - 1)).flatten(0, 1)


def kernel(x: torch.Tensor, layer: dict[str, Any]) -> torch.Tensor:
    codes = unpack_rows(layer["qweight"], layer["bits"])
    zeros = unpack_rows(layer["qzeros"].T, layer["bits"]).T
    group = layer["g_idx"]
    weight = (codes - zeros[group]).to(x.dtype) * layer["scales"][group]
    return torch.nn.functional.linear(x, weight.T, layer["bias"])


DECLARATION: dict[str, Any] = {"format": "gptq_v2", "bits": [2, 4, 8]}

if __name__ == "__main__":
    # By default cuBLAS may add the slices of a split K in 16 bits.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    report = quantcheck.verify(kernel, device=[*sys.argv, "cpu"][1], **DECLARATION)
    print(report)
    sys.exit(not report.passed)
