"""verify, vectors and bench: each describes the kernel to the library, and lets it do the work."""

import contextlib
import ctypes
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from . import _abi as abi
from ._arrays import DTYPE_CODES, dtype_name
from ._callbacks import Bridge, Listener, fill_slots
from ._declaration import Declaration, declare
from ._isolation import worker_command
from ._kernel import Kernel, open_device
from ._keywords import duration, flag, optional_path, optional_word, whole_number
from ._library import checked, library, take_text, text
from ._report import BenchReport, Record, Report, VerifyReport
from ._signatures import KernelKeywords, lists_kernel_keywords
from ._timed_kernel import TimedKernel

if TYPE_CHECKING:  # typing has Unpack only from Python 3.11, but every type checker has this
    from typing_extensions import Unpack

PathLike: TypeAlias = str | os.PathLike[str]
Shapes: TypeAlias = Iterable[Sequence[int]]
Seed: TypeAlias = int | Literal["random"]
Requirements: TypeAlias = Mapping[str, object] | Iterable[str]
R = TypeVar("R", bound=Report)

UNDECLARED = {"activations": "none", "scale_range": "any", "scale_spread": "any"}


def _open_kernel(declaration: Declaration) -> Kernel:
    bridge = Bridge()
    return Kernel(bridge, open_device(bridge, declaration), declaration)


def _shape_fields(shapes: Shapes | None) -> dict[str, Any]:
    if shapes is None:
        return {}
    try:
        rows = [(m, n, k) for m, n, k in shapes]
    except (TypeError, ValueError):
        rows = []
    if not rows:
        raise ValueError(
            f"shapes takes a list of (m, n, k), such as [(16, 64, 128)], not {shapes!r}"
        )
    sides = [
        abi.qc_shape(*(whole_number("shapes", side, 1, 2**62) for side in row)) for row in rows
    ]
    return {"shapes": (abi.qc_shape * len(sides))(*sides), "shape_count": len(sides)}


def _seed(seed: Seed) -> int:
    """A random one has 32 bits, so that every reader of the JSON report holds it exactly."""
    if isinstance(seed, str) and seed == "random":
        return secrets.randbits(32)
    return whole_number("seed", seed, 0, 2**64 - 1)


def _part_fields(part: tuple[int, int] | None) -> dict[str, Any]:
    if part is None:
        return {}
    if not isinstance(part, Sequence) or isinstance(part, str) or len(part) != 2:
        raise ValueError(f"part takes (i, n), such as (1, 4), not {part!r}")
    count = whole_number("the n of part", part[1], 1, 1024)
    return {"part": whole_number("the i of part", part[0], 1, count), "part_count": count}


def _required_value(fact: str, value: object) -> str:
    """As the command line spells it. None stands for what it does in a declaration."""
    if isinstance(value, list | tuple | set):
        return ",".join(_required_value(fact, item) for item in value)
    if dtype_name(value) in DTYPE_CODES:
        return text(library().qc_dtype_name(DTYPE_CODES[dtype_name(value)]))
    return UNDECLARED.get(fact, "either") if value is None else str(value)


def _requirements(require: Requirements | None) -> Any:
    if isinstance(require, Mapping):
        texts = [f"{fact}={_required_value(fact, value)}" for fact, value in require.items()]
    else:
        texts = [require] if isinstance(require, str) else list(require or ())
    words = [optional_word("require", entry) for entry in texts]
    return (ctypes.c_char_p * (len(words) + 1))(*words, None)


@contextlib.contextmanager
def _outcome(kernel: Kernel, run: Any, options: Any, free: Any) -> Iterator[ctypes.c_void_p]:
    """Runs the library on the kernel, and gives the report's handle."""
    options.backend = ctypes.pointer(kernel.backend)
    options.device = ctypes.pointer(kernel.device.table)
    options.format = kernel.operation.format.encode()
    options.op = kernel.operation.name.encode()
    handle = ctypes.c_void_p()
    try:
        with kernel.bridge.running():
            checked(run, options, ctypes.byref(handle))
        yield handle
    finally:
        free(handle)


