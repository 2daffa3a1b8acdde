"""The way of the facts about formats, activations and experts: in, through a worker, and out."""

import json
import struct

import numpy as np
import pytest
from quantizers import alone, inside, int8_rows, multiply, quantize, spread, to_bf16

import quantcheck

SYM4 = {"format": "sym4", "arrays": "numpy", "shapes": [(3, 16, 256)], "group_sizes": 128}
INT8_ROWS = {"activations": "int8/row", "divisor": 127.5, "ties": "away"}


def is_small(m, n, k):
    """It keeps a diagnosis short."""
    return m <= 3 and n <= 16 and k <= 256


def check(kernel, **keywords):
    return quantcheck.verify(kernel, **SYM4 | {"supports": is_small} | keywords)


def offered(report):
    declaration = report.data.findings[0].declaration
    return declaration and declaration.facts


def exact(x, layer):
    return multiply(x, layer, x.dtype)


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"activations": "int8"}, "int8/B, uint8/B or e4m3/B.*q8_k"),
        ({"activations": "int8/0"}, "from 2 to 65536"),
        ({"activations": "e5m2/row"}, "E5M2 is not supported"),
        ({"activations": "\x1b[2J"}, r"activations is '\?'"),
        ({"op": "gemm_quantized"}, "gemm_quantized needs activations: int8/B"),
        ({"divisor": 127.5}, "divisor .* needs activations"),
        ({"activations": "e4m3/row", "divisor": 127}, "expected 448 or 240 or 224"),
        ({"activations": "q8_0", "x_scale_dtype": "f32"}, "q8_0 fixes the type"),
        ({"activations": "int8/row", "quantizes": "static"}, "must be int8/tensor"),
        ({"activations": "int8/tensor", "quantizes": "static", "divisor": 7}, "has no divisor"),
        ({"activations": "e4m3/row", "quantizes": "asymmetric"}, "has no zero point"),
        ({"activations": "int8/row", "quantizes": "yes"}, "dynamic, static or asymmetric"),
        ({"activations": "int8/row", "ties": "up"}, "either, even or away"),
        ({"activations": "int8/tensor", "batch_invariant": True}, "only a static quantizer"),
        ({"op": "gemm_quantized", "activations": "q8_0", "ties": "even"}, "ties does not apply"),
        ({"op": "dequantize", "activations": "q8_0"}, "does not apply to sym4 dequantize"),
        ({"format": "dense", "activations": "q8_0"}, "does not apply to dense gemm"),
        ({"op": "quantize_activations", "activations": "q8_0", "scale_rule": "up"}, "only mxfp8"),
        ({"sum_bits": 14}, "need activations"),
        ({"activations": "e4m3/row", "sum_bits": 32}, "expected 10 to 24"),
        ({"format": "mxfp4", "scale_range": (103, 142)}, "127 less than the byte"),
        ({"format": "mxfp4", "scale_range": 5}, "two exponents"),
        ({"format": "mxfp4", "block_size": 16}, "its scales cover 32"),
        ({"format": "mxfp8", "op": "quantize", "scale_rule": "even"}, "one of floor up$"),
        ({"format": "nf4", "quant_type": "int4"}, "one of nf4 fp4"),
        ({"format": "fp8", "block_size": 128}, "two sides"),
        ({"quant_type": "fp4"}, "quant_type does not apply"),
        ({"block_n": 128}, "block_n does not apply"),
        ({"experts": "topk"}, "one of counts masked top-k"),
        ({"experts": "masked", "expert_alignment": 16}, "needs experts to be counts"),
        ({"experts": "counts", "unrouted_slots": True}, "needs experts to be top-k"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_refused_with_the_choices(facts, message):
    with pytest.raises(ValueError, match=message):
        check(exact, group_sizes=None, **facts)


def test_the_formats_own_names_for_their_blocks_choose_the_cases():
    def blocks_seen(**facts):
        seen = set()

        def kernel(x, layer):
            seen.add(tuple(layer[name] for name in layer if name.startswith("block_")))
            raise NotImplementedError

        check(kernel, group_sizes=None, **facts)
        return seen

    assert blocks_seen(format="fp8", block_n=8, block_k=64) == {(8, 64)}
    assert blocks_seen(format="fp8", block_size=(1, -1)) == {(1, -1)}
    assert blocks_seen(format="nf4", block_size=256) == {(256,)}


@pytest.mark.parametrize("activations", ["uint8/32", "uint8/tensor"])
def test_a_quantized_x_comes_with_the_scales_of_its_own_rows(activations):
    def kernel(x, layer):
        block = 32 if layer["activations"] == "uint8/32" else "tensor"
        zeros, scales = (spread(layer[name], x, block) for name in ("x_zeros", "x_scales"))
        return multiply((x.astype(np.float32) - zeros) * scales, layer, layer["out_dtype"])

    report = check(kernel, op="gemm_quantized", activations=activations, batch_invariant=True)
    assert report.passed, report
    assert report.data.backends[0].kernels[0].batch.compared > 0


def test_an_asymmetric_x_may_be_held_as_signed_bytes():
    def kernel(x, layer):
        codes, scales, zeros, _ = quantize(x, element="uint8", block="row")
        codes, zeros = (part.astype(np.int32) - 128 for part in (codes, zeros))
        weights = layer["q"].astype(np.int32).T
        sums, offsets = (
            part.astype(np.float32) for part in (codes @ weights, zeros * weights.sum(0))
        )
        return (sums - offsets) * scales * layer["scales"].T

    layers = {"format": "int", "bits": 8, "group_sizes": -1, "symmetric": True, "act_order": False}
    facts = {"activations": "uint8/row", "dtype": "f32", "bias": False}
    report = quantcheck.verify(kernel, arrays="numpy", shapes=[(2, 16, 1579)], **layers, **facts)
    assert report.passed, report


def test_a_kernel_that_always_returns_one_type_declines_the_others():
    def kernel(x, layer):
        return multiply(x * layer["x_scales"], layer, np.float16)

    facts = {"op": "gemm_quantized", "activations": "int8/row"}
    report = check(kernel, **facts)
    assert report.passed, report
    assert report.data.backends[0].kernels[0].covered.dtypes == ["f16"]
    assert "returned y with dtype float16" in check(kernel, dtype="f32", **facts)


def test_the_facts_cross_to_a_worker_and_reach_the_report():
    report = check(int8_rows, isolate=True, sum_span=64, **INT8_ROWS)
    assert report.passed, report
    contract = report.data.backends[0].kernels[0].contract
    assert contract.items() >= (INT8_ROWS | {"sum_span": 64}).items()
    assert "divisor 127.5" in report


def test_a_replay_line_and_a_saved_case_hold_the_facts(tmp_path):
    kernel = alone(block="row", divisor=127.5, rounding="truncate")
    kernel.__name__ = "kernel"
    path = tmp_path / "case.safetensors"
    report = quantcheck.verify(
        kernel,
        op="quantize_activations",
        arrays="numpy",
        shapes=[(2, 1, 32)],
        supports=is_small,
        save_case=path,
        **INT8_ROWS,
    )
    again = eval(report.data.findings[0].replay)
    assert (again.tally.failed, again.tally.passed) == (1, 0)
    assert again.data.backends[0].kernels[0].contract.items() >= INT8_ROWS.items()
    stored = path.read_bytes()
    metadata = json.loads(stored[8 : 8 + struct.unpack_from("<Q", stored)[0]])["__metadata__"]
    assert [metadata[f"contract/{fact}"] for fact in INT8_ROWS] == ["int8/row", "127.5", "away"]


FP8_SUMS = {"activations": "e4m3/row"}
MXFP4 = {"format": "mxfp4"}


@pytest.mark.parametrize(
    ("facts", "met", "unmet"),
    [
        ({}, "activations=none", "activations=int8/row"),
        (INT8_ROWS, "activations=int8/row", "activations=none"),
        (INT8_ROWS, "divisor=127.5", "divisor=127"),
        (INT8_ROWS, "ties=either", "ties=even"),
        (INT8_ROWS, "quantizes=dynamic", "quantizes=static"),
        (INT8_ROWS | {"may_skip": True}, "approximate=false", "may_skip=false"),
        (INT8_ROWS | {"x_scale_dtype": "f16"}, "x_scale_dtype=f16", "x_scale_dtype=f32"),
        (INT8_ROWS, "x_scale_dtype=bf16", "f32_scales=true"),
        (FP8_SUMS, "sum_bits=14", "sum_bits=15"),
        (FP8_SUMS | {"sum_span": 128}, "sum_span=256", "sum_span=64"),
        (FP8_SUMS | {"sum_bits": 24}, "sum_span=32", "divisor=240"),
        (MXFP4 | {"scale_range": (-24, 15)}, "scale_range=-20,15", "scale_range=-25,0"),
        (MXFP4 | {"scale_spread": 11}, "scale_range=any", "scale_spread=any"),
        ({"format": "fp8", "block_n": [1, 128]}, "block_n=128,1", "block_n=64"),
        ({"format": "nf4", "quant_type": "fp4"}, "quant_type=fp4", "quant_type=nf4"),
        ({"experts": "counts", "expert_alignment": 8}, "expert_alignment=16", "expert_alignment=4"),
        ({"experts": "top-k"}, "experts=top-k", "unrouted_slots=true"),
    ],
)
def test_a_requirement_is_held_against_the_declared_fact(facts, met, unmet):
    def declines(x, layer):
        raise NotImplementedError

    report = check(declines, group_sizes=None, require=[met, unmet], **facts)
    messages = [f.message for f in report.data.findings if f.verdict == "unmet"]
    assert [message.split()[0] for message in messages] == [unmet], report


TWO_BATCHES = {"shapes": [(1, 16, 256), (3, 16, 256)]}


def skips_one_row(x, layer):
    return exact(x, layer) if len(x) == 1 else inside()(x, layer)


def follows_the_groups(x, layer):
    return inside(block=layer["group_size"])(x, layer)


@pytest.mark.parametrize(
    ("kernel", "facts", "right"),
    [
        (int8_rows, {}, {"activations": "int8/row", "divisor": 127.5}),
        (inside(element="e4m3", block=128), {}, {"activations": "e4m3/128"}),
        (inside(element="uint8", block="tensor"), {}, {"activations": "uint8/tensor"}),
        (inside(narrow=to_bf16), {}, {"activations": "int8/32", "x_scale_dtype": "bf16"}),
        (inside(narrow=np.float16), {"activations": "int8/32"}, {"x_scale_dtype": "f16"}),
        (inside(block=64), {"activations": "int8/32"}, {"activations": "int8/64"}),
        (inside(block="row"), {"activations": "int8/row", "divisor": 127.5}, {"divisor": None}),
        (int8_rows, INT8_ROWS | {"ties": "even"}, {"ties": "away"}),
        (exact, {"activations": "int8/32"}, {"activations": None}),
        (skips_one_row, TWO_BATCHES | {"activations": "int8/32"}, {"may_skip": True}),
        (
            skips_one_row,
            TWO_BATCHES,
            {"activations": "int8/32", "may_skip": True},
        ),
    ],
)
def test_the_declaration_under_which_a_kernel_passes_is_found(kernel, facts, right):
    report = check(kernel, **facts)
    assert offered(report) == right, report
    assert check(kernel, **facts | right).passed


def limits_exponents(limit):
    def kernel(x, layer):
        exponents = limit(layer["scales"].astype(np.int32) - 127)
        return multiply(x, layer | {"scales": np.exp2(exponents.astype(np.float64))}, x.dtype)

    return kernel


@pytest.mark.parametrize(
    ("limit", "right"),
    [
        (lambda e: np.clip(e, -24, 15), {"scale_range": [-24, 15]}),
        (lambda e: np.maximum(e, e.max(axis=1, keepdims=True) - 11), {"scale_spread": 11}),
    ],
)
def test_the_scales_that_a_kernel_takes_are_measured(limit, right):
    report = check(limits_exponents(limit), format="mxfp4", dtype="f32", group_sizes=None)
    assert offered(report) == right, report


def test_a_declaration_is_spelled_as_keywords():
    assert 'declare: activations="int8/row", divisor=127.5\n' in check(int8_rows)


def test_blocks_that_follow_the_groups_are_declared_for_one_size():
    two_sizes = {"group_sizes": [32, 128], "shapes": None, "quick": True}
    facts = offered(
        check(follows_the_groups, **two_sizes, supports=lambda m, k: m <= 3 and 256 <= k <= 384)
    )
    assert facts.activations == f"int8/{facts.group_sizes[0]}"


def rounds_x_to_bf16(x, layer):
    return exact(to_bf16(x), layer)


def cuts_to_six_bits(scales):
    return (scales.view(np.uint32) & 0xFFFC0000).view(np.float32)


@pytest.mark.parametrize(
    ("kernel", "facts"),
    [
        (inside(rounding="truncate"), {}),
        (inside(narrow=cuts_to_six_bits), {"activations": "int8/32"}),
        (rounds_x_to_bf16, {}),
    ],
)
def test_a_faulty_kernel_is_offered_no_declaration(kernel, facts):
    report = check(kernel, **facts)
    assert not report.passed, report
    assert offered(report) is None, report


@pytest.mark.parametrize("routing", [{}, {"op": "gemm_experts", "expert_count": 1}])
def test_a_product_with_one_scale_for_all_of_x_is_timed_and_checked(routing):
    settings = {"format": "int", "arrays": "numpy", "shapes": [(6, 16, 256)], "group_sizes": 128}
    settings |= {"activations": "int8/tensor", "dtype": "f32", "seconds": 0.01, **routing}
    calls = iter(range(10**9))

    def kernel(x, layer):
        if routing:
            stacked = [name for name in ("q", "scales", "zeros", "bias") if layer[name] is not None]
            layer = layer | {name: layer[name][0] for name in stacked}
        layer = layer | {"q": layer["q"].astype(np.int32) - layer["zeros"].repeat(128, axis=1)}
        return inside(block="tensor")(x, layer)

    def tires(x, layer):
        return kernel(x, layer) * np.float32(next(calls) < 20)

    report = quantcheck.bench(kernel, **settings)
    assert report.passed, report
    assert "not while it was timed" in quantcheck.bench(tires, **settings)
