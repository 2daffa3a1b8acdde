"""sgl-deep-gemm 0.1.3: the masked product overwrites the next expert's rows.

It takes any number of rows for each expert, but its results are those of a kernel that stores whole
tiles. Unless the tile divides that number, an expert's last tile lands on the next one's first
rows, and the two race.
"""

import deep_gemm
import torch

x = (
    torch.ones(2, 33, 128, device="cuda").to(torch.float8_e4m3fn),
    torch.ones(2, 33, 1, device="cuda"),
)
scales = torch.tensor([[[1.0]], [[2.0]]], device="cuda")
w = torch.ones(2, 128, 128, device="cuda").to(torch.float8_e4m3fn), scales
y = torch.zeros(2, 33, 128, dtype=torch.bfloat16, device="cuda")
counts = torch.tensor([33, 33], dtype=torch.int32, device="cuda")
deep_gemm.fp8_m_grouped_gemm_nt_masked(x, w, y, counts, 33, compiled_dims="")
print((y[0] == 128).all() and (y[1] == 256).all())  # false in 18 calls of 20; true with 64 rows
