"""The wheel's build hook: it runs the autotools build, and packs what `make install` gives.

QUANTCHECK_CONFIGURE_FLAGS adds to the arguments of configure, as in "--without-cuda".
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.sdist import SdistBuilder

# Each tool, and its Debian package. configure names any missing library.
TOOLS = {
    "autoreconf": "autoconf",
    "automake": "automake",
    "libtoolize": "libtool",
    "pkg-config": "pkg-config",
    "make": "make",
}

# A wheel cannot hold links, so the library goes in once, under the name that programs ask for.
CONTENTS = ["bin", "include", "lib/libquantcheck.so.1", "lib/quantcheck"]

# The command lies beside lib/, and the modules inside it. Make, and then the shell, unquote this.
RUN_PATH = r"-Wl,-rpath,'$$ORIGIN/../lib:$$ORIGIN/..'"


def require_tools() -> None:
    missing = [package for tool, package in TOOLS.items() if not shutil.which(tool)]
    if missing:
        raise SystemExit(f"quantcheck: install these packages, then try again: {' '.join(missing)}")


def copy_sources(root: str, to: Path) -> None:
    """autoreconf writes beside the sources, which may also hold an earlier build."""
    for file in SdistBuilder(root).recurse_included_files():
        target = to / file.relative_path
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.path, target)


def run(folder: Path, *command: str) -> None:
    if subprocess.run(command, cwd=folder).returncode != 0:
        raise SystemExit(f"quantcheck: `{shlex.join(command)}` failed; the reason is just above")


def build(root: str, work: Path) -> Path:
    """Returns the installed prefix. It is /usr, so that libtool records no path of its own."""
    source, objects, stage = work / "source", work / "build", work / "stage"
    copy_sources(root, source)
    objects.mkdir()
    run(source, "autoreconf", "--install")
    run(
        objects,
        "../source/configure",
        "--quiet",
        "--prefix=/usr",
        "--libdir=/usr/lib",
        "--disable-dependency-tracking",
        f"LDFLAGS={os.environ.get('LDFLAGS', '')} {RUN_PATH}",
        *shlex.split(os.environ.get("QUANTCHECK_CONFIGURE_FLAGS", "")),
    )
    run(objects, "make", f"-j{len(os.sched_getaffinity(0))}", "install-strip", f"DESTDIR={stage}")
    return stage / "usr"


class NativeBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        require_tools()
        self.work = tempfile.TemporaryDirectory(prefix="quantcheck-")
        prefix = build(self.root, Path(self.work.name))
        native = Path(self.work.name, "_native")
        if version == "editable":
            native = Path(self.root, "python/quantcheck/_native")
            shutil.rmtree(native, ignore_errors=True)
        else:
            build_data["force_include"][str(native)] = "quantcheck/_native"
        for entry in CONTENTS:
            (native / entry).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if (prefix / entry).is_dir() else shutil.copy
            copy(prefix / entry, native / entry)
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.work.cleanup()
