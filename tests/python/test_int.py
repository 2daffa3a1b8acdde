"""Kernels for `int` in numpy, written from docs/formats/int.md."""

import numpy as np
import pytest
from kernels import product

import quantcheck

INT = {"format": "int", "dtype": "f32", "arrays": "numpy", "shapes": [(3, 21, 96)]}


def fields(words, bits, count):
    shifts = np.arange(0, 32, bits, dtype=np.int32)
    return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(len(words), -1)[:, :count]


def offset_binary(field, bits):
    return field - 2 ** (bits - 1)


def twos_complement(field, bits):
    return (field ^ 2 ** (bits - 1)) - 2 ** (bits - 1)


def multiply(x, layer, q, zeros):
    group = layer["g_idx"]
    weight = (q - zeros[:, group]).astype(np.float32) * layer["scales"][:, group]
    return product(x, weight.T, layer["bias"])


def gemm(x, layer, read_code=offset_binary):
    bits, scales = layer["bits"], layer["scales"]
    q = read_code(fields(layer["packed"], bits, layer["k"]), bits)
    zeros = np.zeros(scales.shape, np.int32)
    if layer["packed_zeros"] is not None:
        zeros = offset_binary(fields(layer["packed_zeros"].T, bits, len(scales)), bits).T
    return multiply(x, layer, q, zeros)


def test_a_kernel_on_the_packed_tensors_passes():
    report = quantcheck.verify(gemm, **INT)
    assert report.passed, report


def test_a_kernel_on_the_unpacked_codes_passes():
    def unpacked(x, layer):
        assert layer["q"].dtype == layer["zeros"].dtype == np.int8
        return multiply(x, layer, layer["q"].astype(np.int32), layer["zeros"])

    report = quantcheck.verify(unpacked, **INT)
    assert report.passed, report


def test_an_offset_taken_for_twos_complement_is_named():
    report = quantcheck.verify(lambda x, layer: gemm(x, layer, twos_complement), **INT)
    assert not report.passed
    assert "two's complement" in report


@pytest.mark.parametrize("sym", [True, False])
def test_weights_survive_the_operations(sym):
    weight = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    x = np.eye(64, dtype=np.float32)
    plain = quantcheck.int.quantize(weight, bits=8, group_size=32, sym=sym)
    layer = quantcheck.int.pack(plain, bits=8) | {"scales": plain["scales"]}
    layer |= {"bits": 8, "group_size": 32, "k": 64}
    half_step = np.repeat(plain["scales"], 32, axis=1) * 0.501
    assert (abs(quantcheck.int.dequantize(layer) - weight) <= half_step).all()
    assert (abs(quantcheck.Prepared(layer, "int")(x).T - weight) <= half_step).all()
