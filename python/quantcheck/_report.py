"""What verify, vectors and bench return."""

import json
from typing import Any


class Record(dict[str, Any]):
    """A dict whose entries can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no field {name!r}; there are {', '.join(self)}") from None


class Report(str):
    """The full text of a run, which is true only if the run passed.

    It is a string because pytest cuts short any other message of `assert report.passed, report`.
    """

    passed: bool
    """Nothing failed, and something was tested."""
    tally: Record
    """How many cases `passed`, `failed` and were `skipped`."""
    json: str
    """The same facts, as the command prints them under --json."""

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self.tally.items())
        return f"<{type(self).__name__}: {counts}>"

    @property
    def data(self) -> Any:
        """`json`, parsed."""
        return json.loads(self.json, object_hook=Record)


class VerifyReport(Report):
    junit: str
    """The same facts, as JUnit XML."""


class BenchReport(Report):
    @property
    def results(self) -> list[Record]:
        """For each timed shape: `m`, `n`, `k`, `microseconds`, `baseline_microseconds`, ..."""
        return list(self.data.results)
