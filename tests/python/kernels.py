"""Kernels in numpy, written from docs/formats/. They are importable, so they can be isolated."""

import os
import signal
import time
from pathlib import Path

import numpy as np

SMALL = [(3, 32, 128)]
GPTQ = {"format": "gptq_v2", "bits": 4, "dtype": "f32", "arrays": "numpy", "shapes": SMALL}


def nibble_rows(words):
    shifts = np.arange(0, 32, 4, dtype=np.int32)[:, None]
    return ((words[:, None, :] >> shifts) & 15).reshape(-1, words.shape[1])


def gptq_weight(layer):
    """As [K, N]."""
    zeros = nibble_rows(layer["qzeros"].T).T
    group = layer["g_idx"]
    scales = layer["scales"][group]
    return (nibble_rows(layer["qweight"]) - zeros[group]).astype(scales.dtype) * scales


def product(x, weight, bias):
    y = x.astype(np.float64) @ weight.astype(np.float64)
    return (y if bias is None else y + bias).astype(x.dtype)


def gptq_gemm(x, layer):
    return product(x, gptq_weight(layer), layer["bias"])


def drops_the_last_term(x, layer):
    return product(x[:, :-1], gptq_weight(layer)[:-1], layer["bias"])


def sym4_dequantize(q_weight, layer):
    codes = (nibble_rows(q_weight.T).T ^ 8) - 8
    return codes.astype(np.float32) * np.repeat(layer["scales"], layer["group_size"], axis=1)


def sym4_quantize(weight, layer):
    if not np.isfinite(weight).all():
        raise ValueError("the weight is not finite")
    rows, size = len(weight), layer["group_size"]
    groups = weight.astype(np.float32).reshape(rows, weight.shape[1] // size, size)
    scales = np.maximum(abs(groups).max(axis=2), np.float32(1e-9)) / np.float32(7)
    codes = np.clip(np.rint(groups / scales[..., None]), -8, 7).astype(np.int32)
    nibbles = codes.reshape(rows, weight.shape[1] // 8, 8) & 15
    words = np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.int32), axis=2)
    return {"q_weight": words, "scales": scales}


def is_armed(x):
    """True once in all processes, so that shrinking does not start one for every step."""
    trigger = Path(os.environ["TRIGGER"])
    if len(x) == 3 and trigger.exists():
        trigger.unlink()
        return True
    return False


def crashes_once(x, layer):
    if is_armed(x):
        os.kill(os.getpid(), signal.SIGKILL)
    return gptq_gemm(x, layer)


def hangs_once(x, layer):
    if is_armed(x):
        time.sleep(600)
    return gptq_gemm(x, layer)
