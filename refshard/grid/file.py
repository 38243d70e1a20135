"""Reading `refshard.toml`. notes/guides/check.md has its keys."""

import itertools
import math
import os
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from refshard.documents import is_version, read_at_most
from refshard.errors import InputError
from refshard.grid.covering import simplest
from refshard.grid.settings import Acceptance, Axis, AxisChoice, Grid, Pattern, Resuming
from refshard.text import counted, quoted, suggestion

VERSION = 1
MAX_BYTES = 2**20
MAX_AXES, MAX_CHOICES, MAX_ENTRIES = 32, 128, 256
_OPTIONS: dict[str, type] = {
    "steps": int, "precision": str, "strict": bool, "same_data": bool, "hints": str, "device": str, "timeout": float,
}  # fmt: skip
_KEYS = ("version", "script", "command", "args", "nproc", "env", *_OPTIONS, "axes", "exclude", "accept")
_KINDS = {
    int: "a whole number from 1 up",
    float: "a number above 0",
    bool: "true or false",
    str: "text in quotes",
    list: "a list",
    dict: "a table",
}


def read_grid(path: str | os.PathLike[str]) -> Grid:
    try:
        return _grid(tomllib.loads(read_at_most(path, MAX_BYTES).decode("utf-8-sig")), Path(path).parent)
    except OSError as error:
        why = f"{error.strerror}. Give a TOML file with a `script` and its `[axes]`"
    except UnicodeDecodeError:
        why = "it is not UTF-8 text. Save it as that"
    except tomllib.TOMLDecodeError as error:
        why = f"it is not TOML. {error}"
    except (ValueError, RecursionError) as error:
        why = str(error).removesuffix(".")
    raise InputError(f"Cannot read {quoted(os.fspath(path))}: {why}.")


def read_words(value: object, where: str) -> tuple[str, ...]:
    """Arguments, as a shell would split them or as a list. Nothing is expanded."""
    if isinstance(value, list):
        return tuple(_text(word, f"a word of {where}") for word in value)
    text = _of_type(value, str, where)
    try:
        return tuple(shlex.split(text.replace("\\\n", "")))
    except ValueError as error:
        raise InputError(f"{where} is {quoted(value)}, which has {str(error).lower()}.") from None


def _grid(document: dict[str, Any], folder: Path) -> Grid:
    version = document.get("version", VERSION)
    if not is_version(version, VERSION):
        raise ValueError(f"it is of version {quoted(version)}, and this refshard reads {VERSION}")
    _check_keys(document, _KEYS, "the file")
    line = _line(document)
    common = _choice({key: document[key] for key in ("args", "nproc", "env") if key in document}, "the file")
    axes = _axes(_of_type(document.get("axes", {}), dict, "axes"))
    excluded = tuple(_pattern(entry, axes, where) for where, entry in _entries(document, "exclude"))
    accepted = tuple(_acceptance(entry, axes, where) for where, entry in _entries(document, "accept"))
    options = {key: _of_type(document[key], kind, key) for key, kind in _OPTIONS.items() if key in document}
    grid = Grid(folder, line, common, axes, excluded, accepted, options)
    _check_exclusions(grid)
    _check_clashes(grid)
    return grid


def _check_keys(table: dict[str, Any], keys: Sequence[str], where: str, noun: str = "key") -> None:
    for key in table:
        if key not in keys:
            is_misplaced = key in _KEYS and keys is not _KEYS
            move = " If it is for the whole file, move it above the first [table]." if is_misplaced else ""
            raise ValueError(f"{where} has no {noun} {quoted(key)}. {suggestion(key.lower(), keys)}{move}")


def _of_type(value: Any, kind: type, where: str) -> Any:
    is_right = type(value) is kind or (kind is float and type(value) is int)
    if not is_right or (kind in (int, float) and not 0 < value < math.inf):
        raise InputError(f"{where} is {quoted(value)}, and must be {_KINDS[kind]}.")
    if kind is str and "\0" in value:
        raise InputError(f"{where} has a null character.")
    return value


def _text(value: object, where: str) -> str:
    return str(value if type(value) in (int, float) else _of_type(value, str, where))


def _line(document: dict[str, Any]) -> str | tuple[str, ...]:
    if ("script" in document) == ("command" in document):
        raise ValueError('it needs either `script = "train.py"` or a launch line as `command`, above the [axes]')
    if "script" in document:
        return (os.path.expanduser(_of_type(document["script"], str, "script")),)
    command = document["command"]
    if not (words := read_words(command, "command") if isinstance(command, list) else None):
        return str(_of_type(command, str, "command").strip())
    return words


def _axes(table: dict[str, Any]) -> tuple[Axis, ...]:
    axes = tuple(_axis(name, listed) for name, listed in table.items())
    if all(len(axis.choices) == 1 for axis in axes):
        raise ValueError("there is nothing to compare. Under [axes], give one such as: ranks = [{}, { nproc = 2 }]")
    count = sum(len(axis.choices) for axis in axes)
    if len(axes) > MAX_AXES or count > MAX_CHOICES:
        raise ValueError(
            f"it has {counted(len(axes), 'axis', 'axes')} with {count:,} choices in all, and the limits are "
            f"{MAX_AXES} and {MAX_CHOICES}. Share them among several files"
        )
    return axes


