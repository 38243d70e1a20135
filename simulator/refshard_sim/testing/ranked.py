"""`@ranks(n)`: running a test's body on warm ranks, and making their outcome the test's."""

import ast
import functools
import inspect
import os
import re
import sys
import unittest
from collections.abc import Callable
from copy import copy
from types import FunctionType
from typing import Any, TypeVar, cast

import pytest

from refshard.errors import InputError
from refshard.text import format_ranks, quoted
from refshard_sim.ranks import Outcome, Pool, RankError, RankFailure
from refshard_sim.ranks.outcome import describe_failures
from refshard_sim.ranks.pool import checked_timeout
from refshard_sim.ranks.processes import check_world_size, fork_server
from refshard_sim.ranks.shipping import pack_call
from refshard_sim.testing import plugin
from refshard_sim.testing.body import FreshMonkeyPatch, run_body

__tracebackhide__ = True

Test = TypeVar("Test", bound=Callable[..., Any])

# These pickle, or nearly, but a copy on another process would silently do nothing.
_TIED_TO_THE_RUNNER = ("FixtureRequest", "CaptureFixture", "LogCaptureFixture", "WarningsRecorder", "DataObject")
_VERDICTS = ("Skipped", "SkipTest", "XFailed", "UnsatisfiedAssumption")

_pools: dict[tuple[int, str], Pool] = {}


class _NotGiven(str):
    """A default that can be told from the same word given on purpose."""


_CPUS_THAT_STAND_IN = _NotGiven("cpu")


def ranks(
    world_size: int, *, timeout: float | None = None, device: str = _CPUS_THAT_STAND_IN
) -> Callable[[Test], Test]:
    """Run the decorated test on `world_size` local Gloo ranks, with the default process group ready.

    The test fails if any rank fails, or if it takes more than `timeout` seconds (by default `--ranks-timeout`, 60).
    Arguments are pickled, so each rank has its own copy of a fixture.

    CPUs stand in for CUDA, unless `device` is given as "cpu". With "cuda", the host's GPUs are used if it has any.
    """
    if callable(world_size):
        raise InputError("@ranks needs the number of ranks. Write @ranks(4).")
    check_world_size(world_size)
    if timeout is not None:
        checked_timeout(timeout)
    device = "stand-in" if device is _CPUS_THAT_STAND_IN else device
    _pools.setdefault((world_size, device), Pool(world_size, device))

    def decorate(test: Any) -> Any:
        if hasattr(test, "hypothesis"):  # Examples must be drawn once, here, whichever decorator comes first.
            test.hypothesis.inner_test = decorate(test.hypothesis.inner_test)
            return test
        _check_is_plain_function(test)

        @functools.wraps(test)
        def on_ranks(*args: Any, **kwargs: Any) -> None:
            packed = _pack(test, args, kwargs)
            limit = timeout or plugin.default_timeout()
            rewritten = _rewritten_modules(len(sys.modules))
            # Not closed over: in a script, this wrapper can travel to the ranks among the globals of a test.
            pool = _pool_for(world_size, device)
            _conclude(test, pool.run(run_body, packed, rewritten, dict(os.environ), timeout=limit))

        setattr(on_ranks, plugin.MARK, True)
        return on_ranks

    return cast(Callable[[Test], Test], decorate)


def _pool_for(world_size: int, device: str) -> Pool:
    if device == "cuda" and not fork_server().count_gpus():
        device = "stand-in"
    return _pools.setdefault((world_size, device), Pool(world_size, device))


def _check_is_plain_function(test: object) -> None:
    defers = inspect.iscoroutinefunction(test) or inspect.isgeneratorfunction(test) or inspect.isasyncgenfunction(test)
    if defers or not inspect.isfunction(test):
        raise InputError(f"@ranks cannot run {quoted(test)}. Put it on each test that is a plain function or method.")


