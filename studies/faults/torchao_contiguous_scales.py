"""torchao 0.18: triton_mixed_mm misreads contiguous scales.

It finds a group's scales at `k * stride // group_size`, where it means `k // group_size * stride`.
The two agree if the stride is 1, as for a transposed view, or if a tile of K is a whole group.
"""

import torch
from torchao.prototype.hqq import pack_2xint4, triton_mixed_mm

x = torch.ones(64, 256, dtype=torch.half, device="cuda")
codes = pack_2xint4(torch.ones(256, 64, dtype=torch.int8, device="cuda"))
scales = torch.tensor([[1.0], [2.0]], dtype=torch.half, device="cuda").repeat(1, 64)
tile = {"kernel_type": "debug", "BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 32}
y = triton_mixed_mm(x, codes, scales, torch.zeros_like(scales), 128, **tile)
print(y[0, 63].item())  # 288, not 384
