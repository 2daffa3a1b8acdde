"""PyTorch's INT8, INT4 and FP8 products on a CPU. torch_int4.py has its weight-only INT4."""

import functools
from typing import Any

import torch

import checks

Layer = dict[str, Any]


def int8pack_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    return torch._weight_int8pack_mm(x, layer["q"], layer["scales"].view(-1))


def int_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    sums = torch._int_mm(x, layer["q"].T)
    return (sums * layer["x_scales"] * layer["scales"].T).to(layer["out_dtype"])


def pack_4bit(layer: Layer) -> tuple[Any, ...]:
    codes = (layer["q"] + 8).to(torch.uint8)
    n, k = codes.shape
    sizes = k // layer["scales"].shape[1], k, n
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    return torch._dyn_quant_pack_4bit_weight(pairs, layer["scales"], layer["bias"], *sizes), *sizes


def dyn_quant_matmul_4bit(x: torch.Tensor, packed: tuple[Any, ...]) -> torch.Tensor:
    return torch._dyn_quant_matmul_4bit(x, *packed)


def contiguous_4bit(x: torch.Tensor, packed: tuple[Any, ...]) -> torch.Tensor:
    return dyn_quant_matmul_4bit(x.contiguous(), packed)


def pack_linear(engine: str, layer: Layer) -> Any:
    torch.backends.quantized.engine = engine
    scales, zeros = layer["scales"].view(-1).double(), layer["zeros"].view(-1).long()
    weight = torch._make_per_channel_quantized_tensor(layer["q"], scales, zeros, 0)
    return torch.ops.quantized.linear_prepack(weight, layer["bias"])


def linear_dynamic(reduce_range: bool, x: torch.Tensor, packed: Any) -> torch.Tensor:
    return torch.ops.quantized.linear_dynamic(x, packed, reduce_range)


def pack_onednn(layer: Layer) -> None:
    layer["packed"] = torch.ops.onednn.qlinear_prepack(layer["q"], None)


def onednn_qlinear(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    operand = x, layer["x_scales"].item(), layer["x_zeros"].item()
    weight = layer["packed"], layer["scales"].view(-1), layer["zeros"].view(-1).long()
    output = 1.0, 0, layer["out_dtype"], "none", [], ""
    return torch.ops.onednn.qlinear_pointwise(*operand, *weight, layer["bias"], *output)


def scaled_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    scales = layer["x_scales"].view(()), layer["scales"].view(())
    return torch._scaled_mm(x, layer["codes"].T, *scales, layer["bias"], None, layer["out_dtype"])


INT8: Layer = {"format": "int", "bits": 8, "group_sizes": [-1], "symmetric": True}
INT8 |= {"act_order": False}
ALIGNED: Layer = {"alignment": 32, "supports": lambda k: k % 16 == 0}
CODED = INT8 | {"op": "gemm_quantized", "scale_dtype": "f32"}
INT4 = INT8 | {"bits": 4, "activations": "uint8/row", "scale_dtype": "f32", "prepare": pack_4bit}
INT4["supports"] = lambda k: k % 2 == 0
ONEDNN = CODED | {"activations": "uint8/tensor", "prepare": pack_onednn}
FP8: Layer = {"format": "fp8", "op": "gemm_quantized", "activations": "e4m3/tensor"}

CHECKS: checks.Checks = {
    "int8pack": (int8pack_mm, INT8 | {"bias": False, "isolate": True}),
    "int8pack-aligned": (int8pack_mm, INT8 | ALIGNED | {"bias": False}),
    "int_mm": (int_mm, CODED | {"activations": "int8/row", "bias": False}),
    "4bit-f32": (dyn_quant_matmul_4bit, INT4 | {"dtype": "f32"}),
    "4bit-bf16": (contiguous_4bit, INT4 | {"dtype": "bf16"}),
    "4bit-contiguous": (contiguous_4bit, INT4 | {"dtype": "f32", "group_sizes": [32, 128, -1]}),
    "onednn-static": (onednn_qlinear, ONEDNN | {"dtype": ["f32", "bf16"]}),
    "fp8": (scaled_mm, FP8 | {"block_size": (-1, -1), "sum_bits": 24}),
}
for engine in "fbgemm", "onednn":
    # oneDNN's wrapper keeps the reciprocals of the scales, and inverts them again.
    dynamic = INT8 | {
        "activations": "uint8/tensor",
        "dtype": "f32",
        "approximate": engine == "onednn",
    }
    dynamic["prepare"] = functools.partial(pack_linear, engine)
    CHECKS[engine] = functools.partial(linear_dynamic, False), dynamic
    CHECKS[f"{engine}-7bit"] = functools.partial(linear_dynamic, True), dynamic | {"divisor": 127}

if __name__ == "__main__":
    checks.main(CHECKS)
