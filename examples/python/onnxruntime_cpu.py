"""ONNX Runtime's low-bit operators on a CPU: pip install onnxruntime onnx"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import checks

Layer = dict[str, Any]
Product = Callable[[np.ndarray], np.ndarray]
BLOCKS = [16, 32, 64, 128, 256]
# The forms of zero points that it takes at each width.
ZEROS = {2: ["none", "packed", "float"], 4: ["none", "packed", "float"], 8: ["none", "packed"]}
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
OPTIONS = onnxruntime.SessionOptions()
OPTIONS.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "4"))
# The report has the errors already.
OPTIONS.log_severity_level = 4


def operator(name: str, dtype: Any, weights: Layer, **attributes: int) -> Product:
    """A model of one node. Its inputs after x are constants, so they are prepacked."""
    inputs = ["x", *(key if value is not None else "" for key, value in weights.items())]
    node = helper.make_node(name, inputs, ["y"], domain="com.microsoft", **attributes)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(key, element, [None, None]) for key in "xy")
    constants = [numpy_helper.from_array(weights[key], key) for key in inputs[1:] if key]
    graph = helper.make_graph([node], name, [x], [y], constants)
    model = helper.make_model(graph, opset_imports=OPSETS, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, OPTIONS, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def pack(codes: np.ndarray, bits: int, multiple: int) -> np.ndarray:
    """Pads each row to a multiple of so many codes, and packs it from the lowest bit."""
    padded = np.pad(codes.astype(np.uint8), ((0, 0), (0, -codes.shape[1] % multiple)))
    fields = padded.reshape(len(codes), -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
    return np.bitwise_or.reduce(fields, axis=2)


def matmul_nbits(level: int, zeros: str, g_idx: bool, layer: Layer) -> Product:
    (n, k), bits, block, scales = (
        layer["q"].shape,
        layer["bits"],
        layer["group_size"],
        layer["scales"],
    )
    if len(scales) != -(-k // block):
        raise NotImplementedError("it takes one scale for each block of K")
    points = {
        "none": None,
        "packed": pack(layer["zeros"].T, bits, 8 // bits),
        "float": layer["zeros"].T.astype(scales.dtype),
    }
    weights = {
        "B": pack(layer["q"], bits, block).reshape(n, len(scales), -1),
        "scales": scales.T,
        "zero_points": points[zeros],
        "g_idx": layer["g_idx"] if g_idx else None,
        "bias": layer["bias"],
    }
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    return operator("MatMulNBits", scales.dtype, weights, accuracy_level=level, **sizes)


def signed_nbits(level: int, layer: Layer) -> Product:
    middle = np.int32(1 << (layer["bits"] - 1))
    unsigned = {"q": layer["q"] + middle, "zeros": layer["zeros"].T + middle}
    return matmul_nbits(level, "packed", False, layer | unsigned | {"scales": layer["scales"].T})


def dynamic_quantize_matmul(layer: Layer) -> Product:
    weights = {"B": layer["q"].T, "scales": layer["scales"][:, 0], "zeros": layer["zeros"][:, 0]}
    return operator("DynamicQuantizeMatMul", np.float32, weights | {"bias": layer["bias"]})


def matmul_bnb4(layer: Layer) -> Product:
    weights = {"B": layer["packed"], "absmax": layer["absmax"]}
    sizes = {"K": layer["k"], "N": layer["n"], "block_size": layer["block_size"]}
    quant_type = ["fp4", "nf4"].index(layer["quant_type"])
    return operator("MatMulBnb4", np.float32, weights, quant_type=quant_type, **sizes)


def run(x: np.ndarray, product: Product) -> np.ndarray:
    return product(x)


def nbits(bits: int, level: int, zeros: str, g_idx: bool = False, **more: Any) -> Layer:
    return {
        "format": "gptq_v2",
        "prepare": functools.partial(matmul_nbits, level, zeros, g_idx),
        "bits": bits,
        "dtype": ["f32", "f16"],
        "group_sizes": BLOCKS,
        "symmetric": True if zeros == "none" else None,
        "act_order": None if g_idx else False,
    } | more


def at_level_4(block: int) -> Layer:
    """The blocks of x are as long as those of W."""
    return {"activations": f"int8/{block}", "group_sizes": [block], "may_skip": True}


DECLARATIONS: dict[str, Layer] = {}
for bits, kinds in ZEROS.items():
    for zeros in kinds:
        stem = f"{bits}bit-zeros-{zeros}"
        for level in range(4):
            DECLARATIONS[f"{stem}-level{level}"] = nbits(bits, level, zeros)
        for block in BLOCKS:
            DECLARATIONS[f"{stem}-level4-block{block}"] = nbits(bits, 4, zeros, **at_level_4(block))
        # It refuses g_idx with the others.
        if bits == 4 or (bits == 2 and zeros != "float"):
            DECLARATIONS[f"{stem}-g_idx"] = nbits(bits, 0, zeros, g_idx=True)

# GPTQ's N fills whole words, where that of `int` may be odd.
for bits in 4, 8:
    for level, more in (0, {}), (4, at_level_4(32)):
        any_n = {"format": "int", "prepare": functools.partial(signed_nbits, level)}
        DECLARATIONS[f"{bits}bit-any-n-level{level}"] = nbits(bits, level, "packed", **more) | any_n

DECLARATIONS["dynamic"] = {"format": "int", "prepare": dynamic_quantize_matmul, "dtype": "f32"}
DECLARATIONS["dynamic"] |= {"bits": 8, "group_sizes": [-1], "act_order": False}
DECLARATIONS["dynamic"] |= {"activations": "uint8/tensor"}
for table in "nf4", "fp4":
    DECLARATIONS[table] = {"format": "nf4", "quant_type": table, "prepare": matmul_bnb4}
    DECLARATIONS[table] |= {"dtype": "f32", "bias": False, "group_sizes": BLOCKS[1:]}

CHECKS: checks.Checks = {
    name: (run, declaration | {"arrays": "numpy"}) for name, declaration in DECLARATIONS.items()
}

if __name__ == "__main__":
    checks.main(CHECKS)
