"""The layers of a checkpoint, as the operations and Prepared take them."""

import ctypes
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _abi as abi
from ._arrays import Arrays, arrays_named
from ._catalog import named
from ._library import checked, fetch, library, text


class StoredLayer(NamedTuple):
    name: str
    format: str  # "dense" for a layer that is not quantized
    op: str  # the operation that multiplies by it
    layer: dict[str, Any]  # that operation's parameters, and its inputs other than x


def _value_of(parameter: abi.qc_param) -> Any:
    if parameter.kind == abi.QC_PARAM_TEXT:
        return text(parameter.text)
    if parameter.kind == abi.QC_PARAM_REAL:
        return parameter.real
    return bool(parameter.integer) if parameter.kind == abi.QC_PARAM_BOOL else parameter.integer


def _load(checkpoint: ctypes.c_void_p, index: int, arrays: Arrays) -> StoredLayer:
    loaded, call = abi.qc_loaded_layer(), abi.qc_call()
    checked(library().qc_checkpoint_load_layer, checkpoint, index, loaded)
    try:
        info = loaded.info
        if not info.product:
            raise ValueError(f"no operation multiplies by {text(info.name)!r} as it is stored")
        checked(library().qc_loaded_layer_call, loaded, info.product, call)
        layer = {name: _value_of(parameter) for name, parameter in named(call.params).items()}
        for name, argument in named(call.inputs).items():
            if argument.tensor.dtype:
                layer[name] = arrays.copy(arrays.borrow(argument.tensor))
        return StoredLayer(text(info.name), text(info.format), text(info.product), layer)
    finally:
        library().qc_loaded_layer_free(loaded)


def layers(
    checkpoint: str | os.PathLike[str], arrays: str = "torch", dense: bool = False
) -> Iterator[StoredLayer]:
    """Reads a checkpoint's quantized layers to the CPU, one at a time; with `dense`, all its linear
    layers."""
    kind = arrays_named(arrays)
    handle = fetch(library().qc_checkpoint_open, ctypes.c_void_p, os.fsencode(checkpoint))
    try:
        for index in itertools.count():
            if not (info := library().qc_checkpoint_layer_at(handle, index)):
                return
            if dense or info.contents.format != b"dense":
                yield _load(handle, index, kind)
    finally:
        library().qc_checkpoint_close(handle)
