"""PyTorch 2.16: _weight_int8pack_mm reads past the end of a bf16 row.

On AVX-512 it reads K in whole steps of 16, with aligned loads, and checks neither K nor the
address. So it adds in whatever follows a row, NaN included, or crashes. AVX2 has the same code with
steps of 8.
"""

import torch

x, w = torch.ones(2, 32).bfloat16(), torch.ones(1, 32, dtype=torch.int8)
scales = torch.ones(1).bfloat16()
print(torch._weight_int8pack_mm(x[:1, :20], w[:, :20], scales).item(), flush=True)  # 32, not 20
torch._weight_int8pack_mm(x[:, :20].clone(), w[:, :20], scales)  # a segmentation fault
