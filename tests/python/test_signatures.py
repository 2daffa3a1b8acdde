"""What editors, help() and type checkers see of the keywords."""

import dataclasses
import inspect
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import quantcheck
from quantcheck._catalog import format_names
from quantcheck._declaration import Declaration

# mypy must complain of each line with a comment, by that code, and of no other.
PROGRAM = """
import quantcheck

def kernel(x: object, layer: object) -> None: ...

report = quantcheck.verify(kernel, format="gptq_v2", bits=4, dtype="f16", device="cuda")
passed: bool = report.passed
quantcheck.verify(kernel, "fp8", block_size=(128, 128), dtype=["f16", "bf16"], seed="random")
facts: quantcheck.KernelKeywords = {"bits": [4, 8], "arrays": "numpy", "act_order": False}
quantcheck.bench(kernel, "gptq", shapes=[(1, 64, 128)], spacing="chained", **facts)
quantcheck.vectors(kernel, "sym4", op="dequantize")
quantcheck.sym4.quantize(None, group_size=32)
version: str = quantcheck.__version__

quantcheck.verify(kernel, "gptq", act_ordr=True)  # call-arg
quantcheck.verify(kernel, "gptq", atol=0.1)  # call-arg
quantcheck.bench(kernel, "gptq", isolate=True)  # call-arg
quantcheck.vectors(kernel, "gptq", bit=4)  # call-arg
quantcheck.Prepared({}, "gptq", backnd="x86")  # call-arg
quantcheck.verify(kernel, "gptq", bits="4")  # arg-type
quantcheck.verify(kernel, "gptq", dtype=16)  # arg-type
quantcheck.verify(kernel, "gptq", symmetric="yes")  # arg-type
quantcheck.verify(kernel, "gptq", arrays="jax")  # arg-type
quantcheck.verify(kernel, "gptq", device=0)  # arg-type
quantcheck.bench(kernel, "gptq", spacing="close")  # arg-type
quantcheck.verfy(kernel, "gptq")  # operator
"""


@pytest.mark.skipif(not shutil.which("mypy"), reason="mypy is not installed")
def test_mypy_rejects_wrong_keywords_and_wrong_types_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "quantcheck").symlink_to(Path(quantcheck.__file__).parent)
    options = ["--strict", "--python-version=3.10", "--no-site-packages", "--follow-imports=silent"]
    command = ["mypy", *options, f"--cache-dir={os.devnull}", "program.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = re.findall(r"^program.py:(\d+): error: .* \[(.+)\]$", printed, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "#" in line], printed


@pytest.mark.parametrize("function", [quantcheck.verify, quantcheck.vectors, quantcheck.bench])
def test_a_signature_lists_every_keyword_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert {field.name for field in dataclasses.fields(Declaration)[1:]} <= parameters.keys()
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values())
    assert (parameters["alignment"].default, parameters["accumulate"].default) == (16, "f32")


def test_an_operation_lists_its_inputs_and_parameters():
    listed = inspect.signature(quantcheck.gptq_v2.quantize).parameters
    assert {"weight", "bits", "group_size", "backend"} <= listed.keys()
    for format in (getattr(quantcheck, name) for name in format_names()):
        for op in dir(format):
            assert "keywords" not in inspect.signature(getattr(format, op)).parameters