def _pack(test: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    args, kwargs = tuple(map(_portable, args)), {name: _portable(value) for name, value in kwargs.items()}
    for name, value in kwargs.items():
        if any(kind.__name__ in _TIED_TO_THE_RUNNER for kind in type(value).__mro__):
            raise InputError(
                f"The argument {name!r} works only in pytest's own process, and {test.__name__} runs on ranks. "
                "Use it in a fixture or a composite strategy, and pass the result."
            )
    try:
        return pack_call(test, (args, kwargs), share_globals=True)
    except InputError as error:
        names = [name for name, value in kwargs.items() if not _can_pack(value)]
        if not names:
            raise
        raise InputError(f"The argument {names[0]!r} cannot be pickled. {error}") from None


def _can_pack(value: object) -> bool:
    try:
        pack_call(id, (value,), share_globals=True)
    except InputError:
        return False
    return True


def _portable(value: object) -> object:
    if isinstance(value, pytest.MonkeyPatch):
        return FreshMonkeyPatch()
    if isinstance(value, unittest.TestCase):
        value = copy(value)
        vars(value).update(_outcome=None, _cleanups=[])
        vars(value).pop(value._testMethodName, None)
    return value


@functools.lru_cache(maxsize=1)
def _rewritten_modules(module_count: int) -> dict[str, str]:
    """The files of the modules whose assertions pytest has rewritten, less installed plugins."""
    files = {
        name: names["__file__"]
        for name, module in list(sys.modules.items())
        if "@pytest_ar" in (names := getattr(module, "__dict__", {})) and names.get("__file__")
    }
    return {name: file for name, file in files.items() if "site-packages" not in file}


def _conclude(test: Callable[..., Any], outcome: Outcome) -> None:
    _print_output(outcome.output)
    if outcome.ok:
        return
    causes = [failure for failure in outcome.failures if failure.kind != "stranded"] or outcome.failures
    faults = [failure for failure in causes if failure.error_type not in _VERDICTS]
    classes = set(map(_class_of, faults))
    error_class = _reported_as(classes.pop() if len(classes) == 1 else RankError)
    error = error_class(describe_failures(outcome.failures)) if faults else _verdict(causes[0])
    _raise_in(test, (faults or causes)[0], error)


def _raise_in(test: Callable[..., Any], failure: RankFailure, error: BaseException) -> None:
    """Raise from a frame that stands at the test's failing line, so that pytest shows the source there."""
    code = inspect.unwrap(test).__code__
    found = re.search(
        rf'File "{re.escape(code.co_filename)}", line (\d+), in {re.escape(code.co_name)}\n', failure.traceback
    )
    module = ast.parse("def stand_in(): raise error")
    for node in ast.walk(module):
        line = int(found[1]) if found and not isinstance(node, ast.FunctionDef) else code.co_firstlineno
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    stand_in = compile(module, code.co_filename, "exec").co_consts[0].replace(co_name=code.co_name)
    FunctionType(stand_in, {"error": error})()


def _print_output(output: list[str]) -> None:
    speakers: dict[str, list[int]] = {}
    for rank, text in enumerate(output):
        if text:
            speakers.setdefault(text.rstrip("\n"), []).append(rank)
    for text, group in speakers.items():
        print("\n".join(f"[{format_ranks(group)}] {line}" for line in text.split("\n")))


def _verdict(failure: RankFailure) -> BaseException:
    if failure.error_type == "UnsatisfiedAssumption":
        from hypothesis.errors import UnsatisfiedAssumption

        return UnsatisfiedAssumption(failure.message)
    return (pytest.xfail if failure.error_type == "XFailed" else pytest.skip).Exception(failure.message)


def _class_of(failure: RankFailure) -> type:
    if failure.error_type == "Failed":
        return pytest.fail.Exception
    found = getattr(sys.modules.get(failure.error_module), failure.error_type, None)
    is_usable = isinstance(found, type) and issubclass(found, Exception) and not issubclass(found, BaseExceptionGroup)
    return cast(type, found) if is_usable else RankError


@functools.cache
def _reported_as(error_class: type) -> type[BaseException]:
    """A class that takes our report as its message, and that `xfail(raises=...)` takes for `error_class`."""
    if error_class in (AssertionError, RankError, pytest.fail.Exception):
        return error_class
    members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": error_class.__module__}
    return type(error_class.__name__, (error_class,), members)
