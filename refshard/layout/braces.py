"""Braces in keys and patterns: `layers.{0..2}.{wq,wk}` stands for six keys."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from refshard.errors import InputError
from refshard.layout.notation import parse_integers
from refshard.text import quoted

MAX_KEYS = 1_000_000

Choices: TypeAlias = list[str | range]
"""What one pair of braces offers. The text between two pairs is a single choice."""

_BRACES = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"([0-9]{1,9})\.\.([0-9]{1,9})")
_LOOSE_RANGE = re.compile(
    r"([0-9]{1,9})\s*(\.\.[.=]?|[-–—…~:]|to)\s*([0-9]{1,9})(?:\s*(?:\.\.|:)\s*([1-9][0-9]{0,8}))?",
)


def split_braces(text: str, *, loose: bool = True) -> list[Choices]:
    """Plain text and braces in turn. `loose` also takes spaces, and ranges spelt as `0-125`, `0...125` or `0:126`."""
    return [
        [part] if index % 2 == 0 else [_choice(field, loose) for field in part.split(",")]
        for index, part in enumerate(_BRACES.split(text))
    ]


def _choice(field: str, loose: bool) -> str | range:
    if found := _RANGE.fullmatch(field):
        return range(int(found[1]), int(found[2]) + 1)
    if not loose:
        return field
    found = _LOOSE_RANGE.fullmatch(field.strip())
    # A colon is a Python slice, which stops before its end.
    span = found and range(int(found[1]), int(found[3]) + (found[2] != ":"), int(found[4] or 1))
    return span or field.strip()


def count_keys(parts: list[Choices]) -> int:
    return math.prod(sum(len(choice) if isinstance(choice, range) else 1 for choice in choices) for choices in parts)


def spell_out(choices: Choices) -> list[str]:
    return [str(word) for choice in choices for word in (choice if isinstance(choice, range) else [choice])]


def expand(parts: list[Choices]) -> list[str]:
    """Every key that the parts stand for. Check `count_keys` first."""
    keys = [""]
    for choices in parts:
        words = spell_out(choices)
        keys = [key + word for key in keys for word in words]
    return keys


def respelling(text: str) -> str | None:
    """How the braces of `text` were read, if they are not written as we write them."""
    parts = split_braces(text)
    if parts == split_braces(text, loose=False):
        return None
    return "".join(
        "{" + ",".join(map(_spelt, choices)) + "}" if index % 2 else str(choices[0])
        for index, choices in enumerate(parts)
    )


def _spelt(choice: str | range) -> str:
    if isinstance(choice, str):
        return choice
    return f"{choice[0]}..{choice[-1]}" + (f"..{choice.step}" if choice.step > 1 else "")


def read_numbers(text: str, what: str) -> list[int]:
    """Numbers and ranges such as `0..3`, separated by commas, spaces or `+`."""
    fields = [_choice(field, loose=False) for field in re.findall(r"[^\s,+]+", re.sub(r"\s*\.\.\s*", "..", text))]
    for field in fields:
        if not field or (isinstance(field, str) and not re.fullmatch("[0-9]{1,9}", field)):
            raise InputError(f"{what} {quoted(text)}: write numbers, or rising ranges with both ends, like 0..7.")
    if count_keys([fields]) > 2**22:
        raise InputError(f"{what} {quoted(text)} stands for more than the limit of {2**22:,} numbers.")
    return list(map(int, spell_out(fields)))


def parse_ranks(text: str) -> Sequence[int]:
    """A mesh's ranks in row-major order: `3,1,2,0`, `[[3, 1], [2, 0]]` or `64..127`."""
    flat = text.replace("[", " ").replace("]", " ")
    return read_numbers(flat, "ranks") if ".." in flat else parse_integers(flat, "ranks", "3,1,2,0 or 64..127")


def compact(keys: Iterable[str]) -> list[str]:
    """Keys with braces that expand to just `keys`, which have no braces themselves."""
    rows = [tuple(key.split(".")) for key in keys]
    # Numbers merge first, so that names need to merge only where they share their ranges.
    for numbers in (True, False):
        for level in reversed(range(max(map(len, rows), default=0))):
            rows = _merge_level(rows, level, numbers)
    return [".".join(row) for row in rows]


def patterns_for(keys: Collection[str]) -> list[str]:
    """A few patterns that match `keys`. A key with braces or wildcards of its own is spelt in full."""
    unusual = {key for key in keys if re.search(r"[{}*?\[]", key)}
    return [*sorted(unusual), *compact(key for key in keys if key not in unusual)]


def _merge_level(rows: list[tuple[str, ...]], level: int, numbers: bool) -> list[tuple[str, ...]]:
    groups: dict[tuple[tuple[str, ...], tuple[str, ...] | None], list[str]] = defaultdict(list)
    for row in rows:
        word = row[level] if level < len(row) else ""
        if _is_number(word) if numbers else word.isidentifier():
            groups[row[:level], row[level + 1 :]].append(word)
        else:
            groups[row, None] = []
    merged = []
    for (head, tail), words in groups.items():
        if tail is None:
            merged.append(head)
            continue
        fields = format_ranges(sorted(map(int, words))) if numbers else [",".join(words)]
        merged += [(*head, f"{{{field}}}" if ".." in field or "," in field else field, *tail) for field in fields]
    return merged


def _is_number(word: str) -> bool:
    return word.isdecimal() and len(word) < 10 and word == str(int(word))


def format_ranges(numbers: Iterable[int]) -> list[str]:
    """`0..3` for each run of consecutive numbers."""
    runs = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    listed = ([number for _, number in run] for _, run in runs)
    return [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in listed]
