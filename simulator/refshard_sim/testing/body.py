"""A rank's side of `@ranks`: running one test's body as pytest would, and leaving nothing for the next."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import io
import os
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest.assertion import rewrite, util
from _pytest.terminal import TerminalReporter

from refshard_sim import standin
from refshard_sim.ranks.processes import RANK_VARIABLES
from refshard_sim.ranks.shipping import unpack_call
from refshard_sim.testing.plugin import STAND_IN_NOTICE

__tracebackhide__ = True

_MOST_EXPLANATION_LINES = 20


class FreshMonkeyPatch:
    """Stands for the `monkeypatch` fixture. Each rank gets its own, which is undone after the test."""


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        source = Path(self.path).read_bytes()
        tree = ast.parse(source, self.path)
        rewrite.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


class _RewritingFinder:
    """Finds the modules whose assertions pytest has rewritten, wherever they are, and rewrites them here too."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.files:
            return None
        file = self.files[name]
        return importlib.util.spec_from_file_location(name, file, loader=_RewritingLoader(name, file))


@functools.cache
def _prepare_rank() -> _RewritingFinder:
    from refshard_sim.bridge.patching import wrap
    from refshard_sim.ranks.worker import retire

    def flatten(original: Any, *args: Any, **kwargs: Any) -> Any:
        retire()  # A flattened mesh changes the plans that DTensor caches for every equal mesh.
        return original(*args, **kwargs)

    wrap("device_mesh:DeviceMesh._flatten", flatten)
    # The test is running under Hypothesis, though in another process.
    warnings.filterwarnings("ignore", "Using `(assume|reject)` outside a property-based test")
    util._reprcompare = _explain_comparison
    finder = _RewritingFinder()
    sys.meta_path.insert(0, finder)
    return finder


@functools.cache
def _bare_config() -> pytest.Config:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        options = ["--noconftest", "--capture=no", "--assert=plain", "--color=no"]
        config = pytest.Config.fromdictargs({}, ["-c", os.devnull, *options])
    # Pytest 8 asks its terminal how to colour a difference.
    config.pluginmanager.register(TerminalReporter(config, io.StringIO()), "terminalreporter")
    return config


def _explain_comparison(op: str, left: object, right: object) -> str | None:
    """Pytest's account of how two values differ, in the form that its rewritten assertions expect."""
    config = _bare_config()
    for explanation in config.hook.pytest_assertrepr_compare(config=config, op=op, left=left, right=right):
        lines = [line.replace("\n", "\\n").replace("%", "%%") for line in explanation]
        return "\n~".join(lines[:_MOST_EXPLANATION_LINES]) or None
    return None


@contextlib.contextmanager
def _on_the_stand_in() -> Iterator[None]:
    """Name what the stand-in lacks, and say when a test has used it."""
    from refshard_sim.ranks.worker import retire

    if not standin.is_installed():
        yield
        return
    standin.install()  # The test's environment has taken the place of the one that hid real GPUs.
    try:
        yield
    except Exception as error:
        missing = standin.missing_stand_in(error)
        if missing is None or missing is error:
            raise
        raise missing.with_traceback(error.__traceback__) from error
    finally:
        if standin.is_used():
            print(f"{STAND_IN_NOTICE}\n{standin.describe_replaced(standin.replaced())}".rstrip())
            retire()  # Once started, it would slow the tests that follow and change their CPU tensors' ways.


def run_body(packed: bytes, rewritten: dict[str, str], environment: dict[str, str]) -> None:
    """Call a test, in the environment that its fixtures have set up."""
    import torch

    _prepare_rank().files = rewritten
    for name in os.environ.keys() - environment.keys() - RANK_VARIABLES:
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if name not in RANK_VARIABLES})
    test, (args, kwargs) = unpack_call(packed)
    assert isinstance(args, tuple) and isinstance(kwargs, dict)
    dtype = torch.get_default_dtype()
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad(), _on_the_stand_in():
        try:
            test(
                *args,
                **{name: patch if isinstance(value, FreshMonkeyPatch) else value for name, value in kwargs.items()},
            )
        finally:
            torch.set_default_dtype(dtype)
