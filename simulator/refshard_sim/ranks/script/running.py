"""The launcher's side of a job's ranks: starting them, hearing from them, and ending them."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from traceback import FrameSummary
from typing import Self, TextIO

from multiprocess.connection import wait
from multiprocess.reduction import send_handle

from refshard.errors import CheckerError, FullDiskError, InputError, UnavailableError
from refshard_sim.ranks.processes import (
    ForkServer,
    RankProcess,
    called_frames,
    describe_exit,
    dump_stacks,
    fork_server,
    format_stack,
)
from refshard_sim.ranks.script.echo import Echo
from refshard_sim.ranks.script.ending import Ending
from refshard_sim.ranks.script.gpus import placed_on_gpus
from refshard_sim.ranks.script.job import Device, Job, SpawnsError
from refshard_sim.ranks.script.link import receive
from refshard_sim.ranks.script.protocol import RELEASE, STACK, RankSetup, SnapshotRequest
from refshard_sim.ranks.sites import Site
from refshard_sim.views.caches import shared_caches
from refshard_sim.views.entering import tidy
from refshard_sim.views.view import is_full

_RANK_MAIN = "refshard_sim.ranks.script.rank_main"
_MOST_HASH_SEEDS = 8
_ECHO_SECONDS = 0.1
_STACK_SECONDS = 2.0
_EXIT_HANDLER_SECONDS = 5.0
# The signals that torchrun passes on to its ranks, and how long it then waits for them.
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_GRACE_SECONDS = 30.0


def warm_up(nproc: int, env: Mapping[str, str] | None = None) -> list[ForkServer]:
    """Each rank's fork server. Those that were not running import torch in the background.

    Under torchrun each rank hashes strings in its own way, so sets differ in order. A fork keeps its server's seed, so
    that takes a server for each rank. Past eight, they are shared so that neither neighbours nor every eighth agree.
    """
    seeds = [(rank + rank // _MOST_HASH_SEEDS) % _MOST_HASH_SEEDS for rank in range(nproc)]
    return [fork_server(seed, env) for seed in seeds]


class RunningJob:
    """A job's ranks, from entering this context to leaving it.

    They print to `output`, or else to standard output and error. Meanwhile Ctrl-C, SIGTERM and their like only set
    `interrupted`. The caller should then leave, which passes the signal on and lets the script's handlers run.
    """

    def __init__(self, job: Job, output: TextIO | None = None) -> None:
        self.job = job
        self.device: Device = "cpu" if job.device == "cpu" else "stand-in"
        self.endings: dict[int, Ending] = {}
        self.interrupted: signal.Signals | None = None
        self._output = output
        self._signals_seen = 0
        self._ranks: list[tuple[ForkServer, RankProcess]] = []
        self._echoes: list[Echo] = []
        self._echoed = 0.0
        self._ending_files: list[Path] = []
        self._paused: dict[int, str | None] = {}
        self._caches = shared_caches([job.script, *job.args]) if job.view else []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        servers = warm_up(self.job.nproc, self.job.env)
        modules = [_RANK_MAIN, *self.job.preload]
        with ThreadPoolExecutor(_MOST_HASH_SEEDS) as threads:
            list(threads.map(lambda server: server.preload(modules), set(servers)))
        if self.job.device == "cuda" and (on_gpus := placed_on_gpus(self.job)):
            self.device, self.job = "cuda", on_gpus
        with self._cleanup:
            self._catch_signals()
            self._cleanup.callback(self._discard)
            store_file, port = self._real_path(servers[0].scratch_path()), _free_port()
            for rank, server in enumerate(servers):
                self._start(server, self.job.environment(rank, port, self.device), store_file)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            if self.interrupted:
                self._pass_on(self.interrupted)
            else:
                failed = [rank for rank, ending in self.endings.items() if not ending.ok]
                self.release(failed)
                self._await_exits(failed, _EXIT_HANDLER_SECONDS)
        if self.job.view:
            tidy(self.job.view, self._caches)
        if self.job.view and not self.interrupted:
            self.job.view.check()
            self.job.view.check_space()

    @property
    def running(self) -> list[int]:
        """The ranks that have not ended."""
        return [rank for rank in range(self.job.nproc) if rank not in self.endings]

    def poll(self, seconds: float, skip: Collection[int] = ()) -> list[tuple[int, object]]:
        """The next message of each rank that has one, waiting up to `seconds` for the first.

        None is a sign of life, and a rank's last message is its `Ending`. Ranks in `skip` are not read, and so pause
        once their pipe is full.
        """
        if time.monotonic() - self._echoed > _ECHO_SECONDS:
            self._echo()
        ranks = {self._process(rank).connection: rank for rank in self.running if rank not in skip}
        messages = [(ranks[ready], self._receive(ranks[ready])) for ready in wait(list(ranks), seconds)]
        if self.job.view:
            self.job.view.check()
        if self._paused and self._paused.keys() >= set(self.running):
            self._take_snapshot()
        return messages

    def reply(self, rank: int) -> None:
        """Let a rank return from `LauncherLink.wait_for_reply`."""
        with contextlib.suppress(ConnectionError):
            self._process(rank).connection.send_bytes(b"go")

    def release(self, ranks: Iterable[int]) -> None:
        """Let these ranks' processes exit once their script has ended. Ranks that wait for them then get an error."""
        self._ask(ranks, RELEASE)

    def stacks(self, insist: bool = False) -> dict[int, list[FrameSummary]]:
        """Where each running rank's main thread stands, outermost frame first.

        A rank that holds the GIL gives an empty stack, unless `insist` allows a signal, which the script may notice.
        """
        sides = {rank: self._process(rank).side for rank in self.running}
        for side in sides.values():
            with contextlib.suppress(EOFError, OSError):
                while side.poll():  # Late answers to an earlier request.
                    side.recv_bytes()
        self._ask(sides, STACK)
        deadline = time.monotonic() + _STACK_SECONDS
        stacks: dict[int, list[FrameSummary]] = {rank: [] for rank in sides}
        for rank, side in sides.items():
            with contextlib.suppress(EOFError, OSError):
                if side.poll(max(deadline - time.monotonic(), 0)):
                    stacks[rank] = called_frames(pickle.loads(side.recv_bytes()))
                elif insist:
                    dump_stacks([self._process(rank)])
                    stacks[rank] = self._process(rank).dumped_frames()
        return stacks

    def _process(self, rank: int) -> RankProcess:
        return self._ranks[rank][1]

    def _real_path(self, scratch_path: Path) -> Path:
        """A fresh path that is the same file for the ranks and for this process."""
        view = self.job.view
        return Path(tempfile.mkdtemp(prefix="job-", dir=view.folder), scratch_path.name) if view else scratch_path

    def _take_snapshot(self) -> None:
        paused, self._paused = self._paused, {}
        if self.job.view is None:
            raise InputError("A rank asked to keep its view, but its job has none. Give the job a view.")
        for name in filter(None, set(paused.values())):
            self.job.view.take_snapshot(name)
        for rank in paused:
            self.reply(rank)

    def _start(self, server: ForkServer, environment: dict[str, str], store_file: Path) -> None:
        files = server.scratch_path()
        # One stream keeps the order between a rank's output and its errors.
        errors_file = files.with_suffix(".errors" if self._output is None else ".output")
        errors_file.touch()
        self._ending_files.append(self._real_path(files.with_suffix(".ending")))
        paths = str(store_file), str(errors_file), str(self._ending_files[-1])
        setup = RankSetup(pickle.dumps(self.job), self.device, os.getcwd(), *paths, self.job.view, self._caches)
        process = server.start_rank(f"{_RANK_MAIN}:main", (setup,), environment, files)
        self._ranks.append((server, process))
        with open(os.devnull) as empty:
            send_handle(process.side, 0 if self.job.stdin and sys.__stdin__ else empty.fileno(), process.pid)
        self._echoes.append(Echo(process.output_file, self._output or sys.stdout))
        if self._output is None:
            self._echoes.append(Echo(errors_file, sys.stderr))

    def _receive(self, rank: int) -> object:
        try:
            message = receive(self._process(rank).connection)
        except (EOFError, OSError):
            return self._note_ending(rank)
        if isinstance(message, SnapshotRequest):
            self._paused[rank] = message.name
            return None
        return message

    def _note_ending(self, rank: int) -> Ending:
        ending = self.endings[rank] = self._read_ending(rank)
        place = f"{ending.site}: " if ending.site.frames else ""
        if ending.kind == "spawns" and not self.job.spawns:
            raise SpawnsError(f"{place}{ending.message}", self.job)
        if ending.kind in ("unavailable", "spawns"):
            raise UnavailableError(f"{place}{ending.message}")
        if self.job.shares_gpus and "invalid device ordinal" in ending.message:
            raise UnavailableError(
                f"{place}the script asks for a GPU that this host lacks. Ranks that share a GPU are each told that "
                "they have a host to themselves, so choose the GPU by LOCAL_RANK. Or leave out --device cuda."
            )
        if ending.kind == "fault":
            raise CheckerError(f"on rank {rank}{f', at {ending.site}' if place else ''}", ending.traceback)
        return ending

    def _read_ending(self, rank: int) -> Ending:
        server, process = self._ranks[rank]
        with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
            ending: Ending = pickle.loads(self._ending_files[rank].read_bytes())
            return ending
        (code,) = server.kill([process])
        if is_full(process.output_file.parent):  # Then the rank could not say how it ended.
            raise FullDiskError(tempfile.gettempdir(), is_temporary=True)
        if code is None:
            raise UnavailableError(f"Rank {rank} was lost with the process that started it.")
        stack = process.dumped_frames()
        return Ending("crash" if code else "lost", describe_exit(code), Site.of(stack), format_stack(stack))

    def _ask(self, ranks: Iterable[int], request: bytes) -> None:
        for rank in ranks:
            with contextlib.suppress(ConnectionError):
                self._process(rank).side.send_bytes(request)

    def _echo(self, last: bool = False) -> None:
        self._echoed = time.monotonic()
        for echo in self._echoes:
            echo.copy(last)

    def _catch_signals(self) -> None:
        def note(number: int, _: object) -> None:
            self.interrupted = self.interrupted or signal.Signals(number)
            self._signals_seen += 1

        for number in _FORWARDED if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._cleanup.callback(signal.signal, number, signal.signal(number, note))

    def _pass_on(self, number: signal.Signals) -> None:
        """Pass a signal on to the ranks. Their links close first, so that a handler's collectives are not held back."""
        for _, process in self._ranks:
            process.connection.close()
        for rank in self.running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process(rank).pid, number)
        self.release(range(self.job.nproc))
        self._await_exits(range(self.job.nproc), _GRACE_SECONDS)

    def _await_exits(self, ranks: Iterable[int], seconds: float) -> None:
        """Wait for these ranks' processes to exit. A second signal ends the wait."""
        sides, deadline = [self._process(rank).side for rank in ranks], time.monotonic() + seconds
        while sides and time.monotonic() < deadline and self._signals_seen < 2:
            for side in wait(sides, _ECHO_SECONDS):
                try:
                    side.recv_bytes()
                except (EOFError, OSError):
                    sides.remove(side)
            self._echo()

    def _discard(self) -> None:
        # All stop before any dies, or the last would print that they had lost the first.
        for rank, (_, process) in enumerate(self._ranks):
            if rank not in self.endings:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGSTOP)
        try:
            self._echo(last=True)
        finally:
            for server, process in self._ranks:
                server.discard([process])


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
