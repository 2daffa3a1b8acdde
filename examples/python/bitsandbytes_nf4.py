"""bitsandbytes' 4-bit kernels, on a GPU if there is one: pip install bitsandbytes"""

from typing import Any

import bitsandbytes
import checks
import torch
from bitsandbytes import functional

Layer = dict[str, Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def state_of(layer: Layer, dtype: torch.dtype) -> functional.QuantState:
    return functional.QuantState(
        layer["absmax"],
        shape=torch.Size((layer["n"], layer["k"])),
        code=functional.get_4bit_type(layer["quant_type"], device=DEVICE),
        blocksize=layer["block_size"],
        quant_type=layer["quant_type"],
        dtype=dtype,
    )


def prepare(layer: Layer) -> None:
    layer["states"] = {dtype: state_of(layer, dtype) for dtype in DTYPES.values()}


def gemm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    weight = layer["packed"].view(-1, 1).t()
    return bitsandbytes.matmul_4bit(x, weight, layer["states"][x.dtype], bias=layer["bias"])


def dequantize(packed: torch.Tensor, layer: Layer) -> torch.Tensor:
    return functional.dequantize_4bit(packed.view(-1, 1), state_of(layer, DTYPES[layer["dtype"]]))


NF4: Layer = {"format": "nf4", "device": DEVICE}
CHECKS: checks.Checks = {
    "nf4": (gemm, NF4 | {"prepare": prepare}),
    "fp4": (gemm, NF4 | {"prepare": prepare, "quant_type": "fp4"}),
    "dequantize": (dequantize, NF4 | {"op": "dequantize"}),
}
# Some shapes go to cuBLAS, which PyTorch otherwise lets add slices of K in 16 bits.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

if __name__ == "__main__":
    checks.main(CHECKS)
