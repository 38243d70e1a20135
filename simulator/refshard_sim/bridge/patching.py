"""Putting our code in the way of torch's, and telling its exceptions from torch's."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

from refshard_sim.bridge.private import private


def intercept(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method with `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, _around(original, functools.partial(wrapper, original)))


def wrap(target: str, wrapper: Callable[..., Any], static: bool = False) -> None:
    """As `intercept`, for the function that `private` finds. `guarded` can tell its exceptions from the wrapper's."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    replace(private(f"{module}:{owner}"), name, private(target), wrapper, static)


def replace(owner: Any, name: str, original: Any, wrapper: Callable[..., Any], static: bool = False) -> None:
    """As `wrap`, for an attribute of any object."""
    replacement = _around(original, functools.partial(wrapper, functools.partial(call_torch, original)))
    setattr(owner, name, staticmethod(replacement) if static else replacement)


def _around(original: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return replacement


def call_torch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on the script's behalf. This frame in a traceback shows that the exception is not ours."""
    return function(*args, **kwargs)


def is_our_fault(error: Exception) -> bool:
    """Whether an exception did not come through `call_torch`."""
    return all(frame.f_code is not call_torch.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def guarded(function: Callable[..., Any], on_fault: Callable[[Exception], None]) -> Callable[..., Any]:
    """`function`, with `on_fault` told of each exception that is our own."""

    def guard(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if is_our_fault(error):
                on_fault(error)
            raise

    return guard
