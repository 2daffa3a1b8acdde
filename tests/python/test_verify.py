import functools
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from kernels import (
    GPTQ,
    SMALL,
    drops_the_last_term,
    gptq_gemm,
    gptq_weight,
    product,
    sym4_dequantize,
    sym4_quantize,
)

import quantcheck


def check(kernel, **keywords):
    return quantcheck.verify(kernel, **GPTQ | keywords)


def finding(kernel, **keywords):
    report = check(kernel, fail_fast=True, **keywords)
    assert not report.passed
    assert report.tally.failed > 0, report
    return report


def test_a_sound_kernel_passes():
    report = check(gptq_gemm, dtype=None)
    assert report.passed, report
    assert report
    assert re.search(rf"{report.tally.passed} passed, 0 failed, \d+ skipped$", report)


def test_a_lost_term_fails_and_its_replay_line_runs():
    report = finding(drops_the_last_term, dtype=[np.dtype("float32")], supports=lambda: True)
    assert not report
    replayed = eval(re.search(r"quantcheck\.verify\(.*'\)", report).group())
    assert dict(replayed.tally) == {"passed": 0, "failed": 1, "skipped": 0}


def test_a_report_gives_json_and_junit_and_survives_pickling():
    report = pickle.loads(pickle.dumps(finding(drops_the_last_term)))
    assert report.data == json.loads(report.json)
    assert ElementTree.fromstring(report.junit).find(".//failure") is not None


def test_pytest_shows_the_whole_of_a_failed_report(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import kernels, quantcheck\n"
        "def test_it():\n"
        "    report = quantcheck.verify(kernels.drops_the_last_term, **kernels.GPTQ)\n"
        "    assert report.passed, report\n"
    )
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert re.search(rb"\nE +.*quantcheck\.verify\(drops_the_last_term, .*case='", run.stdout)
    assert re.search(rb"\nE +\d+ passed, \d+ failed, \d+ skipped\n", run.stdout)


def test_an_exception_is_a_finding_with_its_place():
    def kernel(x, layer):
        return layer["missing"]

    report = finding(kernel)
    assert "KeyError: 'missing'" in report
    assert re.search(r"test_verify\.py:\d+ in kernel", report)


def test_not_implemented_declines_and_testing_nothing_fails():
    def without_bias(x, layer):
        if layer["bias"] is not None:
            raise NotImplementedError
        return gptq_gemm(x, layer)

    assert check(without_bias).tally.skipped > check(gptq_gemm).tally.skipped
    assert check(without_bias).passed
    nothing = check(without_bias, bias=True)
    assert not nothing.passed
    assert (nothing.tally.passed, nothing.tally.failed) == (0, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y[None], "returned y with shape [1, "),
        (lambda y: y.astype(np.float64), "returned y with dtype float64, not float32"),
        (lambda y: y.tolist(), "returned list as y, not a numpy.ndarray"),
        (lambda y: None, "pass out=True"),
        (lambda y: {"output": y}, "returned ['output'], and no 'y'"),
    ],
    ids=["shape", "dtype", "type", "none", "name"],
)
def test_a_malformed_result_is_named(spoil, message):
    assert message in finding(lambda x, layer: spoil(gptq_gemm(x, layer)))


def test_changing_an_input_is_a_finding():
    def kernel(x, layer):
        y = gptq_gemm(x, layer)
        layer["scales"] *= 2
        return y

    assert "scales" in finding(kernel)


def test_out_arrives_poisoned():
    def writes(x, layer, out):
        out[...] = gptq_gemm(x, layer)

    def accumulates(x, layer, out):
        out += gptq_gemm(x, layer)

    assert check(writes, out=True).passed
    finding(accumulates, out=True)


def test_ignoring_strides_fails_but_refusing_them_does_not():
    def ignores(x, layer):
        return gptq_gemm(np.lib.stride_tricks.as_strided(x, strides=x.copy().strides), layer)

    def refuses(x, layer):
        assert x.flags.c_contiguous
        return gptq_gemm(x, layer)

    finding(ignores)
    assert check(refuses).passed
    finding(refuses, strided=True)


