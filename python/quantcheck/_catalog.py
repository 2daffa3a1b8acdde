"""The library's formats and operations."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

from . import _abi as abi
from ._keywords import word
from ._library import fetch, library, text


def named(entries: Any) -> dict[str, Any]:
    """A C array's entries by name, up to the first that has none."""
    return {text(e.name): e for e in itertools.takewhile(lambda e: e.name, entries)}


@dataclasses.dataclass(frozen=True)
class Operation:
    format: str
    name: str
    is_sum: bool
    parameters: dict[str, int]  # each one's QC_PARAM_ kind
    inputs: dict[str, int]  # each one's QC_ARG_ flags
    outputs: dict[str, int]

    def __str__(self) -> str:
        return f"{self.format} {self.name}"

    @property
    def first_input(self) -> str | None:
        return next(iter(self.inputs), None)

    def is_weight(self, name: str) -> bool:
        return bool(self.inputs.get(name, abi.QC_ARG_WEIGHT) & abi.QC_ARG_WEIGHT)


def find_operation(format: str, op: str) -> Operation:
    names = word("format", format), word("op", op)
    info = fetch(library().qc_op_find, ctypes.POINTER(abi.qc_op_info), *names).contents
    return Operation(
        format,
        op,
        info.kind == abi.QC_OP_SUM,
        {name: p.kind for name, p in named(p.value for p in info.params).items()},
        {name: a.flags for name, a in named(info.inputs).items()},
        {name: a.flags for name, a in named(info.outputs).items()},
    )


def format_info(format: str) -> Any:
    info_pointer = ctypes.POINTER(abi.qc_format_info)
    return fetch(library().qc_format_find, info_pointer, word("format", format)).contents


def format_widths(format: str) -> list[int]:
    mask = format_info(format).bits
    return [bits for bits in range(mask.bit_length()) if mask >> bits & 1]


def _names(entry_at: Callable[[int], Any]) -> list[str]:
    entries = itertools.takewhile(bool, map(entry_at, itertools.count()))
    return [text(entry.contents.name) for entry in entries]


def format_names() -> list[str]:
    return _names(library().qc_format_at)


def op_names(format: str) -> list[str]:
    return _names(functools.partial(library().qc_op_at, word("format", format)))


def default_product(format: str, linear: bool) -> str:
    """`linear` says that x has 16 bits or that there is a bias; sym4's gemm takes neither."""
    known = op_names(format)
    if linear and "linear" in known:
        return "linear"
    return "linear_int8" if "linear_int8" in known else "gemm"
