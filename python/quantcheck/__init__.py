"""Says whether a low-bit GEMM kernel is right and, if not, where and why.

    def kernel(x, layer):
        return my_gemm(x, layer["qweight"], layer["qzeros"], layer["scales"], layer["g_idx"])

    report = quantcheck.verify(kernel, format="gptq_v2", bits=4, dtype="f16", device="cuda")
    assert report.passed, report

Each format is an attribute that holds its reference operations: `quantcheck.sym4.quantize(w)`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _catalog, _library
from ._checkpoints import StoredLayer, layers
from ._declaration import X_QUANTIZER
from ._library import ArgumentError, Error, UnsupportedError
from ._operations import Format
from ._prepared import Prepared
from ._report import BenchReport, Report, VerifyReport
from ._runs import bench, vectors, verify
from ._signatures import KernelKeywords

__all__ = [
    "ArgumentError",
    "BenchReport",
    "Error",
    "Format",
    "KernelKeywords",
    "Prepared",
    "Report",
    "StoredLayer",
    "UnsupportedError",
    "VerifyReport",
    "bench",
    "include_dir",
    "layers",
    "vectors",
    "verify",
]


def include_dir() -> str:
    """The folder to give a compiler's -I, for a C or CUDA plug-in."""
    return str(_library.PREFIX / "include")


def _attribute(name: str) -> Any:
    if name == "__version__":
        return _library.text(_library.library().qc_version())
    if name == X_QUANTIZER:
        return getattr(Format("dense"), name)
    if not name.startswith("_") and name in _catalog.format_names():
        return Format(name)
    raise AttributeError(f"module 'quantcheck' has no attribute {name!r}")


if TYPE_CHECKING:  # Were these all Any, a misspelt function would pass.
    __version__: str
    quantize_activations: Callable[..., Any]

    def __getattr__(name: str) -> Format: ...

else:
    __getattr__ = _attribute


def __dir__() -> list[str]:
    return [*__all__, *_catalog.format_names(), X_QUANTIZER, "__version__"]