def test_prepare_gets_a_copy_once_and_replaces_the_layer():
    counts = {"prepare": 0, "kernel": 0}

    def prepare(layer):
        counts["prepare"] += 1
        weight = gptq_weight(layer)
        layer["qweight"][...] = 0
        return weight, layer["bias"]

    def kernel(x, prepared):
        counts["kernel"] += 1
        return product(x, *prepared)

    assert check(kernel, prepare=prepare).passed
    assert 0 < counts["prepare"] < counts["kernel"]


def test_a_layer_has_unpacked_codes():
    def kernel(x, layer):
        group = layer["g_idx"]
        steps = (layer["q"].T - layer["zeros"][group]).astype(x.dtype)
        return product(x, steps * layer["scales"][group], layer["bias"])

    assert check(kernel).passed


def test_keywords_narrow_the_cases():
    seen = set()

    def kernel(x, layer):
        in_order = bool((np.diff(layer["g_idx"]) >= 0).all())
        centred = bool((layer["zeros"] == 8).all())
        seen.add((layer["group_size"], in_order, centred, layer["bias"] is None))
        return gptq_gemm(x, layer)

    assert check(kernel, group_sizes=[32], act_order=False, symmetric=True, bias=False).passed
    assert seen == {(32, True, True, True)}


@pytest.mark.parametrize(
    "supports",
    [
        lambda c: c.m == 5,
        lambda c: c["m"] == 5,
        lambda m: m == 5,
        lambda m, n, **_: m == 5,
        lambda m, rows=5: m == rows,
    ],
    ids=["attribute", "item", "name", "names", "default"],
)
def test_supports_sees_the_case(supports):
    def kernel(x, layer):
        assert len(x) == 5
        return gptq_gemm(x, layer)

    report = check(kernel, supports=supports, shapes=[(3, 32, 128), (5, 32, 128)])
    assert [(f["verdict"], f["m"]) for f in json.loads(report.json)["findings"]] == [
        ("untested", 3)
    ]


def test_an_error_in_supports_is_the_callers():
    with pytest.raises(AttributeError, match="no field 'rows'; there are "):
        check(gptq_gemm, supports=lambda case: case.rows)


def test_a_decorator_may_change_the_signature():
    @functools.wraps(product)
    def kernel(x, layer):
        return product(x, gptq_weight(layer), layer["bias"])

    assert check(kernel).passed


@pytest.mark.parametrize(("bias", "op"), [(None, "sym4.gemm"), (True, "sym4.linear")])
def test_a_sym4_layer_always_names_its_bias(bias, op):
    def kernel(x, layer):
        return product(x, sym4_dequantize(layer["q_weight"], layer).T, layer["bias"])

    report = check(kernel, format="sym4", bias=bias)
    assert report.passed, report
    assert op in report


def test_arrays_that_a_kernel_keeps_stay_readable():
    kept = []

    def kernel(x, layer):
        kept.append(layer["g_idx"][:1])
        return gptq_gemm(x, layer)

    assert check(kernel, act_order=False).passed
    assert np.concatenate(kept).size == len(kept)


def test_ctrl_c_stops_the_run_and_leaves_the_handler():
    calls = []

    def kernel(x, layer):
        calls.append(1)
        os.kill(os.getpid(), signal.SIGINT)
        return gptq_gemm(x, layer)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        check(kernel)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert len(calls) == 1


def test_operations_other_than_products():
    sym4 = {"format": "sym4", "arrays": "numpy", "shapes": SMALL}
    report = quantcheck.verify(sym4_quantize, op="quantize", **sym4)
    assert report.passed, report
    with np.errstate(over="ignore"):
        assert quantcheck.verify(sym4_dequantize, op="dequantize", **sym4).passed
        assert not quantcheck.verify(lambda *a: -sym4_dequantize(*a), op="dequantize", **sym4)


