"""Quantizers of x on their own: sound ones pass, and faulty ones fail where they should."""

import numpy as np
import pytest
from quantizers import E2M1, E4M3, alone, mx, nvfp4, static_int8, to_bf16

import quantcheck


def is_small(m, k):
    """It keeps a diagnosis short."""
    return m <= 8 and k <= 512


def check(kernel, activations, **keywords):
    keywords = {"arrays": "numpy", "shapes": [(5, 1, 200)], "op": "quantize_activations"} | keywords
    return quantcheck.verify(kernel, activations=activations, supports=is_small, **keywords)


def failed_probes(report):
    return set(report.data.backends[0].kernels[0].failed_by_probe)


def offered(report):
    declaration = report.data.findings[0].declaration
    return declaration and declaration.facts


def signed_scales(x, layer):
    codes, scales = alone(block=256)(x, layer)
    return -codes, -scales


def adds_an_epsilon(x):
    return np.abs(x) + np.float32(1e-5)


WHOLE = {"shapes": [(5, 1, 512)]}


@pytest.mark.parametrize(
    ("kernel", "activations", "facts"),
    [
        (alone(), "int8/32", {"ties": "even"}),
        (alone(rounding="away", reciprocal=True), "int8/32", {}),
        (alone(block="row", magnitude=adds_an_epsilon), "int8/row", {}),
        (alone(block="tensor", divisor=127.5), "int8/tensor", {"divisor": 127.5}),
        (alone(narrow=lambda s: s.astype(np.float16)), "int8/32", {"x_scale_dtype": "f16"}),
        (alone(element="uint8", block="row"), "uint8/row", {"ties": "even"}),
        (alone(element="e4m3", block=128, reciprocal=True), "e4m3/128", {}),
        (alone(element="e4m3", block="row", rounding="away"), "e4m3/row", {"ties": "away"}),
        (static_int8, "int8/tensor", {"quantizes": "static"}),
        (mx(E2M1), "mxfp4", WHOLE | {"ties": "even"}),
        (mx(E4M3, up=True), "mxfp8", WHOLE | {"scale_rule": "up", "format": "mxfp8"}),
        (nvfp4, "nvfp4", WHOLE),
        (nvfp4, "nvfp4", WHOLE | {"quantizes": "static"}),
        (signed_scales, "q8_k", WHOLE),
    ],
)
def test_a_sound_quantizer_passes(kernel, activations, facts):
    report = check(kernel, activations, **facts)
    assert report.passed, report


def skips_the_last_lane(x):
    return np.abs(x) * (np.arange(x.shape[1]) % 32 != 31)


def divides_zero_by_zero(x, layer):
    codes, scales = alone(element="e4m3")(x, layer)
    codes[(scales < 1e-6).repeat(32, axis=1)[:, : x.shape[1]]] = 0x7F
    return codes, scales


def flushes_subnormals(x, layer):
    codes, scales = alone(element="e4m3")(x, layer)
    return np.where(codes & 0x78, codes, 0), scales


@pytest.mark.parametrize(
    ("kernel", "activations", "facts", "probe"),
    [
        (alone(rounding="truncate"), "int8/32", {}, "rounding"),
        (alone(magnitude=lambda x: x), "int8/32", {}, "pins"),
        (alone(magnitude=skips_the_last_lane), "int8/32", {}, "pins"),
        (alone(narrow=to_bf16), "int8/32", {}, "scale"),
        (alone(narrow=lambda s: np.maximum(s, np.float32(0.01))), "int8/32", {}, "scale"),
        (divides_zero_by_zero, "e4m3/32", {}, "neighbours"),
        (flushes_subnormals, "e4m3/32", {}, "rounding"),
        (
            lambda x, layer: static_int8(x, layer, clamp=False),
            "int8/tensor",
            {"quantizes": "static"},
            "clamp",
        ),
    ],
)
def test_a_faulty_quantizer_fails_and_is_offered_no_declaration(kernel, activations, facts, probe):
    report = check(kernel, activations, **facts)
    assert probe in failed_probes(report), report
    assert offered(report) is None, report


@pytest.mark.parametrize(
    ("kernel", "activations", "facts", "right"),
    [
        (alone(divisor=127.5), "int8/32", {}, {"divisor": 127.5}),
        (alone(), "int8/32", {"divisor": 127.5}, {"divisor": None}),
        (alone(rounding="away"), "int8/32", {"ties": "even"}, {"ties": "away"}),
        (mx(E2M1, up=True), "mxfp4", WHOLE, {"scale_rule": "up"}),
    ],
)
def test_a_wrong_fact_is_corrected(kernel, activations, facts, right):
    assert offered(check(kernel, activations, **facts)) == right


@pytest.mark.parametrize(
    ("kernel", "activations"),
    [(alone(block="tensor"), "int8/tensor"), (alone(element="e4m3"), "e4m3/32"), (nvfp4, "nvfp4")],
)
def test_a_quantizer_is_timed(kernel, activations):
    facts = {"op": "quantize_activations", "activations": activations, "arrays": "numpy"}
    report = quantcheck.bench(kernel, shapes=[(5, 1, 64)], seconds=0.01, **facts)
    assert report.passed, report
    assert report.data.activations == activations
    assert report.results[0].microseconds > 0


def test_the_reference_feeds_its_own_product():
    random = np.random.default_rng(0)
    x = random.integers(-3, 4, (3, 256)).astype(np.float32)
    weight = random.integers(-3, 4, (8, 256)).astype(np.float32)
    x[:, ::128] = weight[:, ::128] = 7
    layer = quantcheck.fp8.quantize(weight) | {"activations": "e4m3/128"}
    codes, *scales = quantcheck.quantize_activations(x, activations="e4m3/128").values()
    assert (quantcheck.fp8.gemm_quantized(codes, layer, x_scales=scales[0]) == x @ weight.T).all()
    product = quantcheck.Prepared(layer, "fp8", op="gemm_quantized", backend="reference")
    assert (product(codes, x_scales=scales[0]) == x @ weight.T).all()