def _axis(name: str, listed: object) -> Axis:
    try:
        if not isinstance(listed, list) or not listed:
            raise ValueError(f'the axis {quoted(name)} is {quoted(listed)}. Give a list of choices, as in ["", "-x"].')
        choices = tuple(_choice(value, f"{name}[{index}]") for index, value in enumerate(listed))
    except ValueError as error:
        move = f" If {name} is for the whole file, move it above [axes]." if name in _KEYS else ""
        raise ValueError(f"{error}{move}") from None
    for (first, one), (second, other) in itertools.combinations(enumerate(choices[:MAX_CHOICES]), 2):
        if one == other or one.name == other.name != "":
            raise ValueError(f"{name}[{second}] repeats {name}[{first}]. Remove one")
    if choices[0].resume:
        raise ValueError(f"{name}[0] resumes, but a first choice is the reference. Put {{}} before it")
    return Axis(name, choices)


def _choice(value: object, where: str) -> AxisChoice:
    if isinstance(value, str | list):
        return AxisChoice(read_words(value, where))
    if not isinstance(value, dict):
        raise ValueError(
            f'{where} is {quoted(value)}. A choice is arguments, as in "--tp 2", or a table, as in {{ nproc = 2 }}.'
        )
    _check_keys(value, ("nproc", "args", "env", "resume", "name"), where)
    env = _of_type(value.get("env", {}), dict, f"env of {where}")
    if odd := [name for name in env if not (name.isidentifier() and name.isascii())]:
        raise ValueError(f"env of {where} has {quoted(odd[0])}, which is no variable's name.")
    return AxisChoice(
        read_words(value.get("args", ""), f"args of {where}"),
        _of_type(value["nproc"], int, f"nproc of {where}") if "nproc" in value else None,
        {name: _text(text, f"{name} of {where}") for name, text in env.items()},
        _resuming(value.get("resume", False), f"resume of {where}"),
        _of_type(value.get("name", ""), str, f"name of {where}"),
    )


def _resuming(value: object, where: str) -> Resuming | None:
    if isinstance(value, bool):
        return Resuming() if value else None
    if isinstance(value, dict):
        _check_keys(value, ("args", "nproc"), where)
    launch = _choice(value, where)
    return Resuming(launch.args, launch.nproc)


def _entries(document: dict[str, Any], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    listed = document.get(key, [])
    listed = [listed] if isinstance(listed, dict) else _of_type(listed, list, key)
    if len(listed) > MAX_ENTRIES:
        raise ValueError(f"it has {len(listed):,} entries of [[{key}]], and the limit is {MAX_ENTRIES}")
    for number, entry in enumerate(listed, 1):
        yield f"[[{key}]] {number}", _of_type(entry, dict, f"[[{key}]] {number}")


def _pattern(table: dict[str, Any], axes: Sequence[Axis], where: str) -> Pattern:
    names = [axis.name for axis in axes]
    _check_keys(table, names, where, "axis")
    pattern = {}
    for name, value in table.items():
        listed = value if isinstance(value, list) and value else [value]
        pattern[names.index(name)] = frozenset(_index(one, axes[names.index(name)], where) for one in listed)
    return pattern


def _index(value: object, axis: Axis, where: str) -> int:
    """A choice is given by its index, by its name, or as the axis has it."""
    if type(value) is int and 0 <= value < len(axis.choices):
        return value
    if isinstance(value, str | dict):
        named = [index for index, choice in enumerate(axis.choices) if choice.name and choice.name == value]
        if named or (choice := _choice(value, f"{axis.name} of {where}")) in axis.choices:
            return named[0] if named else axis.choices.index(choice)
    listed = ", ".join(f"{index} ({axis.label(index)})" for index in range(len(axis.choices)))
    raise ValueError(f"{where} names {quoted(value)}, which is no choice of {axis.name}. Give one of: {listed}")


def _acceptance(entry: dict[str, Any], axes: Sequence[Axis], where: str) -> Acceptance:
    _check_keys(entry, ("choices", "reason", "kind", "cause", "name"), where)
    texts = {key: _of_type(value, str, f"{key} of {where}") for key, value in entry.items() if key != "choices"}
    if "choices" not in entry or not texts.get("reason", "").strip():
        raise ValueError(f"{where} needs the failure's `choices`, as in {{ {axes[0].name} = 1 }}, and a `reason`")
    return Acceptance(_pattern(_of_type(entry["choices"], dict, f"choices of {where}"), axes, where), **texts)


def _check_exclusions(grid: Grid) -> None:
    for number, pattern in enumerate(grid.excluded, 1):
        if not replace(grid, excluded=(pattern,)).allows(grid.reference):
            raise ValueError(f"[[exclude]] {number} excludes the reference, which is the first choice of every axis")
    others = ({at: frozenset(range(1, len(axis.choices)))} for at, axis in enumerate(grid.axes))
    if not any(simplest(grid, pattern) for pattern in others):
        raise ValueError("every combination but the reference is excluded, so there is nothing to compare")


def _check_clashes(grid: Grid) -> None:
    """Arguments add up, but a run has only one number of ranks, one value of a variable and one way to resume."""
    choices = [(at, index, choice) for at, axis in enumerate(grid.axes) for index, choice in enumerate(axis.choices)]
    for (at, index, one), (other_at, other_index, other) in itertools.combinations(choices, 2):
        values: list[tuple[str, object, object]] = [
            ("nproc", one.nproc, other.nproc),
            ("resume", one.resume, other.resume),
        ]
        values += [(name, value, other.env.get(name)) for name, value in one.env.items()]
        clash = next((name for name, ours, theirs in values if None not in (ours, theirs) and ours != theirs), None)
        if clash and at != other_at and simplest(grid, {at: frozenset({index}), other_at: frozenset({other_index})}):
            raise ValueError(
                f"{grid.axes[at].name}[{index}] and {grid.axes[other_at].name}[{other_index}] both set {clash}. Make "
                "them choices of one axis, or [[exclude]] the pair"
            )
