"""torchao's INT8 layers, and its MX and NVFP4 quantizers, on a CPU: pip install torchao"""

import functools
from typing import Any

import torch
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.quantization import Int8Tensor, MappingType, PerRow
from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs

import checks

Layer = dict[str, Any]
MX_BLOCK = 32
ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}
RULES = {"floor": "FLOOR", "up": "RCEIL", "even": "EVEN"}


def linear(mapping: MappingType | None, x: torch.Tensor, layer: Layer) -> torch.Tensor:
    of_x = mapping and QuantizeTensorToInt8Kwargs(PerRow(), mapping)
    weight = Int8Tensor(
        layer["q"], layer["scales"], [1, layer["k"]], x.dtype, act_quant_kwargs=of_x
    )
    return torch.nn.functional.linear(x, weight, layer["bias"])


def to_mx(name: str, weight: torch.Tensor, layer: Layer) -> tuple[torch.Tensor, ...]:
    rule = mx_tensor.ScaleCalculationMode[RULES[layer["scale_rule"]]]
    scales, codes = mx_tensor.to_mx(weight, ELEMENTS[name], MX_BLOCK, rule)
    return codes, scales


def from_mx(name: str, codes: torch.Tensor, layer: Layer) -> torch.Tensor:
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[layer["dtype"]]
    return mx_tensor.to_dtype(codes, layer["scales"], ELEMENTS[name], MX_BLOCK, dtype)


def to_nvfp4(x: torch.Tensor, layer: Layer) -> tuple[torch.Tensor, ...]:
    tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    scales, codes = nvfp4_tensor.nvfp4_quantize(x, per_tensor_scale=tensor_scale)
    return codes, scales, tensor_scale.view(1)


INT8: Layer = {"format": "int", "bits": 8, "group_sizes": [-1], "symmetric": True}
INT8 |= {"act_order": False, "scale_dtype": "f32"}
SYMMETRIC = INT8 | {"activations": "int8/row", "divisor": 127.5}
ASYMMETRIC = INT8 | {"activations": "uint8/row"}
WIDE: Layer = {"dtype": ["f32", "bf16"]}
# The decoder rounds each scale to the type of its output.
MX_DECODER: Layer = {"op": "dequantize", "scale_range": (-24, 15)}

CHECKS: checks.Checks = {
    "nvfp4": (to_nvfp4, WIDE | {"op": "quantize_activations", "activations": "nvfp4"})
}
for dtype in "f32", "f16", "bf16":
    typed = {"dtype": dtype, "x_scale_dtype": dtype}
    CHECKS[f"w8-{dtype}"] = functools.partial(linear, None), INT8 | {"dtype": dtype}
    CHECKS[f"w8a8-{dtype}"] = functools.partial(linear, MappingType.SYMMETRIC), SYMMETRIC | typed
    CHECKS[f"w8a8-asymmetric-{dtype}"] = (
        functools.partial(linear, MappingType.ASYMMETRIC),
        ASYMMETRIC | typed,
    )
for name, rules in ("mxfp4", RULES), ("mxfp8", ["floor", "up"]):
    CHECKS[f"{name}-dequantize"] = functools.partial(from_mx, name), MX_DECODER | {"format": name}
    for rule in rules:
        quantize = WIDE | {"format": name, "op": "quantize", "scale_rule": rule}
        if rule == "up":
            # Its f32 logarithm does not see the last bits of an f32 maximum.
            quantize["dtype"] = "bf16"
        CHECKS[f"{name}-{rule}"] = functools.partial(to_mx, name), quantize

if __name__ == "__main__":
    checks.main(CHECKS)
