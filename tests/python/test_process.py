"""The library in someone else's process: threads and forks."""

import os
import pickle
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantcheck

# Every weight is 1, so each output is the sum of a row of x.
LAYER = {
    "q_weight": np.full((512, 128), 0x11111111, np.int32),
    "scales": np.ones((512, 8), np.float32),
}
X = np.ones((17, 1024), np.float32)

PRELUDE = """
import ctypes, os, signal, threading, kernels, quantcheck
from test_process import LAYER, X

def multiply():
    assert (quantcheck.sym4.gemm(X, LAYER, backend="blas") == 1024).all()

def check():
    multiply()
    assert quantcheck.verify(kernels.gptq_gemm, **kernels.GPTQ)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_script(body):
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    command = [sys.executable, "-c", PRELUDE + body]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def openmp_user(tmp_path_factory):
    """Another library, which shares our OpenMP runtime."""
    path = tmp_path_factory.mktemp("openmp") / "user.so"
    source = "int team(void) { int n = 0;\n#pragma omp parallel reduction(+:n)\nn++; return n; }"
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-shared", "-fPIC", "-fopenmp", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return f"team = ctypes.CDLL({str(path)!r}).team\n"


def test_a_child_and_its_child_work_after_we_started_threads():
    run_script("check(); in_child(lambda: (check(), in_child(check))); check()")


def test_a_child_has_a_whole_team_after_another_library_started_threads(openmp_user):
    run_script(
        openmp_user + "quantcheck.__version__; assert team() == 3\n"
        "def work(): check(); assert team() == 3\n"
        "in_child(work)"
    )


def test_a_child_may_be_the_first_to_load_the_library(openmp_user):
    run_script(openmp_user + "assert team() == 3; in_child(lambda: (check(), in_child(check)))")


def test_a_fork_may_come_while_another_thread_prepares_and_multiplies():
    run_script(
        "def work(): assert (quantcheck.Prepared(LAYER, 'sym4', backend='blas')(X) == 1024).all()\n"
        "def keep_working():\n"
        "    while not finished.is_set(): work()\n"
        "work(); finished = threading.Event(); threading.Thread(target=keep_working).start()\n"
        "try: [in_child(work) for _ in range(10)]\n"
        "finally: finished.set()"
    )


def test_threads_share_a_fresh_prepared_and_repack_it_once(monkeypatch):
    repackings = []
    repack = quantcheck.Prepared._prepare
    monkeypatch.setattr(
        quantcheck.Prepared, "_prepare", lambda *a: repackings.append(1) or repack(*a)
    )
    threads, rounds = 8, 20
    gate = threading.Barrier(threads)

    def call(product):
        gate.wait()
        return product(X[:1].astype(np.float16))[0, 0]

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(rounds):
            product = quantcheck.Prepared(LAYER, "sym4")
            assert list(pool.map(call, [product] * threads)) == [1024] * threads
    assert len(repackings) == rounds


def test_a_refused_first_call_leaves_prepared_fresh():
    product = quantcheck.Prepared(LAYER, "sym4")
    with pytest.raises(quantcheck.ArgumentError):
        product(X[:, :128])
    assert (pickle.loads(pickle.dumps(product))(X.astype(np.float16)) == 1024).all()
