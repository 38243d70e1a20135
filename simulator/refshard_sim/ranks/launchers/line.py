"""The words of a launch line: its variables, the program that it starts, and that program's arguments."""

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from refshard.errors import InputError
from refshard.text import quoted
from refshard_sim.ranks.launchers import accelerate, deepspeed, torchrun

LAUNCHERS = {
    program: launcher
    for launcher in (torchrun.LAUNCHER, accelerate.LAUNCHER, deepspeed.LAUNCHER)
    for program in launcher.programs
}
_PYTHON = re.compile(r"python[\d.]*")
_PYTHON_OPTION = re.compile(r"-([uBO]*)(?:([mWX])(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PREFIXES = ("env", "export", "exec", "nohup", "time")
_SCHEDULERS = ("srun", "sbatch", "mpirun", "mpiexec", "horovodrun")
_SHELL_SCRIPT = re.compile(r".*\.(sh|bash|zsh|slurm|sbatch)")
# What a launcher's program is made of, which a script of the same name is not.
_ENTRY_POINT = re.compile(
    rb"from (torch\.distributed\.run|accelerate\.commands\.\w+|deepspeed\.launcher\.runner) import"
)
_SHELL_PIECE = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|[$`|&;<>]""", re.DOTALL)


class Command(NamedTuple):
    """`program` is a key of `LAUNCHERS`, or else a script or a module."""

    program: str
    args: list[str]
    env: dict[str, str]
    module: bool = False
    is_launcher: bool = False
    folder: str = ""
    """The folder of the launcher or the Python, if the line gives its path."""


def read_command(words: Sequence[str], searches_path: bool = False) -> Command:
    """Split a line's words into variables, a program and its arguments. `searches_path` looks for it on PATH too."""
    words, env = list(words), {}
    while words and not os.path.isfile(words[0]) and (words[0] in _PREFIXES or _ASSIGNMENT.match(words[0])):
        name, equals, value = words.pop(0).partition("=")
        if equals:
            env[name] = value
    if not words:
        raise InputError("The line names no script. Give one, as in: torchrun --nproc-per-node 2 train.py")
    first, *rest = words
    if known := _program_name(first):
        command = Command(known, rest, env, is_launcher=True) if known in LAUNCHERS else _after_python(rest, env)
        return command._replace(folder=os.path.dirname(first))
    script = (shutil.which(first) or first) if searches_path else first
    _require_python(script, rest)
    return Command(script, rest, env)


def split_line(line: str) -> list[str]:
    """The words of a line that is given as one. A path stays whole, even with spaces in it."""
    pieces = line.split()
    if (
        os.path.exists(line)
        or pieces in ([], [line])
        or not (any(map(names_a_program, pieces)) or _is_command(pieces[0]))
    ):
        return [line]
    try:
        words = shlex.split(_SHELL_PIECE.sub(_without_shell, line))
    except ValueError as error:
        raise InputError(f"Cannot read the line {quoted(line)}: {str(error).rstrip('.')}.") from None
    return [os.path.expanduser(word) for word in words]


def names_a_program(word: str) -> bool:
    """Whether a line that starts with this word starts a launcher or Python."""
    return _program_name(word) is not None


def starts_launcher(words: Sequence[str]) -> bool:
    """Whether a command that a script runs would start ranks."""
    with contextlib.suppress(InputError):
        command = read_command(words)
        return command.is_launcher and any(word.endswith(".py") or word in ("-m", "--module") for word in command.args)
    return False


def _is_command(word: str) -> bool:
    is_known = word in (*_PREFIXES, *_SCHEDULERS)
    return bool(is_known or _ASSIGNMENT.match(word) or os.path.isfile(word) or shutil.which(word))


def _without_shell(piece: re.Match[str]) -> str:
    text = piece[0]
    if text == "\\\n" or text.startswith("#"):
        return ""
    if len(text) == 1 or (text.startswith('"') and re.search(r"(?<!\\)[$`]", text)):
        raise InputError(
            f"it takes a shell to read its {quoted(text)}. Give just the launch line with its values put in, or "
            "leave the quotes off so that your shell reads it"
        )
    return text


def _program_name(word: str) -> str | None:
    name = "python" if word == sys.executable else os.path.basename(word)
    if name not in LAUNCHERS and not _PYTHON.fullmatch(name):
        return None
    head = _head(word)
    is_script = os.path.isfile(word) and not (b"\0" in head or _is_shell(head) or _ENTRY_POINT.search(head))
    return None if is_script else name


def _after_python(words: list[str], env: dict[str, str]) -> Command:
    own: dict[str, str] = {}
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "-" or not (option := _PYTHON_OPTION.fullmatch(word)):
            raise InputError(f"Cannot give python's {quoted(word)} to the ranks. Leave it out, and name a script.")
        flags, letter, value = option.groups()
        if letter and not value and words:
            value = words.pop(0)
        if "O" in flags:
            own["PYTHONOPTIMIZE"] = str(flags.count("O"))
        if letter == "W":
            own["PYTHONWARNINGS"] = value
        if f"-{letter} {value}" in LAUNCHERS:  # Python's options are then the launcher's, and not its ranks'.
            return Command(f"-m {value}", words, env, is_launcher=True)
        if letter == "m" and value:
            return Command(value, words, env | own, module=True)
    if words and _program_name(words[0]) in LAUNCHERS:
        return Command(os.path.basename(words[0]), words[1:], env, is_launcher=True)
    if not words:
        raise InputError("The line names no script for python to run. Give one, as in: python train.py")
    _require_python(words[0], words[1:])
    return Command(words[0], words[1:], env | own)


def _require_python(script: str, rest: list[str]) -> None:
    """Refuse a shell script, a binary or a scheduler. A missing file is left for the job to report."""
    head, name = _head(script), os.path.basename(script)
    is_wrapper = name in _SCHEDULERS or (not name.endswith(".py") and any(map(names_a_program, rest)))
    is_program = not os.path.isfile(script) and (is_wrapper or shutil.which(script))
    if not (is_program or b"\0" in head or _is_shell(head) or _SHELL_SCRIPT.fullmatch(name)):
        return
    inner = next((at for at, word in enumerate(rest) if names_a_program(word) or word.endswith(".py")), None)
    if inner is None:
        repair = "Give the torchrun, accelerate launch, deepspeed or python line that it runs, after its variables"
    else:
        repair = f"Give the line from `{shlex.join(rest[inner:][:3])}` on"
    if name in _SCHEDULERS:
        repair += (
            ", with --nproc for its tasks where no launcher counts them. The ranks get torchrun's variables, such as "
            "RANK and WORLD_SIZE, and none of Slurm's or MPI's"
        )
    raise InputError(f"{quoted(script)} is no Python script, and no launcher that refshard can follow. {repair}.")


def _head(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(1024)


def _is_shell(head: bytes) -> bool:
    """Whether a file is a shell script. Not if it has `'''exec'`, as pip writes before a Python program."""
    return bool(re.match(rb"#!.*\b(ba|z|da|k)?sh\b", head)) and b"\n'''exec'" not in head
