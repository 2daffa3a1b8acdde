"""One process with numpy's or torch's own BLAS and OpenMP, whichever is loaded first."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

PRELUDE = """
import json, sys

def counts():
    import threadpoolctl
    pools = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    by_kind = {("openmp" if "omp" in path.split("/")[-1] else path): n for path, n in pools.items()}
    torch = sys.modules.get("torch")
    return by_kind | ({"torch": torch.get_num_threads()} if torch else {})
"""

LOAD = "import quantcheck; quantcheck.__version__\n"

# Our threads and our BLAS multiply, and so do the peer's, from within the checker too.
WORK = """
import kernels, numpy, threadpoolctl
from test_process import LAYER, X

seen = []

def kernel(x, layer):
    if len(seen) < 3:
        seen.append(counts())
    return kernels.gptq_gemm(x, layer)

def work():
    assert (quantcheck.sym4.gemm(X, LAYER, backend="blas") == 1024).all()
    assert quantcheck.verify(kernel, **kernels.GPTQ)
    assert (peer.ones((300, 300)) @ peer.ones((300, 300)) == 300).all()
    phase = [*seen, counts()]
    seen.clear()
    return phase

by_default = work()
threadpoolctl.threadpool_limits(3)
getattr(peer, "set_num_threads", int)(3)
print(json.dumps([by_default, work()]))
"""


def printed_by(body):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    command = [sys.executable, "-c", PRELUDE + body]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module", params=["numpy", "torch"])
def peer(request):
    """Its import, and its thread counts in a process without us."""
    for module in ("threadpoolctl", request.param):
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")
    statement = f"import {request.param} as peer\n"
    alone = printed_by(statement + "print(json.dumps(counts()))")
    if not alone:
        pytest.skip(f"{request.param} has no thread pool that threadpoolctl knows")
    return statement, alone


@pytest.mark.parametrize("first", ["quantcheck", "peer"])
def test_thread_counts_stay_as_they_were_and_as_they_are_set(peer, first):
    statement, alone = peer
    imports = LOAD + statement if first == "quantcheck" else statement + LOAD
    by_default, once_set = printed_by(imports + WORK)
    for counts in by_default:
        assert {pool: counts[pool] for pool in alone} == alone
    for counts in once_set:
        assert {pool: counts[pool] for pool in alone} == dict.fromkeys(alone, 3)
