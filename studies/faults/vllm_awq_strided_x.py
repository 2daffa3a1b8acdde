"""vLLM 0.36: awq_gemm_triton takes x for contiguous, and does not check that it is."""

import torch
from vllm.model_executor.layers.quantization.awq_triton import awq_gemm_triton

fused = torch.ones(2, 256, dtype=torch.half, device="cuda")
fused[:, 128:] = 0
codes = torch.full((128, 1), 0x11111111, dtype=torch.int32, device="cuda")
scales = torch.ones(1, 8, dtype=torch.half, device="cuda")
print(awq_gemm_triton(fused[:, :128], codes, scales, 0 * codes[:1], 8)[:, 0].tolist())  # 128 and 0
