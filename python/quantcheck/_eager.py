"""A product on torch tensors of one shape, planned once so that a call costs little more than a
launch."""

import contextlib
import ctypes
import sys
from typing import Any

from . import _abi as abi
from ._arrays import ALIGNMENT, Array, arrays_named
from ._catalog import Operation
from ._library import checked, library, text

WORKSPACE_ALIGNMENT = 256


class EagerProduct:
    def __init__(self, handle: Any, operation: Operation, x: Array, y: Array) -> None:
        """`x` and `y` are those of a call that has succeeded."""
        torch = sys.modules["torch"]
        self._handle = handle
        self._call = abi.qc_call(operation.format.encode(), operation.name.encode())
        rows = torch.empty((x.numel() // x.shape[-1], x.shape[-1]), dtype=x.dtype, device="meta")
        self._call.inputs[0] = abi.qc_argument(b"x", arrays_named("torch").describe("x", rows))
        size, route = ctypes.c_size_t(), abi.qc_route()
        with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
            checked(library().qc_prepared_plan, handle, self._call, size, route)
        self.route = f"{text(route.backend)} {text(route.path)}".strip()
        self._planned = ctypes.addressof(self._call)
        self._multiply = library().qc_prepared_multiply
        self._y_shape = y.shape
        self._workspace_bytes = size.value and size.value + WORKSPACE_ALIGNMENT
        self._byte = torch.uint8
        self._gpu = x.device.index if x.is_cuda else None
        if x.is_cuda:
            self._current_gpu = torch.cuda.current_device
            # The public way to the stream builds an object, and takes as long as the whole call.
            self._current_stream = torch._C._cuda_getCurrentRawStream

    def takes(self, x: Array) -> bool:
        """For a tensor of the planned shape, dtype and device."""
        is_plain = x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0 and not x.is_neg()
        return bool(is_plain and (self._gpu is None or self._gpu == self._current_gpu()))

    def run(self, x: Array) -> Array:
        y = x.new_empty(self._y_shape)
        address = None
        if self._workspace_bytes:
            # Once this is freed, torch gives it only to later work on the same stream.
            workspace = x.new_empty(self._workspace_bytes, dtype=self._byte)
            address = workspace.data_ptr()
            address += -address % WORKSPACE_ALIGNMENT
        stream = None if self._gpu is None else self._current_stream(self._gpu)
        checked(
            self._multiply, self._handle, self._planned, x.data_ptr(), y.data_ptr(), address, stream
        )
        return y
