"""Kernels for AWQ in numpy, written from docs/formats/awq.md."""

import numpy as np
import pytest
from kernels import product

import quantcheck

AWQ = {"format": "awq", "dtype": "f32", "arrays": "numpy", "shapes": [(3, 24, 96)]}
NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def outputs(words, nibbles):
    shifts = 4 * np.array(nibbles, dtype=np.int32)
    return ((words[..., None] >> shifts) & 15).reshape(len(words), -1)


def multiply(x, layer, q, zeros):
    group = np.arange(len(q)) // (len(q) // len(zeros))
    scales = layer["scales"][group]
    return product(x, (q - zeros[group]).astype(scales.dtype) * scales, layer["bias"])


def gemm(x, layer, nibbles=NIBBLE_OF_OUTPUT):
    return multiply(x, layer, outputs(layer["qweight"], nibbles), outputs(layer["qzeros"], nibbles))


def test_a_kernel_on_the_packed_tensors_passes():
    report = quantcheck.verify(gemm, **AWQ)
    assert report.passed, report


def test_a_kernel_on_the_unpacked_codes_passes():
    report = quantcheck.verify(lambda x, w: multiply(x, w, w["q"].T, w["zeros"]), **AWQ)
    assert report.passed, report


@pytest.mark.parametrize("nibbles", [[0, 1, 2, 3, 4, 5, 6, 7], [0, 2, 4, 6, 1, 3, 5, 7]])
def test_a_wrong_order_of_nibbles_is_named(nibbles):
    report = quantcheck.verify(lambda x, layer: gemm(x, layer, nibbles), **AWQ)
    assert not report.passed
    assert "code-order" in report.json


def test_the_codes_0_to_7_pack_as_the_manual_says():
    q = np.arange(8, dtype=np.uint8)[:, None]
    packed = quantcheck.awq.pack(q, q.T.astype(np.int32))
    assert packed["qweight"].tolist() == packed["qzeros"].tolist() == [[0x75316420]]
