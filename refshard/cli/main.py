"""The `refshard` command. Each subcommand's module loads only when it is asked for, to keep start-up short."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO, cast

import typer

from refshard.errors import CheckerError, InputWarning, RefshardError
from refshard.text import printable, shown_url, without_secrets

# Each is a module of that folder with a `command`: a function, or a Typer app of further subcommands.
_COMMANDS = {
    **dict.fromkeys(("compare", "check", "run", "record", "examples"), "scripts"),
    **dict.fromkeys(("layout", "redistribute", "reads", "shapes", "op"), "sharding"),
    **dict.fromkeys(("conform", "defects", "calibrate"), "conformance"),
    "ckpt": "checkpoints",
}
_COMMANDS_WITH_RANKS = ("conform", "run", "compare", "check", "record", "calibrate")


def build_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    """The Typer app with the named subcommands."""
    from refshard.cli.pastes import PasteCommand  # It loads numpy, which must wait for _prepare_process.

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in names:
        module = importlib.import_module(f"refshard.cli.{_COMMANDS[name]}.{name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=name)
        else:
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            app.command(name, cls=PasteCommand, context_settings=settings)(module.command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"refshard {version('refshard')}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """A reference model of PyTorch's sharding, and a check of real torch against it.

    Exit status: 0 for nothing found, 1 for a finding, 2 for bad input or something that cannot run here.
    """


def _prepare_process(arguments: Sequence[str]) -> None:
    # Collecting the objects that imports make, as they load and again at exit, takes a third of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if set(arguments[:1]) & set(_COMMANDS_WITH_RANKS):
        return
    # These commands multiply no large matrices, and numpy's idle BLAS threads spin for a quarter of a short one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # `| head` must not exit 1, which means a finding. Commands with ranks need to see a broken pipe as an error.
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print each warning about input once, as a line with no file and line of ours."""
    show_other = warnings.showwarning

    def show(message: Warning | str, *where: Any) -> None:
        if isinstance(message, InputWarning):
            print(printable(f"refshard: warning: {message}"), file=sys.stderr)
        else:
            show_other(message, *where)

    with warnings.catch_warnings(action="default", category=InputWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class _HidingSecrets:
    """A text stream that leaves out the logins and queries of some URLs."""

    def __init__(self, stream: TextIO, urls: list[str]) -> None:
        self._stream, self._urls = stream, urls

    def write(self, text: str) -> int:
        self._stream.write(without_secrets(text, self._urls) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _hiding_secrets(arguments: Sequence[str]) -> contextlib.AbstractContextManager[object]:
    """Our own messages hide a URL's secrets. This does it for those of Typer and of a store's client."""
    urls = [argument for argument in arguments if shown_url(argument) != argument]
    if not urls:
        return contextlib.nullcontext()
    return contextlib.redirect_stderr(cast(TextIO, _HidingSecrets(sys.stderr, urls)))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        _prepare_process(arguments)
    with _hiding_secrets(arguments):
        _run(arguments, raises_faults=argv is not None)


def _run(arguments: list[str], *, raises_faults: bool) -> None:
    app = build_app([name for name in _COMMANDS if [name] == arguments[:1]] or _COMMANDS)
    try:
        with _plain_warnings():
            app(arguments, prog_name="refshard")
    except (RefshardError, OSError) as error:
        _exit_with(error)
    except Exception:
        if raises_faults:
            raise
        _exit_with(CheckerError("in the command", traceback.format_exc()))  # Python's own status, 1, means a finding.


def _exit_with(error: Exception) -> None:
    with contextlib.suppress(BrokenPipeError):
        print("\n".join(map(printable, without_secrets(f"refshard: {error}").split("\n"))), file=sys.stderr)
    sys.exit(2)
