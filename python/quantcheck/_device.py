"""A qc_device whose memory Python owns, so an array that a kernel keeps stays safe to read."""

import bisect
import contextlib
import ctypes
import mmap
from typing import Any

from . import _abi as abi
from ._arrays import Array, Arrays
from ._callbacks import Bridge, fill_slots
from ._library import library


class Blocks:
    """The live allocations, found by any address inside them."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._blocks: dict[int, Any] = {}

    def add(self, start: int, block: Any) -> None:
        bisect.insort(self._starts, start)
        self._blocks[start] = block

    def remove(self, start: int | None) -> None:
        if start:
            self._starts.remove(start)
            del self._blocks[start]

    def find(self, address: int | None) -> tuple[Any, int]:
        """The block and the offset in it; None and 0 for other memory."""
        index = bisect.bisect_right(self._starts, address or 0) - 1
        if address and index >= 0:
            start = self._starts[index]
            if address - start < len(self._blocks[start]):
                return self._blocks[start], address - start
        return None, 0


class HostDevice:
    name = "cpu"

    def __init__(self, bridge: Bridge, arrays: Arrays) -> None:
        self.arrays = arrays
        self.blocks = Blocks()
        self.table = abi.qc_device.from_buffer_copy(library().qc_host_device().contents)
        fill_slots(
            self.table,
            allocate=bridge.status(self._allocate, abi.QC_ERROR_MEMORY),
            release=lambda _, memory: self.blocks.remove(memory),
        )

    def _allocate(self, _: int, size: int, memory: Any) -> None:
        block = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # it is only advice, against the cost of page faults
            block.madvise(mmap.MADV_HUGEPAGE)
        memory[0] = ctypes.addressof(ctypes.c_char.from_buffer(block))
        self.blocks.add(memory[0], block)

    def expose(self, tensor: abi.qc_tensor) -> Array:
        """An array for the user: a view of memory that is ours, or else a copy."""
        block, offset = self.blocks.find(tensor.data)
        if block is None:
            return self.arrays.copy(self.arrays.borrow(tensor))
        return self.arrays.view(tensor, block, offset)

    def store(self, tensor: abi.qc_tensor, array: Array) -> None:
        self.arrays.assign(self.arrays.borrow(tensor), array)

    def on(self, stream: int | None) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def status_of_exception(self) -> int:
        """What an exception from the kernel means, just now."""
        return abi.QC_ERROR_VALUE
