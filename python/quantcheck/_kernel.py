"""A Python function as a row of the kernel table."""

import ctypes
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from . import _abi as abi
from ._arrays import DTYPE_CODES, LIBRARIES, Array, arrays_named, dtype_name, shape_of
from ._callbacks import Bridge, StatusError, describe_exception, fill_slots
from ._catalog import named
from ._cuda import CudaDevice
from ._declaration import FLOATS, Declaration
from ._device import HostDevice
from ._library import checked, library, text
from ._report import Record

Device = HostDevice | CudaDevice


def open_device(bridge: Bridge, declaration: Declaration) -> Device:
    arrays = arrays_named(declaration.arrays)
    if declaration.device_kind == "cpu":
        return HostDevice(bridge, arrays)
    return CudaDevice(bridge, arrays, str(declaration.device))


def _parameters(call: abi.qc_call) -> dict[str, Any]:
    return {
        name: (p.integer, bool(p.integer), p.real, text(p.text or b""))[p.kind]
        for name, p in named(call.params).items()
    }


def _present(arguments: Any) -> dict[str, abi.qc_tensor]:
    return {name: a.tensor for name, a in named(arguments).items() if a.tensor.dtype}


def _case(call: abi.qc_call) -> Record:
    """What `supports` is told. The derived fields win, so group_size is never -1."""
    derived = {name: getattr(call, name) for name in ("m", "n", "k", "group_size", "bits")}
    if call.experts:
        ids = _present(call.inputs).get("expert_ids")
        derived |= {"expert_count": call.experts, "top_k": ids.shape[1] if ids else 0}
    return Record(
        _parameters(call) | derived,
        dtype=text(library().qc_dtype_name(call.dtype)),
        bias="bias" in _present(call.inputs),
    )


def _ask(supports: Callable[..., Any], case: Record) -> bool:
    """Passes the fields that the predicate names, or else the case whole."""
    parameters = inspect.signature(supports).parameters
    required = [p for p in parameters.values() if p.default is p.empty]
    unknown = [p.name for p in required if p.name not in case and p.kind is not p.VAR_KEYWORD]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in required)
    fields = {name: value for name, value in case.items() if takes_all or name in parameters}
    if not unknown and (fields or not parameters):
        return bool(supports(**fields))
    first = next(iter(parameters))
    if wrong := [name for name in unknown if name != first or name.lower() in case]:
        raise TypeError(f"supports cannot be given {wrong[0]!r}; a case has {', '.join(case)}")
    return bool(supports(case))


def _advice_on_type(value: object) -> str:
    if value is None:
        return "; pass out=True if the kernel writes in place"
    package = type(value).__module__
    return f'; pass arrays="{package}" if the kernel uses those' if package in LIBRARIES else ""


@dataclasses.dataclass
class _Weights:
    """One set of weights: views of the library's, and what `prepare` made of them."""

    layer: dict[str, Any]
    prepared: Any = None


