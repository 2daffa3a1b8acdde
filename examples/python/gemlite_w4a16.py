"""GemLite's Triton kernels: pip install gemlite"""

import sys
from typing import Any

import gemlite
import torch

import quantcheck

DTYPES = {torch.float16: gemlite.DType.FP16, torch.bfloat16: gemlite.DType.BF16}


def prepare(layer: dict[str, Any]) -> torch.nn.Module:
    (n, k), scales = layer["q"].shape, layer["scales"].T.contiguous()
    dtype = DTYPES[scales.dtype]
    linear = gemlite.GemLiteLinear(layer["bits"], layer["group_size"], k, n, dtype, dtype)
    zeros = layer["zeros"].T.contiguous().to(scales.dtype)
    return linear.pack(layer["q"], scales, zeros, layer["bias"])


def kernel(x: torch.Tensor, linear: torch.nn.Module) -> torch.Tensor:
    return linear(x)


DECLARATION: dict[str, Any] = {
    "format": "gptq_v2",
    "device": "cuda",
    "bits": 4,
    "dtype": "f16",
    "group_sizes": [64, 128],
    "act_order": False,
    "prepare": prepare,
    # Below 64 rows, slices of K meet in the f16 output through atomic additions.
    "accumulate": "f16",
    "deterministic": False,
}

if __name__ == "__main__":
    gemlite.set_autotune("default")  # one configuration, where it would compile dozens a shape
    # It compiles for every layer, so the whole run is for parallel jobs with part=(i, n).
    report = quantcheck.verify(kernel, quick=True, **DECLARATION)
    print(report)
    sys.exit(not report.passed)
