"""Times our CUDA kernels, cuBLAS and the peers that pip can install, on one GPU in one run.

    pip install . humming-kernels sgl-deep-gemm
    python studies/peers.py results.json
    python studies/plot_peers.py results.json speed.svg

Each kernel and layer gets a process. They compile and verify together; then each is timed alone.
"""

import argparse
import dataclasses
import fcntl
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import quantcheck

Layer = dict[str, Any]
Entry = tuple[Callable[..., Any], dict[str, Any]]
OURS = "quantcheck"
SECONDS = 0.04


def ours(format: str, dtype: str = "bf16", **facts: Any) -> Entry:
    per_call = {"gemm_quantized": ["x_scales"], "gemm_experts": ["expert_counts"]}
    names = per_call.get(facts.get("op", ""), [])

    def prepare(layer: Layer) -> None:
        fixed = {name: value for name, value in layer.items() if name not in names}
        layer["product"] = quantcheck.Prepared(fixed | {"dtype": dtype}, format, op=facts.get("op"))

    def kernel(x: torch.Tensor, layer: Layer) -> Any:
        return layer["product"](x, **{name: layer[name] for name in names})

    return kernel, facts | {"format": format, "dtype": dtype, "device": "cuda", "prepare": prepare}


def example(name: str) -> ModuleType:
    sys.path.append(str(Path(__file__).parents[1] / "examples" / "python"))
    return importlib.import_module(name)


def check_of(module: str, name: str) -> Entry:
    kernel, declaration = example(module).CHECKS[name]
    return kernel, declaration


def humming_int4() -> Entry:
    module = example("humming_w4a16")
    return module.kernel, module.DECLARATION


def humming_experts(name: str) -> Entry:
    """A router would give it offsets in place of counts, so a graph leaves out that conversion."""
    module = example("humming_experts")
    offsets: dict[int, torch.Tensor] = {}

    def kernel(x: torch.Tensor, layer: Layer) -> Any:
        if not torch.cuda.is_current_stream_capturing():
            offsets[len(x)] = module.first_rows(layer["expert_counts"])
        return module.multiply(x, layer["stack"], offsets[len(x)])

    return kernel, module.CHECKS[name][1]


def humming_fp8() -> Entry:
    """It gets x as codes, as the others do."""
    _, declaration = check_of("humming_float", "fp8-fp8")

    def prepare(layer: Layer) -> None:
        layer["linear"] = declaration["prepare"](layer)

    def kernel(x: torch.Tensor, layer: Layer) -> Any:
        return example("humming_w4a16").kernel(x, layer["linear"], input_scale=layer["x_scales"])

    return kernel, declaration | {"op": "gemm_quantized", "prepare": prepare}


def deepgemm() -> Entry:
    """Compiled for the layer's shape, which is its default and its fastest."""
    module = example("deepgemm_fp8")
    module.ANY_SHAPE.clear()
    return check_of("deepgemm_fp8", "dense")


@dataclasses.dataclass
class Contender:
    entry: Callable[[], Entry]
    rows: list[int]


@dataclasses.dataclass
class Suite:
    layers: list[tuple[int, int]]  # each as (K, N)
    contenders: dict[str, Contender]
    expert_count: int | None = None


def contender(entry: Callable[..., Entry], rows: list[int], *args: Any, **facts: Any) -> Contender:
    return Contender(functools.partial(entry, *args, **facts), rows)


def float_suite(format: str) -> Suite:
    contenders = {OURS: contender(ours, [*FEW, 4096], format)}
    return Suite(
        [USUAL], contenders | {"Humming": contender(check_of, FEW, "humming_float", format)}
    )


def experts_suite(format: str, dtype: str, layer: tuple[int, int], count: int, top: int) -> Suite:
    """M counts rows, of which each token has `top`."""
    rows = [tokens * top for tokens in (1, 16, 256)]
    name = "mxfp4" if format == "mxfp4" else "int4"
    contenders = {OURS: contender(ours, rows, format, dtype, op="gemm_experts", experts="counts")}
    return Suite([layer], contenders | {"Humming": contender(humming_experts, rows, name)}, count)


