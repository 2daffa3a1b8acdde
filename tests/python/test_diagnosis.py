"""What a report says of a kernel whose one departure from its format is known."""

from pathlib import Path

import numpy as np
import pytest
from kernels import GPTQ, gptq_gemm

import quantcheck


def check(kernel, **keywords):
    return quantcheck.verify(kernel, **GPTQ | {"group_sizes": [32]} | keywords)


def finding(report):
    assert not report.passed, report
    return report.data.findings[0]


def ignores_bias(x, layer):
    return gptq_gemm(x, layer | {"bias": None})


def ignores_g_idx(x, layer):
    return gptq_gemm(x, layer | {"g_idx": np.arange(x.shape[1]) // layer["group_size"]})


def ignores_zeros(x, layer):
    eights = np.full(layer["qzeros"].shape, 0x88888888, np.uint32).view(np.int32)
    return gptq_gemm(x, layer | {"qzeros": eights})


@pytest.mark.parametrize(
    ("kernel", "fact", "value"),
    [
        (ignores_bias, "bias", False),
        (ignores_g_idx, "act_order", False),
        (ignores_zeros, "symmetric", True),
    ],
)
def test_a_tensor_that_is_always_ignored_can_be_declared_away(kernel, fact, value):
    report = check(kernel)
    assert finding(report).declaration.facts == {fact: value}, report
    assert f"declare: {fact}={value}\n" in report
    assert check(kernel, **{fact: value}).passed


def test_a_bias_that_only_one_path_loses_is_a_fault():
    def kernel(x, layer):
        return (ignores_bias if len(x) > 4 else gptq_gemm)(x, layer)

    found = finding(check(kernel, shapes=[(3, 32, 128), (9, 32, 128)]))
    assert found.cause.id == "bias-missing"
    assert found.declaration is None


@pytest.mark.parametrize("period", [256, 1024, 4096])
def test_an_index_that_wraps_is_given_with_its_own_period(period):
    def kernel(x, layer):
        columns = np.arange(layer["qweight"].shape[1]) % period
        return gptq_gemm(x, layer | {"qweight": layer["qweight"][:, columns]})

    report = check(kernel, shapes=[(1, period + 8, 32)], fail_fast=True, bias=False)
    assert f"its index mod {period}." in finding(report).cause.text, report


def test_an_error_in_the_larger_of_two_calls_is_not_blamed_on_state():
    def kernel(x, layer):
        assert len(x) <= 16
        return gptq_gemm(x, layer)

    found = finding(check(kernel, shapes=[(1, 8, 32)], fail_fast=True))
    assert "after-large" in found.found_in.case
    assert found.m == 17
    assert [pattern.id for pattern in found.patterns] == ["m-above"]


def test_the_fact_that_excludes_a_checkpoint_is_named():
    folder = Path(__file__).parents[1] / "checkpoint" / "data" / "gptq-4bit-actorder"
    report = check(gptq_gemm, checkpoint=folder, shapes=None, group_sizes=[24])
    assert "declares as `group_sizes`" in finding(report).message, report


@pytest.mark.parametrize("isolate", [False, True])
def test_a_pass_without_guard_pages_says_that_reads_went_unchecked(isolate):
    report = check(gptq_gemm, isolate=isolate)
    assert report.passed, report
    assert any("Reads outside" in gap for gap in report.data.not_covered) != isolate
