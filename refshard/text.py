"""Putting users' text and our numbers into messages."""

import difflib
from collections.abc import Iterable

_LONGEST_QUOTE = 80


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    """A user's value for an error message, cut short when long."""
    shown = repr(value)
    return shown if len(shown) <= _LONGEST_QUOTE else shown[: _LONGEST_QUOTE - 3] + "..."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The repair for a misspelt name: the nearest choice, if one is near, then all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(word[:_LONGEST_QUOTE], names, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(map(printable, names))}."


def format_shape(shape: Iterable[int]) -> str:
    """A shape as the command line takes it: `13x6`, or `()` for a 0-d tensor."""
    return "x".join(map(str, shape)) or "()"


def format_bytes(count: float) -> str:
    """A byte count in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} PiB"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 rank`, `4 ranks`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
