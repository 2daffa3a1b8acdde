"""GemLite's kernels for 8-bit and MXFP4 layers: pip install gemlite"""

from typing import Any

import gemlite
import torch
from gemlite import helper

import checks

Layer = dict[str, Any]
BF16 = {"dtype": torch.bfloat16}


def prepare_int8(layer: Layer) -> torch.nn.Module:
    return helper.A8W8_int8_dynamic(**BF16).from_weights(layer["q"], None, layer["scales"])


def prepare_fp8(layer: Layer) -> torch.nn.Module:
    return helper.A8W8_fp8_dynamic(**BF16).from_weights(layer["codes"], None, layer["scales"])


def prepare_mxfp4(layer: Layer) -> torch.nn.Module:
    return helper.A16W4_MXFP(**BF16).from_weights(layer["q"], layer["scales"])


def kernel(x: torch.Tensor, linear: torch.nn.Module) -> torch.Tensor:
    return linear(x)


COMMON: Layer = {"device": "cuda", "dtype": "bf16", "bias": False}
# Below 64 rows, slices of K meet in the output through atomic additions.
COMMON |= {"accumulate": "bf16", "deterministic": False, "supports": lambda k: k % 32 == 0}
INT8 = COMMON | {"format": "int", "bits": 8, "group_sizes": [-1], "scale_dtype": "f32"}
INT8 |= {"symmetric": True, "act_order": False, "activations": "int8/row"}
FP8 = COMMON | {"format": "fp8", "block_size": (1, -1), "activations": "e4m3/row"}

CHECKS: checks.Checks = {
    "int8": (kernel, INT8 | {"prepare": prepare_int8}),
    "fp8": (kernel, FP8 | {"prepare": prepare_fp8}),
    "mxfp4": (kernel, COMMON | {"format": "mxfp4", "prepare": prepare_mxfp4}),
}
gemlite.set_autotune("default")  # one configuration, where it would compile dozens a shape

if __name__ == "__main__":
    checks.main(CHECKS, quick=True)