USUAL = (4096, 14336)
FEW = [1, 16, 64]
FP8 = {"op": "gemm_quantized", "activations": "e4m3/128", "block_size": (128, 128), "sum_span": 128}
SUITES = {
    "GPTQ": Suite(
        [(4096, 4096), USUAL, (14336, 4096), (8192, 28672), (5120, 13824), (7168, 2048)],
        {
            OURS: contender(ours, [*FEW, 256, 257, 384, 385, 512, 513, 4096], "gptq_v2", "f16"),
            "Humming": contender(humming_int4, FEW),
        },
    ),
    "AWQ": Suite([USUAL], {OURS: contender(ours, FEW, "awq", "f16")}),
    "int": Suite([USUAL], {OURS: contender(ours, FEW, "int", "f16", scale_dtype="f16")}),
    "MXFP4": float_suite("mxfp4"),
    "NVFP4": float_suite("nvfp4"),
    "NF4": Suite([USUAL], {OURS: contender(ours, FEW, "nf4")}),
    "q4_k": Suite([USUAL], {OURS: contender(ours, FEW, "q4_k")}),
    "FP8 × FP8": Suite(
        [USUAL],
        {
            OURS: contender(ours, [1, 16, 4096], "fp8", **FP8),
            "Humming": contender(humming_fp8, [1, 16]),
            "DeepGEMM": contender(deepgemm, [1, 16, 4096]),
            "_scaled_mm": contender(check_of, [16, 4096], "torch_scaled_mm", "blocks"),
        },
    ),
    "32 MXFP4 experts": experts_suite("mxfp4", "bf16", (2880, 5760), 32, 4),
    "128 GPTQ experts": experts_suite("gptq_v2", "f16", (2048, 1536), 128, 8),
    "W4A4": Suite(
        [(3072, 3072), (3072, 12288), (12288, 3072), (4096, 4096)],
        {OURS: contender(ours, [512, 4096], "orbit")},
    ),
}


def time_one(suite: str, name: str, k: int, n: int, folder: Path) -> None:
    """Shares the lock while it verifies, and holds it alone while it times."""
    with open(folder / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)

        def take_turn(done: int, total: int, what: str) -> None:
            if what == "timing":
                fcntl.flock(lock, fcntl.LOCK_EX)

        chosen = SUITES[suite].contenders[name]
        kernel, declaration = chosen.entry()
        report = quantcheck.bench(
            kernel,
            shapes=[(m, n, k) for m in chosen.rows],
            expert_count=SUITES[suite].expert_count,
            seconds=SECONDS,
            progress=take_turn,
            **declaration,
        )
        print(f"{suite} {name}\n{report}\n", file=sys.stderr, flush=True)
        facts = {"weights": suite, "kernel": name, "processor": report.data.processor}
        rows = json.dumps([facts | result for result in report.results])
        (folder / f"{os.getpid()}.json").write_text(rows)
        os._exit(not report.passed)  # with the lock held, since tearing down uses the GPU too


def time_all(suites: list[str], names: list[str] | None) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns the results, and the runs that gave none."""
    jobs = [
        (suite, name, str(k), str(n))
        for suite in suites
        for name in SUITES[suite].contenders
        if not names or name in names
        for k, n in SUITES[suite].layers
    ]
    threads = {"OMP_WAIT_POLICY": "passive"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder, "--one"]
        runs = {job: subprocess.Popen([*command, *job], env=os.environ | threads) for job in jobs}
        failures = [" ".join(job) for job, run in runs.items() if run.wait() != 0]
        files = Path(folder).glob("*.json")
        return [row for file in files for row in json.loads(file.read_text())], failures


def print_table(rows: list[dict[str, Any]]) -> None:
    """In microseconds. Dense is the baseline that was timed beside our kernel."""
    print("| weights | K × N | M | ours | dense | peers |\n" + "| --- " * 6 + "|")
    order = list(SUITES)
    for row in sorted(rows, key=lambda r: (order.index(r["weights"]), r["k"], r["n"], r["m"])):
        if row["kernel"] != OURS:
            continue
        alike = [r for r in rows if all(r[key] == row[key] for key in ("weights", "k", "n", "m"))]
        peers = ", ".join(f"{r['kernel']} {r['microseconds']:.1f}" for r in alike if r is not row)
        times = f"{row['microseconds']:.1f} | {row['baseline_microseconds']:.1f} | {peers}"
        print(f"| {row['weights']} | {row['k']} × {row['n']} | {row['m']} | {times} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="the JSON file to write")
    names = sorted({name for suite in SUITES.values() for name in suite.contenders})
    parser.add_argument("--only", action="append", choices=names)
    parser.add_argument("--weights", action="append", choices=list(SUITES))
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        suite, name, k, n = arguments.one
        time_one(suite, name, int(k), int(n), arguments.output)
    rows, failures = time_all(arguments.weights or list(SUITES), arguments.only)
    arguments.output.write_text(json.dumps({"version": 1, "results": rows}, indent=1))
    print_table(rows)
    if failures:
        sys.exit(f"not timed, for the reasons above: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
