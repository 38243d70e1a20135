"""Changing some of a script's arguments, without knowing its parser."""

import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from refshard.errors import InputError
from refshard.text import quoted

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FLAG = re.compile(r"--?[A-Za-z_]")
_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=")
_WAY_OUT = "give all of the reference's arguments with --reference-args"


class _Argument(NamedTuple):
    """`--tp 2`, `--tp=2`, `tp=2` or `--fsdp`, among a command's words."""

    at: int
    name: str
    values: list[str]
    """After a flag with no `=`, some of these may be positional arguments."""
    is_joined: bool

    @property
    def key(self) -> str:
        return _key(self.name)

    @property
    def words(self) -> list[str]:
        return [f"{self.name}={self.values[0]}"] if self.is_joined else [self.name, *self.values]


def edited(args: Sequence[str], to_set: Iterable[str], to_drop: Iterable[str]) -> list[str]:
    """`args` without the arguments in `to_drop`, and with those in `to_set` changed or added."""
    words = list(args)
    for text in to_drop:
        for change in _changes(text, "--reference-drop"):
            _drop(words, change)
    for text in to_set:
        for change in _changes(text, "--reference-set"):
            _set(words, change)
    return words


def split_words(text: str, option: str) -> list[str]:
    """An option's value, as a shell would split it."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"Cannot read {option} {quoted(text)}: {str(error).lower()}.") from None


def _key(name: str) -> str:
    return name.lstrip("-+").replace("-", "_")


def _arguments(words: Sequence[str]) -> Iterator[_Argument]:
    """Every way to read the words as arguments. A `key=value` after a flag is both its value and an argument."""
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        if equals and (_FLAG.match(word) or _OVERRIDE.match(word)):
            yield _Argument(at, name, [value], True)
        elif _FLAG.match(word):
            after = list(itertools.takewhile(lambda word: word != "--" and not _FLAG.match(word), words[at + 1 :]))
            others = itertools.takewhile(lambda word: not _OVERRIDE.match(word), after[1:])
            yield _Argument(at, word, [*after[:1], *others], False)


def _changes(text: str, option: str) -> Iterator[_Argument]:
    words = split_words(text, option)
    if not words:
        raise InputError(f"{option} is empty. Give an argument, such as '--tp 1'.")
    while words:
        first = next(_arguments(words), None)
        change = first if first and first.at == 0 else _Argument(0, words[0], [], False)
        yield change
        del words[: len(change.words)]


def _find(words: list[str], change: _Argument) -> _Argument | None:
    found = [argument for argument in _arguments(words) if argument.key == change.key]
    if len(found) > 1:
        found = [argument for argument in found if argument.words == change.words] or found
    if len(found) > 1:
        raise InputError(f"The script is given {quoted(change.name)} {len(found)} times. To say which, {_WAY_OUT}.")
    return found[0] if found else None


def _set(words: list[str], change: _Argument) -> None:
    if not (change.is_joined or _FLAG.match(change.name)):
        raise InputError(
            f"Cannot tell which argument {quoted(change.name)} is for. Write it as '--tp 1', --tp=1 or tp=1. For a "
            f"positional one, {_WAY_OUT}."
        )
    old = _find(words, change)
    if old is None:
        end = words.index("--") if "--" in words else len(words)
        words[end:end] = change.words
        return
    count = len(change.values)
    if not count:
        raise InputError(
            f"The script is given {quoted(shlex.join(old.words))} already. Quote the flag with its new value, as in "
            "--reference-set '--tp 1', or remove it with --reference-drop."
        )
    taken, left = old.values[:count], old.values[count:]
    is_plain = not left or (_NUMBER.fullmatch(taken[-1]) and not _NUMBER.fullmatch(left[0]))
    if not is_plain:
        raise InputError(
            f"Cannot tell how much of {quoted(shlex.join(old.words))} is the value of {old.name}. Give as many values "
            f"as that, with those that stay, or {_WAY_OUT}."
        )
    if old.is_joined and count > 1 and not _FLAG.match(old.name):
        raise InputError(f"{quoted(old.words[0])} has one value, and cannot take {count}.")
    new = old._replace(values=[*change.values, *left], is_joined=old.is_joined and count == 1)
    words[old.at : old.at + len(old.words)] = new.words


def _drop(words: list[str], change: _Argument) -> None:
    if not (change.is_joined or _FLAG.match(change.name)) and words.count(change.name) == 1:
        words.remove(change.name)
        return
    old = _find(words, change)
    if old is None or old.values[: len(change.values)] != change.values:
        given = quoted(shlex.join(words)) if words else "none"
        raise InputError(f"Cannot drop {quoted(shlex.join(change.words))}: the script's arguments are {given}.")
    has_one_number = len(old.values) == 1 and _NUMBER.fullmatch(old.values[0])
    if old.is_joined or not old.values or (has_one_number and not change.values):
        del words[old.at : old.at + len(old.words)]
    elif change.values:
        del words[old.at : old.at + 1 + len(change.values)]
    else:
        raise InputError(
            f"Cannot tell whether {quoted(old.values[0])} is the value of {old.name}. If it is, give --reference-drop "
            f"{shlex.quote(shlex.join(old.words))}. If not, {_WAY_OUT}."
        )
