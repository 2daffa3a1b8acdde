"""What differs under torch: bf16, and on a GPU its streams and graphs."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import quantcheck

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

GPTQ = {"format": "gptq_v2", "bits": 4, "dtype": torch.bfloat16, "shapes": [(3, 64, 256)]}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "python")
    return importlib.import_module


@pytest.fixture
def gemm(example):
    return example("dequantize_matmul").kernel


@devices
def test_the_examples_pass(example, gemm, device):
    report = quantcheck.verify(gemm, device=device, **GPTQ)
    assert report.passed, report
    int4 = example("torch_int4")
    report = quantcheck.verify(int4.kernel, **int4.declaration(device) | GPTQ)
    assert report.passed, report


@devices
def test_a_wrong_kernel_fails(gemm, device):
    def ignores_bias(x, layer):
        return gemm(x, layer | {"bias": None})

    assert quantcheck.verify(ignores_bias, device=device, fail_fast=True, **GPTQ).tally.failed


@devices
def test_operations_return_tensors_where_their_inputs_are(device):
    weight = torch.tensor([[7.0, -7, 1, 0, 0, 0, 0, 2]], dtype=torch.bfloat16, device=device)
    layer = quantcheck.sym4.quantize(weight.requires_grad_(), group_size=8)
    assert layer["q_weight"].device == weight.device
    assert layer["q_weight"].tolist() == [[0x20000197]]


@devices
def test_prepared_kernels_pass_the_checker(device):
    def prepare(layer):
        return quantcheck.Prepared(layer, "gptq_v2")

    report = quantcheck.verify(
        lambda x, product: product(x), prepare=prepare, device=device, **GPTQ
    )
    if "cuda.so" in report or "without CUDA" in report:
        pytest.skip("built without CUDA")
    assert report.passed, report


@needs_gpu
def test_a_result_on_another_device_is_named(gemm):
    report = quantcheck.verify(lambda *a: gemm(*a).cpu(), device="cuda", fail_fast=True, **GPTQ)
    assert "returned y with device cpu, not cuda:0" in report


@needs_gpu
def test_work_on_the_wrong_stream_fails(gemm):
    def on_default_stream(x, layer, out):
        with torch.cuda.stream(torch.cuda.default_stream()):
            out.copy_(gemm(x, layer))

    assert quantcheck.verify(on_default_stream, device="cuda", out=True, **GPTQ).tally.failed


@needs_gpu
def test_refusing_capture_declines_those_cases_and_leaves_torch_usable(gemm):
    def waits(x, layer):
        x.sum().item()
        return gemm(x, layer)

    report = quantcheck.verify(waits, device="cuda", **GPTQ)
    assert report.passed, report
    assert report.tally.skipped > quantcheck.verify(gemm, device="cuda", **GPTQ).tally.skipped
    assert torch.randn(4, device="cuda").isfinite().all()


@needs_gpu
@pytest.mark.parametrize("in_another_thread", [False, True])
def test_collecting_a_prepared_layer_leaves_a_capture_intact(in_another_thread):
    layer = {
        "q_weight": torch.full((8, 16), 0x11111111, dtype=torch.int32),
        "scales": torch.ones(8, 1),
    }
    x = torch.zeros(1, 128, device="cuda")
    kept, doomed = quantcheck.Prepared(layer, "sym4"), [quantcheck.Prepared(layer, "sym4")]
    try:
        kept(x), doomed[0](x)
    except quantcheck.Error as refusal:
        if refusal.kind != "unavailable":
            raise
        pytest.skip("built without CUDA")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if in_another_thread:
            with ThreadPoolExecutor() as pool:
                pool.submit(doomed.clear).result()
        else:
            doomed.clear()
        y = kept(x)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [[256] * 8]


@needs_gpu
def test_bench_replays_a_graph(gemm):
    report = quantcheck.bench(gemm, device="cuda", seconds=0.01, **GPTQ)
    assert report.passed, report
    assert report.results[0].graph
    assert report.data.baseline == "dense bf16 on torch"


@pytest.mark.parametrize("format", ["sym4", "gptq", "dashq", "orbit"])
def test_every_operation_passes_through_the_binding(format):
    operations = getattr(quantcheck, format)
    facts = {"gemm_quantized": {"activations": "int8/row"}, "gemm_experts": {"experts": "counts"}}
    for op in set(dir(operations)) - {"shard", "rotation_from_seed", "codebook", "int8_surrogate"}:
        report = quantcheck.verify(
            getattr(operations, op), format, op=op, shapes=[(2, 32, 128)], **facts.get(op, {})
        )
        assert report.passed, report


@needs_gpu
def test_a_prepared_operation_on_a_gpu_refuses_what_the_format_refuses():
    weight = torch.ones(32, 128, device="cuda")
    quantize = quantcheck.Prepared({"bits": 4}, format="gptq_v2", op="quantize")
    parts = quantize(weight)
    weight[3, 5] = torch.nan
    with pytest.raises(quantcheck.ArgumentError, match="NaN"):
        quantize(weight)

    layer = parts | quantcheck.gptq_v2.pack(parts)
    dequantize = quantcheck.Prepared(layer, format="gptq_v2", op="dequantize")
    g_idx = torch.zeros(128, dtype=torch.int32, device="cuda")
    assert dequantize(layer["qweight"], g_idx=g_idx).shape == weight.shape
    g_idx[7] = 1
    with pytest.raises(quantcheck.ArgumentError, match="g_idx"):
        dequantize(layer["qweight"], g_idx=g_idx)
