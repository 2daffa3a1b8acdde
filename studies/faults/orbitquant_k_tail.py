"""OrbitQuant 0.9.0: the fused W4A4 product is wrong unless 128 divides K.

It accepts any K that is a multiple of 64, but below 512 rows it steps through K by 128. It loads
the missing bytes as 0 and then looks them up, so each of the 64 missing terms adds a_table[0] *
w_table[0], the largest product that there is.
"""

import torch
from orbitquant.kernels.triton_cuda import matmul_packed_w4a4_fused_with_triton as product

table = torch.arange(-8, 8, dtype=torch.int8, device="cuda")  # code 8 is 0
zeros = torch.full((32, 96), 0x88, dtype=torch.uint8, device="cuda")
ones = torch.ones(32, device="cuda")
sizes = {"out_features": 32, "in_features": 192}
y = product(zeros, zeros, ones, ones, table, table, activation_scale=1, weight_scale=1, **sizes)
print(y[0, 0].item())  # 4096, not 0
