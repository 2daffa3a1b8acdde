"""vLLM's Triton kernels for low-bit layers and experts: pip install vllm"""

from typing import Any

import torch
import triton.language as tl
from vllm.model_executor.kernels.linear.mixed_precision import triton_w4a16
from vllm.model_executor.layers.fused_moe.fused_moe import (
    get_default_config,
    invoke_fused_moe_triton_kernel,
    invoke_fused_moe_wna16_triton_kernel,
)
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization import awq_triton
from vllm.model_executor.layers.quantization.compressed_tensors import triton_scaled_mm
from vllm.model_executor.layers.quantization.utils import fp8_utils, int8_utils

import checks

Layer = dict[str, Any]
BLOCK = [128, 128]
E4M3_LARGEST = 448
AWQ_SLICES = 8  # as vLLM's own caller has it


def awq(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    tensors = layer["qweight"], layer["scales"], layer["qzeros"]
    return awq_triton.awq_gemm_triton(x, *tensors, AWQ_SLICES)


def pack_along_n(codes: torch.Tensor) -> torch.Tensor:
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    return pairs.to(torch.uint8).contiguous().view(torch.int32)


def prepare_w4a16(layer: Layer) -> None:
    layer["operands"] = pack_along_n(layer["q"].T), layer["scales"], pack_along_n(layer["zeros"])


def w4a16(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    return triton_w4a16._triton_w4a16_gemm_impl(x, *layer["operands"], layer["group_size"])


def scaled_mm(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    codes = layer["codes"] if "codes" in layer else layer["q"]
    scales = layer["x_scales"], layer["scales"]
    return triton_scaled_mm.triton_scaled_mm(x, codes.T, *scales, layer["out_dtype"], layer["bias"])


def block_fp8(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    operands = x, layer["codes"], layer["x_scales"], layer["scales"]
    return fp8_utils.w8a8_triton_block_scaled_mm(*operands, BLOCK, layer["out_dtype"])


def route(x: torch.Tensor, layer: Layer, kind: str, block: list[int]) -> tuple[Any, ...]:
    """The slots' outputs, and the arguments that both kernels for experts take in this order."""
    (experts, n, k), (m, top_k) = layer["q"].shape, layer["expert_ids"].shape
    config = get_default_config(m, experts, n, k, top_k, kind, block)
    blocks = moe_align_block_size(layer["expert_ids"], config["BLOCK_SIZE_M"], experts)
    arguments = layer["expert_weights"], *blocks, True, top_k, config, tl.bfloat16
    return x.new_empty(m, top_k, n), arguments


def prepare_int4_experts(layer: Layer) -> None:
    codes, zeros = layer["q"], layer["zeros"].mT
    layer["pairs"] = codes[..., 0::2] | codes[..., 1::2] << 4
    layer["zero_pairs"] = (zeros[:, 0::2] | zeros[:, 1::2] << 4).to(torch.uint8).contiguous()
    layer["row_scales"] = layer["scales"].mT.contiguous()


def int4_experts(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    block = [0, layer["group_size"]]
    slots, routing = route(x, layer, "int4_w4a16", block)
    tensors = x, layer["pairs"], slots, layer["row_scales"], layer["zero_pairs"]
    invoke_fused_moe_wna16_triton_kernel(*tensors, *routing, False, True, block)
    return slots.sum(1)


def fp8_experts(x: torch.Tensor, layer: Layer) -> torch.Tensor:
    blocks = x.float().unflatten(1, (-1, BLOCK[1]))
    x_scales = blocks.abs().amax(2).clamp(min=1e-10) / E4M3_LARGEST
    codes = (blocks / x_scales[..., None]).clamp(-E4M3_LARGEST, E4M3_LARGEST).flatten(1)
    slots, routing = route(x, layer, "fp8_w8a8", BLOCK)
    tensors = codes.to(torch.float8_e4m3fn), layer["codes"], slots, x_scales, layer["scales"]
    kinds = True, False, False, False, False
    invoke_fused_moe_triton_kernel(*tensors, *routing, *kinds, BLOCK, layer["bias"])
    return slots.sum(1)


GPU: Layer = {"device": "cuda", "dtype": "bf16"}
INT4 = GPU | {"format": "gptq_v2", "bits": 4, "act_order": False, "bias": False}
INT4 |= {"group_sizes": [32, 64, 128], "supports": lambda k, group_size: k % group_size == 0}
# It keeps its sums in the type of the output.
AWQ = GPU | {"format": "awq", "dtype": "f16", "accumulate": "f16", "bias": False}
CODED = GPU | {"op": "gemm_quantized"}
FP8_BLOCKS = {"format": "fp8", "block_size": tuple(BLOCK), "activations": "e4m3/128"}
FP8_BLOCKS |= {"sum_span": BLOCK[1]}
FP8_ROWS = CODED | {"format": "fp8", "block_size": (1, -1), "activations": "e4m3/row"}
INT8 = CODED | {"format": "int", "bits": 8, "group_sizes": [-1], "scale_dtype": "f32"}
INT8 |= {"symmetric": True, "act_order": False, "activations": "int8/row", "bias": False}
TOP_K = GPU | {"experts": "top-k"}

CHECKS: checks.Checks = {
    "awq": (awq, AWQ | {"group_sizes": [32, 64, 128, -1]}),
    "w4a16": (w4a16, INT4 | {"prepare": prepare_w4a16}),
    "fp8-rows": (scaled_mm, FP8_ROWS),
    "int8-rows": (scaled_mm, INT8),
    "fp8-blocks": (block_fp8, CODED | FP8_BLOCKS | {"bias": False}),
    "int4-experts": (int4_experts, INT4 | TOP_K | {"prepare": prepare_int4_experts}),
    "fp8-experts": (fp8_experts, TOP_K | FP8_BLOCKS | {"supports": lambda k: k % BLOCK[1] == 0}),
    "quantize-int8": (
        lambda x, layer: int8_utils.per_token_quant_int8(x),
        GPU | {"op": "quantize_activations", "activations": "int8/row"},
    ),
}

if __name__ == "__main__":
    checks.main(CHECKS)
