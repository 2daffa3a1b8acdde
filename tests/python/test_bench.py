"""bench checks what a Python kernel returns while it is timed."""

import numpy as np
import pytest
from kernels import GPTQ, gptq_gemm

import quantcheck
from quantcheck import _runs


def bench_with(timed_kernel, **keywords):
    """Benches a kernel that is honest until the checker is done."""
    phases = set()

    def kernel(x, layer):
        return (timed_kernel if "timing" in phases else gptq_gemm)(x, layer)

    def kernel_with_out(x, layer, out):
        out[...] = kernel(x, layer)

    return quantcheck.bench(
        kernel_with_out if keywords.get("out") else kernel,
        seconds=0.01,
        threads=1,
        progress=lambda done, total, what: phases.add(what),
        **GPTQ | keywords,
    )


@pytest.mark.parametrize("out", [False, True])
def test_a_cache_by_address_fails(out):
    cache = {}

    def cached(x, layer):
        if x.ctypes.data not in cache:
            cache[x.ctypes.data] = gptq_gemm(x, layer)
        return cache[x.ctypes.data]

    report = bench_with(cached, out=out)
    assert not report.passed
    assert report.results == []
    assert "not while it was timed" in str(report)


def test_a_kernel_may_return_one_buffer_again():
    buffers = {}

    def reusing(x, layer):
        y = gptq_gemm(x, layer)
        buffer = buffers.setdefault(y.shape, y)
        buffer[...] = y
        return buffer

    report = bench_with(reusing)
    assert report.passed, report
    assert report.results[0].checked_calls > 0


def test_a_wrong_shape_while_timed_fails():
    report = bench_with(lambda x, layer: gptq_gemm(x, layer)[:, :1])
    assert not report.passed
    assert "returned y with shape" in str(report)


def test_a_subclass_is_read_within_the_timed_call(monkeypatch):
    class Lazy(np.ndarray):
        pass

    kept_types = set()
    store_outputs = _runs.TimedKernel.store_outputs

    def spy(self, pointer):
        kept_types.update(type(kept["y"]) for kept in self._kept.values())
        store_outputs(self, pointer)

    monkeypatch.setattr(_runs.TimedKernel, "store_outputs", spy)
    assert bench_with(lambda x, layer: gptq_gemm(x, layer).view(Lazy)).passed
    assert kept_types == {np.ndarray}


def test_declining_a_named_shape_fails():
    shapes = [*GPTQ["shapes"], (77, 32, 128)]
    report = bench_with(gptq_gemm, shapes=shapes, supports=lambda m: m != 77)
    assert not report.passed
    assert "declines the shape 77,32,128" in str(report)
