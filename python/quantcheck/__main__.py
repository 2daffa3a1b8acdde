"""The `quantcheck` command of a wheel: it becomes the C program."""

import os
import signal
import sys

from . import _cublas
from ._library import PREFIX


def main() -> None:
    program = str(PREFIX / "bin" / "quantcheck")
    if not os.path.exists(program):
        print(f"{program} is missing; in a checkout, run `pip install .` first", file=sys.stderr)
        sys.exit(2)
    if cublas := _cublas.files():
        os.environ[_cublas.VARIABLE] = ":".join(cublas)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
