"""The types of the keywords that describe a kernel, for editors, type checkers and help()."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias, TypedDict, TypeVar

from ._declaration import Declaration


class ArrayDtype(Protocol):
    """A torch.dtype or a numpy.dtype, neither of which need be installed."""

    @property
    def itemsize(self) -> int: ...


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


Dtype: TypeAlias = str | ArrayDtype | type  # "f16", torch.float16 or numpy.float16
Sizes: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
F = TypeVar("F", bound=Callable[..., Any])


class KernelKeywords(TypedDict, total=False):
    """The fields of a Declaration, as a caller may give them. Their defaults are there."""

    op: str | None
    arrays: Literal["torch", "numpy"]
    device: str | TorchDevice
    bits: Sizes | None
    dtype: Dtype | Iterable[Dtype] | None
    scale_dtype: Dtype | None
    accumulate: Dtype
    deterministic: bool
    alignment: int
    strided: bool
    zero_rule: str | None
    scale_rule: str | None
    group_sizes: Sizes | None
    symmetric: bool | None
    act_order: bool | None
    bias: bool | None
    prepare: Callable[..., Any] | None
    supports: Callable[..., Any] | None
    out: bool
    batch_invariant: bool
    quant_type: str | None
    block_n: Sizes | None
    block_k: Sizes | None
    block_size: Sizes | None
    scale_range: Iterable[int] | None
    scale_spread: int | None
    f32_scales: bool
    activations: str | None
    quantizes: Literal["dynamic", "static", "asymmetric"] | None
    divisor: float | None
    ties: Literal["either", "even", "away"] | None
    x_scale_dtype: Dtype | None
    may_skip: bool
    approximate: bool
    sum_bits: int | None
    sum_span: int | None
    experts: Literal["counts", "masked", "top-k"] | None
    expert_alignment: int | None
    unrouted_slots: bool


def lists_kernel_keywords(function: F) -> F:
    """Shows each keyword in place of the function's last parameter, `**declaration`. help() and
    notebooks read a signature at run time, and do not expand typing.Unpack."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    defaults = {field.name: field.default for field in dataclasses.fields(Declaration)}
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation
        )
        for name, annotation in KernelKeywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *shared])
    return function
