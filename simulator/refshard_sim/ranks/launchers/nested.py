"""Stopping a rank that starts ranks of its own, before they run unwatched or fight over a port."""

import contextlib
import multiprocessing.process
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
import torch.distributed.launcher.api as elastic

from refshard_sim.bridge.groups import forbid_meeting
from refshard_sim.bridge.patching import replace
from refshard_sim.ranks.launchers.line import starts_launcher
from refshard_sim.ranks.launchers.spawning import USE_TORCHRUN, on_spawn, publish
from refshard_sim.ranks.script.ending import Ending, EndingKind
from refshard_sim.ranks.sites import Site, stack_from

_OWN_RANKS = (
    f"the script starts its own ranks, which are followed only from torch.multiprocessing.spawn. {USE_TORCHRUN}"
)
_AGAIN = "a rank starts ranks of its own here. Make that call only under `if __name__ == '__main__':`."


def watch_for_ranks(ending_file: str) -> None:
    """On a rank: stop it if it starts ranks. Processes that it starts once it has a group are taken for helpers."""

    def stop(message: str, kind: EndingKind = "unavailable") -> NoReturn:
        _stop(ending_file, Ending(kind, message, _here()))

    def check(command: Any, env: Mapping[str, str] | None) -> None:
        if dist.is_initialized():
            return
        if starts_launcher(words := _words(command)):
            stop(f"the script runs a launcher itself. Give that line in its place: {shlex.join(words)}")
        if env and any(env.get(name) not in (None, os.environ.get(name)) for name in ("RANK", "LOCAL_RANK")):
            stop(_OWN_RANKS)

    def popen(original: Callable[..., None], process: object, args: object, *more: Any, **options: Any) -> None:
        check(args, options.get("env"))
        original(process, args, *more, **options)

    def system(original: Callable[..., int], command: object) -> int:
        check(command, None)
        return original(command)

    def start(original: Callable[..., None], process: Any) -> None:
        if not dist.is_initialized():
            process.refshard_guard = _Guard(ending_file, _here())
        original(process)

    def launch_agent(_: object, config: object, entry: object, args: list[Any], *__: object, **___: object) -> NoReturn:
        if not isinstance(entry, str):
            stop(_OWN_RANKS)
        line = shlex.join(str(word) for word in args if word != "-u")
        stop(f"the script runs torchrun itself. Give a launch line for what that starts: {line}")

    def guard_fork() -> None:
        if not dist.is_initialized():
            _guard_child(ending_file, None)

    on_spawn(lambda *_, **__: stop(_AGAIN, "spawns"))
    os.register_at_fork(after_in_child=guard_fork)
    for owner, name, wrapper in (
        (subprocess.Popen, "__init__", popen),
        (os, "system", system),
        (multiprocessing.process.BaseProcess, "start", start),
        (elastic, "launch_agent", launch_agent),
    ):
        replace(owner, name, getattr(owner, name), wrapper)


class _Guard(NamedTuple):
    """Forbids a spawned process to join a group. It is pickled with the process, and acts as it is unpickled."""

    ending_file: str
    site: Site

    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_child, tuple(self)


def _guard_child(ending_file: str, site: Site | None) -> None:
    forbid_meeting(lambda: _stop(ending_file, Ending("unavailable", _OWN_RANKS, site or _here())))


def _stop(ending_file: str, ending: Ending) -> NoReturn:
    """End the rank and all that it has started, from any of them. No handler of the script's can prevent that."""
    publish(Path(ending_file), ending)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _here() -> Site:
    return Site(stack_from(sys._getframe()))


def _words(command: Any) -> list[str]:
    with contextlib.suppress(ValueError, TypeError):  # Not ours to refuse.
        if isinstance(command, str | bytes):
            return shlex.split(os.fsdecode(command))
        if isinstance(command, list | tuple):
            return list(map(os.fsdecode, command))
    return []
