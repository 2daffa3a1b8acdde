"""Triton's dot_scaled on MXFP4 and MXFP8 weights, in the least kernel that calls it."""

from typing import Any

import torch
import triton
import triton.language as tl

import checks

ROWS, COLUMNS, DEPTH = 64, 64, 128


@triton.jit(do_not_specialize=["m", "n"])
def product(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, y_ptr: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor,
    X_TYPE: tl.constexpr, W_TYPE: tl.constexpr, PER_BYTE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    x_ptr += (rows % m)[:, None] * k + tl.arange(0, DEPTH)[None, :]
    codes_ptr += (columns % n)[None, :] * (k // PER_BYTE) + tl.arange(0, DEPTH // PER_BYTE)[:, None]
    scales_ptr += (columns % n)[:, None] * (k // 32) + tl.arange(0, DEPTH // 32)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k, DEPTH):
        x = tl.load(x_ptr + start)
        codes, scales = tl.load(codes_ptr + start // PER_BYTE), tl.load(scales_ptr + start // 32)
        total = tl.dot_scaled(x, None, X_TYPE, codes, scales, W_TYPE, total)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(y_ptr + rows[:, None] * n + columns[None, :], total, inside)


def gemm(x: torch.Tensor, layer: dict[str, Any]) -> torch.Tensor:
    codes, w_type = (layer["packed"], "e2m1") if "packed" in layer else (layer["codes"], "e4m3")
    (m, k), n = x.shape, len(codes)
    x_type = "bf16" if x.dtype == torch.bfloat16 else "fp16"
    y = x.new_empty(m, n)
    product[triton.cdiv(m, ROWS), triton.cdiv(n, COLUMNS)](
        x.contiguous(), codes, layer["scales"].view(torch.uint8), y, m, n, k,
        x_type, w_type, k // codes.shape[1], ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    return y


COMMON: dict[str, Any] = {"device": "cuda", "bias": False, "supports": lambda k: k % DEPTH == 0}
CHECKS: checks.Checks = {
    "mxfp4": (gemm, COMMON | {"format": "mxfp4", "dtype": "bf16"}),
    "mxfp8": (gemm, COMMON | {"format": "mxfp8", "dtype": "bf16"}),
    "mxfp4-f16": (gemm, COMMON | {"format": "mxfp4", "dtype": "f16"}),
}

if __name__ == "__main__":
    checks.main(CHECKS)
