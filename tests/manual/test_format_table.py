"""Holds each cell of the README's table of formats to what the command does."""

import json
import re
import subprocess

import pages
import pytest

DATA = pages.ROOT / "tests" / "checkpoint" / "data"
GGUF = DATA / "gguf" / "every-type.gguf"
COLUMNS = [
    "check kernels",
    "quantized activations, experts",
    "read checkpoints",
    "write checkpoints",
]


def quantcheck(*arguments):
    return subprocess.run(["quantcheck", *map(str, arguments)], capture_output=True, text=True)


def formats_in(checkpoint):
    layers = json.loads(quantcheck("inspect", checkpoint, "--json").stdout).get("layers", [])
    return {layer["format"] for layer in layers}


def read_table():
    """Each format's cells. A row that counts its formats stands for all those of GGUF."""
    section = pages.read("README.md").partition("## Formats")[2].partition("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|")]
    assert rows[0][1:] == COLUMNS
    table = {}
    for label, *cells in rows[2:]:
        names = set(re.findall(r"`(\w+)`", label))
        if more := re.search(r"and (\d+) more", label):
            assert len(formats_in(GGUF) - names) == int(more[1])
            names |= formats_in(GGUF)
        table |= dict.fromkeys(names, cells)
    return table


TABLE = read_table()


def verifies(format, op):
    choice = "--format", format, "--op", op, "--shape", "1,32,256", "--dtype", "f32"
    return quantcheck("verify", "--backend", "blas", *choice).returncode == 0


def test_the_table_has_every_format():
    listed = quantcheck("quantize", "--help").stdout.partition("formats:")[2].split()
    assert set(TABLE) == set(listed) - {"dense"}


@pytest.mark.parametrize("format", sorted(TABLE))
def test_a_row_is_true(format, tmp_path):
    written = quantcheck("quantize", DATA / "dense-bf16", tmp_path / "out", "--format", format)
    variants = {verifies(format, "gemm_quantized"), verifies(format, "gemm_experts")}
    assert len(variants) == 1
    works = [
        verifies(format, "linear_int8" if format == "orbit" else "gemm"),
        variants.pop(),
        format in formats_in(tmp_path / "out" if written.returncode == 0 else GGUF),
        written.returncode == 0,
    ]
    assert TABLE[format] == ["yes" if cell else "no" for cell in works]
