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
LIBRARY = "libquantcheck.so.1"
CONTENTS = ["bin", "include", f"lib/{LIBRARY}", "lib/quantcheck", "lib/pkgconfig", "lib/cmake"]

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
    os.environ.setdefault("CONFIG_SHELL", "/bin/sh")  # libtool starts sooner in dash than in bash
    os.environ.setdefault("CFLAGS", "-O2")  # debug information would only be stripped
    run(source, "autoreconf", "--install")
    run(
        objects,
        "../source/configure",
        "--quiet",
        "--prefix=/usr",
        "--libdir=${prefix}/lib",
        "--disable-dependency-tracking",
        f"LDFLAGS={os.environ.get('LDFLAGS', '')} {RUN_PATH}",
        *shlex.split(os.environ.get("QUANTCHECK_CONFIGURE_FLAGS", "")),
    )
    jobs = f"--jobs={len(os.sched_getaffinity(0))}"
    run(objects, "make", "--silent", jobs, "install-strip", f"DESTDIR={stage}")
    return stage / "usr"


def pack(prefix: Path, native: Path) -> None:
    """Copies the installed tree, and makes it usable by a C build from wherever pip puts it."""
    for entry in CONTENTS:
        (native / entry).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (prefix / entry).is_dir() else shutil.copy
        copy(prefix / entry, native / entry)
    # A linker script stands in for the link that -lquantcheck looks for.
    (native / "lib/libquantcheck.so").write_text(f"INPUT({LIBRARY})\n")
    pkg_config = native / "lib/pkgconfig/quantcheck.pc"
    text = pkg_config.read_text().replace("prefix=/usr\n", "prefix=${pcfiledir}/../..\n")
    pkg_config.write_text(text.replace("Libs: ", "Libs: -Wl,-rpath,${libdir} "))


def environment_files(root: str, prefix: Path) -> dict[str, str]:
    """The files that go under the environment's own share/, where man and CMake look."""
    manual, version = "share/man/man1/quantcheck.1", "quantcheck-config-version.cmake"
    cmake = "share/cmake/quantcheck"
    return {
        str(prefix / manual): manual,
        str(prefix / "lib/cmake/quantcheck" / version): f"{cmake}/{version}",
        str(Path(root, "packaging/wheel-config.cmake")): f"{cmake}/quantcheck-config.cmake",
    }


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
        pack(prefix, native)
        build_data["shared_data"].update(environment_files(self.root, prefix))
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.work.cleanup()
