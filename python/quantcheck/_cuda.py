"""A qc_device made of torch's allocator, streams and graphs. A kernel can then allocate while it
is captured, and the library needs no CUDA module."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

from . import _abi as abi
from ._arrays import Array, Arrays, shape_of, strides_of
from ._callbacks import Bridge, StatusError, fill_slots
from ._device import Blocks
from ._library import text

GRANULE = 256
# No GPU's clock is faster, so a delay is at least as long as asked.
CYCLES_PER_SECOND = 3e9


def _do(work: Callable[..., int], argument: int | None) -> None:
    error = abi.qc_error()
    status = work(argument, error)
    if status != abi.QC_OK:
        raise StatusError(status, text(error.message))


class CudaDevice:
    def __init__(self, bridge: Bridge, arrays: Arrays, name: str) -> None:
        self.arrays = arrays
        self.torch = torch = arrays.module
        if not torch.cuda.is_available():
            raise RuntimeError(f'torch sees no GPU, so device="{name}" cannot be checked here')
        index = torch.device(name).index
        self.name = f"cuda:{torch.cuda.current_device() if index is None else index}"
        self.blocks = Blocks()
        self._streams: dict[int | None, Any] = {None: torch.cuda.default_stream(self.name)}
        self._graphs: dict[int, Any] = {}
        self._capturing = False

        facts = torch.cuda.get_device_properties(self.name)
        self.table = abi.qc_device(b"cuda", facts.name.encode(), False, facts.L2_cache_size)
        fallible: dict[str, Callable[..., None]] = {
            "allocate": self._allocate,
            "copy": self._copy,
            "fill": self._fill,
            "synchronize": lambda _, stream: self._streams[stream].synchronize(),
            "time": self._time,
            "create_stream": self._create_stream,
            "delay": self._delay,
            "capture": self._capture,
            "replay": self._replay,
        }
        fill_slots(
            self.table,
            **{slot: bridge.status(f, abi.QC_ERROR_DEVICE) for slot, f in fallible.items()},
            release=self._release,
            destroy_stream=lambda *_: None,  # torch lends streams from a pool
            destroy_graph=lambda _, graph: self._graphs.pop(graph),
        )

    def expose(self, tensor: abi.qc_tensor) -> Array:
        block, offset = self.blocks.find(tensor.data)
        if block is None:
            return self.arrays.empty(tensor, self.name)  # only an empty tensor has no block
        elements = block.view(self.arrays.dtype(tensor.dtype))
        return elements.as_strided(
            shape_of(tensor), strides_of(tensor), offset // elements.element_size()
        )

    def store(self, tensor: abi.qc_tensor, array: Array) -> None:
        self.arrays.assign(self.expose(tensor), array)

    def on(self, stream: int | None) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], self.torch.cuda.stream(self._streams[stream]))

    def status_of_exception(self) -> int:
        if self._capturing:
            return abi.QC_ERROR_UNSUPPORTED  # the same call has just run outside the graph
        return abi.QC_ERROR_VALUE if self._settles() else abi.QC_ERROR_DEVICE

    def _settles(self) -> bool:
        try:
            self.torch.cuda.synchronize(self.name)
        except RuntimeError:
            return False
        return True

    def _allocate(self, _: int, size: int, memory: Any) -> None:
        size += GRANULE - size % GRANULE
        try:
            block = self.torch.empty(size, dtype=self.torch.uint8, device=self.name)
        except self.torch.cuda.OutOfMemoryError:
            raise StatusError(abi.QC_ERROR_MEMORY, f"the GPU lacks {size} free bytes") from None
        # The block may have just been freed by work that is still queued on another stream.
        self.torch.cuda.synchronize(self.name)
        memory[0] = block.data_ptr()
        self.blocks.add(memory[0], block)

    def _release(self, _: int, memory: int | None) -> None:
        self._settles()
        self.blocks.remove(memory)

    def _bytes(self, address: int, size: int) -> Array:
        block, offset = self.blocks.find(address)
        if block is None:
            return self.arrays.borrow(abi.qc_tensor(address, abi.QC_U8, 1, (size,)))
        return block[offset : offset + size]

    def _copy(self, _: int, to: int, source: int, size: int, stream: int | None) -> None:
        if size:
            with self.on(stream):
                self._bytes(to, size).copy_(self._bytes(source, size))

    def _fill(self, _: int, memory: int, value: int, size: int, stream: int | None) -> None:
        with self.on(stream):
            self._bytes(memory, size).fill_(value)

    def _time(self, _: int, stream: int | None, work: Any, argument: int, seconds: Any) -> None:
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._streams[stream])
        _do(work, argument)
        end.record(self._streams[stream])
        end.synchronize()
        seconds[0] = start.elapsed_time(end) / 1000

    def _create_stream(self, _: int, handle: Any) -> None:
        stream = self.torch.cuda.Stream(self.name)
        self._streams[stream.cuda_stream] = stream
        handle[0] = stream.cuda_stream

    def _delay(self, _: int, stream: int | None, seconds: float) -> None:
        with self.on(stream):
            self.torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))

    def _record(self, work: Callable[[], object], pool: Any) -> Any:
        graph = self.torch.cuda.CUDAGraph()
        graph.capture_begin(pool)
        self._capturing = True
        try:
            work()
        finally:
            self._capturing = False
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of an empty graph, which the checker will find
                graph.capture_end()
        return graph

    def _recover(self, pool: Any) -> None:
        """A broken capture leaves torch's allocator and its generator believing that it goes on."""
        index = self.torch.device(self.name).index
        with suppress(RuntimeError, AttributeError):  # some versions of torch do this themselves
            self.torch._C._cuda_endAllocateToPool(index, pool)
            self.torch._C._cuda_releasePool(index, pool)
        self._record(lambda: None, None)

    def _capture(self, _: int, stream: int, work: Any, argument: int, handle: Any) -> None:
        pool = self.torch.cuda.graph_pool_handle()
        with self.on(stream):
            try:
                graph = self._record(lambda: _do(work, argument), pool)
            except RuntimeError:
                self._recover(pool)
                message = "the kernel cannot be captured in a graph, as happens if it waits"
                raise StatusError(abi.QC_ERROR_UNSUPPORTED, message) from None
        handle[0] = id(graph)
        self._graphs[id(graph)] = graph

    def _replay(self, _: int, graph: int, stream: int | None) -> None:
        with self.on(stream):
            self._graphs[graph].replay()
