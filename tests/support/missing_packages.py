"""A pytest plugin for `benchmarks/on_gpu.sh`: skip a test file that needs a package which is missing."""

import re

import pytest

_MISSING = re.compile(r"ModuleNotFoundError: (?:No module named '|import of )(?!batchpact)(\w+)")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and (missing := _MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report
