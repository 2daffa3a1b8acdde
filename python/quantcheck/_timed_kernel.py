"""A Python kernel while bench times it: what it returns is kept, and copied only to be checked."""

import ctypes
from typing import Any

from . import _abi as abi
from ._arrays import Array
from ._callbacks import Bridge, StatusError
from ._declaration import Declaration
from ._kernel import Device, Kernel, _present


class TimedKernel(Kernel):
    def __init__(self, bridge: Bridge, device: Device, declaration: Declaration) -> None:
        super().__init__(bridge, device, declaration)
        self._kept: dict[int, dict[str, Array]] = {}  # by the address of the call
        self._holders: dict[int, int] = {}  # the call that has the array at each address
        self._running = 0
        self._reuses_memory = False
        self._plain_type = getattr(self.arrays.module, self.arrays.kind.rpartition(".")[2])

    def _prepare(self, pointer: Any, state: Any) -> None:
        self._kept.clear()
        self._holders.clear()
        super()._prepare(pointer, state)

    def _run(self, pointer: Any) -> None:
        self._running = ctypes.addressof(pointer.contents)
        self._forget(self._running)
        super()._run(pointer)

    def _forget(self, call: int) -> None:
        """Lets the kernel allocate that memory again, as it would if nothing were kept."""
        for array in self._kept.pop(call, {}).values():
            self._holders.pop(self.arrays.address(array), None)

    def _lasting(self, array: Array, tensor: abi.qc_tensor) -> Array:
        """The array, or a copy that counts in the kernel's time. A kernel that returns the same
        memory again would overwrite it, and a subclass could put off its work until it is read."""
        if type(array) is self._plain_type and not self._reuses_memory:
            holder = self._holders.setdefault(self.arrays.address(array), self._running)
            if holder == self._running:
                return array
            self._reuses_memory = True
        copy = self.arrays.empty(tensor, self.device.name)
        self.arrays.assign(copy, array)
        return copy

    def _store(
        self, result: object, outputs: dict[str, abi.qc_tensor], wanted: dict[str, abi.qc_tensor]
    ) -> None:
        if wanted:
            super()._store(result, outputs, wanted)
            return
        values = self._by_name(result, outputs)
        kept = self._kept[self._running] = {}
        for name, tensor in outputs.items():
            value = values.get(name)
            if value is None and self.operation.outputs[name] & abi.QC_ARG_OPTIONAL:
                raise StatusError(abi.QC_ERROR_UNSUPPORTED, f"does not return the optional {name}")
            if type(value) is not self._plain_type:
                self._check(name, value, tensor)
            kept[name] = self._lasting(value, tensor)

    def store_outputs(self, pointer: Any) -> None:
        call = pointer.contents
        outputs = _present(call.outputs)
        with self.device.on(call.stream):
            super()._store(self._kept[ctypes.addressof(call)], outputs, outputs)
