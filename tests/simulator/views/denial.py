"""Denying system calls for real, as a container's seccomp profile does."""

import ctypes
import errno
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

from refshard_sim.views.linux import libc

_NUMBERS = {"unshare": (272, 97), "mount": (165, 40), "setns": (308, 268), "seccomp": (317, 277)}
NAMESPACES = ("unshare", "mount", "setns")


def denying(names, function, *arguments):
    """Call a function on a thread on which these calls fail, as they do in every process that it starts."""

    def deny_and_call():
        program = [(0x20, 0, 0, 0)]
        for name in names:
            program += [(0x15, 0, 1, _NUMBERS[name][platform.machine() == "aarch64"]), (6, 0, 0, 0x50000 | errno.EPERM)]
        program.append((6, 0, 0, 0x7FFF0000))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        libc("prctl", 38, 1, 0, 0, 0)
        libc("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
        return function(*arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(deny_and_call).result()
