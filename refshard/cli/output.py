"""What every command prints with: tables, JSON and progress."""

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from refshard.errors import InputError, UnavailableError
from refshard.text import printable, quoted

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]


def console(*, stderr: bool = False) -> "Console":
    """A console that prints strings as they are: `S(0)[1]` and users' keys are text, not markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()) -> None:
    """Print a table whose long cells fold. The columns named in `right` align right."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(printable(header), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console().print(table)


def print_json(document: object) -> None:
    """Print strict JSON, with numpy values as plain ones. Infinity and NaN must be replaced first."""
    print(json.dumps(document, default=_plain, allow_nan=False))


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def progress() -> "Progress":
    """A progress bar on standard error. It leaves nothing behind, and is silent off a terminal."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    stderr = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False)


@contextlib.contextmanager
def reader_may_leave() -> Iterator[None]:
    """Keep the verdict's exit status when a reader such as `head` has closed its pipe. Rich would exit with 1."""
    with contextlib.suppress(BrokenPipeError, SystemExit):
        yield
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C gives the shell's usual status. Some releases of typer would give 1, which means a finding."""
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def require_folder_for(report: Path | None) -> None:
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise InputError(f"Cannot write {quoted(str(report))}: give a file in a folder that exists.")


def require_simulator(command: str) -> None:
    """Refuse, with the install command, when the packages that run real ranks are missing."""
    require_packages(command, "runs real torch", ("torch", "multiprocess", "hypothesis"), "torch")


def require_packages(command: str, purpose: str, packages: Sequence[str], extra: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UnavailableError(
            f"`refshard {command}` {purpose}, and needs {', '.join(missing)}. "
            f"Install the `{extra}` extra: in a clone, pip install '.[{extra}]'"
        )