def _expert_fields(
    declared: Declaration, expert_count: int | None, top_k: int | None
) -> dict[str, int]:
    if expert_count is not None and declared.operation().name != "gemm_experts":
        raise ValueError('expert_count goes only with op="gemm_experts"')
    if top_k is not None and declared.experts != "top-k":
        raise ValueError('top_k goes only with experts="top-k"')
    given = {"expert_count": expert_count, "top_k": top_k}
    return {k: whole_number(k, v, 1, 2**31 - 1) for k, v in given.items() if v is not None}


def _report(kind: type[R], prose: int, json: int, passed: bool, tally: abi.qc_tally) -> R:
    report = kind(take_text(prose).rstrip("\n"))
    report.json = take_text(json)
    report.passed = passed
    report.tally = Record(passed=tally.passed, failed=tally.failed, skipped=tally.skipped)
    return report


@lists_kernel_keywords
def verify(
    kernel: Callable[..., Any],
    format: str | None = None,
    *,
    isolate: bool = False,
    timeout: float | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_format: str | None = None,
    shapes: Shapes | None = None,
    expert_count: int | None = None,
    top_k: int | None = None,
    seed: Seed = 0,
    case: str | None = None,
    quick: bool = False,
    part: tuple[int, int] | None = None,
    require: Requirements | None = None,
    thorough: bool = False,
    fail_fast: bool = False,
    save_case: PathLike | None = None,
    progress: Listener | None = None,
    **declaration: "Unpack[KernelKeywords]",
) -> VerifyReport:
    """Checks `kernel(x, layer)`, and says whether it is right and, if not, where and why.

    `layer` is a dict of the operation's other tensors and its parameters. The kernel declines a
    case by raising NotImplementedError; any other exception is a finding.

        report = quantcheck.verify(kernel, format="gptq_v2", bits=4, dtype="f16", device="cuda")
        assert report.passed, report

    How to call the kernel: op, arrays, device, prepare, out.
    What it takes: bits, dtype, scale_dtype, group_sizes, symmetric, act_order, bias, zero_rule,
    scale_rule, quant_type, block_n, block_k, block_size, scale_range, scale_spread, supports.
    Its contract: accumulate, deterministic, alignment, strided, batch_invariant, f32_scales.
    If it quantizes x, or op is "gemm_quantized" or "quantize_activations": activations, such as
    "int8/32"; and quantizes, divisor, ties, x_scale_dtype, may_skip, approximate, sum_bits,
    sum_span.
    If op is "gemm_experts": experts, expert_alignment, unrouted_slots.
    """
    declared = declare(verify, kernel, {"format": format, **declaration})
    if timeout is not None and not isolate:
        raise ValueError("timeout needs isolate=True: only another process can be stopped")
    subject = _open_kernel(declared)
    options = abi.qc_verify_options(
        timeout_seconds=duration("timeout", timeout),
        checkpoint=optional_path("checkpoint", checkpoint),
        checkpoint_format=optional_word("checkpoint_format", checkpoint_format),
        seed=_seed(seed),
        quick=flag("quick", quick),
        requirements=_requirements(require),
        **_part_fields(part),
        only_case=optional_word("case", case),
        thorough=flag("thorough", thorough),
        fail_fast=flag("fail_fast", fail_fast),
        try_strided=True,
        python_keywords=True,
        replay_prefix=declared.replay_prefix(
            isolate=isolate,
            timeout=timeout,
            checkpoint=checkpoint and os.fsdecode(checkpoint),
            checkpoint_format=checkpoint_format,
        ),
        replay_suffix=b"')",
        save_case=optional_path("save_case", save_case),
        progress=subject.bridge.progress(progress),
        **_shape_fields(shapes),
        **_expert_fields(declared, expert_count, top_k),
    )
    c = library()
    with contextlib.ExitStack() as stack:
        if isolate:
            options.worker_command = stack.enter_context(worker_command(declared))
        handle = stack.enter_context(_outcome(subject, c.qc_verify, options, c.qc_report_free))
        report = _report(
            VerifyReport,
            c.qc_report_render(handle, abi.QC_REPORT_TEXT),
            c.qc_report_render(handle, abi.QC_REPORT_JSON),
            c.qc_report_passed(handle),
            c.qc_report_tally(handle),
        )
        report.junit = take_text(c.qc_report_render(handle, abi.QC_REPORT_JUNIT))
    return report


