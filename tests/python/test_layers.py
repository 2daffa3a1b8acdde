"""A checkpoint's layers, held to the hashes that the formats' own tools gave."""

import hashlib
import json
from pathlib import Path

import pytest

import quantcheck

np = pytest.importorskip("numpy")

DATA = Path(__file__).parents[1] / "checkpoint" / "data"


@pytest.mark.parametrize("name", ["awq-gemm", "gptq-4bit-actorder", "nf4-fp4"])
def test_each_layer_multiplies_as_its_weights_say(name):
    listed = json.loads((DATA / f"{name}.expected.json").read_text())["layers"]
    expected = {entry["name"]: entry for entry in listed}
    quantized = list(quantcheck.layers(DATA / name, arrays="numpy"))
    assert {stored.name for stored in quantized} == set(expected)
    for stored in quantized:
        weight = getattr(quantcheck, stored.format).dequantize(stored.layer)
        digest = hashlib.sha256(weight.astype(np.float32).tobytes()).hexdigest()
        assert digest == expected[stored.name]["sha256"]
        product = quantcheck.Prepared(stored.layer | {"bias": None}, stored.format, op=stored.op)
        identity = np.eye(weight.shape[1], dtype=np.float32)
        assert np.array_equal(product(identity).astype(weight.dtype), weight.T)


def test_dense_layers_come_only_on_request():
    layers = quantcheck.layers(DATA / "awq-gemm", arrays="numpy", dense=True)
    assert "lm_head" in [stored.name for stored in layers if stored.format == "dense"]


def test_a_path_that_holds_no_checkpoint_is_named(tmp_path):
    with pytest.raises(quantcheck.Error, match="absent"):
        next(quantcheck.layers(tmp_path / "absent", arrays="numpy"))