def test_inputs_that_change_reach_a_kernel_that_has_prepare():
    def through_dict(a_packed, layer):
        return quantcheck.orbit.gemm_int8(a_packed, layer)

    orbit = {"format": "orbit", "op": "gemm_int8", "arrays": "numpy", "shapes": SMALL}
    assert quantcheck.verify(through_dict, prepare=lambda layer: None, **orbit).passed
    assert quantcheck.verify(lambda a, p: through_dict(a, p[0]), prepare=lambda a: [a], **orbit)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"group_size": 32}, TypeError, "did you mean 'group_sizes'"),
        ({"atol": 0.1}, TypeError, "there is no tolerance"),
        ({"format": "int5"}, ValueError, "sym4"),
        ({"op": "matmul"}, ValueError, "dequantize"),
        ({"dtype": "fp8"}, ValueError, '"f32", "f16" or "bf16"'),
        ({"dtype": "bf16"}, ValueError, "numpy has no bf16"),
        ({"bits": 5}, ValueError, "5"),
        ({"bits": "4"}, TypeError, "whole numbers"),
        ({"zero_rule": "v3"}, ValueError, "v1_wrap"),
        ({"scale_rule": "divide"}, ValueError, "does not apply to gptq_v2 gemm"),
        ({"zero_rule": "v2", "format": "sym4"}, ValueError, "zero_rule='v2' does not apply"),
        ({"act_order": True, "format": "dashq"}, ValueError, "act_order=True does not apply"),
        ({"symmetric": False, "format": "sym4"}, ValueError, "symmetric=False does not apply"),
        ({"bias": True, "format": "sym4", "op": "gemm"}, ValueError, "bias=True does not apply"),
        ({"group_sizes": 64, "format": "orbit"}, ValueError, "group_sizes=64 does not apply"),
        ({"scale_dtype": "f16", "format": "sym4"}, ValueError, "'f16' does not apply"),
        ({"device": "tpu"}, ValueError, '"cpu" or "cuda"'),
        ({"device": "cuda"}, ValueError, "numpy arrays live on the CPU"),
        ({"arrays": "jax"}, ValueError, '"torch" or "numpy"'),
        ({"shapes": (1, 2, 3)}, ValueError, "a list of"),
        ({"group_sizes": range(1, 10)}, ValueError, "up to 8"),
        ({"alignment": 24}, ValueError, "power of two"),
        ({"bias": "no"}, TypeError, "True .always."),
        ({"timeout": 5}, ValueError, "isolate=True"),
        ({"supports": True}, TypeError, "must be a function"),
        ({"supports": lambda K: K > 8}, TypeError, "cannot be given 'K'; a case has .* k,"),
        ({"supports": lambda m, rows: True}, TypeError, "cannot be given 'rows'"),
        ({"out": True}, TypeError, r"kernel\(x, layer, out\) would fail"),
        ({"prepare": gptq_gemm}, TypeError, r"prepare\(layer\) would fail"),
        ({"progress": True}, TypeError, r"progress\(done, total, what\)"),
        ({"scale_dtype": "bf16"}, ValueError, "numpy has no bf16"),
        ({"thorough": "no"}, TypeError, "thorough takes True or False"),
        ({"save_case": True}, TypeError, "save_case takes a path"),
        ({"format": None}, TypeError, "format takes a string"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_keyword_is_explained(keywords, error, message):
    with pytest.raises(error, match=message):
        check(gptq_gemm, **keywords)


def test_numpy_does_not_import_torch():
    code = "import sys, kernels, quantcheck\n"
    code += "assert quantcheck.verify(kernels.gptq_gemm, **kernels.GPTQ)\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def gives_zeros_and_crashes_on_one_row(x, layer):
    if len(x) == 1:
        os.abort()
    return np.zeros((len(x), len(layer["q"])), x.dtype)


def test_a_crash_that_only_shrinking_meets_is_reported():
    run = {"arrays": "numpy", "shapes": [(9, 16, 128)], "isolate": True, "fail_fast": True}
    report = quantcheck.verify(gives_zeros_and_crashes_on_one_row, format="sym4", **run)
    assert "gives a wrong result" in report
    assert re.search(r"the case \S+/1x\S+\s+crashed", report), report


@pytest.mark.parametrize("word", ["int8/32", "uint8/row", "e4m3/tensor", "nvfp4"])
def test_a_part_of_a_batch_gets_the_scales_of_its_own_rows(word):
    def kernel(x, layer):
        return quantcheck.sym4.gemm_quantized(x, layer)

    report = quantcheck.verify(
        kernel, format="sym4", op="gemm_quantized", activations=word, dtype="f32", arrays="numpy",
        shapes=[(9, 8, 128)], batch_invariant=True,
    )  # fmt: skip
    assert report.passed, report


def test_a_partial_is_named_after_its_function():
    assert "FAIL drops_the_last_term:" in finding(functools.partial(drops_the_last_term))
