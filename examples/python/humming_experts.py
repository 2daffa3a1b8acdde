"""Humming's grouped products, for a mixture of experts: pip install humming-kernels"""

from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import checks
from humming_float import MXFP4

Layer = dict[str, Any]
KIND = "grouped_contiguous"
GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "sym": False}
GPTQ |= {"bits": 4, "group_size": 128}


def prepare(layer: Layer) -> None:
    experts, n, k = layer["q"].shape
    if "packed" in layer:
        config, dtype = MXFP4, torch.bfloat16
        tensors = {"weight": layer["packed"].view(torch.int32), "weight_scale": layer["scales"]}
    else:
        config, dtype = GPTQ, torch.float16
        tensors = {name: layer[name] for name in ("qweight", "qzeros", "scales", "g_idx")}
    with torch.device("cuda"):
        stack = HummingLayer(n, k, dict(config), num_experts=experts, torch_dtype=dtype)
    stack.load_from_tensors({name: t for name, t in tensors.items() if t is not None})
    stack.transform()
    layer["stack"] = stack


def first_rows(counts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def multiply(x: torch.Tensor, stack: HummingLayer, offsets: torch.Tensor) -> torch.Tensor:
    choices = get_heuristics_config(stack.humming_config, gemm_type=KIND)
    return stack(
        x,
        expert_layout=offsets,
        compute_config={"gemm_type": KIND},
        tuning_config=[choice for choice in choices if choice[0] < len(x) <= choice[1]],
    )


def kernel(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    return multiply(x, layer["stack"], first_rows(layer["expert_counts"]))


def supports(n: int, k: int) -> bool:
    return n % 128 == 0 and k % 64 == 0


EXPERTS: Layer = {"op": "gemm_experts", "experts": "counts", "device": "cuda", "bias": False}
# Slices of K meet in the output, through atomic additions.
EXPERTS |= {"prepare": prepare, "supports": supports, "deterministic": False}
INT4: Layer = {"format": "gptq_v2", "bits": 4, "group_sizes": [128], "act_order": False}

CHECKS: checks.Checks = {
    "mxfp4": (kernel, EXPERTS | {"format": "mxfp4", "dtype": "bf16", "accumulate": "bf16"}),
    "int4": (kernel, EXPERTS | INT4 | {"dtype": "f16", "accumulate": "f16"}),
}

if __name__ == "__main__":
    checks.main(CHECKS, quick=True)
