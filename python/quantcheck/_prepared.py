"""Our fast kernels on the caller's arrays, with no copy through the host."""

import ctypes
import dataclasses
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from . import _abi as abi
from ._arrays import FLOAT8_CODES, Array, Arrays, arrays_of, dtype_name
from ._catalog import Operation, default_product, find_operation, format_info, named
from ._eager import WORKSPACE_ALIGNMENT, EagerProduct
from ._library import ArgumentError, Error, UnsupportedError, checked, fetch, library, text
from ._operations import Request, gather, open_backend

TABLES = ("g_idx", "perm", "signs")

# Threads that share a Prepared repack it once. A lock of its own would keep it from being pickled.
_repacking = threading.RLock()


def _renew_lock() -> None:
    global _repacking
    _repacking = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)

# An operator of torch takes only tensors and numbers, so it finds its Prepared here by a number.
BY_NUMBER: "weakref.WeakValueDictionary[int, Prepared]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
MOST_EAGER_SHAPES = 256


@dataclasses.dataclass(frozen=True)
class _State:
    """All that the first call changes, so that another thread sees all of it or none."""

    operation: Operation
    layer: dict[str, Any]  # once the weights are repacked, only the rest
    handle: ctypes.c_void_p | None = None
    device: str = ""
    # The inputs that came as bytes, and the 8-bit floats that they stand for.
    labels: dict[str, int] = dataclasses.field(default_factory=dict)


