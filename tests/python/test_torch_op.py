"""Prepared as a layer of a torch model: eager, compiled and in a CUDA graph."""

import copy
import gc
import pickle

import pytest

import quantcheck

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
K = 256


def exact_layer(n, seed=0):
    """Whole weights and a whole x make every sum exact, so that a dense product is the answer."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randint(-2, 3, (n, K), generator=generator).float()
    layer = quantcheck.mxfp4.quantize(weight)
    layer["scales"] = layer["scales"].view(torch.uint8)  # as files hold them
    return quantcheck.Prepared(layer, "mxfp4"), weight


def whole(*shape, device="cpu"):
    return torch.randint(-1, 2, shape).to(device, torch.float16)


def expect(y, x, weight):
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert torch.equal(y.cpu().float(), x.cpu().float() @ weight.T)


@pytest.mark.parametrize("device", DEVICES)
def test_a_kept_plan_serves_new_data_and_other_layouts(device):
    product, weight = exact_layer(64)
    for _ in range(3):
        for shape in [(K,), (1, K), (2, 3, K), (200, K), (0, K)]:
            x = whole(*shape, device=device)
            expect(product(x), x, weight)
        transposed = whole(K, 200, device=device).T
        unaligned = whole(K + 1, device=device)[1:]
        negated = whole(1, K, device=device)._neg_view()
        for x in (transposed, unaligned, negated):
            expect(product(x), x, weight)
    with pytest.raises(quantcheck.ArgumentError, match="shape"):
        product(whole(1, K // 2, device=device))


@pytest.mark.parametrize("device", DEVICES)
def test_one_compiled_function_serves_layers_of_any_width(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda f, x: f(x * 2) + 1, fullgraph=True, backend="aot_eager")
    for n in (64, 128, 192):
        product, weight = exact_layer(n, seed=n)
        for shape in [(2, 3, K), (2, 5, K)]:
            x = whole(*shape, device=device).requires_grad_()
            expect(compiled(product, x) - 1, x.detach() * 2, weight)


def test_a_copy_outlives_its_original_in_a_compiled_function():
    original, weight = exact_layer(64)
    copies = [pickle.loads(pickle.dumps(original))]
    x = whole(1, K)
    original(x)
    copies.append(copy.copy(original))
    del original
    gc.collect()
    for product in copies:
        torch.compiler.reset()
        expect(torch.compile(product, fullgraph=True, backend="eager")(x), x, weight)


def test_a_compiled_product_of_codes_gives_floats():
    weight = torch.randint(-2, 3, (64, K)).float()
    layer = quantcheck.mxfp4.quantize(weight)
    layer |= {"activations": "int8/tensor", "x_scales": torch.full((1, 1), 0.5)}
    product = quantcheck.Prepared(layer, "mxfp4", op="gemm_quantized")
    x = whole(2, K).to(torch.int8)
    torch.compiler.reset()

    def traced_dtype(x):
        y = product(x)
        return y, y.dtype

    y, dtype = torch.compile(traced_dtype, backend="eager")(x)
    assert dtype == torch.float32
    expect(y, x / 2, weight)


def test_a_call_that_needs_more_than_x_runs_between_graphs():
    weight = torch.randint(-2, 3, (2, 64, K)).float()
    experts = [quantcheck.mxfp4.quantize(each) for each in weight]
    layer = {
        name: torch.stack([each[name].view(torch.uint8) for each in experts]) for name in experts[0]
    }
    counts = {"expert_counts": torch.tensor([0, 3], dtype=torch.int32)}
    x = whole(3, K)
    for fixed, given in [(counts, {}), ({}, counts)]:
        product = quantcheck.Prepared(layer | fixed, "mxfp4", op="gemm_experts")
        torch.compiler.reset()
        expect(torch.compile(product, backend="eager")(x, **given), x, weight[1])


@needs_gpu
def test_a_cuda_graph_replays_it_on_new_rows():
    product, weight = exact_layer(128)
    x = whole(2, 3, K, device="cuda")
    product(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = product(x)
    x.copy_(whole(2, 3, K))
    graph.replay()
    expect(y, x, weight)


@needs_gpu
def test_inductor_puts_it_in_its_own_cuda_graphs():
    torch.compiler.reset()
    product, weight = exact_layer(128)
    compiled = torch.compile(lambda x: product(x * 2), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = whole(2, 3, K, device="cuda")
        expect(compiled(x), x * 2, weight)
