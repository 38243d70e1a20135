"""`refshard check` on a script. Each combination is one `compare`: one set of options gives its call and its line."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from refshard.errors import FullDiskError, RefshardError, StoppedError
from refshard.grid.settings import Combination, Grid
from refshard.training.comparison import Comparison
from refshard.training.matching.hints import read_hints
from refshard_sim.ranks.launchers import job_from_line
from refshard_sim.ranks.launchers.line import read_command, split_line
from refshard_sim.ranks.processes import check_world_size
from refshard_sim.ranks.script.launch import TIMEOUT_SECONDS
from refshard_sim.views import Workspace
from refshard_sim.watch.compare import compare_script
from refshard_sim.watch.compare.launching import RunStarter
from refshard_sim.watch.compare.progress import ProgressLines
from refshard_sim.watch.compare.request import Request


@contextlib.contextmanager
def comparing(grid: Grid, args: Sequence[str] = (), progress: TextIO | None = None) -> Iterator["ScriptComparer"]:
    """Within this, the working folder is the grid's. Every run gets `args` after all of its others."""
    with contextlib.chdir(grid.folder), Workspace() as workspace:
        timeout = grid.options.get("timeout", TIMEOUT_SECONDS)
        yield ScriptComparer(grid, args, RunStarter(workspace, timeout, ProgressLines(progress), shared={}))


class ScriptComparer:
    """Compares a grid's combinations. A fault of the grid itself is refused here, before any of them runs."""

    def __init__(self, grid: Grid, args: Sequence[str], launcher: RunStarter) -> None:
        self._grid, self._last_args, self._launcher = grid, args, launcher
        line = split_line(grid.line) if isinstance(grid.line, str) else grid.line
        self._words = [*(f"{name}={value}" for name, value in grid.common.env.items()), *line, *grid.common.args]
        if "=" in self._words[0]:  # A first word with a space in it would be taken for a whole line.
            self._words.insert(0, "env")
        self._has_launcher = read_command(self._words).is_launcher
        options = grid.options
        self._job = job = job_from_line(self._words[0], self._words[1:], device=options.get("device"))
        hints = read_hints(options.get("hints"))
        Request(job, job, True, options.get("steps"), True, options.get("precision", "both"), hints, False)
        choices = [choice for axis in grid.axes for choice in axis.choices]
        resumed = [choice.resume.nproc for choice in choices if choice.resume]
        for nproc in filter(None, [grid.common.nproc, *(choice.nproc for choice in choices), *resumed]):
            check_world_size(nproc)
        # `[{}, { nproc = 2 }]` under a line with two ranks would otherwise compare two with two.
        is_own = self._has_launcher and all(choice.nproc != job.nproc for choice in choices)
        self._usual_nproc = grid.common.nproc or (job.nproc if is_own else 1)

    def compare(self, combination: Combination) -> Comparison:
        """Compare one combination. An error becomes "no verdict", so that the other combinations go on."""
        (first, *rest), options = self._call(combination)
        try:
            return compare_script(first, rest, **options, launcher=self._launcher)
        except (StoppedError, FullDiskError):
            raise
        except RefshardError as error:
            return Comparison(self._nproc(combination), self._nproc(self._grid.reference), inconclusive=str(error))
        finally:
            self._launcher.workspace.clear(but=[run.view for run in (self._launcher.shared or {}).values()])

    def command(self, combination: Combination) -> str:
        words, options = self._call(combination)
        folder = os.fspath(self._grid.folder)
        flags = [word for name, value in options.items() for word in _flags(name, value)]
        start = [] if folder == os.curdir else ["-C", folder]
        return " ".join(map(_for_a_shell, ["refshard", "compare", *start, *flags, *words]))

    def _nproc(self, combination: Combination) -> int:
        return self._grid.merged(combination).nproc or self._usual_nproc

    def _call(self, combination: Combination) -> tuple[list[str], dict[str, Any]]:
        """The words of the candidate's line, and the keywords of `compare_script`."""
        grid, nproc = self._grid, self._nproc(combination)
        ours, theirs = grid.merged(combination), grid.merged(grid.reference)
        options: dict[str, Any] = {"candidate_nproc" if self._has_launcher else "nproc": nproc}
        if ours.env:
            options["candidate_env"] = ours.env
        if ours.resume:
            options |= {"resume": True, "resume_args": ours.resume.args, "resume_nproc": ours.resume.nproc}
        else:
            if self._nproc(grid.reference) > 1:
                options["reference_nproc"] = self._nproc(grid.reference)
            if theirs.args != ours.args:
                options["reference_args"] = (*self._job.args, *theirs.args, *self._last_args)
            if theirs.env:
                options["reference_env"] = theirs.env
        return [*self._words, *ours.args, *self._last_args], options | dict(grid.options)


def _flags(name: str, value: object) -> list[str]:
    """A keyword of `compare_script`, as the command takes it."""
    flag = f"--{name.replace('_', '-')}"
    if name == "same_data":
        return [] if value else ["--no-same-data"]
    if value is None or value is False or (name == "resume_args" and not value):
        return []
    if isinstance(value, Mapping):
        return [word for variable, text in value.items() for word in (flag, f"{variable}={text}")]
    return [flag] if value is True else [flag, shlex.join(value) if isinstance(value, tuple) else str(value)]


def _for_a_shell(word: str) -> str:
    """A control character is spelt out, so that the command is one line and can be printed as it is."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"