def _arguments(
    operation: Operation, x: Array, layer: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    arguments = gather(operation, (x, layer), inputs)
    if fixed := [name for name in inputs if operation.is_weight(name)]:
        raise TypeError(f"{fixed[0]} cannot change between calls; put it in the layer")
    return arguments


def _is_product(operation: Operation) -> bool:
    return operation.is_sum or "bias" in operation.inputs


def _check_tables(operation: Operation, arguments: dict[str, Any]) -> None:
    """A GPU kernel trusts the indices in tables such as g_idx, so those are checked on the host."""
    tables = [name for name in TABLES if name in arguments]
    if not tables:
        return
    request = Request(operation)
    request.set_parameters(arguments)
    for name in filter(arguments.__contains__, operation.inputs):
        request.add_input(name, arguments[name], "cpu", with_data=name in tables)
    request.label_bytes()
    checked(library().qc_plan, request.call)
    checked(library().qc_check_tables, request.call)


def _count_outputs(layer: Mapping[str, Any], format: str) -> int | None:
    """N, from the shapes of a groupwise layer; None if they do not give it."""
    if not format_info(format).groupwise:
        return None
    request = Request(find_operation(format, "dequantize"))
    try:
        request.set_parameters(gather(request.operation, (layer,), {}))
        for name in request.operation.inputs:
            if layer.get(name) is not None:
                request.add_input(name, layer[name], "cpu", with_data=False)
        request.label_bytes()
        checked(library().qc_plan, request.call)
    except (Error, TypeError, ValueError):
        return None  # the first call names the fault
    return int(request.call.n)


class Prepared:
    """An operation whose weights are repacked once for one of our backends.

        product = quantcheck.Prepared(layer, format="gptq_v2")
        y = product(x)

    The first call prepares the weights for the dtype and device of x. On a GPU later calls queue
    work on torch's current stream, and can be captured in a graph. torch.compile takes a product as
    the operator `quantcheck::linear`. Threads may share it from the start.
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
        self._format, self._op, self._backend = format, op, backend
        operation = find_operation(format, op or default_product(format, False))
        self._state = _State(operation, dict(layer))
        # torch's operator needs N, and describes only a y that is like x.
        self._outputs = _count_outputs(layer, format) if self._is_linear() else None
        self._enrol()

    def _enrol(self) -> None:
        self._eager: dict[tuple[Any, ...], EagerProduct] = {}
        self._number = next(_numbers)
        BY_NUMBER[self._number] = self
        if "torch" in sys.modules:
            from . import _torch_op  # noqa: F401

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_eager": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._enrol()

    def _prepare(self, request: Request, device: str) -> ctypes.c_void_p:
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

    def _first_state(self, fresh: _State, x: Array, inputs: dict[str, Any], device: str) -> _State:
        operation, layer = fresh.operation, fresh.layer
        if not self._op:
            linear = dtype_name(x.dtype) != "float32" or layer.get("bias") is not None
            operation = find_operation(self._format, default_product(self._format, linear))
        arguments = _arguments(operation, x, layer, inputs)
        request = Request(operation)
        request.set_parameters(arguments)
        for name in filter(arguments.__contains__, operation.inputs):
            request.add_input(name, arguments[name], "cpu", with_data=operation.is_weight(name))
        request.label_bytes()
        labels = {name: a.tensor.dtype for name, a in named(request.call.inputs).items()}
        handle = self._prepare(request, device)
        changing = {n: layer.get(n) for n in operation.inputs if not operation.is_weight(n)}
        parameters = {n: inputs.get(n, layer.get(n)) for n in operation.parameters}
        return _State(operation, changing | parameters, handle, device, labels)

    def _queue(
        self, state: _State, arrays: Arrays, arguments: dict[str, Any], stream: int | None
    ) -> Any:
        request = Request(state.operation)
        for name in state.operation.inputs:
            if name in arguments and not state.operation.is_weight(name):
                request.add_input(name, arguments[name], state.device)
        for name, argument in named(request.call.inputs).items():
            if argument.tensor.dtype == abi.QC_U8 and state.labels.get(name) in FLOAT8_CODES:
                argument.tensor.dtype = state.labels[name]
        size, route = ctypes.c_size_t(), abi.qc_route()
        checked(library().qc_prepared_plan, state.handle, request.call, size, route)
        self.route = f"{text(route.backend)} {text(route.path)}".strip()

        def allocate(tensor: abi.qc_tensor) -> Array:
            array = arrays.empty(tensor, state.device)
            tensor.data = arrays.address(array)
            return array

        outputs = request.outputs(allocate)
        room = abi.qc_tensor(None, abi.QC_U8, 1, (size.value + WORKSPACE_ALIGNMENT,))
        workspace = allocate(room)
        request.call.workspace = room.data + -room.data % WORKSPACE_ALIGNMENT
        request.call.stream = stream
        # A product stays asynchronous. Other operations have data that their format refuses.
        waits = state.device != "cpu" and not _is_product(state.operation)
        if waits and not arrays.module.cuda.is_current_stream_capturing():
            self._run_and_wait(state, arrays, arguments, request)
        else:
            checked(library().qc_prepared_run, state.handle, request.call)
        del workspace  # torch gives it only to later work on the same stream
        return outputs

    @staticmethod
    def _run_and_wait(
        state: _State, arrays: Arrays, arguments: dict[str, Any], request: Request
    ) -> None:
        _check_tables(state.operation, arguments)
        refused = arrays.module.zeros(1, dtype=arrays.module.int32, device=state.device)
        request.call.refused = arrays.address(refused)
        checked(library().qc_prepared_run, state.handle, request.call)
        if refused.item():
            refusal = ArgumentError(
                f"{state.operation} refuses a value of its input, such as a NaN or a code that is "
                "too large; the same call on the CPU names it"
            )
            refusal.kind = "value"
            raise refusal

    def _run(self, arrays: Arrays, x: Array, inputs: dict[str, Any], stream: int | None) -> Any:
        device = arrays.device_of(x)
        if not self._state.handle:
            with _repacking:
                if not self._state.handle:
                    self._state = self._first_state(self._state, x, inputs, device)
        state = self._state
        if device != state.device:
            raise ValueError(f"the weights are on {state.device}, but the input is on {device}")
        return self._queue(
            state, arrays, _arguments(state.operation, x, state.layer, inputs), stream
        )

    def _call_with_checks(self, x: Array, inputs: dict[str, Any]) -> Any:
        operation = self._state.operation
        arrays = arrays_of(operation.first_input or "x", x)
        is_product = operation.first_input == "x" and "y" in operation.outputs
        # Scales of x, and routings, refer to its rows as they are.
        has_row_tables = "activations" in operation.parameters or "experts" in operation.parameters
        if is_product and not has_row_tables and x.ndim not in (0, 2):
            y = self._call_with_checks(x.reshape(-1, x.shape[-1]), inputs)
            return y.reshape(*x.shape[:-1], y.shape[-1])
        if arrays.device_of(x) == "cpu":
            return self._run(arrays, x, inputs, None)
        with arrays.module.cuda.device(x.device):
            return self._run(arrays, x, inputs, arrays.module.cuda.current_stream().cuda_stream)

    def _is_linear(self) -> bool:
        """Whether it is a product that needs nothing but x for each call."""
        operation, layer = self._state.operation, self._state.layer
        others = [name for name in operation.inputs if not operation.is_weight(name)][1:]
        needs_more = any(
            layer.get(name) is not None or not operation.inputs[name] & abi.QC_ARG_OPTIONAL
            for name in others
        )
        is_product = operation.first_input == "x" and list(operation.outputs) == ["y"]
        return is_product and _is_product(operation) and not needs_more

    def _multiply(self, x: Array) -> Any:
        """For a torch tensor. The first call on a shape makes the checks, and keeps its plan."""
        key = x.shape, x.dtype, x.device
        if (product := self._eager.get(key)) and product.takes(x):
            self.route = product.route
            return product.run(x)
        y = self._call_with_checks(x, {})
        if not product and self._is_linear() and x.numel() > 0:
            if len(self._eager) >= MOST_EAGER_SHAPES:
                self._eager = {}
            self._outputs = y.shape[-1]
            self._eager[key] = EagerProduct(self._state.handle, self._state.operation, x, y)
        return y

    def __call__(self, x: Array, **inputs: Array) -> Any:
        """`x` is the operation's first input. A product's may have any leading dimensions."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(x, torch.Tensor):
            return self._call_with_checks(x, inputs)
        if not torch.compiler.is_compiling():
            return self._call_with_checks(x, inputs) if inputs else self._multiply(x)
        if inputs or self._outputs is None:
            # The operator cannot describe this call, so it runs between two graphs.
            return torch.compiler.disable(self.__call__)(x, **inputs)
        from . import _torch_op

        return _torch_op.linear(x, self._number, self._outputs)
