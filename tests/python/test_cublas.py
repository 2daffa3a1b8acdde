"""Which cuBLASLt the CUDA module gets. Both are mocks, and the module's error says which."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FILE = "libcublasLt.so.99"
MODULE = """
#include <quantcheck/device.h>
#include <quantcheck/kernel.h>
const char *place(void);
qc_status qc_module_device(const qc_device **device, qc_error *error) {
    return QC_FAIL(error, QC_ERROR_UNAVAILABLE, "got the cuBLASLt of %s", place());
}
"""
FRONT_ENDS = {
    "python": "import numpy, quantcheck\n"
    "quantcheck.sym4.quantize(numpy.ones((8, 128), 'f'), backend='cuda')",
    "command": "import pathlib, sys, quantcheck.__main__ as script\n"
    "script.PREFIX = pathlib.Path.cwd()\n"
    "sys.argv[1:] = ['vectors', '--backend', 'cuda']; script.main()",
}


def build(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-shared", "-fPIC", "-xc", "-", "-xnone", *flags, "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    root = tmp_path_factory.mktemp("machine")
    places = {"a wheel": "site/nvidia/cu99/lib", "the toolkit": "toolkit/lib64", "my choice": "own"}
    for name, folder in places.items():
        source = f'const char *place(void) {{ return "{name}"; }}'
        build(root / folder / FILE, source, f"-Wl,-soname,{FILE}")
    headers = Path(__file__).parents[2] / "include"
    build(root / "modules/cuda.so", MODULE, f"-I{headers}", root / "own" / FILE)
    (root / "bin").mkdir()
    (root / "bin/quantcheck").symlink_to(os.environ.get("QUANTCHECK") or shutil.which("quantcheck"))
    return root


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, f"{FILE}: cannot open shared object file: No such file or directory; install a PyT"),
        ({"CUDA_HOME": "toolkit"}, "of the toolkit"),
        ({"CUDA_HOME": "toolkit", "PYTHONPATH": "site"}, "of a wheel"),
        ({"QUANTCHECK_CUBLAS": f"own/{FILE}", "PYTHONPATH": "site"}, "of my choice"),
    ],
    ids=["none", "toolkit", "wheel", "chosen"],
)
def test_the_first_cublas_is_taken(machine, front_end, variables, message):
    environment = os.environ | {"QUANTCHECK_MODULE_DIR": "modules"} | variables
    environment["PYTHONPATH"] = ":".join([variables.get("PYTHONPATH", ""), *sys.path])
    command = [sys.executable, "-c", FRONT_ENDS[front_end]]
    result = subprocess.run(command, cwd=machine, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
