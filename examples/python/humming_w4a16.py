"""Humming's CUDA kernels, which read GPTQ tensors: pip install humming-kernels"""

import sys
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import quantcheck


def prepare(layer: dict[str, Any]) -> HummingLayer:
    n, k = layer["q"].shape
    tensors = {name: layer[name] for name in ("qweight", "qzeros", "scales", "g_idx", "bias")}
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False}
    config |= {"bits": layer["bits"], "group_size": layer["group_size"]}
    with torch.device("cuda"):
        linear = HummingLayer(
            n, k, config, has_bias=layer["bias"] is not None, torch_dtype=layer["scales"].dtype
        )
    linear.load_from_tensors({name: t for name, t in tensors.items() if t is not None})
    linear.transform()
    return linear


def kernel(x: torch.Tensor, linear: HummingLayer, input_scale: Any = None) -> torch.Tensor:
    # linear(x) would choose the same kernel, but only after compiling those for every other M.
    choices = get_heuristics_config(linear.humming_config)
    return linear(
        x,
        input_scale=input_scale,
        tuning_config=[choice for choice in choices if choice[0] < len(x) <= choice[1]],
    )


def supports(n: int, k: int) -> bool:
    return n % 128 == 0 and k % 128 == 0


DECLARATION: dict[str, Any] = {
    "format": "gptq_v2",
    "device": "cuda",
    "bits": 4,
    "dtype": "f16",
    "group_sizes": [128],
    "act_order": False,
    "prepare": prepare,
    "supports": supports,
    # Slices of K meet in the f16 output, through atomic additions.
    "accumulate": "f16",
    "deterministic": False,
}

if __name__ == "__main__":
    # It compiles for every layer, so the whole run is for parallel jobs with part=(i, n).
    report = quantcheck.verify(kernel, quick=True, **DECLARATION)
    print(report)
    sys.exit(not report.passed)
