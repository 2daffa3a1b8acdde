"""ggml's CPU kernels: pip install llama-cpp-python, or set GGML_LIB_DIR to ggml's libraries."""

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

import checks

Layer = dict[str, Any]
F32, I32 = 0, 26
# Each format's type id in ggml, and the format that x is rounded to.
FORMATS = {
    "q4_0": (2, "q8_0"),
    "q4_1": (3, "q8_1"),
    "q5_0": (6, "q8_0"),
    "q5_1": (7, "q8_1"),
    "q8_0": (8, "q8_0"),
    "q2_k": (10, "q8_k"),
    "q3_k": (11, "q8_k"),
    "q4_k": (12, "q8_k"),
    "q5_k": (13, "q8_k"),
    "q6_k": (14, "q8_k"),
    "iq4_nl": (20, "q8_0"),
    "iq4_xs": (23, "q8_k"),
    "gguf_mxfp4": (39, "q8_0"),
}
REPACKED = ["q4_0", "q2_k", "q4_k", "iq4_nl", "gguf_mxfp4"]
QUANTIZED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "gguf_mxfp4"]
THREADS = int(os.environ.get("OMP_NUM_THREADS", "4"))
CONTEXT_BYTES = 1 << 20

if not (folder := os.environ.get("GGML_LIB_DIR")):
    import llama_cpp

    folder = Path(llama_cpp.__file__).with_name("lib")
ctypes.CDLL(os.path.join(folder, "libggml-base.so"))  # the next needs it, wherever it was built
LIBRARY = ctypes.CDLL(os.path.join(folder, "libggml-cpu.so"))


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


def call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    """Calls a function of ggml. Integers and pointers travel as 64 bits, and arrays by address."""
    function = LIBRARY[name]
    function.restype = returns
    plain = (a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments)
    return function(*(c_int64(a) if isinstance(a, int) else a for a in plain))


# ggml would log each repacking.
SILENT = ctypes.CFUNCTYPE(None, ctypes.c_int, c_char_p, c_void_p)(lambda *_: None)
call("ggml_log_set", SILENT, None)
BACKEND = call("ggml_backend_cpu_init")
DEVICE = call("ggml_backend_get_device", BACKEND)
call("ggml_backend_cpu_set_n_threads", BACKEND, THREADS)
PLAIN = call("ggml_backend_cpu_buffer_type")


def repacking_buffer_type() -> int:
    registry = call("ggml_backend_cpu_reg")
    getter = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)
    name = b"ggml_backend_dev_get_extra_bufts"
    for kind in call("ggml_backend_reg_get_proc_address", registry, name, returns=getter)(DEVICE):
        if not kind:
            break
        if call("ggml_backend_buft_name", kind, returns=c_char_p) == b"CPU_REPACK":
            return kind
    raise NotImplementedError("this build does not repack")


def product(type_id: int, repack: bool, x: np.ndarray, layer: Layer) -> np.ndarray:
    """ggml_mul_mat; or, for experts, ggml_mul_mat_id and a weighted sum of its slots."""
    blocks, ids = layer["blocks"], layer.get("expert_ids")
    (m, k), n = x.shape, blocks.shape[-2]
    with ExitStack() as stack:
        weights, others = (call("ggml_init", InitParams(CONTEXT_BYTES, None, True)) for _ in "wx")
        if ids is None:
            w = call("ggml_new_tensor_2d", weights, type_id, k, n)
            inputs = {call("ggml_new_tensor_2d", others, F32, k, m): x}
            node, y = call("ggml_mul_mat", others, w, *inputs), np.empty((m, n), np.float32)
        else:
            w = call("ggml_new_tensor_3d", weights, type_id, k, n, len(blocks))
            inputs = {call("ggml_new_tensor_3d", others, F32, k, 1, m): x}
            inputs[call("ggml_new_tensor_2d", others, I32, ids.shape[1], m)] = ids
            node = call("ggml_mul_mat_id", others, w, *inputs)
            y = np.empty((*ids.shape, n), np.float32)
        kind = repacking_buffer_type() if repack else PLAIN
        for context, buffer_type in (weights, kind), (others, PLAIN):
            stack.callback(call, "ggml_free", context)
            buffer = call("ggml_backend_alloc_ctx_tensors_from_buft", context, buffer_type)
            stack.callback(call, "ggml_backend_buffer_free", buffer)
        if not call("ggml_backend_dev_supports_op", DEVICE, node, returns=c_bool):
            raise NotImplementedError("ggml does not repack this layer")
        for tensor, array in (inputs | {w: blocks}).items():
            call("ggml_backend_tensor_set", tensor, np.ascontiguousarray(array), 0, array.nbytes)
        graph = call("ggml_new_graph", others)
        call("ggml_build_forward_expand", graph, node)
        call("ggml_backend_graph_compute", BACKEND, graph)
        call("ggml_backend_tensor_get", node, y, 0, y.nbytes)
    return y if ids is None else (y * layer["expert_weights"][:, :, None]).sum(1)


def quantize(type_id: int, weight: np.ndarray, layer: Layer) -> np.ndarray:
    n, k = weight.shape
    blocks = np.empty((n, call("ggml_row_size", type_id, k)), np.uint8)
    wide = np.ascontiguousarray(weight, np.float32)
    call("ggml_quantize_chunk", type_id, wide, blocks, 0, n, k, None)
    return blocks


def dequantize(type_id: int, blocks: np.ndarray, layer: Layer) -> np.ndarray:
    count = blocks.shape[1] // call("ggml_type_size", type_id)
    weight = np.empty((len(blocks), count * call("ggml_blck_size", type_id)), np.float32)
    name = call("ggml_type_name", type_id, returns=c_char_p).decode()
    call(f"dequantize_row_{name}", np.ascontiguousarray(blocks), weight, weight.size)
    return weight


CHECKS: checks.Checks = {}


def add(name: str, kernel: Callable[..., Any], *arguments: Any, **declaration: Any) -> None:
    CHECKS[name] = functools.partial(kernel, *arguments), declaration | {"arrays": "numpy"}


for name, (type_id, activations) in FORMATS.items():
    gemm = {"format": name, "activations": activations}
    add(name, product, type_id, False, **gemm)
    add(f"{name}-experts", product, type_id, False, **gemm, experts="top-k")
    add(f"{name}-dequantize", dequantize, type_id, format=name, op="dequantize")
    if name in REPACKED:
        gemm["supports"] = lambda n: n % 8 == 0
        add(f"{name}-repacked", product, type_id, True, **gemm)
        add(f"{name}-repacked-experts", product, type_id, True, **gemm, experts="top-k")
    if name in QUANTIZED:
        add(f"{name}-quantize", quantize, type_id, format=name, op="quantize")

if __name__ == "__main__":
    checks.main(CHECKS)
