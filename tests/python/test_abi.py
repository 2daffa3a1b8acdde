"""The ctypes declarations against the C headers, through the compiler."""

import ctypes
import os
import re
import shlex
import subprocess
from pathlib import Path

from quantcheck import _abi

INCLUDE = Path(__file__).parents[2] / "include"
HEADERS = re.sub(r"/\*.*?\*/", "", "".join(map(Path.read_text, INCLUDE.glob("*/*.h"))), flags=re.S)
STRUCTS = {name: value for name, value in vars(_abi).items() if name.startswith("qc_")}


def layout_claims():
    for name, value in vars(_abi).items():
        if name.startswith("QC_"):
            yield f"{name} == {value}"
    for name, struct in STRUCTS.items():
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, _ in struct._fields_:
            member = getattr(struct, field)
            yield f"offsetof({name}, {field}) == {member.offset}"
            yield f"sizeof((({name} *)0)->{field}) == {member.size}"


def test_constants_and_layouts_match_the_headers():
    source = "#include <quantcheck/bench.h>\n#include <quantcheck/vectors.h>\n"
    source += "#include <quantcheck/checkpoint.h>\n"
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in layout_claims())
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_functions_have_the_headers_parameter_counts():
    for name, (_, *parameters) in _abi.FUNCTIONS.items():
        declared = re.search(rf"QC_API[^;]*\b{name}\(([^;]*)\);", HEADERS).group(1)
        assert len(parameters) == (0 if declared == "void" else declared.count(",") + 1), name
