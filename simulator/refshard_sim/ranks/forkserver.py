"""The process that imports torch once and forks every rank.

The forkserver built into `multiprocess` runs the parent's main module again in each child, and leaves busy children
behind when the parent is killed. This one does neither. It has a session of its own, so Ctrl-C reaches only the parent.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import resource
import shutil
import signal
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import multiprocess
from multiprocess.connection import Connection
from multiprocess.reduction import recv_handle

STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGIO)
"""Makes a rank write its stack. Scripts take SIGUSR1 and SIGUSR2 as notice of preemption."""
_PRELOAD = (
    *("torch", "torch._dynamo", "torch.distributed.tensor"),
    *("refshard_sim.ranks.worker", "refshard_sim.standin.installation"),
)
_TICK_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


class _Server:
    def __init__(self, parent: Connection, directory: str) -> None:
        self._parent = parent
        self._directory = directory
        self._children: dict[int, Any] = {}
        self._exit_codes: dict[int, int] = {}

    def serve(self) -> None:
        """Answer the parent's requests, each a method's name and its arguments."""
        self.preload(list(_PRELOAD), optional=False)
        while True:
            if self._parent.poll(_TICK_SECONDS):
                method, arguments = self._parent.recv()
                self._parent.send(getattr(self, method)(*arguments))
            else:
                self.stop([pid for pid, child in self._children.items() if child.exitcode is not None], forget=False)

    def preload(self, modules: list[str], optional: bool = True) -> None:
        """Import modules, and keep the collector from touching (and so copying) them in each child."""
        gc.disable()
        for name in modules:
            # An optional module that cannot load here fails again in the rank that needs it, and is reported there.
            with contextlib.suppress(*([Exception] if optional else [])):
                importlib.import_module(name)
        # What these modules made is not a rank's to clean up, and torch's op libraries are slow to take down.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        gc.freeze()
        gc.enable()

    def count_gpus(self) -> int:
        """How many GPUs torch finds. A child counts, as without NVML that starts CUDA, which no fork could then use."""
        torch, (answer, child_end) = importlib.import_module("torch"), multiprocess.Pipe(duplex=False)
        child = multiprocess.get_context("fork").Process(target=lambda: child_end.send(torch.cuda.device_count()))
        with answer:
            with child_end:
                child.start()
            child.join()
            return int(answer.recv())

    def fork(self, target: str, arguments: tuple[object, ...], environment: dict[str, str], files: str) -> int:
        """Start `module:function` with two connections, whose descriptors follow the request."""
        connections = [Connection(recv_handle(self._parent)) for _ in range(2)]
        module, name = target.split(":")
        function = getattr(importlib.import_module(module), name)
        child = multiprocess.get_context("fork").Process(
            target=self._become_child, args=(function, (*connections, *arguments), environment, files)
        )
        child.start()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpgid(child.pid, child.pid)
        for connection in connections:
            connection.close()
        self._children[child.pid] = child
        return int(child.pid)

    def _become_child(
        self, function: Callable[..., None], arguments: tuple[object, ...], environment: dict[str, str], files: str
    ) -> None:
        self._parent.close()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.environ.clear()
        os.environ.update(environment)
        output, stack = (os.open(f"{files}.{kind}", os.O_WRONLY | os.O_APPEND) for kind in ("output", "stack"))
        os.dup2(output, 1)
        os.dup2(output, 2)
        # Reading another thread's frames while it runs can crash. The kernel hands a signal to the main thread.
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(STACK_SIGNAL, stack, all_threads=False)
        function(*arguments)

    def stop(self, pids: list[int], forget: bool = True) -> list[int | None]:
        """Kill children, and whatever they started. Returns their exit codes."""
        running = [pid for pid in pids if pid in self._children]
        for pid in running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        for pid in running:
            child = self._children.pop(pid)
            child.join()
            self._exit_codes[pid] = child.exitcode
            child.close()
        return [self._exit_codes.pop(pid, None) for pid in pids] if forget else []

    def shut_down(self) -> NoReturn:
        """Leave nothing behind."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            self.stop(list(self._children))
            shutil.rmtree(self._directory, ignore_errors=True)
        finally:
            os._exit(0)


def main(descriptor: int, parent_pid: int, directory: str) -> None:
    """Serve the parent until it closes the connection or dies."""
    server = _Server(Connection(descriptor), directory)

    def leave_if_orphaned(*_: object) -> None:
        if os.getppid() != parent_pid:
            server.shut_down()

    # A timer, since neither a long import nor a connection inherited by a fork of the parent shows its death.
    signal.signal(signal.SIGALRM, leave_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
    signal.signal(signal.SIGTERM, lambda *_: server.shut_down())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Gloo's socket thread spins while another thread holds its lock, so on few cores it must not preempt that thread.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        server.serve()
    except (EOFError, ConnectionError):
        pass
    except Exception:
        sys.excepthook(*sys.exc_info())
    server.shut_down()
