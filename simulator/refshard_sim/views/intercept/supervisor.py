"""The process that answers a rank's file calls.

It is the rank's parent, since many systems let only an ancestor read a process's memory.
"""

import errno
import fcntl
import os
import resource
import socket
import traceback
from collections.abc import Collection, Sequence

from refshard.errors import FullDiskError, UnavailableError
from refshard_sim.views.guardian import Guardian
from refshard_sim.views.intercept.calls import Calls, SystemCall
from refshard_sim.views.intercept.layer import Layer
from refshard_sim.views.intercept.seccomp import PausedCall, hand_over_directly, install_filter, require_support
from refshard_sim.views.intercept.table import Machine, this_machine
from refshard_sim.views.view import View

_READY = b"+"


def enter(view: View, shared: Sequence[str], forwarded: Collection[int]) -> None:
    """Fork, and return in the child, whose calls this process answers until it ends. See `Guardian` for `forwarded`."""
    machine = this_machine()
    if machine is None:
        raise OSError(errno.ENOSYS, f"refshard does not know the system calls of {os.uname().machine}")
    require_support(machine)
    layer = Layer(view.layers[0], [*map(str, view.scratch), *filter(os.path.exists, shared)])
    ours, theirs = socket.socketpair()
    guardian = Guardian(forwarded)
    if guardian.child:
        theirs.close()
        _supervise(guardian, ours, view, layer, machine)
    ours.close()
    with theirs:
        if (answer := theirs.recv(1024)) != _READY:
            raise OSError(errno.EPERM, answer.decode())
        listener = install_filter(machine)
        socket.send_fds(theirs, [_READY], [listener])
        os.close(listener)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The kernel would write one in the real working folder.


def _supervise(guardian: Guardian, line: socket.socket, view: View, layer: Layer, machine: Machine) -> None:
    try:
        try:
            os.close(os.open(f"/proc/{guardian.child}/mem", os.O_RDWR))
            line.send(_READY)
        except OSError as error:
            line.send(f"a child's memory is out of reach: {error.strerror}".encode())
        for listener in socket.recv_fds(line, 1, 1)[1]:
            os.umask(0)
            hand_over_directly(listener)
            answerer = _Answerer(view, layer, machine)
            while guardian.wait(listener):
                answerer.answer_next(listener)
        guardian.wait()
    except UnavailableError as error:
        view.stop(str(error))
    except BaseException:
        view.stop(f"A fault in refshard stopped the run, with your files as they were.\n{traceback.format_exc()}")
    finally:
        guardian.end_like_child()


class _Answerer:
    def __init__(self, view: View, layer: Layer, machine: Machine) -> None:
        self._view, self._layer, self._machine = view, layer, machine
        self._calls = Calls(layer, view.folder)
        self._lock = os.open(view.folder / "layer.lock", os.O_RDWR | os.O_CREAT, 0o600)

    def answer_next(self, listener: int) -> None:
        try:
            request = PausedCall(listener)
        except (FileNotFoundError, InterruptedError):
            return
        call = SystemCall(request, self._machine.syscalls[request.number], self._layer, self._calls.folders)
        # The supervisors of all ranks take turns, so that each call is one step to the others, as in the kernel.
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            result = self._result_of(call)
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        request.answer(result)

    def _result_of(self, call: SystemCall) -> int | None:
        try:
            call.request.open_memory()
        except PermissionError:
            raise UnavailableError(
                f"The script started a program that hides its memory ({_name_of(call.request.thread)}), so the files "
                "that it uses cannot be kept private. The run was stopped, and your files are as they were."
            ) from None
        except OSError as error:
            return -(error.errno or errno.EIO)
        try:
            result: int | None = getattr(self._calls, call.syscall.action)(call)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                full = FullDiskError(self._view.scratch[0].parent, is_temporary=True)
                raise UnavailableError(f"No room for the run's own copy of {call.path!r}. {full}") from None
            return -(error.errno or errno.EIO)
        return result


def _name_of(thread: int) -> str:
    with open(f"/proc/{thread}/comm", errors="replace") as name:
        return name.read().strip()
