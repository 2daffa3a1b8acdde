"""Times the x86 backend beside ggml, in turns, on one thread and on all.

    python studies/cpu_peers.py avx512vnni=GGML_NATIVE avx2=GGML_AVX2

Each argument names one of our levels, and the folder of a libggml-cpu.so built for it. docs/cpu.md
says how to build them. ggml's time is that of its faster buffer type, plain or repacked.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

import quantcheck
from quantcheck._eager import WORKSPACE_ALIGNMENT
from quantcheck._library import checked, library
from quantcheck._operations import Request

GGML_F32 = 0
GGML_TYPES = {"q4_0": 2, "q8_0": 8, "q4_k": 12, "q6_k": 14}
FORMATS = [*GGML_TYPES, "mxfp4", "nf4"]
DISTINCT_ROWS = 256  # quantizing is slow, so the weights repeat
CONTEXT_BYTES = 1 << 20
LEAST_TURNS = 3
# ggml rounds x to 8 bits, so the two products differ by about a hundredth.
LARGEST_DIFFERENCE = 0.03

Product = Callable[[], Any]
Times = list[float]  # milliseconds, one for each turn


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, folder: Path, threads: int) -> None:
        self.library = ctypes.CDLL(str(folder.resolve() / "libggml-cpu.so"))
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, c_int(threads))

    def call(self, name: str, *arguments: Any, result: Any = c_void_p) -> Any:
        """Plain integers are passed as 64 bits, which suits pointers and sizes."""
        function = getattr(self.library, f"ggml_{name}")
        function.restype = result
        return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))

    def quantize(self, format: str, weight: Any) -> Any:
        kind, (n, k) = c_int(GGML_TYPES[format]), weight.shape
        blocks = np.empty((n, self.call("row_size", kind, k)), np.uint8)
        self.call("quantize_chunk", kind, weight.ctypes.data, blocks.ctypes.data, 0, n, k, None)
        return blocks

    def buffer_types(self) -> list[int]:
        device = self.call("backend_get_device", self.backend)
        name = c_char_p(b"ggml_backend_dev_get_extra_bufts")
        address = self.call("backend_reg_get_proc_address", self.call("backend_cpu_reg"), name)
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        found = [self.call("backend_cpu_buffer_type")]
        while extra := extras[len(found) - 1]:
            found.append(extra)
        return found

    def context(self) -> int:
        return int(self.call("init", InitParams(CONTEXT_BYTES, None, True)))

    def weights(self, format: str, blocks: Any, k: int) -> list[int]:
        """A tensor in each buffer type that has a kernel for the format."""
        found = []
        for buffer_type in self.buffer_types():
            layer, rest = self.context(), self.context()
            w = self.call("new_tensor_2d", layer, c_int(GGML_TYPES[format]), k, len(blocks))
            x = self.call("new_tensor_2d", rest, c_int(GGML_F32), k, 1)
            self.call("backend_alloc_ctx_tensors_from_buft", layer, buffer_type)
            target = self.call("mul_mat", rest, w, x)
            if self.call("backend_supports_op", self.backend, target, result=c_bool):
                self.call("backend_tensor_set", w, blocks.ctypes.data, 0, blocks.nbytes)
                found.append(w)
        return found

    def product(self, w: int, x: Any, n: int) -> Product:
        (m, k), rest = x.shape, self.context()
        source = self.call("new_tensor_2d", rest, c_int(GGML_F32), k, m)
        target = self.call("mul_mat", rest, w, source)
        self.call("backend_alloc_ctx_tensors", rest, self.backend)
        self.call("backend_tensor_set", source, x.ctypes.data, 0, x.nbytes)
        graph = self.call("new_graph", rest)
        self.call("build_forward_expand", graph, target)
        data = ctypes.cast(self.call("get_data", target), ctypes.POINTER(ctypes.c_float))
        y = np.ctypeslib.as_array(data, (m, n))

        def run() -> Any:
            self.call("backend_graph_compute", self.backend, graph)
            return y

        return run


def make_layer(ggml: Ggml, format: str, n: int, k: int) -> dict[str, Any]:
    rows = np.random.default_rng(0).standard_normal((DISTINCT_ROWS, k), np.float32)
    if format in GGML_TYPES:
        blocks = ggml.quantize(format, rows)
        return {"blocks": np.resize(blocks, (n, blocks.shape[1]))}
    layer = getattr(quantcheck, format).quantize(np.resize(rows, (n, k)), backend="x86")
    return dict(layer, n=n, k=k)


def our_product(prepared: quantcheck.Prepared, x: Any, n: int) -> Product:
    """Like ggml's, it is one call into C, on buffers that exist already."""
    handle, operation = prepared._state.handle, prepared._state.operation
    request, size = Request(operation), c_size_t()
    request.add_input("x", x, "cpu")
    checked(library().qc_prepared_plan, handle, request.call, size, None)
    y = np.empty((len(x), n), np.float32)
    room = np.empty(size.value + WORKSPACE_ALIGNMENT, np.uint8)
    workspace = room[-room.ctypes.data % WORKSPACE_ALIGNMENT :]

    def run() -> Any:
        addresses = x.ctypes.data, y.ctypes.data, workspace.ctypes.data
        planned = ctypes.addressof(request.call)
        checked(library().qc_prepared_multiply, handle, planned, *addresses, None)
        return y

    return run


