"""The reference operations, the vectors, Prepared and bench, on numpy arrays."""

import copy
import gc

import numpy as np
import pytest
from kernels import (
    GPTQ,
    drops_the_last_term,
    gptq_gemm,
    gptq_weight,
    sym4_dequantize,
    sym4_quantize,
)

import quantcheck

WEIGHT = np.random.default_rng(1).standard_normal((32, 256), dtype=np.float32)
X = np.random.default_rng(2).standard_normal((6, 256), dtype=np.float32)


def gptq_layer():
    parts = quantcheck.gptq_v2.quantize(WEIGHT, group_size=64, sym=np.False_)
    layer = parts | quantcheck.gptq_v2.pack(parts)
    return layer | {"group_size": 64, "g_idx": np.arange(256, dtype=np.int32) // 64, "bias": None}


def test_several_outputs_come_as_a_dict():
    layer = quantcheck.sym4.quantize(WEIGHT, group_size=32)
    np.testing.assert_equal(layer, sym4_quantize(WEIGHT, {"group_size": 32}))


def test_inputs_come_in_order_by_name_or_in_a_dict():
    layer = sym4_quantize(WEIGHT, {"group_size": 128})
    expected = sym4_dequantize(layer["q_weight"], layer | {"group_size": 128})
    dequantize = quantcheck.sym4.dequantize
    for weight in (dequantize(layer), dequantize(**layer), dequantize(*layer.values())):
        np.testing.assert_array_equal(weight, expected)


def test_gptq_round_trips_and_multiplies():
    layer = gptq_layer()
    unpacked = quantcheck.gptq_v2.unpack(layer)
    np.testing.assert_equal(unpacked, {"q": layer["q"], "zeros": layer["zeros"]})
    np.testing.assert_array_equal(quantcheck.gptq_v2.dequantize(layer).T, gptq_weight(layer))
    strided = np.repeat(X, 2, axis=1)[:, ::2]
    np.testing.assert_array_equal(quantcheck.gptq_v2.gemm(strided, layer), gptq_gemm(X, layer))


def test_an_operation_with_no_input_takes_arrays():
    rotation = quantcheck.orbit.rotation_from_seed(dim=96, arrays="numpy")
    assert sorted(rotation["perm"]) == list(range(96))
    assert rotation["block"].tolist() == [32]


def test_refusals_are_exceptions():
    with pytest.raises(quantcheck.ArgumentError) as refusal:
        quantcheck.sym4.quantize(WEIGHT, group_size=100)
    assert refusal.value.kind == "shape"
    with pytest.raises(TypeError, match="has no 'groupsize'; it takes weight, group_size"):
        quantcheck.sym4.quantize(WEIGHT, groupsize=32)
    with pytest.raises(TypeError, match="must be a torch tensor or a numpy array, not list"):
        quantcheck.sym4.quantize([[1.0]])
    with pytest.raises(TypeError, match="view packed words as int32"):
        quantcheck.sym4.dequantize(np.zeros((1, 16), np.uint32))
    with pytest.raises(TypeError, match="backend takes a string"):
        quantcheck.sym4.quantize(WEIGHT, backend=None)
    with pytest.raises(AttributeError, match="it has .*quantize"):
        quantcheck.sym4.quantise  # noqa: B018


def test_vectors_pass_sound_code_and_fail_wrong_code():
    sym4 = {"format": "sym4", "arrays": "numpy"}
    report = quantcheck.vectors(sym4_quantize, op="quantize", **sym4)
    assert report.passed, report
    assert quantcheck.vectors(sym4_dequantize, op="dequantize", **sym4).passed
    wrong = quantcheck.vectors(lambda *a: 2 * sym4_dequantize(*a), op="dequantize", **sym4)
    assert wrong.tally.failed > 0


def test_vectors_give_g_idx_even_where_the_file_has_none():
    def dequantize(qweight, layer):
        return gptq_weight(layer | {"qweight": qweight}).T

    with np.errstate(over="ignore"):
        report = quantcheck.vectors(dequantize, "gptq_v2", op="dequantize", bits=4, arrays="numpy")
    assert report.passed, report


def test_prepared_kernels_pass_the_checker():
    def prepare(layer):
        return quantcheck.Prepared(layer, "gptq_v2")

    report = quantcheck.verify(lambda x, product: product(x), prepare=prepare, **GPTQ)
    assert report.passed, report


def test_prepared_keeps_leading_dimensions_and_names_its_route():
    product = quantcheck.Prepared(gptq_layer(), "gptq_v2", backend="blas")
    y = product(X.reshape(2, 3, 256))
    np.testing.assert_allclose(y, gptq_gemm(X, gptq_layer()).reshape(2, 3, 32), atol=1e-4)
    assert product.route.startswith("blas")
    with pytest.raises(quantcheck.ArgumentError):
        product(X[:, :128])


def test_prepared_adds_the_bias_of_a_sym4_layer():
    layer = sym4_quantize(WEIGHT, {"group_size": 128}) | {"bias": np.arange(32, dtype=np.float32)}
    assert quantcheck.Prepared(layer, "sym4")(0 * X)[0].tolist() == list(range(32))


def test_a_product_that_cannot_add_the_bias_refuses_it():
    layer = sym4_quantize(WEIGHT, {"group_size": 128}) | {"bias": np.arange(32, dtype=np.float32)}
    with pytest.raises(quantcheck.ArgumentError, match="cannot add the layer's bias"):
        quantcheck.sym4.gemm(X, layer)
    with pytest.raises(quantcheck.ArgumentError, match="cannot add the layer's bias"):
        quantcheck.Prepared(layer, "sym4", op="gemm")(X)
    assert quantcheck.sym4.linear(0 * X, layer)[0].tolist() == list(range(32))
    assert not quantcheck.sym4.gemm(0 * X, layer | {"bias": None, "zero_rule": "v2"}).any()
    assert quantcheck.sym4.dequantize(layer).shape == WEIGHT.shape


def test_an_input_cannot_come_both_in_order_and_by_name():
    with pytest.raises(TypeError, match="'weight' both in order and by name"):
        quantcheck.sym4.quantize(WEIGHT, weight=2 * WEIGHT)


def test_prepared_refuses_what_it_would_ignore():
    product = quantcheck.Prepared(gptq_layer(), "gptq_v2")
    product(X)
    for fixed in ({"bias": WEIGHT[:, 0]}, {"bits": 8}):
        with pytest.raises(TypeError, match="put it in the layer"):
            product(X, **fixed)


def test_prepared_refuses_a_dtype_for_which_its_weights_are_rounded_wrongly():
    layer = quantcheck.dashq.quantize(WEIGHT) | {"out_features": 32, "quant_in_features": 256}
    product = quantcheck.Prepared(layer, "dashq")
    product(X.astype(np.float16))
    if not product.route.startswith("x86"):
        pytest.skip("only x86 rounds them beforehand")
    with pytest.raises(quantcheck.Error, match="prepared for x of another type"):
        product(X)


def test_a_copy_of_prepared_outlives_the_original():
    product = quantcheck.Prepared(gptq_layer(), "gptq_v2")
    expected = product(X)
    product = copy.copy(product)
    gc.collect()
    np.testing.assert_array_equal(product(X), expected)


def test_bench_times_only_a_kernel_that_passes():
    report = quantcheck.bench(gptq_gemm, seconds=0.01, threads=1, **GPTQ)
    assert report.passed, report
    (result,) = report.results
    assert (result.m, result.n, result.k) == GPTQ["shapes"][0]
    assert result.microseconds > 0 < result.baseline_microseconds

    report = quantcheck.bench(drops_the_last_term, **GPTQ)
    assert not report.passed
    assert report.results == []
