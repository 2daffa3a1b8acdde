"""A pytest plug-in that prints TAP, so that make check counts each test."""

results = []


def record(report):
    name = report.nodeid.replace("#", "")
    number = len(results) + 1
    if report.failed:
        details = "".join(f"\n# {line}" for line in report.longreprtext.splitlines())
        results.append(f"not ok {number} - {name}{details}")
    elif report.skipped:
        results.append(f"ok {number} - {name} # SKIP {report.longrepr[2]}")
    elif report.when == "call":
        results.append(f"ok {number} - {name}")


def pytest_addoption(parser):
    """The terminal's plug-in is off, and pytest needs this option of it to explain an assertion."""
    parser.addoption("--verbose", type=int, default=0)


def pytest_collectreport(report):
    record(report)


def pytest_runtest_logreport(report):
    record(report)


def pytest_unconfigure():
    print(f"1..{len(results)}", *results, sep="\n")
