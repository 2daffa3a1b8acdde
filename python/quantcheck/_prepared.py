"""Our fast kernels on the caller's arrays, with no copy through the host."""

import ctypes
import weakref
from collections.abc import Mapping
from typing import Any

from . import _abi as abi
from ._arrays import Array, Arrays, arrays_of, dtype_name
from ._catalog import default_product, find_operation
from ._library import Error, UnsupportedError, checked, fetch, library, text
from ._operations import Request, gather, open_backend

WORKSPACE_ALIGNMENT = 256


class Prepared:
    """An operation whose weights are repacked once for one of our backends.

        product = quantcheck.Prepared(layer, format="gptq_v2")
        y = product(x)

    The first call prepares the weights for the dtype and device of x. On a GPU later calls only
    queue work on torch's current stream, so they can be captured in a graph.
    """

    route = ""
    """The backend and the code that the last call used."""

    def __init__(
        self,
        layer: Mapping[str, Any],
        format: str,
        *,
        op: str | None = None,
        backend: str | None = None,
    ) -> None:
        self._layer, self._format, self._op, self._backend = dict(layer), format, op, backend
        self._operation = find_operation(format, op or default_product(format, False))
        self._handle: ctypes.c_void_p | None = None
        self._device = ""

    def _prepare(self, arguments: dict[str, Any], device: str) -> ctypes.c_void_p:
        operation = self._operation
        request = Request(operation)
        request.set_parameters(arguments)
        for name in filter(arguments.__contains__, operation.inputs):
            request.add_input(name, arguments[name], "cpu", with_data=operation.is_weight(name))
        usual = ["x86", "blas"] if device == "cpu" else ["cuda"]
        *first_choices, last_choice = [self._backend] if self._backend else usual
        for name in first_choices:
            try:
                return self._prepare_on(name, request, device)
            except Error as refusal:
                if refusal.kind not in ("unavailable", "unsupported"):
                    raise
        return self._prepare_on(last_choice, request, device)

    def _prepare_on(self, name: str, request: Request, device: str) -> ctypes.c_void_p:
        backend = open_backend(name)
        if not device.startswith(text(backend.contents.device)):
            raise UnsupportedError(f"the {name} backend cannot read tensors on {device}")
        handle = fetch(library().qc_prepare, ctypes.c_void_p, backend, None, request.call)
        # The handle owns the weights, since a copy of this object shares it.
        weakref.finalize(handle, library().qc_prepared_free, handle.value).atexit = False
        return handle

    def _queue(self, arrays: Arrays, arguments: dict[str, Any], stream: int | None) -> Any:
        request = Request(self._operation)
        for name in self._operation.inputs:
            if name in arguments and not self._operation.is_weight(name):
                request.add_input(name, arguments[name], self._device)
        size, route = ctypes.c_size_t(), abi.qc_route()
        checked(library().qc_prepared_plan, self._handle, request.call, size, route)
        self.route = f"{text(route.backend)} {text(route.path)}".strip()

        def allocate(tensor: abi.qc_tensor) -> Array:
            array = arrays.empty(tensor, self._device)
            tensor.data = arrays.address(array)
            return array

        outputs = request.outputs(allocate)
        room = abi.qc_tensor(None, abi.QC_U8, 1, (size.value + WORKSPACE_ALIGNMENT,))
        workspace = allocate(room)
        request.call.workspace = room.data + -room.data % WORKSPACE_ALIGNMENT
        request.call.stream = stream
        checked(library().qc_prepared_run, self._handle, request.call)
        del workspace  # torch gives it only to later work on the same stream
        return outputs

    def _run(self, arrays: Arrays, x: Array, inputs: dict[str, Any], stream: int | None) -> Any:
        device = arrays.device_of(x)
        if not self._handle and not self._op:
            linear = dtype_name(x.dtype) != "float32" or self._layer.get("bias") is not None
            self._operation = find_operation(self._format, default_product(self._format, linear))
        arguments = gather(self._operation, (x, self._layer), inputs)
        if fixed := [name for name in inputs if self._operation.is_weight(name)]:
            raise TypeError(f"{fixed[0]} cannot change between calls; put it in the layer")
        if not self._handle:
            self._handle, self._device = self._prepare(arguments, device), device
            changing = [n for n in self._operation.inputs if not self._operation.is_weight(n)]
            self._layer = {name: self._layer.get(name) for name in changing}
        if device != self._device:
            raise ValueError(f"the weights are on {self._device}, but the input is on {device}")
        return self._queue(arrays, arguments, stream)

    def __call__(self, x: Array, **inputs: Array) -> Any:
        """`x` is the operation's first input. A product's may have any leading dimensions."""
        arrays = arrays_of(self._operation.first_input or "x", x)
        is_product = self._operation.first_input == "x" and "y" in self._operation.outputs
        if is_product and x.ndim not in (0, 2):
            y = self(x.reshape(-1, x.shape[-1]), **inputs)
            return y.reshape(*x.shape[:-1], y.shape[-1])
        if arrays.device_of(x) == "cpu":
            return self._run(arrays, x, inputs, None)
        with arrays.module.cuda.device(x.device):
            return self._run(arrays, x, inputs, arrays.module.cuda.current_stream().cuda_stream)
