"""The adapters of other people's CPU kernels, where their libraries are installed."""

import importlib
import os
from pathlib import Path

import pytest

import quantcheck

GGML = "numpy" if os.environ.get("GGML_LIB_DIR") else "llama_cpp"
# Each adapter, the libraries that it needs, and kernels of it that are sound.
ADAPTERS = {
    "ggml_cpu": ([GGML], ["q4_k", "q5_1-experts", "q8_0-quantize", "q6_k-dequantize"]),
    "onnxruntime_cpu": (
        ["onnx", "onnxruntime"],
        ["4bit-zeros-packed-level0", "8bit-any-n-level4", "nf4"],
    ),
    "openvino_cpu": (["openvino"], ["4bit"]),
    "torch_cpu": (["torch"], ["int8pack-aligned", "fbgemm-7bit", "4bit-contiguous"]),
    "torchao_cpu": (["torchao"], ["w8-f32", "mxfp4-floor", "nvfp4"]),
    "bitsandbytes_nf4": (["bitsandbytes"], ["dequantize"]),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_passes(adapter, monkeypatch):
    libraries, names = ADAPTERS[adapter]
    for library in libraries:
        pytest.importorskip(library)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "python")
    checks = importlib.import_module(adapter).CHECKS
    for name in names:
        kernel, declaration = checks[name]
        report = quantcheck.verify(kernel, shapes=[(3, 16, 256)], fail_fast=True, **declaration)
        assert report.passed, report
