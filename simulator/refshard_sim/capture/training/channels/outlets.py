"""The ways in which a script shows a number: the standard streams, text files, progress bars and trackers."""

import functools
import inspect
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from refshard_sim.bridge.patching import intercept
from refshard_sim.standin.patching import Wrap, apply

_TRACKERS = {
    "torch.utils.tensorboard": ("SummaryWriter.add_scalar", "SummaryWriter.add_scalars"),
    "tensorboardX": ("SummaryWriter.add_scalar", "SummaryWriter.add_scalars"),
    "wandb": ("log", "run.log"),
    "swanlab": ("log",),
    "trackio": ("log",),
    "mlflow": ("log_metric", "log_metrics"),
}
_BARS = {
    "set_postfix": "postfix",
    "set_postfix_str": "postfix",
    "set_description": "desc",
    "set_description_str": "desc",
}
_DRAWN_BAR = re.compile(r"\r.*\[\d+:[\d:]+[<,]")
_MOST_DEPTH = 3


class OutputListener(Protocol):
    def write(self, text: str, destination: str = "") -> None: ...

    def track(self, values: Iterator[tuple[str, object]]) -> None: ...


class Outlets:
    def __init__(self, listener: OutputListener, own_folder: Path) -> None:
        self._listener, self._own_folder = listener, os.path.join(own_folder, "")
        self._is_in_tracker = False

    def install(self) -> None:
        for stream, name in {sys.stdout: "stdout", sys.stderr: "stderr"}.items():
            if hasattr(stream, "__dict__"):
                vars(stream)["write"] = functools.partial(self._write, name, stream.write)
        apply({"builtins.open": Wrap(self._open), "io.open": Wrap(self._open)})

    def look_for_libraries(self) -> None:
        """Wrap the trackers and bars that are imported by now. Some rebind their functions when a run begins."""
        for module in _TRACKERS.keys() & sys.modules.keys():
            for path in _TRACKERS[module]:
                _wrap_once(sys.modules[module], path, self._track)
        for method, field in _BARS.items() if "tqdm.std" in sys.modules else ():
            _wrap_once(sys.modules["tqdm.std"], f"tqdm.{method}", functools.partial(self._set_bar, field))

    def _write(self, name: str, original: Callable[[str], int], text: str) -> int:
        written = original(text)
        if not _DRAWN_BAR.match(text):
            self._listener.write(text, name)
        return written

    def _open(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        if type(file) is not io.TextIOWrapper or not file.writable() or str(file.name).startswith(self._own_folder):
            return file
        mode, newline = file.mode, args[5] if len(args) > 5 else kwargs.get("newline")
        settings = file.encoding, file.errors, newline, file.line_buffering
        watched = _WatchedFile(file.detach(), *settings)
        vars(watched).update(mode=mode, listener=self._listener)
        return watched

    def _track(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_in_tracker:
            return original(*args, **kwargs)
        given = [*args, *kwargs.values()]
        name = next((argument for argument in given if isinstance(argument, str)), "")
        self._listener.track(pair for argument in given for pair in _named(name, argument))
        self._is_in_tracker = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_in_tracker = False

    def _set_bar(self, field: str, original: Callable[..., Any], bar: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note the text that a bar is given. When the bar is drawn depends on the clock."""
        result = original(bar, *args, **kwargs)
        if not bar.disable:
            self._listener.write(f"{getattr(bar, field)}\n")
        return result


class _WatchedFile(io.TextIOWrapper):
    """A subclass, since a wrapper among a file's attributes would keep it from closing when it is dropped."""

    listener: OutputListener

    def write(self, text: str, /) -> int:
        written = super().write(text)
        self.listener.write(text, self.name if isinstance(self.name, str) else "")
        return written


def _named(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, object]]:
    if not isinstance(value, Mapping):
        yield name, value
    elif depth < _MOST_DEPTH:
        for key, inner in value.items():
            yield from _named(f"{name}/{key}" if name else str(key), inner, depth + 1)


def _wrap_once(module: object, path: str, wrapper: Callable[..., Any]) -> None:
    *above, name = path.split(".")
    owner = functools.reduce(lambda found, part: inspect.getattr_static(found, part, None), above, module)
    original: Any = getattr(owner, name, None)
    if callable(original) and not hasattr(original, "is_watched"):
        intercept(owner, name, wrapper)
        vars(getattr(owner, name))["is_watched"] = True