@lists_kernel_keywords
def vectors(
    function: Callable[..., Any],
    format: str | None = None,
    *,
    paths: PathLike | Iterable[PathLike] = (),
    **declaration: "Unpack[KernelKeywords]",
) -> Report:
    """Runs the golden vectors of one operation, or those in `paths`, on `function(x, layer)`.

    It takes the keywords of verify that describe a kernel, such as op and arrays.
    """
    subject = _open_kernel(declare(vectors, function, {"format": format, **declaration}))
    files = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    options = abi.qc_vectors_options(
        paths=(ctypes.c_char_p * len(files))(*map(os.fsencode, files)),
        path_count=len(files),
        progress=subject.bridge.progress(None),
    )
    c = library()
    with _outcome(subject, c.qc_vectors_run, options, c.qc_vectors_free) as handle:
        return _report(
            Report,
            c.qc_vectors_render(handle, False),
            c.qc_vectors_render(handle, True),
            c.qc_vectors_passed(handle),
            c.qc_vectors_tally(handle),
        )


def _torch_baseline(subject: Kernel) -> Kernel:
    """cuBLAS through torch, since the library may have been built without CUDA."""
    matmul = subject.arrays.module.matmul

    def torch(x: Any, layer: dict[str, Any], out: Any) -> None:
        matmul(x, layer["weight"].T, out=out)

    declaration = Declaration(torch, "dense", device=subject.device.name, out=True)
    return Kernel(subject.bridge, subject.device, declaration)


def _spacing(name: str) -> int:
    spacings = {"apart": abi.QC_APART, "chained": abi.QC_CHAINED, "eager": abi.QC_EAGER}
    if name not in spacings:
        raise ValueError(f'spacing must be "apart", "chained" or "eager", not {name!r}')
    return spacings[name]


@lists_kernel_keywords
def bench(
    kernel: Callable[..., Any],
    format: str | None = None,
    *,
    shapes: Shapes | None = None,
    expert_count: int | None = None,
    top_k: int | None = None,
    group_size: int | None = None,
    threads: int | None = None,
    seconds: float | None = None,
    spacing: Literal["apart", "chained", "eager"] = "apart",
    seed: Seed = 0,
    require: Requirements | None = None,
    progress: Listener | None = None,
    **declaration: "Unpack[KernelKeywords]",
) -> BenchReport:
    """Verifies `kernel(x, layer)` on the shapes, then times it beside the dense product.

    The timed calls are checked too. A kernel that fails, or declines one of `shapes`, has no
    results. It takes the keywords of verify that describe a kernel.
    """
    declared = declare(bench, kernel, {"format": format, **declaration})
    bridge = Bridge()
    subject = TimedKernel(bridge, open_device(bridge, declared), declared)
    baseline = None if subject.device.table.is_host else _torch_baseline(subject)
    options = abi.qc_bench_options(
        baseline=ctypes.pointer(baseline.backend) if baseline else None,
        group_size=whole_number("group_size", group_size or 0, -1, 2**31),
        threads=whole_number("threads", threads or 0, 0, 1024),
        seconds=duration("seconds", seconds),
        seed=_seed(seed),
        requirements=_requirements(require),
        python_keywords=True,
        own_outputs=not declared.out,
        spacing=_spacing(spacing),
        replay_prefix=declared.replay_prefix(),
        replay_suffix=b"')",
        progress=subject.bridge.progress(progress),
        **_shape_fields(shapes),
        **_expert_fields(declared, expert_count, top_k),
    )
    fill_slots(options, store_outputs=bridge.status(subject.store_outputs, abi.QC_ERROR_STATE))
    c = library()
    with _outcome(subject, c.qc_bench, options, c.qc_bench_free) as handle:
        verification = c.qc_bench_verification(handle)
        return _report(
            BenchReport,
            c.qc_bench_render(handle, False),
            c.qc_bench_render(handle, True),
            c.qc_report_passed(verification),
            c.qc_report_tally(verification),
        )
