"""`quantcheck::linear`, the operator that torch.compile sees in the place of a Prepared."""

import torch

from ._prepared import BY_NUMBER


def _run(x: torch.Tensor, prepared: int, outputs: int) -> torch.Tensor:
    if prepared not in BY_NUMBER:
        raise RuntimeError("the Prepared that this graph was compiled with no longer exists")
    y = BY_NUMBER[prepared]._multiply(x)
    if y.shape[-1] != outputs:
        raise RuntimeError(f"this graph was compiled for {outputs} outputs, not {y.shape[-1]}")
    return y


def _describe_output(x: torch.Tensor, prepared: int, outputs: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


_operator = torch.library.custom_op("quantcheck::linear", _run, mutates_args=())
_operator.register_fake(_describe_output)


def linear(x: torch.Tensor, prepared: int, outputs: int) -> torch.Tensor:
    """As in an eager call, no gradient flows through it."""
    return torch.ops.quantcheck.linear(x.detach(), prepared, outputs)
