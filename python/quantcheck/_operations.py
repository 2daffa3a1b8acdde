"""The formats' operations as functions of arrays."""

import ctypes
import inspect
import itertools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from . import _abi as abi
from . import _cublas
from ._arrays import DTYPE_NAMES, FLOAT8_CODES, Array, Arrays, arrays_named, arrays_of, dtype_name
from ._catalog import Operation, find_operation, named, op_names
from ._declaration import SCALE_TYPES
from ._keywords import flag, whole_number, word
from ._library import ArgumentError, checked, fetch, library

SHORT_NAMES = {DTYPE_NAMES[code]: name for name, code in SCALE_TYPES.items()}


def open_backend(name: str) -> Any:
    if name == "cuda":
        _cublas.load()
    return fetch(library().qc_backend_open, abi.Backend, word("backend", name))


def _refuse_dropped_bias(operation: Operation, layer: Mapping[str, Any]) -> None:
    if operation.is_sum and "bias" not in operation.inputs and layer.get("bias") is not None:
        refusal = ArgumentError(f'{operation} cannot add the layer\'s bias; use the op "linear"')
        refusal.kind = "value"
        raise refusal


def gather(
    operation: Operation, values: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Arguments by name. Arrays are the inputs in order; a dict may hold more than is needed."""
    known = [*operation.inputs, *operation.parameters]
    arrays = [value for value in values if not isinstance(value, Mapping)]
    if any(extra is not None for extra in arrays[len(operation.inputs) :]):
        raise TypeError(f"{operation} takes the inputs {list(operation.inputs)}; name the rest")
    for keyword in keywords:
        if keyword not in known:
            raise TypeError(f"{operation} has no {keyword!r}; it takes {', '.join(known)}")
    if twice := [name for name in list(operation.inputs)[: len(arrays)] if name in keywords]:
        raise TypeError(f"{operation} got {twice[0]!r} both in order and by name")
    arguments = {}
    for value in values:
        if isinstance(value, Mapping):
            _refuse_dropped_bias(operation, value)
            arguments.update({name: value[name] for name in known if name in value})
    arguments |= dict(zip(operation.inputs, arrays, strict=False)) | keywords
    return {name: value for name, value in arguments.items() if value is not None}


def _parameter(name: str, kind: int, value: Any) -> abi.qc_param:
    if kind == abi.QC_PARAM_TEXT:
        text = dtype_name(value)
        return abi.qc_param(name.encode(), kind, text=SHORT_NAMES.get(text, text).encode())
    if kind == abi.QC_PARAM_BOOL:
        return abi.qc_param(name.encode(), kind, flag(name, value))
    if kind == abi.QC_PARAM_INT:
        return abi.qc_param(name.encode(), kind, whole_number(name, value, -(2**63), 2**63 - 1))
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} takes a number, not {value!r}")
    return abi.qc_param(name.encode(), kind, real=float(value))


class Request:
    """A qc_call, and the arrays that it points to."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.call = abi.qc_call(operation.format.encode(), operation.name.encode())
        self._arrays: list[Array] = []

    def set_parameters(self, arguments: Mapping[str, Any]) -> None:
        given = [name for name in self.operation.parameters if name in arguments]
        for index, name in enumerate(given):
            kind = self.operation.parameters[name]
            self.call.params[index] = _parameter(name, kind, arguments[name])

    def add_input(self, name: str, value: Array, device: str, with_data: bool = True) -> None:
        arrays = arrays_of(name, value)
        array = arrays.dense(value, device) if with_data else value
        tensor = arrays.describe(name, array)
        tensor.data = tensor.data if with_data else None
        self.call.inputs[len(self._arrays)] = abi.qc_argument(name.encode(), tensor)
        self._arrays.append(array)

    def label_bytes(self) -> None:
        """Takes uint8 inputs for 8-bit floats, where the operation has no other use for them."""
        tensors = [argument.tensor for argument in named(self.call.inputs).values()]
        plain = [tensor for tensor in tensors if tensor.dtype == abi.QC_U8]
        for codes in itertools.product((abi.QC_U8, *FLOAT8_CODES), repeat=len(plain)):
            for tensor, code in zip(plain, codes, strict=True):
                tensor.dtype = code
            trial = abi.qc_call.from_buffer_copy(self.call)
            if library().qc_plan(trial, None) != abi.QC_ERROR_DTYPE:
                return
        for tensor in plain:
            tensor.dtype = abi.QC_U8

    def outputs(self, make: Callable[[abi.qc_tensor], Array]) -> Any:
        """One array, or a dict if the operation has several outputs."""
        planned = named(self.call.outputs).items()
        made = {name: make(output.tensor) for name, output in planned if output.tensor.dtype}
        return made if len(self.operation.outputs) > 1 else next(iter(made.values()))


def _run(operation: Operation, arguments: dict[str, Any], backend: str, arrays: str | None) -> Any:
    request = Request(operation)
    request.set_parameters(arguments)
    inputs = {name: arguments[name] for name in operation.inputs if name in arguments}
    for name, value in inputs.items():
        request.add_input(name, value, "cpu")
    request.label_bytes()
    first = next(iter(inputs.items()), None)
    kind: Arrays = arrays_of(*first) if first and not arrays else arrays_named(arrays or "torch")
    device = kind.device_of(first[1]) if first and not arrays else "cpu"

    checked(library().qc_run, open_backend(backend), request.call, None)
    try:
        return request.outputs(lambda tensor: kind.dense(kind.copy(kind.borrow(tensor)), device))
    finally:
        library().qc_free_outputs(ctypes.byref(request.call))


def _signature(function: Callable[..., Any], operation: Operation) -> inspect.Signature:
    """That of `function`, with the operation's own names in place of its `**keywords`."""
    values, *options, _ = inspect.signature(function).parameters.values()
    names = [*operation.inputs, *operation.parameters]
    keywords = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in names]
    return inspect.Signature([values, *keywords, *options])


class Format:
    """A format's operations, as attributes: `quantcheck.gptq_v2.dequantize(layer)`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"<format {self._name}: {', '.join(dir(self))}>"

    def __dir__(self) -> list[str]:
        return op_names(self._name)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op.startswith("_"):
            raise AttributeError(op)
        if op not in dir(self):
            raise AttributeError(f"{self._name} has no {op!r}; it has {', '.join(dir(self))}")
        operation = find_operation(self._name, op)

        def function(
            *values: Any, backend: str = "reference", arrays: str | None = None, **keywords: Any
        ) -> Any:
            return _run(operation, gather(operation, values, keywords), backend, arrays)

        function.__name__ = function.__qualname__ = op
        vars(function)["__signature__"] = _signature(function, operation)
        function.__doc__ = (
            f"{operation}: ({', '.join([*operation.inputs, *operation.parameters])}) -> "
            f"{', '.join(operation.outputs)}"
        )
        return function
