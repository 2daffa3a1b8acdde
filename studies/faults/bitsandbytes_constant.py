"""bitsandbytes 0.51: a constant in int8_mm_dequant has lost a digit.

It multiplies by 1/127^2, written 6.200124e-05 for 6.2000124e-05, on every device without a kernel
of its own. Each output is too large by 18 parts in a million, which only f32 shows plainly.
"""

import bitsandbytes  # noqa: F401 (importing it registers the operator)
import torch

sums, one = torch.tensor([[127 * 127]], dtype=torch.int32), torch.ones(1)
print(
    torch.ops.bitsandbytes.int8_mm_dequant(sums, one, one, torch.float32).item()
)  # 1.000018, not 1
