"""The cuBLAS of CUDA 13.0 leaves out the last terms of some long sums.

It does so on some narrow layers whose K is a multiple of 8 but not of 64. Others have reported that
it drops this tail when it splits K: https://github.com/facebookexperimental/triton/pull/2767
"""

import torch

for k in 14084, 14088, 14092:
    x = torch.zeros(1, k, dtype=torch.bfloat16, device="cuda")
    x[:, -8:] = 1
    weight = torch.ones(k, 8, dtype=torch.bfloat16, device="cuda")
    print(k, (x @ weight)[0, 0].item())  # 0 for K = 14088, not 8
