"""Checks of a keyword's value, each with a message that names the keyword."""

import inspect
import operator
import os
from typing import Any


def whole_number(keyword: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{keyword} takes whole numbers, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{keyword} takes numbers from {least} to {most}, not {number}")
    return number


def optional_count(keyword: str, value: Any) -> int:
    """None gives 0, which is the library's default."""
    return 0 if value is None else whole_number(keyword, value, 1, 2**31 - 1)


def flag(keyword: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{keyword} takes True or False, not {value!r}")
    return bool(value)


def duration(keyword: str, value: float | None) -> float:
    """None gives 0, which is the library's default."""
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"{keyword} takes a positive number of seconds, not {value!r}")
    return value or 0


def word(keyword: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{keyword} takes a string, not {value!r}")
    return value.encode()


def optional_word(keyword: str, value: object) -> bytes | None:
    return None if value is None else word(keyword, value)


def optional_path(keyword: str, value: object) -> bytes | None:
    if value is not None and not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{keyword} takes a path, not {value!r}")
    return None if value is None else os.fsencode(value)


def require_function(keyword: str, value: Any, *arguments: str, advice: str = "") -> None:
    """Refuses what cannot be called with these arguments, before a run would blame the kernel."""
    usage = f"{keyword}({', '.join(arguments)})"
    if not callable(value):
        raise TypeError(f"{keyword} must be a function, {usage}, not {value!r}")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # a compiled function may have none
        return
    try:
        signature.bind(*arguments)
    except TypeError as cause:
        raise TypeError(f"the call {usage} would fail: {cause}{advice}") from None
