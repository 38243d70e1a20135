"""What views need of Linux that Python does not wrap."""

import ctypes
import errno
import os
import shutil
import stat
from collections.abc import Iterator

SHARED_MEMORY = "/dev/shm"

_LIBC = ctypes.CDLL(None, use_errno=True)
_CHUNK_BYTES = 2**26


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def libc(function: str, *arguments: object) -> int:
    """Call a function of libc that sets errno when it fails. Numbers go as longs, and text as a path does."""
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value) if isinstance(value, str) else value
        for value in arguments
    ]
    result: int = getattr(_LIBC, function)(*converted)
    if result == -1:
        raise failure(ctypes.get_errno())
    return result


def copy_file(source: str, target: str, with_data: bool = True) -> None:
    """Copy anything but a folder, with its times, mode and attributes. Holes stay holes."""
    status = os.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)
    elif stat.S_ISREG(status.st_mode) and with_data:
        if min(status.st_blocks * 512, status.st_size) > shutil.disk_usage(os.path.dirname(target)).free:
            raise failure(errno.ENOSPC)
        with open(source, "rb") as old, open(target, "xb") as new:
            for start, end in _stretches_of_data(old.fileno(), status.st_size):
                new.seek(start)
                while start < end:
                    start += os.sendfile(new.fileno(), old.fileno(), start, min(end - start, _CHUNK_BYTES)) or end
            new.truncate(status.st_size)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
    shutil.copystat(source, target, follow_symlinks=False)


def _stretches_of_data(descriptor: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole is left.
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end
