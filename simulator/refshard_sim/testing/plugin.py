"""The pytest plugin. Every pytest run in an environment loads it, so it imports nothing but pytest."""

import sys
from typing import Any

import pytest

MARK = "_refshard_ranks"
"""The attribute that marks a test as run on ranks."""
STAND_IN_NOTICE = "The CPU stood in for CUDA and NCCL."

_DEFAULT_TIMEOUT = 60.0
_configs: list[pytest.Config] = []


def default_timeout() -> float:
    """The time limit, in seconds, of a test that gives none."""
    given = _configs and (_configs[-1].getoption("ranks_timeout") or _configs[-1].getini("ranks_timeout"))
    return float(given or _DEFAULT_TIMEOUT)


def pytest_addoption(parser: pytest.Parser) -> None:
    text = f"Seconds after which a test marked @ranks fails as hung. Default: {_DEFAULT_TIMEOUT:g}."
    parser.getgroup("refshard").addoption("--ranks-timeout", type=float, metavar="SECONDS", help=text)
    parser.addini("ranks_timeout", text)


def pytest_configure(config: pytest.Config) -> None:
    _configs.append(config)
    config.add_cleanup(lambda: _configs.remove(config))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> None:
    """Pytest cuts the values in a failed assert short, so give each counterexample there in full."""
    rulecheck = sys.modules.get("refshard.rulecheck")
    if rulecheck and call.excinfo and call.excinfo.errisinstance(AssertionError):
        values = call.excinfo.traceback[-1].frame.f_locals.values()
        for text in dict.fromkeys(str(value) for value in values if isinstance(value, rulecheck.Counterexample)):
            call.excinfo.value.add_note(text)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Say once that tests used the stand-in. Their output shows it, even from another of pytest's workers."""
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    if any(STAND_IN_NOTICE in getattr(report, "capstdout", "") for report in reports):
        terminalreporter.write_line(f'refshard: {STAND_IN_NOTICE} @ranks(device="cpu") turns that off.')


def pytest_itemcollected(item: pytest.Item) -> None:
    """Fit Hypothesis to tests on ranks. A fresh fork would miss its deadline, and it could explain only our code."""
    test: Any = getattr(item, "function", None)
    if hasattr(test, "hypothesis") and hasattr(test.hypothesis.inner_test, MARK):
        from hypothesis import Phase, settings

        current = test._hypothesis_internal_use_settings
        phases = [phase for phase in current.phases if phase is not Phase.explain]
        test._hypothesis_internal_use_settings = settings(current, deadline=None, phases=phases)
