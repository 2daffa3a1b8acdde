"""torchao 0.18: Int8Tensor rounds its sums to the type of x before it scales them.

In f16 they overflow once y is 65504 times the weights' scale, whether x is quantized or not. With
an asymmetric x it subtracts the zero point's share only after that rounding, so bf16 can lose the
whole result.
"""

import torch
from torchao import quantization as ao

for dtype, mapping in (torch.half, "SYMMETRIC"), (torch.bfloat16, "ASYMMETRIC"):
    linear = torch.nn.Linear(1024, 1, bias=False, dtype=dtype).requires_grad_(False)
    linear.weight.fill_(1)
    config = ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType[mapping])
    ao.quantize_(linear, config)
    print(linear(600 * torch.eye(1, 1024, dtype=dtype)).item())  # inf, then 0; not 600
