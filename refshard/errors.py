"""The errors that refshard raises on purpose, and its warning."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator


class RefshardError(Exception):
    """Base of every deliberate error. The command line prints it and exits 2."""


class InputError(RefshardError, ValueError):
    """An argument breaks a rule. The message gives the value, the rule and a repair."""


class UnsupportedError(RefshardError, ValueError):
    """The request is well formed, but the modelled torch release refuses it too."""


class UnavailableError(RefshardError):
    """The request cannot run here: a missing package, device or private torch function."""


class StoppedError(UnavailableError):
    """A signal has ended the command."""


class FullDiskError(UnavailableError):
    """There is no room to write in `folder`, or somewhere unknown."""

    def __init__(self, folder: object = None, is_temporary: bool = False) -> None:
        super().__init__(folder, is_temporary)

    def __str__(self) -> str:
        folder, is_temporary = self.args
        disk = f"The disk that holds {folder}" if folder else "A disk"
        repair = ", or set TMPDIR to a folder with more room" if is_temporary else ""
        return f"{disk} is full, or your quota on it is used up. Free some space{repair}."


def is_full_disk(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, is for lack of room. Writers in C++ and Rust say so only in words."""
    texts, seen = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)], set()
    while error is not None and id(error) not in seen:
        if isinstance(error, FullDiskError) or any(text in str(error) for text in texts):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class InputWarning(UserWarning):
    """Input was read, but perhaps not as it was meant. The command line prints it on standard error."""


def warn(message: str) -> None:
    """Say how doubtful input was read, and how to write it so that there is no doubt."""
    warnings.warn(message, InputWarning, stacklevel=2)


class CheckerError(RefshardError):
    """refshard itself failed while it checked something, so there is no verdict."""

    def __init__(self, place: str, traceback: str) -> None:
        super().__init__(place, traceback)

    def __str__(self) -> str:
        import platform
        from importlib.metadata import distributions

        place, traceback = self.args
        found = [next(iter(distributions(name=name)), None) for name in ("refshard", "torch", "numpy")]
        versions = ", ".join(f"{package.name} {package.version}" for package in found if package)
        return (
            f"internal error {place}. This is a fault in refshard, not in your code, and there is no verdict.\n"
            f"Please report it with your command, your script and what follows.\n\n{traceback.rstrip()}\n\n"
            f"{versions}, Python {platform.python_version()}, {platform.platform()}"
        )


def as_own_fault(error: BaseException, place: str) -> RefshardError:
    """The error to report for one that we did not expect. A full disk is nobody's fault."""
    import traceback

    if is_full_disk(error):
        return error if isinstance(error, FullDiskError) else FullDiskError()
    return error if isinstance(error, CheckerError) else CheckerError(place, "".join(traceback.format_exception(error)))


@contextlib.contextmanager
def own_faults(place: str, passing: type[RefshardError] = UnavailableError) -> Iterator[None]:
    """Report an exception inside the block as a fault in refshard. Those that say why there is no verdict pass."""
    try:
        yield
    except (passing, OSError):
        raise
    except Exception as error:
        raise as_own_fault(error, place) from None
