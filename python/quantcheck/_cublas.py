"""Finding cuBLASLt for the CUDA module, in the places that the system's loader does not search."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

# Paths with colons between them. The library loads them before the module.
VARIABLE = "QUANTCHECK_CUBLAS"


def files() -> list[str]:
    """The first file of each major version. NVIDIA's wheels come first: a process holds one
    cuBLASLt, and a torch that is imported later needs the one that it was installed with."""
    if chosen := os.environ.get(VARIABLE):
        return chosen.split(":")
    folders = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    folders.append(Path(sys.prefix, "lib"))  # conda's
    if toolkit := os.environ.get("CUDA_HOME"):
        folders.append(Path(toolkit, "lib64"))
    found: dict[str, str] = {}
    for folder in folders:
        for file in folder.glob("libcublasLt.so.[0-9][0-9]"):
            found.setdefault(file.name, str(file.absolute()))
    return list(found.values())


@functools.cache
def load() -> None:
    for file in files():
        # If the module needs a file that fails here, its own failure to load says so.
        with contextlib.suppress(OSError):
            ctypes.CDLL(file)
