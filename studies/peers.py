"""Times our CUDA kernels, cuBLAS and the peers that pip can install, on one GPU in one run.

    pip install . gemlite humming-kernels orbitquant==0.9.0
    python studies/peers.py results.json
    python studies/plot_peers.py results.json speed.svg

Each kernel and layer gets a process. All compile and verify at once; then each is timed alone.
"""

import argparse
import fcntl
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import quantcheck

# Each layer as (K, N), and the M to time on it.
W4A16 = [(4096, 4096), (4096, 14336), (14336, 4096), (8192, 28672)], [1, 16, 64, 256, 4096]
W4A4 = [(3072, 3072), (3072, 12288), (12288, 3072), (4096, 4096)], [512, 4096]

Entry = tuple[Callable[..., Any], dict[str, Any]]


def ours(format: str, **declaration: Any) -> Entry:
    def prepare(layer: dict[str, Any]) -> quantcheck.Prepared:
        return quantcheck.Prepared(layer, format)

    declaration |= {"format": format, "device": "cuda", "prepare": prepare}
    return (lambda x, product: product(x)), declaration


def example(name: str) -> Entry:
    sys.path.append(str(Path(__file__).parents[1] / "examples" / "python"))
    module = importlib.import_module(name)
    return module.kernel, getattr(module, "DECLARATION", None) or module.declaration("cuda")


def gemlite_on_hopper() -> Entry:
    """With the H100 settings that it ships, since tuning takes minutes. It has none for K = 8192,
    which borrows those of 4096, or for its large kernel at M = 64, which borrows those of 96."""
    entry = example("gemlite_w4a16")
    core = importlib.import_module("gemlite.core")
    if core.torch.cuda.get_device_capability()[0] == 9:
        core.GemLiteLinear.load_config(Path(str(core.__file__)).parent / "configs" / "h100.json")
        for settings in core.GEMLITE_TRITON_CONFIG_CACHE.values():
            for have, want in (("(96, ", "(64, "), (", 28672, 4096, ", ", 28672, 8192, ")):
                for key in list(settings):
                    settings.setdefault(key.replace(have, want), settings[key])
    return entry


CONTENDERS: dict[tuple[str, str], Callable[[], Entry]] = {
    ("W4A16", "quantcheck"): lambda: ours("gptq_v2", dtype="f16"),
    ("W4A16", "PyTorch int4"): lambda: example("torch_int4"),
    ("W4A16", "GemLite"): gemlite_on_hopper,
    ("W4A16", "Humming"): lambda: example("humming_w4a16"),
    ("W4A4", "quantcheck"): lambda: ours("orbit", dtype="bf16"),
    ("W4A4", "OrbitQuant"): lambda: example("orbitquant_w4a4"),
}
SHAPES = {"W4A16": W4A16, "W4A4": W4A4}


def time_one(path: str, name: str, k: int, n: int, folder: Path) -> None:
    """Shares the lock while it verifies, and holds it alone while it times."""
    with open(folder / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)

        def take_turn(done: int, total: int, what: str) -> None:
            if what == "timing":
                fcntl.flock(lock, fcntl.LOCK_EX)

        kernel, declaration = CONTENDERS[path, name]()
        shapes = [(m, n, k) for m in SHAPES[path][1]]
        report = quantcheck.bench(
            kernel,
            shapes=shapes,
            seconds=0.05,
            spacing="chained",
            progress=take_turn,
            **declaration,
        )
        print(f"{path} {name}\n{report}\n", file=sys.stderr, flush=True)
        facts = {"weights": path, "kernel": name, "processor": report.data.processor}
        rows = json.dumps([facts | result for result in report.results])
        (folder / f"{os.getpid()}.json").write_text(rows)
        os._exit(not report.passed)  # with the lock held, since tearing down uses the GPU too


def time_all(names: list[str] | None) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the results, and the runs that gave none."""
    jobs = [
        (path, name, str(k), str(n))
        for path, name in CONTENDERS
        if not names or name in names
        for k, n in SHAPES[path][0]
    ]
    threads = {"OMP_WAIT_POLICY": "passive"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder, "--one"]
        runs = {job: subprocess.Popen([*command, *job], env=os.environ | threads) for job in jobs}
        failures = [" ".join(job) for job, run in runs.items() if run.wait() != 0]
        files = Path(folder).glob("*.json")
        return [row for file in files for row in json.loads(file.read_text())], failures


def print_table(path: str, rows: list[dict[str, Any]]) -> None:
    """In microseconds. cuBLAS is the baseline that was timed beside the first kernel."""
    names = [name for weights, name in CONTENDERS if weights == path]
    cells = {(r["kernel"], r["k"], r["n"], r["m"]): r for r in rows if r["weights"] == path}
    print(f"\n| {path}: K × N | M | cuBLAS | {' | '.join(names)} |")
    print("| --- " * (len(names) + 3) + "|")
    for k, n in SHAPES[path][0]:
        for m in SHAPES[path][1]:
            found = [cells.get((name, k, n, m)) for name in names]
            dense = next((cell["baseline_microseconds"] for cell in found if cell), None)
            times = [dense, *(cell and cell["microseconds"] for cell in found)]
            print(f"| {k} × {n} | {m} |", *(f"{t:.1f} |" if t else "none |" for t in times))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--only", action="append", choices=sorted({n for _, n in CONTENDERS}))
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        path, name, k, n = arguments.one
        time_one(path, name, int(k), int(n), arguments.output)
    rows, failures = time_all(arguments.only)
    arguments.output.write_text(json.dumps({"version": 1, "results": rows}, indent=1))
    for path in SHAPES:
        print_table(path, rows)
    if failures:
        sys.exit(f"not timed, for the reasons above: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
