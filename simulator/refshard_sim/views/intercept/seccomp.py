"""Seccomp's user notification: the kernel pauses a system call until another process has answered it."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from refshard_sim.views.intercept.table import FIRST_UNKNOWN, Machine, Syscall
from refshard_sim.views.linux import libc

EMPTY_PATH = 0x1000
_NO_NEW_PRIVILEGES = 38
_SET_FILTER = 1
_KEEP_SPECULATION, _NEW_LISTENER, _ONLY_FATAL_SIGNALS = 4, 8, 32
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ASK, _REFUSE = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_RECEIVE, _SEND, _IS_WAITING, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x80082102, 0x40182103, 0x40082104
_NOTICE = struct.Struct("=QIIiIQ6q")
_MOST_PATH_BYTES = 4096

_Instruction = tuple[int, int, int, int]


def install_filter(machine: Machine) -> int:
    """Pause the file calls of this thread, and of all that it starts, for good. Returns the listener's descriptor."""
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, machine.audit_number), (_RETURN, 0, 0, _REFUSE)]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, FIRST_UNKNOWN), (_RETURN, 0, 0, _REFUSE)]
    for number, syscall in machine.syscalls.items():
        steps = _steps_for(syscall)
        program += [(_IF_EQUAL, 0, len(steps), number), *steps]
    return _install(machine, [*program, (_RETURN, 0, 0, _ALLOW)])


def require_support(machine: Machine) -> None:
    """Raise unless descriptors can be handed to a caller. A filter is for good, so a thread of its own tries it."""

    def probe() -> None:
        listener = _install(machine, [(_RETURN, 0, 0, _ALLOW)])
        try:
            with contextlib.suppress(FileNotFoundError):  # No call has this number.
                fcntl.ioctl(listener, _ADD_DESCRIPTOR, struct.pack("QIIII", 0, 0, listener, 0, 0))
        finally:
            os.close(listener)

    with ThreadPoolExecutor(1) as thread:
        task, outcome = f"/proc/self/task/{thread.submit(threading.get_native_id).result()}", thread.submit(probe)
    while os.path.exists(task):  # It outlives `join` by a moment, and a fork or an `unshare` comes next.
        time.sleep(0.0001)
    outcome.result()


def _install(machine: Machine, program: list[_Instruction]) -> int:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    number, flags = machine.number_of("seccomp"), _NEW_LISTENER | _KEEP_SPECULATION
    with contextlib.suppress(OSError):  # Linux 5.19 has this flag.
        return libc("syscall", number, _SET_FILTER, flags | _ONLY_FATAL_SIGNALS, header)
    return libc("syscall", number, _SET_FILTER, flags, header)


def _steps_for(syscall: Syscall) -> list[_Instruction]:
    ask, allow = (_RETURN, 0, 0, _ASK), (_RETURN, 0, 0, _ALLOW)
    if syscall.action == "inspect" and "flags" in syscall.arguments:  # With this flag it is libc's fstat.
        flags_at = _ARGUMENTS_AT + 8 * syscall.arguments.index("flags")
        return [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, EMPTY_PATH), allow, ask]
    if syscall.action == "keep_waiting":
        return [(_LOAD, 0, 0, _ARGUMENTS_AT), (_IF_EQUAL, 1, 0, signal.SIGCHLD), allow, ask]
    return [{"refuse": (_RETURN, 0, 0, _REFUSE), "-": allow}.get(syscall.action, ask)]


def hand_over_directly(listener: int) -> None:
    """Have caller and supervisor take turns on one core, which Linux 6.6 can."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, 1)


class PausedCall:
    """The next paused call. Receiving it raises `FileNotFoundError` if a signal has ended it meanwhile."""

    def __init__(self, listener: int) -> None:
        notice = bytearray(_NOTICE.size)
        fcntl.ioctl(listener, _RECEIVE, notice)
        fields = _NOTICE.unpack(notice)
        self._listener, self._id = listener, fields[0]
        self.thread: int = fields[1]
        self.number: int = fields[3]
        self.arguments: tuple[int, ...] = fields[6:]
        self._memory = -1

    def open_memory(self) -> None:
        self._memory = os.open(f"/proc/{self.thread}/mem", os.O_RDWR)

    def read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory, size, address)
        except OSError:
            raise OSError(errno.EFAULT, "bad address") from None

    def text(self, address: int) -> str:
        for size in (256, _MOST_PATH_BYTES):
            text, end, _ = self.read(address, size).partition(b"\0")
            if end:
                return os.fsdecode(text)
        raise OSError(errno.ENAMETOOLONG, "no end to the path")

    def write(self, address: int, data: bytes) -> None:
        fcntl.ioctl(self._listener, _IS_WAITING, struct.pack("Q", self._id))  # Or the memory has another use by now.
        os.pwrite(self._memory, data, address)

    def give(self, descriptor: int, flags: int, replacing: int | None = None) -> int:
        """Move one of our descriptors to the caller. Returns its number there."""
        fields = self._id, replacing is not None, descriptor, replacing or 0, flags & os.O_CLOEXEC
        try:
            return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(struct.pack("QIIII", *fields))))
        finally:
            os.close(descriptor)

    def answer(self, result: int | None) -> None:
        """Resume the call with a value, with minus an error's number, or with None to let the kernel make it."""
        if self._memory >= 0:
            os.close(self._memory)
        value = result or 0
        with contextlib.suppress(FileNotFoundError):  # The caller has been killed.
            reply = struct.pack("QqiI", self._id, max(value, 0), min(value, 0), result is None)
            fcntl.ioctl(self._listener, _SEND, reply)