class Kernel:
    """`backend` is the table to give the library. It is valid while this object lives."""

    def __init__(self, bridge: Bridge, device: Device, declaration: Declaration) -> None:
        self.bridge, self.device, self.declaration = bridge, device, declaration
        self.arrays = device.arrays
        self.operation = operation = declaration.operation()
        self._weights: dict[int, _Weights] = {}
        self._serials = itertools.count(1)
        not_needed = abi.QC_ARG_WEIGHT | abi.QC_ARG_OPTIONAL
        further_inputs = [*operation.inputs.values()][1:]
        self._needs_changing_inputs = any(not flags & not_needed for flags in further_inputs)
        self._has_quantized_x = operation.name == "gemm_quantized"

        row = abi.qc_kernel(operation.format.encode(), operation.name.encode())
        row.contract = declaration.contract()
        fill_slots(
            row,
            supports=self._supports,
            prepare=bridge.status(self._prepare, abi.QC_ERROR_STATE),
            run=bridge.status(self._run, abi.QC_ERROR_STATE),
            release=self._weights.pop,
        )
        checked(library().qc_kernel_check, row)
        function = getattr(declaration.kernel, "func", declaration.kernel)  # sees through a partial
        name = getattr(function, "__name__", type(function).__name__)
        self.backend = abi.qc_backend(
            abi.QC_ABI_VERSION, name.encode(), device.table.name, ctypes.pointer(row), 1
        )

    def _supports(self, pointer: Any) -> bool:
        call = pointer.contents
        tensors = [*_present(call.inputs).values(), *_present(call.outputs).values()]
        if not all(self.arrays.has_dtype(t.dtype) for t in tensors):
            return False
        supports = self.declaration.supports
        return not supports or self.bridge.consult(_ask, supports, _case(call))

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self.bridge.call_user(function, *arguments)
        except NotImplementedError as refusal:
            raise StatusError(abi.QC_ERROR_UNSUPPORTED, str(refusal) or "declined") from None
        except (Exception, SystemExit) as exception:
            status = self.device.status_of_exception()
            raise StatusError(status, describe_exception(exception)) from None

    def _expose(self, call: abi.qc_call, weights: bool) -> dict[str, Any]:
        present = _present(call.inputs)
        return {
            name: self.device.expose(present[name]) if name in present else None
            for name in {**self.operation.inputs, **present}
            if self.operation.is_weight(name) == weights
        }

    def _complete(self, call: abi.qc_call, layer: dict[str, Any]) -> dict[str, Any]:
        """A stored vector may leave g_idx out, but a layer always has it."""
        if "g_idx" in layer and layer["g_idx"] is None:
            module = self.arrays.module
            groups = module.arange(call.k, dtype=module.int32) // min(call.group_size, call.k or 1)
            layer["g_idx"] = self.arrays.dense(groups, self.device.name)
        return layer

    def _user_prepare(self, prepare: Callable[..., Any], layer: dict[str, Any]) -> Any:
        arrays = self.arrays
        copy = {k: arrays.copy_view(v) if arrays.is_array(v) else v for k, v in layer.items()}
        prepared = self._call(prepare, copy)
        return copy if prepared is None else prepared

    def _prepare(self, pointer: Any, state: Any) -> None:
        call = pointer.contents
        with self.device.on(call.stream):
            tensors = self._complete(call, self._expose(call, weights=True))
            if self.operation.name == "gemm":
                tensors.setdefault("bias", None)  # sym4's has none, unlike its linear
            weights = _Weights(tensors | _parameters(call))
            if self._has_quantized_x:
                weights.layer["out_dtype"] = self.arrays.dtype(call.dtype)
            if self.declaration.prepare and tensors:
                weights.prepared = self._user_prepare(self.declaration.prepare, weights.layer)
        state[0] = serial = next(self._serials)
        self._weights[serial] = weights

    def _layer(self, weights: _Weights, changing: dict[str, Any]) -> Any:
        prepare, prepared = self.declaration.prepare, weights.prepared
        if not prepare:
            return weights.layer | changing
        if changing and isinstance(prepared, dict):
            return prepared | changing
        if prepared is not None and not self._needs_changing_inputs:
            return prepared
        # There is no other way for this call's inputs to reach the kernel.
        return self._user_prepare(prepare, weights.layer | changing)

    def _run(self, pointer: Any) -> None:
        call = pointer.contents
        outputs = _present(call.outputs)
        wanted = {name: tensor for name, tensor in outputs.items() if tensor.data}
        with self.device.on(call.stream):
            changing = self._complete(call, self._expose(call, weights=False))
            first = changing.pop(self.operation.first_input or "", None)
            layer = self._layer(self._weights[call.state], changing)
            if self.declaration.out:
                self._run_into(first, layer, outputs)
            else:
                self._store(self._call(self.declaration.kernel, first, layer), outputs, wanted)

    def _run_into(self, first: Array, layer: Any, outputs: dict[str, abi.qc_tensor]) -> None:
        out = {
            name: self.device.expose(t) if t.data else self.arrays.empty(t, self.device.name)
            for name, t in outputs.items()
        }
        single = len(self.operation.outputs) == 1
        self._call(self.declaration.kernel, first, layer, [*out.values()][0] if single else {**out})
        for name, tensor in outputs.items():
            self._check(name, out[name], tensor)
            if tensor.data and self.arrays.address(out[name]) != tensor.data:
                self.device.store(tensor, out[name])

    def _by_name(self, result: object, outputs: dict[str, abi.qc_tensor]) -> Mapping[str, Any]:
        if isinstance(result, Mapping):
            return result
        if isinstance(result, tuple) and len(result) == len(self.operation.outputs) > 1:
            return dict(zip(self.operation.outputs, result, strict=True))
        if isinstance(result, tuple) and len(result) == len(outputs) > 1:
            return dict(zip(outputs, result, strict=True))
        required = [n for n in outputs if not self.operation.outputs[n] & abi.QC_ARG_OPTIONAL]
        if len(required) == 1:
            return {required[0]: result}
        message = f"returned {type(result).__name__}; expected a dict of {', '.join(outputs)}"
        raise StatusError(abi.QC_ERROR_STATE, message)

    def _store(
        self, result: object, outputs: dict[str, abi.qc_tensor], wanted: dict[str, abi.qc_tensor]
    ) -> None:
        values = self._by_name(result, outputs)
        for name, tensor in wanted.items():
            if values.get(name) is None and self.operation.outputs[name] & abi.QC_ARG_OPTIONAL:
                raise StatusError(abi.QC_ERROR_UNSUPPORTED, f"does not return the optional {name}")
            if name not in values:
                raise StatusError(abi.QC_ERROR_STATE, f"returned {list(values)}, and no {name!r}")
            value = values[name]
            if self.arrays.is_array(value):
                value = self.arrays.labelled(value, tensor.dtype)
            self._check(name, value, tensor)
            self.device.store(tensor, value)

    def _check(self, name: str, value: Any, tensor: abi.qc_tensor) -> None:
        """A copy would broadcast, convert or move a wrong result without a word."""
        if not self.arrays.is_array(value):
            got = "None" if value is None else f"{type(value).__module__}.{type(value).__name__}"
            message = (
                f"returned {got.removeprefix('builtins.')} as {name}, not a {self.arrays.kind}"
            )
            raise StatusError(abi.QC_ERROR_STATE, message + _advice_on_type(value))
        expected_dtype = dtype_name(self.arrays.dtype(tensor.dtype))
        # No input tells this kernel a type, so one that it always returns is the one it takes.
        returned = DTYPE_CODES.get(dtype_name(value.dtype))
        is_open = self._has_quantized_x and self.declaration.dtype is None
        if is_open and returned != tensor.dtype and returned in FLOATS.values():
            message = f'it returns {dtype_name(value.dtype)}, whatever layer["out_dtype"] is'
            raise StatusError(abi.QC_ERROR_UNSUPPORTED, message)
        facts = (
            ("shape", abi.QC_ERROR_SHAPE, list(value.shape), list(shape_of(tensor))),
            ("dtype", abi.QC_ERROR_DTYPE, dtype_name(value.dtype), expected_dtype),
            ("device", abi.QC_ERROR_STATE, self.arrays.device_of(value), self.device.name),
        )
        for fact, status, actual, expected in facts:
            if actual != expected:
                raise StatusError(status, f"returned {name} with {fact} {actual}, not {expected}")
