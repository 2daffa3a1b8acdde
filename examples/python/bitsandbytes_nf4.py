"""bitsandbytes' 4-bit and 8-bit kernels, on a GPU if there is one: pip install bitsandbytes"""

from typing import Any

import bitsandbytes
import torch
from bitsandbytes import functional

import checks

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


def quantize(weight: torch.Tensor, layer: Layer) -> tuple[torch.Tensor, ...]:
    options = {"blocksize": layer["block_size"], "quant_type": layer["quant_type"]}
    packed, state = functional.quantize_4bit(weight, **options)
    return packed.view(-1), state.absmax


def repack(layer: Layer) -> None:
    """Linear4bit does this for inference on a CPU that has AVX-512 BF16."""
    if not functional.has_avx512bf16():
        raise NotImplementedError("this CPU lacks AVX-512 BF16")
    state = state_of(layer, torch.bfloat16)
    layer["packed"], state = functional._convert_weight_packed_for_cpu(layer["packed"], state)
    layer["states"] = {torch.bfloat16: state}


def repacked_gemm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    state = layer["states"][x.dtype]
    return bitsandbytes.matmul_4bit(x, layer["packed"], state, bias=layer["bias"])


def llm_int8(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    codes, maxima, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(x)
    weight_maxima = layer["scales"].view(-1) * 127
    product = torch.ops.bitsandbytes.int8_scaled_mm
    return product(codes, layer["q"], maxima, weight_maxima, layer["bias"], x.dtype)


NF4: Layer = {"format": "nf4", "device": DEVICE}
PRODUCT = NF4 | {"prepare": prepare}
DECODER = NF4 | {"op": "dequantize"}
if DEVICE == "cuda":
    # Up to 32 rows it rounds each product to the type of x. An odd N causes a device fault.
    PRODUCT |= {"dtype": "bf16", "accumulate": "bf16", "supports": lambda n: n % 2 == 0}
if DEVICE == "cuda" or functional.has_avx512bf16():
    DECODER |= {"scale_range": (-100, 127)}  # it flushes subnormal weights
REPACKED = NF4 | {"device": "cpu", "prepare": repack, "dtype": "bf16"}
REPACKED["supports"] = lambda n, k, group_size: n % 32 == 0 and k % group_size == 0
INT8: Layer = {"format": "int", "device": DEVICE, "bits": 8, "group_sizes": [-1]}
INT8 |= {"symmetric": True, "act_order": False, "scale_dtype": "f32", "activations": "int8/row"}
CHECKS: checks.Checks = {
    "nf4": (gemm, PRODUCT),
    "fp4": (gemm, PRODUCT | {"quant_type": "fp4"}),
    "dequantize": (dequantize, DECODER),
    "quantize": (quantize, NF4 | {"op": "quantize"}),
    "avx512": (repacked_gemm, REPACKED),
    # It keeps maxima in place of scales, and divides by 127 twice at the end.
    "int8": (llm_int8, INT8 | {"approximate": True}),
}
# Some shapes go to cuBLAS, which PyTorch otherwise lets add slices of K in 16 bits.
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

if __name__ == "__main__":
    checks.main(CHECKS)
