"""SGLang 1.0.1: per_token_group_quant_int8 truncates its codes.

It casts its quotients to INT8 without rounding them, which doubles their error and shrinks every
value. SGLang's quantizer for whole rows does round.
"""

import torch
from sglang.kernels.ops.quantization.int8_kernel import per_token_group_quant_int8

x = torch.tensor([[127, 0.99, -0.99, 5.9]], device="cuda")
print(per_token_group_quant_int8(x, 4)[0].tolist())  # 127, 0, 0, 5; not 127, 1, -1, 6
