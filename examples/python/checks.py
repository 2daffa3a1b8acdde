"""The command line of the adapters that hold several kernels: python ADAPTER.py [NAME]..."""

import sys
from collections.abc import Callable
from typing import Any

import quantcheck

# Each kernel, with the keywords of quantcheck.verify that describe it.
Checks = dict[str, tuple[Callable[..., Any], dict[str, Any]]]


def main(checks: Checks, quick: bool = False) -> None:
    """`quick` suits kernels that compile for each layer."""
    if unknown := set(sys.argv[1:]) - set(checks):
        sys.exit(f"there is no {unknown.pop()}; the kernels are {', '.join(checks)}")
    passed = True
    for name in sys.argv[1:] or checks:
        kernel, declaration = checks[name]
        report = quantcheck.verify(kernel, quick=quick, **declaration)
        print(f"== {name}\n{report}")
        passed = passed and report.passed
    sys.exit(not passed)
