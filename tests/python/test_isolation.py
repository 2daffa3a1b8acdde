import subprocess
import sys

import pytest
from kernels import GPTQ, crashes_once, gptq_gemm, hangs_once

import quantcheck

ISOLATED = GPTQ | {"isolate": True, "group_sizes": [128], "bias": False, "act_order": False}


@pytest.fixture(autouse=True)
def trigger(tmp_path, monkeypatch):
    (tmp_path / "trigger").touch()
    monkeypatch.setenv("TRIGGER", str(tmp_path / "trigger"))


def test_supports_may_be_a_lambda():
    shapes = {"shapes": [(3, 32, 128), (5, 32, 128)]}
    report = quantcheck.verify(crashes_once, supports=lambda m: m > 3, **ISOLATED | shapes)
    assert "declined the shape 3,32,128" in report
    assert "died of signal 9" in report
    assert report.tally.failed == 2


def test_a_crash_is_a_finding_and_the_run_goes_on():
    report = quantcheck.verify(crashes_once, **ISOLATED)
    assert "died of signal 9" in report
    assert report.tally.failed == 1
    assert report.tally.passed > 10


def test_a_hang_is_a_finding():
    report = quantcheck.verify(hangs_once, timeout=1, **ISOLATED)
    assert report.data.findings[0].verdict == "hang", report


def test_a_kernel_that_cannot_be_imported_is_refused():
    with pytest.raises(ValueError, match="top level of a file"):
        quantcheck.verify(lambda x, layer: gptq_gemm(x, layer), **ISOLATED)


@pytest.mark.parametrize(
    ("guard", "status", "message"),
    [("__name__ == '__main__'", 0, ""), ("True", 1, "put that call under `if __name__")],
    ids=["guarded", "unguarded"],
)
def test_a_script_may_define_the_kernel(tmp_path, guard, status, message):
    (tmp_path / "script.py").write_text(
        "import kernels, quantcheck\n"
        "def mine(x, layer): return kernels.gptq_gemm(x, layer)\n"
        f"if {guard}: assert quantcheck.verify(mine, isolate=True, **kernels.GPTQ)\n"
    )
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert run.returncode == status, run.stderr
    assert message in run.stderr


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_fail_no_kernel_and_spoil_no_file(tmp_path, closed):
    (tmp_path / "script.py").write_text(
        "import os, kernels, quantcheck\n"
        "def noisy(x, layer):\n"
        "    os.write(1, b'noise'), os.write(2, b'noise')\n"
        "    return kernels.gptq_gemm(x, layer)\n"
        "if __name__ == '__main__':\n"
        "    with open('mine', 'w'):\n"
        "        assert quantcheck.verify(noisy, isolate=True, **kernels.GPTQ)\n"
    )
    command = ["sh", "-c", f'"$0" script.py {closed}', sys.executable]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0
    assert (tmp_path / "mine").read_text() == ""