class Contenders:
    """One format's layer, as each library holds it."""

    def __init__(self, ggml: Ggml, format: str, n: int, k: int) -> None:
        layer = make_layer(ggml, format, n, k)
        self.ggml, self.format, self.n = ggml, format, n
        self.ours = quantcheck.Prepared(layer, format, backend="x86")
        self.ours(np.zeros((1, k), np.float32))
        self.theirs = ggml.weights(format, layer["blocks"], k) if format in GGML_TYPES else []

    def products(self, x: Any) -> list[Product]:
        """Ours comes first. Each has been called once, and they agree."""
        ours = our_product(self.ours, x, self.n)
        theirs = [self.ggml.product(w, x, self.n) for w in self.theirs]
        expected = ours()
        for product in theirs:
            difference = np.sqrt(np.sum((product() - expected) ** 2) / np.sum(expected**2))
            if not difference < LARGEST_DIFFERENCE:
                sys.exit(f"{self.format}: ggml's product differs from ours by {difference:.3f}")
        return [ours, *theirs]


def time_in_turns(products: list[Product], arguments: argparse.Namespace) -> list[Times]:
    """The other contenders push each one's weights out of the cache between calls."""
    clock = time.thread_time if arguments.thread_time else time.perf_counter
    times: list[Times] = [[] for _ in products]
    end = time.monotonic() + arguments.seconds
    while len(times[0]) < LEAST_TURNS or time.monotonic() < end:
        for product, its_times in zip(products, times, strict=True):
            start = clock()
            product()
            its_times.append(1000 * (clock() - start))
    return times


def speedup(ours: Times, other: Times) -> float:
    """Within each turn, since the speed of a shared machine drifts."""
    return statistics.median(theirs / mine for mine, theirs in zip(ours, other, strict=True))


def time_level(level: str, folder: Path, threads: int, arguments: argparse.Namespace) -> None:
    ggml = Ggml(folder, threads)
    layers = [Contenders(ggml, name, arguments.n, arguments.k) for name in arguments.formats]
    for m in arguments.m:
        x = np.random.default_rng(1).standard_normal((m, arguments.k), np.float32)
        entries = {layer.format: layer.products(x) for layer in layers}
        products = [product for entry in entries.values() for product in entry]
        times = dict(zip(products, time_in_turns(products, arguments), strict=True))
        for name, (ours, *theirs) in entries.items():
            best = min((times[product] for product in theirs), key=statistics.median, default=None)
            peer = " | "
            if best:
                peer = f"{statistics.median(best):.2f} | {speedup(times[ours], best):.2f}"
            row = f"{level} | {threads} | {m} | {name} | {statistics.median(times[ours]):.2f}"
            over_first = speedup(times[ours], times[products[0]])
            print(f"| {row} | {peer} | {over_first:.2f} | {len(times[ours])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("builds", nargs="+", metavar="LEVEL=FOLDER")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, len(os.sched_getaffinity(0))])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("-m", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("-n", type=int, default=14336)
    parser.add_argument("-k", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=3, help="for each M; at least three turns")
    parser.add_argument(
        "--thread-time", action="store_true", help="for one thread on a busy machine"
    )
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        level, folder = arguments.one[0].split("=", 1)
        time_level(level, Path(folder), int(arguments.one[1]), arguments)
        return
    headings = ["level", "threads", "M", "format", "ours, ms", "ggml, ms", "speed ÷ ggml's"]
    headings += [f"speed ÷ our {arguments.formats[0]}'s", "turns"]
    print(f"| {' | '.join(headings)} |")
    print("| --- " * len(headings) + "|", flush=True)
    # Both libraries read their level and their threads once, so each pair gets a process.
    for build in arguments.builds:
        for threads in map(str, arguments.threads):
            settings = {"QUANTCHECK_X86_LEVEL": build.split("=")[0], "OMP_NUM_THREADS": threads}
            settings["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin
            command = [sys.executable, *sys.argv, "--one", build, threads]
            subprocess.run(command, env=os.environ | settings, check=True)


if __name__ == "__main__":
    main()
