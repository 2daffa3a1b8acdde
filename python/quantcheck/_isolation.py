"""Running a kernel in another process: the command that starts it, and what it does there."""

import contextlib
import ctypes
import dataclasses
import importlib.util
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._callbacks import Bridge
from ._declaration import Declaration
from ._kernel import Kernel, open_device
from ._library import checked, library

# The worker takes the parent's sys.path before it imports anything, this package included.
BOOTSTRAP = (
    "import pickle, sys; sys.path[:], *job = pickle.load(open(sys.argv[1], 'rb')); "
    "from quantcheck._isolation import serve; serve(*job)"
)
LOADING = "QUANTCHECK_LOADING_KERNEL"


def _defining_files(declaration: Declaration) -> dict[str, str]:
    """Where the functions' modules came from, since a script or a test may be on no path."""
    files = {}
    for function in filter(None, (declaration.kernel, declaration.prepare)):
        module = getattr(function, "func", function).__module__  # sees through a partial
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and os.path.isfile(file):
            files[module] = os.path.abspath(file)
        elif module == "__main__":
            raise ValueError("isolate=True needs a kernel that is defined in a file")
    return files


@contextlib.contextmanager
def worker_command(declaration: Declaration) -> Iterator[Any]:
    """A command for qc_verify_options. `supports` stays in this process."""
    if os.environ.get(LOADING):
        raise RuntimeError(
            "the file that defines the kernel calls verify(isolate=True) when it is imported; "
            'put that call under `if __name__ == "__main__":`'
        )
    try:
        pickled = pickle.dumps(dataclasses.replace(declaration, supports=None))
    except (pickle.PicklingError, AttributeError, TypeError) as cause:
        raise ValueError(
            "isolate=True needs a kernel, and a prepare, that another process can import: "
            f"define them at the top level of a file ({cause})"
        ) from None
    # The file is not held open: it could have the number of a closed stream, and get its text.
    with tempfile.TemporaryDirectory(prefix="quantcheck-") as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((sys.path, sys.argv, _defining_files(declaration), pickled)))
        words = [os.fsencode(word) for word in (sys.executable, "-c", BOOTSTRAP, str(job))]
        yield (ctypes.c_char_p * (len(words) + 1))(*words)


def _import(module: str, file: str) -> None:
    with contextlib.suppress(ImportError):
        found = module != "__main__" and importlib.util.find_spec(module)
        if found and found.origin and Path(found.origin).samefile(file):
            return
    spec = importlib.util.spec_from_file_location(module.replace("__main__", "__worker__"), file)
    if spec and spec.loader:
        sys.modules[module] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])


def serve(argv: list[str], files: dict[str, str], pickled: bytes) -> None:
    sys.argv = argv
    os.environ[LOADING] = "1"
    for module, file in files.items():
        _import(module, file)
    declaration = pickle.loads(pickled)
    del os.environ[LOADING]

    bridge = Bridge()
    kernel = Kernel(bridge, open_device(bridge, declaration), declaration)
    with contextlib.suppress(KeyboardInterrupt), bridge.running():  # the parent reports it
        checked(library().qc_verify_serve, kernel.backend, kernel.device.table)
