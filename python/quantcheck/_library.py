"""Loading the C library, and turning its failures into exceptions."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from . import _abi as abi

P = TypeVar("P", bound=Any)

# What `make install` made, as the wheel holds it.
PREFIX = Path(__file__).parent / "_native"


class Error(Exception):
    """The library could not do what was asked. `kind` is "shape", "dtype", "value", "io", ..."""

    kind = ""


class ArgumentError(Error, ValueError):
    """A name, shape, dtype or value that the format refuses."""


class UnsupportedError(Error, NotImplementedError):
    """A well-formed call that the backend has no kernel for."""


_EXCEPTIONS: dict[int, type[Error]] = {
    abi.QC_ERROR_SHAPE: ArgumentError,
    abi.QC_ERROR_DTYPE: ArgumentError,
    abi.QC_ERROR_VALUE: ArgumentError,
    abi.QC_ERROR_UNSUPPORTED: UnsupportedError,
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded on first use, so that torch's OpenMP runtime, if any, is the one that both share."""
    path = os.environ.get("QUANTCHECK_LIBRARY") or str(PREFIX / "lib" / "libquantcheck.so.1")
    try:
        loaded = ctypes.CDLL(path)
    except OSError as cause:
        raise ImportError(
            f"cannot load quantcheck's C library: {cause}. In a checkout, run `pip install .` or "
            "set QUANTCHECK_LIBRARY to a built libquantcheck.so. For another machine, make the "
            "wheel with scripts/build-wheel, which bundles the libraries that it needs"
        ) from cause
    for name, (result, *parameters) in abi.FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


def text(value: bytes) -> str:
    return value.decode(errors="replace")


def checked(function: Callable[..., int], *arguments: object) -> None:
    """Calls a function whose last parameter is a qc_error."""
    error = abi.qc_error()
    status = function(*arguments, error)
    if status != abi.QC_OK:
        exception = _EXCEPTIONS.get(status, Error)(text(error.message))
        exception.kind = text(library().qc_status_name(status))
        raise exception


def fetch(function: Callable[..., int], pointer_type: Callable[[], P], *arguments: object) -> P:
    """Calls a function that gives its result through a pointer just before the qc_error."""
    result = pointer_type()
    checked(function, *arguments, ctypes.byref(result))
    return result


def take_text(address: int | None) -> str:
    if not address:
        raise MemoryError("out of memory for the report")
    try:
        return text(ctypes.string_at(address))
    finally:
        library().qc_free(address)
