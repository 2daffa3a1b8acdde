"""What verify demands of a Python kernel besides right values: views, state and requirements."""

import json

import numpy as np
import pytest
from kernels import GPTQ, gptq_gemm, sym4_dequantize

import quantcheck


def check(kernel, **keywords):
    return quantcheck.verify(kernel, **GPTQ | {"fail_fast": True} | keywords)


def verdicts(report):
    return [finding["verdict"] for finding in json.loads(report.json)["findings"]]


def as_if_contiguous(array):
    strides = np.empty(array.shape, array.dtype).strides
    return np.lib.stride_tricks.as_strided(array, strides=strides)


def test_a_kernel_that_declares_strided_gets_every_tensor_as_each_view():
    seen = set()

    def kernel(x, layer, out):
        for name, array in (layer | {"x": x, "y": out}).items():
            if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
                steps = [stride // array.itemsize for stride in array.strides]
                kind = {1: "padded", 2: "stepped"}.get(steps[-1], "transposed")
                seen.add((name, kind))
        out[...] = gptq_gemm(x, layer)

    report = check(kernel, strided=True, out=True, shapes=[(3, 32, 512)])
    assert report.passed, report
    matrices = ("x", "y", "qweight", "qzeros", "scales", "q", "zeros")
    assert seen >= {
        (name, kind) for name in matrices for kind in ("padded", "stepped", "transposed")
    }
    assert seen >= {("bias", "stepped"), ("g_idx", "stepped")}


@pytest.mark.parametrize("in_prepare", [False, True])
def test_it_may_raise_on_a_view_but_not_misread_one(in_prepare):
    def misread(layer):
        return layer | {"scales": as_if_contiguous(layer["scales"]).copy()}

    def refuse(layer):
        assert layer["scales"].flags.c_contiguous
        return layer

    def run(change, **keywords):
        keywords["shapes"] = [(3, 32, 256)]
        if in_prepare:
            return check(gptq_gemm, prepare=change, **keywords)
        return check(lambda x, layer: gptq_gemm(x, change(layer)), **keywords)

    assert run(refuse, strided=True).passed
    assert verdicts(run(misread, strided=True)) == ["wrong"]
    assert run(misread).passed


def test_batch_axes_are_offered_where_the_operation_has_them():
    def linear(x, layer):
        y = x.astype(np.float64) @ sym4_dequantize(layer["q_weight"], layer).T
        return (y if layer["bias"] is None else y + layer["bias"]).astype(x.dtype)

    def repeats_the_first_item(x, layer):
        return linear(np.broadcast_to(x[:1], x.shape) if x.ndim == 3 else x, layer)

    def takes_only_matrices(x, layer):
        rows, _ = x.shape
        return linear(x, layer)

    keywords = {"format": "sym4", "op": "linear", "shapes": [(4, 8, 128)]}
    assert check(linear, **keywords).passed
    assert check(takes_only_matrices, **keywords).passed
    assert verdicts(check(repeats_the_first_item, **keywords)) == ["wrong"]


def test_an_answer_that_is_kept_by_the_address_of_x_fails():
    def kernel(x, prepared):
        key = x.ctypes.data, x.shape
        return prepared["answers"].setdefault(key, gptq_gemm(x, prepared))

    assert verdicts(check(kernel, prepare=lambda layer: layer | {"answers": {}})) == ["wrong"]


def test_batch_invariance_is_held_to_its_declaration():
    def varies(x, layer):
        y = gptq_gemm(x, layer)
        return np.where(abs(y * 2**20 % 1 - 0.5) < 0.4, np.nextafter(y, 0), y) if len(x) == 1 else y

    assert check(gptq_gemm, batch_invariant=True, dtype="f16").passed
    assert verdicts(check(varies, batch_invariant=True)) == ["batch-variant"]
    assert "not invariant" in check(varies)
    with pytest.raises(ValueError, match="cannot be batch_invariant"):
        check(gptq_gemm, batch_invariant=True, deterministic=False)


def test_the_caller_sets_the_contract():
    require = {"accumulate": np.float32, "bits": [4], "bias": None, "deterministic": True}
    assert check(gptq_gemm, require=require).passed
    assert verdicts(check(gptq_gemm, require=require, accumulate="f16")) == ["unmet"]
    assert verdicts(check(gptq_gemm, require=["bias=true"], bias=False)) == ["unmet"]
    with pytest.raises(ValueError, match="the facts are"):
        check(gptq_gemm, require={"speed": "high"})
    timed = quantcheck.bench(gptq_gemm, **GPTQ, accumulate="f16", require=require, seconds=0.01)
    assert not timed.passed


def test_parts_of_a_quick_run_share_its_layers():
    def layers_of(**keywords):
        report = check(
            gptq_gemm,
            shapes=None,
            quick=True,
            supports=lambda m, n, k: m * n * k < 2**15,
            **keywords,
        )
        assert "this was a quick" in " ".join(report.split())
        return set(json.loads(report.json)["backends"][0]["kernels"][0]["covered"]["layers"])

    first, second = layers_of(part=(1, 2)), layers_of(part=(2, 2))
    assert not first & second
    assert first | second == layers_of()
    with pytest.raises(ValueError, match="part"):
        check(gptq_gemm, part=(0, 2))


def test_a_random_seed_is_reported():
    seeds = {json.loads(check(gptq_gemm, seed="random").json)["seed"] for _ in range(3)}
    assert len(seeds) > 1
