"""SGLang's Triton products and quantizers of activations: pip install sglang"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.gemm import fp8_kernel as fp8_products
from sglang.kernels.ops.quantization import act_quant_triton, fp8_kernel, int8_kernel, mxfp8_quant

import checks

Layer = dict[str, Any]
BLOCK = 128


def block_fp8(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    operands = x, layer["codes"], layer["x_scales"], layer["scales"]
    return fp8_products.w8a8_block_fp8_matmul_triton(*operands, [BLOCK, BLOCK], layer["out_dtype"])


def scaled_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    operands = x, layer["codes"].T, layer["x_scales"], layer["scales"]
    return fp8_products.triton_scaled_mm(*operands, layer["out_dtype"], layer["bias"])


def ue8m0(x: torch.Tensor, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = act_quant_triton.act_quant(x, BLOCK, "ue8m0")
    return codes, scales.to(torch.float8_e8m0fnu)


def mxfp8(x: torch.Tensor, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    result = mxfp8_quant.to_mxfp8(x)
    return result.data, result.scale


def static_fp8(x: torch.Tensor, layer: Layer) -> dict[str, torch.Tensor]:
    return {"x_codes": fp8_kernel.static_quant_fp8(x, layer["x_scales"])[0]}


def quantizer(function: Callable[..., Any], word: str, **facts: Any) -> Any:
    return function, GPU | {"op": "quantize_activations", "activations": word} | facts


GPU: Layer = {"device": "cuda", "dtype": "bf16"}
FP8 = GPU | {"format": "fp8", "op": "gemm_quantized"}
FP8_BLOCKS = FP8 | {"block_size": (BLOCK, BLOCK), "activations": "e4m3/128", "sum_span": BLOCK}
WHOLE_BLOCKS: Layer = {"supports": lambda k: k % BLOCK == 0}

CHECKS: checks.Checks = {
    "fp8-blocks": (block_fp8, FP8_BLOCKS | {"bias": False}),
    "fp8-rows": (scaled_mm, FP8 | {"block_size": (1, -1), "activations": "e4m3/row"}),
    "quantize-int8": quantizer(lambda x, _: int8_kernel.per_token_quant_int8(x), "int8/row"),
    "quantize-int8-groups": quantizer(
        lambda x, _: int8_kernel.per_token_group_quant_int8(x, BLOCK), "int8/128", **WHOLE_BLOCKS
    ),
    "quantize-fp8": quantizer(
        lambda x, _: act_quant_triton.act_quant(x, BLOCK), "e4m3/128", **WHOLE_BLOCKS
    ),
    "quantize-ue8m0": quantizer(ue8m0, "e4m3/128", x_scale_dtype="e8m0", **WHOLE_BLOCKS),
    "quantize-static": quantizer(static_fp8, "e4m3/tensor", quantizes="static"),
    "quantize-mxfp8": quantizer(mxfp8, "mxfp8", scale_rule="up"),
}

if __name__ == "__main__":
    checks.main(CHECKS)
