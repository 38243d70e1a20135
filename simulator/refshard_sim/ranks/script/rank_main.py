"""One rank of a job: the script as `__main__`, inside the caller's wrapper."""

import _thread
import atexit
import builtins
import contextlib
import functools
import gc
import io
import os
import pickle
import pkgutil
import runpy
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from multiprocess.connection import Connection
from multiprocess.reduction import recv_handle

from refshard.errors import UnavailableError
from refshard_sim import standin
from refshard_sim.bridge.groups import meet_through_file
from refshard_sim.ranks.forkserver import STACK_SIGNAL
from refshard_sim.ranks.launchers import lightning, nested, spawning
from refshard_sim.ranks.script.ending import Ending, ending_by_exception, ending_by_exit, ending_by_fault
from refshard_sim.ranks.script.job import Device, Job
from refshard_sim.ranks.script.link import LauncherLink
from refshard_sim.ranks.script.protocol import RELEASE, RankSetup
from refshard_sim.ranks.sites import Site, stack_from
from refshard_sim.ranks.worker import reseed
from refshard_sim.views.entering import enter

_exit_process = os._exit


class _Rank:
    def __init__(self, connection: Connection, setup: RankSetup) -> None:
        self._setup = setup
        self._pid = os.getpid()
        self._link = LauncherLink(connection, setup.device, self._end)
        self._wrapper = contextlib.ExitStack()
        self._released = threading.Event()
        self._ending: Ending | None = None

    def run(self, refusal: Exception | None) -> NoReturn:
        try:
            if refusal:
                raise refusal
            job: Job = pickle.loads(self._setup.job)
            _prepare(job, self._setup.device, self._setup.store_file)
            script = self._script_of(job)
            nested.watch_for_ranks(self._setup.ending_file)
            if job.wrapper:
                self._wrapper.enter_context(pkgutil.resolve_name(job.wrapper)(self._link, job.options))
        except Exception as error:
            self._end(ending_by_fault(error, Site()))
        os._exit = self._exit_at_once
        try:
            script()
        except BaseException as error:  # Ending in here keeps the script's objects: a group's destructor can hang.
            ending = ending_by_exception(error)
            if ending.kind == "error" and (repair := lightning.other_count(ending.message)):
                ending = Ending("unavailable", repair, ending.site)
            self._leave_script(ending, error)
        self._leave_script(Ending("finished"), None)

    def _script_of(self, job: Job) -> Callable[[], None]:
        whole = functools.partial(run_as_main, job)
        if not job.spawns:
            return whole
        found = spawning.await_parent(job, Path(f"{self._setup.store_file}.spawn"), whole)
        if isinstance(found, Ending):
            self._end(found)
        return found.become_child

    def _leave_script(self, ending: Ending, error: BaseException | None) -> NoReturn:
        if os.getpid() != self._pid:  # A fork of the script's has run to the end, and must not speak for the rank.
            _exit_process(not ending.ok)
        if ending.ok:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
        _flush_files()
        self._end(ending, None if ending.ok else error)

    def _end(self, ending: Ending, error: BaseException | None = None) -> NoReturn:
        """Report, and keep this rank's sockets open until it is released, so that slower ranks meet no error."""
        if os.getpid() != self._pid:
            _exit_process(not ending.ok)
        try:
            self._report(ending, error)
            self._released.wait()
            if error is not None:  # Not sooner, since exit handlers may wait for ranks that wait for this one.
                atexit._run_exitfuncs()
                _flush_files()
        finally:
            _exit_process(not ending.ok)

    def _exit_at_once(self, status: int) -> NoReturn:
        """`os._exit`, which would lose what the wrapper has yet to send."""
        try:
            if os.getpid() == self._pid:
                self._report(ending_by_exit(status, Site(stack_from(sys._getframe()))), None)
        finally:
            _exit_process(status)

    def _report(self, ending: Ending, error: BaseException | None) -> None:
        is_first, self._ending = self._ending is None, self._ending or ending
        if is_first:
            try:
                self._wrapper.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
            except Exception as fault:
                ending = ending if ending.kind == "fault" else ending_by_fault(fault, Site())
        elif ending.kind != "fault":  # Only a fault while the wrapper exits may overrule the first ending.
            return
        lacking = tuple(standin.lacking()) if standin.is_used() else ()
        ending = ending._replace(replaced=tuple(standin.replaced()), lacking=lacking)
        Path(self._setup.ending_file).write_bytes(pickle.dumps(ending))
        self._link.close()

    def answer_requests(self, side: Connection, main_thread: int) -> None:
        """Give the main thread's stack when asked. A signal could do that too, but the script would notice it."""
        with contextlib.suppress(EOFError, OSError):
            while side.recv_bytes() != RELEASE:
                stack = traceback.walk_stack(sys._current_frames()[main_thread])
                frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in stack]
                side.send_bytes(pickle.dumps(frames))
        self._released.set()


def main(connection: Connection, side: Connection, setup: RankSetup) -> NoReturn:
    """Run the script, and say how it ended."""
    os.chdir(setup.directory)
    for standard, opened in ((0, recv_handle(side)), (2, os.open(setup.errors_file, os.O_WRONLY | os.O_APPEND))):
        os.dup2(opened, standard)
        os.close(opened)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 - lives as long as the rank
    # The fork server may have been started with these ignored, as a shell's background jobs are.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    refusal = _enter_view(setup)
    rank = _Rank(connection, setup)
    # Not a `threading.Thread`, which a script that joins all threads would wait for.
    _thread.start_new_thread(rank.answer_requests, (side, threading.get_ident()))
    rank.run(refusal)


def _enter_view(setup: RankSetup) -> Exception | None:
    """Enter the job's view, and return any error.

    It must come before any thread starts, as it covers only later ones.
    """
    try:
        if setup.view:
            enter(setup.view, setup.caches, forwarded=[STACK_SIGNAL])
    except Exception as error:
        return error
    return None


def _prepare(job: Job, device: Device, store_file: str) -> None:
    own = [f"{job.local_rank_flag}={os.environ['LOCAL_RANK']}"] if job.local_rank_flag else []
    sys.argv = [job.script, *own, *job.args]
    sys.orig_argv = [sys.executable, "-u", *(["-m"] if job.module else []), *sys.argv]
    reseed()
    meet_through_file(store_file)
    if device == "stand-in":
        standin.install(job.gpus or job.nproc // job.nnodes)


def run_as_main(job: Job) -> None:
    """Run the script as `python` does. `runpy` would change `sys.argv[0]`, and drop `__main__` before exit handlers."""
    sys.path.insert(0, os.getcwd() if job.module else os.path.dirname(os.path.realpath(job.script)))
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    names: dict[str, Any] = vars(module)
    names.update(__builtins__=builtins, __cached__=None)
    if job.module:
        _, spec, code = runpy._get_module_details(job.script, UnavailableError)  # type: ignore[attr-defined]
        sys.argv[0] = spec.origin
        names.update(__file__=spec.origin, __loader__=spec.loader, __package__=spec.parent, __spec__=spec)
    else:
        file = os.path.join(os.getcwd(), job.script)
        names.update(__file__=file, __loader__=SourceFileLoader("__main__", file))
        try:
            code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        except OSError as error:
            raise UnavailableError(f"Cannot read the script: {error}") from None
    exec(code, names)


def _flush_files() -> None:
    """Flush the files that the script has left open, as Python would on freeing them."""
    for found in gc.get_objects():
        if type(found) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(ValueError, OSError):
                found.flush()
