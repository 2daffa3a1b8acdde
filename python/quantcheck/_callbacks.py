"""Calls from C back into Python. An exception cannot cross C, so it becomes a status or waits."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from ctypes import Structure, sizeof
from pathlib import Path
from types import FrameType
from typing import Any, TypeAlias

from . import _abi as abi
from ._keywords import require_function
from ._library import text

Listener: TypeAlias = Callable[[int, int, str], object]

FRAMES_SHOWN = 3


class StatusError(Exception):
    """Ends a callback with a status and a message of the binding's own choosing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def describe_exception(exception: BaseException) -> str:
    """Its type and text first, since a long message is cut, then the user's innermost frames."""
    package = Path(__file__).parent
    frames = traceback.extract_tb(exception.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != package]
    lines = ["".join(traceback.format_exception_only(exception)).strip()[:600]]
    for frame in reversed(theirs[-FRAMES_SHOWN:]):
        lines.append(f"at {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}")
    return "\n".join(lines)


def fill_slots(table: Structure, **functions: Callable[..., object]) -> None:
    """Stores Python functions in a C table, which keeps them alive."""
    for name, function in functions.items():
        setattr(table, name, type(getattr(table, name))(function))


class Bridge:
    """The callbacks of one run. `stop` is what to raise once C has returned."""

    def __init__(self) -> None:
        self.stop: BaseException | None = None
        self._in_user_code = False

    def status(self, function: Callable[..., None], otherwise: int) -> Callable[..., int]:
        """Adapts a function to a slot that ends in a qc_error and returns a status."""

        def callback(*arguments: Any) -> int:
            *leading, error = arguments
            try:
                function(*leading)
            except StatusError as failure:
                status, message = failure.status, str(failure)
            except Exception as exception:
                status, message = otherwise, describe_exception(exception)
            except BaseException as exception:
                self.stop = self.stop or exception
                status, message = abi.QC_ERROR_CANCELLED, "interrupted"
            else:
                return abi.QC_OK
            if error:
                encoded = message.encode(errors="backslashreplace")
                error.contents.message = encoded[: sizeof(abi.qc_error) - 1]
            return abi.QC_ERROR_CANCELLED if self.stop else status

        return callback

    def call_user(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Only here does a signal's exception rise at once, to break out of a slow kernel."""
        try:
            self._in_user_code = True
            if self.stop:
                raise self.stop
            return function(*arguments)
        finally:
            self._in_user_code = False

    def consult(self, function: Callable[..., Any], *arguments: object) -> bool:
        """Calls a function whose exception is the caller's mistake, and so ends the run."""
        try:
            return bool(self.call_user(function, *arguments))
        except BaseException as exception:
            self.stop = exception
            return False

    def progress(self, listener: Listener | None) -> abi.qc_progress:
        if listener is not None:
            require_function("progress", listener, "done", "total", "what")

        def report(_: int, done: int, total: int, what: bytes | None) -> bool:
            if listener:
                self.consult(listener, done, total, text(what or b""))
            return self.stop is None

        progress = abi.qc_progress()
        fill_slots(progress, report=report)
        return progress

    def _deferring(self, handler: Callable[..., object]) -> Callable[..., None]:
        def deferred(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except BaseException as exception:
                self.stop = exception
                if self._in_user_code:
                    raise

        return deferred

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call into C. ctypes would drop an exception that a signal's handler raised
        on entry to a callback, so the handlers' exceptions wait in `stop`."""
        handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = signal.signal(number, self._deferring(handler))
        try:
            yield
        except Exception:
            if self.stop is None:
                raise
        finally:
            for number, previous in handlers.items():
                signal.signal(number, previous)
        if self.stop is not None:
            raise self.stop
