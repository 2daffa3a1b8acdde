"""bitsandbytes 0.51: the 4-bit product faults on a GPU if N is odd.

For a few dozen rows of x it makes a misaligned access, which ends the CUDA context.
"""

import bitsandbytes
import torch

weight = torch.ones(1041, 256, dtype=torch.bfloat16, device="cuda")  # 1040 works
packed, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
print(bitsandbytes.matmul_4bit(weight[:64], packed.t(), state).sum().item())  # misaligned address
