"""Kernels of gemm_experts in numpy, written from docs/experts.md."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

import quantcheck

ROOT = Path(__file__).parents[2]
NF4 = {"format": "nf4", "op": "gemm_experts", "dtype": "f32", "arrays": "numpy"}
SMALL = {**NF4, "shapes": [(8, 6, 128)], "expert_count": 4}
garbage = np.random.default_rng(0)


def expert(x, layer, e):
    group = layer["q"].shape[2] // layer["scales"].shape[2]
    weight = layer["levels"][e][layer["q"][e]] * layer["scales"][e].repeat(group, 1)
    return x @ weight.T + (0 if layer["bias"] is None else layer["bias"][e])


def contiguous(x, layer):
    """Its padding rows differ from call to call."""
    y = garbage.random((len(x), layer["q"].shape[1]), np.float32)
    start = 0
    for e, count in enumerate(layer["expert_counts"]):
        y[start : start + count] = expert(x[start : start + count], layer, e)
        start += count + -count % layer["expert_alignment"]
    return y


def masked(x, layer):
    return np.stack([expert(rows, layer, e) for e, rows in enumerate(x)])


def top_k(x, layer):
    y = np.zeros((len(x), layer["q"].shape[1]), np.float32)
    for e in range(len(layer["q"])):
        rows, slots = np.nonzero(layer["expert_ids"] == e)
        y[rows] += layer["expert_weights"][rows, slots, None] * expert(x[rows], layer, e)
    return y


KERNELS = [
    (contiguous, {"expert_alignment": 2}),
    (masked, {"experts": "masked"}),
    (top_k, {"experts": "top-k", "unrouted_slots": True}),
]


@pytest.mark.parametrize(("kernel", "routing"), KERNELS)
def test_a_kernel_on_the_plain_arrays_passes(kernel, routing):
    report = quantcheck.verify(kernel, **SMALL, **routing)
    assert report.passed, report


def test_a_failure_names_the_expert_and_replays(tmp_path):
    def shares_a_bias(x, layer):
        return contiguous(x, layer | {"bias": layer["bias"][[0] * len(layer["q"])]})

    saved = tmp_path / "case.safetensors"
    report = quantcheck.verify(shares_a_bias, bias=True, fail_fast=True, save_case=saved, **SMALL)
    finding = json.loads(report.json)["findings"][0]
    assert finding["cause"]["id"] == "wrong-expert"
    assert "bias of expert 0" in finding["cause"]["text"]
    assert re.search(r"of expert [1-3], under contiguous routing", finding["patterns"][0]["text"])
    assert finding["expert_count"] == 4
    assert b"input/expert_counts" in saved.read_bytes()
    assert eval(finding["replay"]).tally.failed == 1


@pytest.mark.parametrize("alignment", [1, 2])
def test_rows_that_depend_on_their_batch_are_seen(alignment):
    def in_f64(x, layer):
        y = contiguous(x.astype(np.float64), layer)
        return np.nextafter(y, 2 * y) if len(x) == 2 and depends and untidy(x) else y

    def untidy(x):
        return (np.nan_to_num(x).view(np.int32) & 255).sum() > 2000

    for depends in (False, True):
        report = quantcheck.verify(
            in_f64, expert_alignment=alignment, batch_invariant=True, **SMALL
        )
        assert json.loads(report.json)["backends"][0]["kernels"][0]["batch"]["compared"] > 0
        assert ("batch-variant" in report.json) == depends, report


def test_supports_is_told_the_numbers_of_experts_and_slots():
    seen = set()

    def supports(expert_count, top_k):
        seen.add((expert_count, top_k))

    quantcheck.verify(top_k, experts="top-k", top_k=3, supports=supports, **SMALL)
    assert seen == {(4, 3)}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"top_k": 2}, "only with experts="), ({"experts": "top-k", "top_k": 5}, "for each row")],
)
def test_numbers_that_make_no_sense_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        quantcheck.verify(top_k, **SMALL, **keywords)


def test_bench_counts_each_slot_and_checks_the_timed_calls():
    settings = {"experts": "top-k", "top_k": 3, "seconds": 0.01, "threads": 1, **SMALL}
    report = quantcheck.bench(top_k, **settings)
    assert report.passed, report
    assert json.loads(report.json)["results"][0]["operations"] == 2 * 3 * 8 * 6 * 128

    calls = iter(range(10**9))

    def tires(x, layer):
        return top_k(x, layer) * np.float32(next(calls) < 20)

    assert "not while it was timed" in quantcheck.bench(tires, **settings)


@pytest.fixture
def swiglu(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "examples" / "python")
    return importlib.import_module("swiglu_experts")


def test_a_whole_swiglu_layer_is_exact(swiglu):
    report = quantcheck.verify(swiglu.kernel, shapes=[(9, 136, 256)], **swiglu.DECLARATION)
    assert report.passed, report
    assert swiglu.check_layer(swiglu.swiglu_layer) == 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda gate, up, down, ids, weights: (up, gate, down, ids, weights),
        lambda gate, up, down, ids, weights: (gate, up, down, ids.sort().values, weights),
        lambda gate, up, *rest: (gate, up | {"scales": gate["scales"]}, *rest),
    ],
)
def test_a_wrong_swiglu_layer_is_not(swiglu, mistake):
    assert swiglu.check_layer(lambda x, *rest: swiglu.swiglu_layer(x, *mistake(*rest))) > 100


def test_rows_that_are_padded_for_each_expert_can_be_declared():
    def kernel(x, layer):
        y = np.zeros((len(x), layer["q"].shape[1]), np.float32)
        start = 0
        for e, count in enumerate(layer["expert_counts"]):
            y[start : start + count] = expert(x[start : start + count], layer, e)
            start += count + -count % 4
        return y

    report = quantcheck.verify(kernel, experts="counts", fail_fast=True, **SMALL)
    assert report.data.findings[0].declaration.facts == {"expert_alignment": 4}, report
