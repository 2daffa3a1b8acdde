"""Humming's FP4 and FP8 kernels: pip install humming-kernels"""

import functools
from typing import Any

import torch
from humming.layer import HummingLayer

import checks
from humming_w4a16 import kernel, supports

Layer = dict[str, Any]

MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
NVFP4 = MXFP4 | {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
FP8_ROW = {"dtype": "float8e4m3"}
FP8_GROUPS = FP8_ROW | {"group_size": 128}
FP8_BLOCKS = FP8_GROUPS | {"group_size_n": 128}


def prepare(layer: Layer, weights: Layer, inputs: Layer | None) -> HummingLayer:
    n, k = layer["q"].shape
    with torch.device("cuda"):
        linear = HummingLayer(
            n, k, dict(weights), input_config=inputs and dict(inputs), torch_dtype=torch.bfloat16
        )
    codes = layer["packed"] if "packed" in layer else layer["codes"]
    tensors = {"weight": codes.view(torch.int32), "weight_scale": layer["scales"]}
    if "tensor_scale" in layer:
        tensors["weight_scale_2"] = layer["tensor_scale"]
    linear.load_from_tensors(tensors)
    linear.transform()
    return linear


def check(format: str, weights: Layer, inputs: Layer | None = None, **facts: Any) -> Any:
    declaration = {"format": format, "device": "cuda", "dtype": "bf16", "bias": False}
    declaration["prepare"] = functools.partial(prepare, weights=weights, inputs=inputs)
    # Slices of K meet in the output, through atomic additions.
    declaration |= {"supports": supports, "accumulate": "bf16", "deterministic": False}
    return kernel, declaration | facts


CHECKS: checks.Checks = {
    "mxfp4": check("mxfp4", MXFP4),
    # It multiplies the tensor's scale by a large power of two, which must not overflow.
    "nvfp4": check("nvfp4", NVFP4, scale_range=(-100, 8)),
    "fp8": check("fp8", FP8_ROW, block_size=(1, -1), scale_dtype="bf16"),
    "fp8-fp8": check(
        "fp8", FP8_BLOCKS, FP8_GROUPS, block_size=(128, 128), activations="e4m3/128", sum_span=128
    ),
    "mxfp4-fp8": check("mxfp4", MXFP4, FP8_ROW, activations="e4m3/row", scale_spread=11),
}

if __name__ == "__main__":
    checks.main(CHECKS, quick=True)
