"""OpenVINO's products with compressed weights, which run on oneDNN: pip install openvino"""

import functools
import os
from typing import Any

import numpy as np
import openvino
from openvino import Type
from openvino import opset13 as ops

import checks

Layer = dict[str, Any]
CORE = openvino.Core()
CODES = {4: Type.u4, 8: Type.u8}


def compile_layer(x_block: int, layer: Layer) -> openvino.CompiledModel:
    """The graph that NNCF writes, which the CPU plug-in fuses into one kernel."""
    (n, k), groups = layer["q"].shape, layer["scales"].shape[1]

    def widened(codes: np.ndarray) -> Any:
        unsigned = (codes + np.int32(1 << (layer["bits"] - 1))).astype(np.uint8)
        stored = ops.constant(unsigned.reshape(n, groups, -1), CODES[layer["bits"]])
        return ops.convert(stored, Type.f32)

    levels = ops.subtract(widened(layer["q"]), widened(layer["zeros"]))
    weight = ops.multiply(levels, ops.constant(layer["scales"].reshape(n, groups, 1)))
    x = ops.parameter([-1, k], Type.f32)
    y = ops.matmul(x, ops.reshape(weight, [n, k], False), False, True)
    if layer["bias"] is not None:
        y = ops.add(y, ops.constant(layer["bias"].reshape(1, n)))
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(x_block),
        "INFERENCE_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "4"),
    }
    return CORE.compile_model(openvino.Model([y], [x]), "CPU", config)


def run(x: np.ndarray, model: openvino.CompiledModel) -> np.ndarray:
    return model(x)[0]


LAYER: Layer = {"format": "int", "arrays": "numpy", "dtype": "f32", "act_order": False}
LAYER["group_sizes"] = [32, 64, 128, -1]
INT8_X = {"activations": "int8/32", "may_skip": True}

CHECKS: checks.Checks = {}
for bits in CODES:
    plain, dynamic = ({"prepare": functools.partial(compile_layer, block)} for block in (0, 32))
    CHECKS[f"{bits}bit"] = run, LAYER | plain | {"bits": bits}
    CHECKS[f"{bits}bit-int8"] = run, LAYER | dynamic | INT8_X | {"bits": bits}

if __name__ == "__main__":
    checks.main(CHECKS)
