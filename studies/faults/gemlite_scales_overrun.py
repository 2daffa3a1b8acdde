"""GemLite 0.6.0: the split-K kernel reads past the end of its scales.

That kernel serves 5 to 63 rows, and rounds K up to a whole number of steps. It masks x and the
codes there, but not the scales and zero points. If the bytes after them are a NaN, 0 * NaN spoils
every output. The autotuner decides whether K is split, so this script fixes that choice.
"""

import gemlite
import torch
from gemlite.triton_kernels.gemm_splitK_kernels import gemm_splitK_INT_kernel as tuner

tuner.configs = [config for config in tuner.configs if config.kwargs["SPLIT_K"] == 2][:2]
f16 = gemlite.DType.FP16
codes = torch.ones(128, 192, dtype=torch.uint8, device="cuda")
scales = torch.ones(128, 3, dtype=torch.half, device="cuda")
linear = gemlite.GemLiteLinear(4, 64, 192, 128, f16, f16).pack(codes, scales, 0 * scales)
memory = torch.full((4, 128), torch.nan, dtype=torch.half, device="cuda")
linear.scales.data = memory[:3].copy_(linear.scales)  # the same scales, with NaN after them
print(linear(torch.ones(16, 192, dtype=torch.half, device="cuda"))[0, 0].item())  # nan, not 192
