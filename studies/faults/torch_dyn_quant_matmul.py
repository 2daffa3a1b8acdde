"""PyTorch 2.16: _dyn_quant_matmul_4bit has two faults on x86.

It takes any x for contiguous, so a slice gives other rows' results. And it truncates a bf16 result,
which makes y 0.3% too small on average.
"""

import torch

ones = torch.full((1, 16), 0x99, dtype=torch.uint8)  # code 9 is 1
w = torch._dyn_quant_pack_4bit_weight(ones, torch.ones(1, 1), None, 32, 32, 1)
x = torch.zeros(2, 64)
x[1, :2] = torch.tensor([255, 252])
print(torch._dyn_quant_matmul_4bit(x[:, :32], w, 32, 32, 1)[1].item())  # 0, not 507
x[1, 2] = 8
print(torch._dyn_quant_matmul_4bit(x[1:, :32].bfloat16(), w, 32, 32, 1).item())  # 512, not 516
