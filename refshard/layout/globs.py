"""Shell globs over flat keys, with braces: `*.layers.{0..7}.*.{wq,wk}.*`."""

import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from refshard.errors import InputError, warn
from refshard.layout.braces import MAX_KEYS, Choices, count_keys, expand, respelling, split_braces
from refshard.text import quoted

MAX_ALTERNATIVES = 1024
_NUMBER = "\0"
"""Stands for a range while fnmatch translates the rest."""


class KeyGlob:
    """A pattern over whole keys. A range matches a whole number, so `{0..3}` does not match the `1` of `12`."""

    def __init__(self, text: str, parts: list[Choices] | None = None) -> None:
        self.text = text
        self._parts = split_braces(text) if parts is None else parts
        self.ranges = [numbers for numbers in map(_as_ranges, self._parts) if numbers]
        """The numbers of each pair of braces that holds only numbers, and at least one range."""
        self._is_list = not re.search(r"[*?\[]", text) and count_keys(self._parts) <= MAX_KEYS

    def matches(self, keys: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each key matches. A key that is spelt like the pattern always does."""
        spelt_out = set(expand(self._parts)) if self._is_list and count_keys(self._parts) <= len(keys) else set()
        found = _which(spelt_out.__contains__, keys) if spelt_out else np.zeros(len(keys), bool)
        if not spelt_out or found.sum() < len(spelt_out):
            for match in self._matchers:
                found |= _which(match, keys)
        if self.text in keys:
            found[keys.index(self.text)] = True
        return found

    def select(self, keys: Iterable[str]) -> list[str]:
        """The keys that match."""
        listed = list(keys)
        return list(itertools.compress(listed, self.matches(listed).tolist()))

    def numbers_in(self, keys: Sequence[str], which: int) -> list[str | None]:
        """For each key, the number that `ranges[which]` matches in it, if the pattern matches."""
        first, *others = ([found and found[which + 1] for found in map(match, keys)] for match in self._matchers)
        for numbers in others:
            first = [old or new for old, new in zip(first, numbers)]
        return first

    @cached_property
    def _matchers(self) -> list[Callable[[str], re.Match[str] | None]]:
        options = [[_NUMBER] if _as_ranges(choices) else expand([choices]) for choices in self._checked_parts()]
        return [self._matcher("".join(words)) for words in itertools.product(*options)]

    def _checked_parts(self) -> list[Choices]:
        alternatives = math.prod(count_keys([choices]) for choices in self._parts if not _as_ranges(choices))
        if alternatives > MAX_ALTERNATIVES or _NUMBER in self.text:
            raise InputError(
                f"pattern {quoted(self.text)} must be printable, with {MAX_ALTERNATIVES:,} alternatives at most."
            )
        return self._parts

    def _matcher(self, glob: str) -> Callable[[str], re.Match[str] | None]:
        ranges = iter(self.ranges)
        regex = re.compile(re.sub(_NUMBER, lambda _: _number_regex(next(ranges)), fnmatch.translate(glob.lstrip("*"))))
        # Searching for the text after a leading * is several times faster than matching the * itself.
        return regex.search if glob.startswith("*") else regex.match

    def refuse_if_unmatched(self, keys: Collection[str], what: str = "pattern") -> None:
        if keys and not self.select(keys):
            raise InputError(
                f"{what} {quoted(self.text)} matches no key. Patterns are globs over whole keys, "
                f"such as {quoted(next(iter(keys)))}: add * where a part may vary."
            )

    def warn_of_doubts(self, matched: list[str], keys: Collection[str]) -> None:
        """Warn of what would make the pattern match other keys than were meant, though it matches some."""
        if self.text in keys:
            return
        if spelt := respelling(self.text):
            warn(f"pattern {quoted(self.text)} is read as {quoted(spelt)}. Write that, if it is what you mean.")
        if found := re.search(r"\[[^\]]*(\d\d[-,]\d|\d[-,]\d\d|\d\.\.\d|\d:\d|\w\w[,|]\s*\w\w)[^\]]*\]", self.text):
            warn(
                f"in pattern {quoted(self.text)}, {found[0]} matches one character. "
                "For a range of numbers or a choice of names, use braces, like {0..15} or {wq,wk}."
            )
        sample = [*matched[-1:], *matched[:: len(matched) // 997 + 1]]  # Most choices show here, which spares a scan.
        for word, narrowed in self._narrowed():
            if not any(any(map(match, itertools.chain(sample, keys))) for match in narrowed._matchers):
                warn(f"in pattern {quoted(self.text)}, {quoted(word)} matches no key. Correct it, or remove it.")

    def just_outside(self, keys: Collection[str]) -> Iterator[str]:
        """The keys that would match if a range began one sooner or ended one later."""
        for index, choices in enumerate(self._parts):
            if spans := _as_ranges(choices):
                ends = min(span.start for span in spans) - 1, max(span.stop for span in spans)
                beside: Choices = [range(end, end + 1) for end in ends if end >= 0]
                yield from self._with(index, beside).select(keys)

    def _with(self, index: int, choices: Choices) -> "KeyGlob":
        return KeyGlob(self.text, [*self._parts[:index], choices, *self._parts[index + 1 :]])

    def _narrowed(self) -> Iterator[tuple[str, "KeyGlob"]]:
        """The pattern with one pair of braces held to one of its names, or to one end of a range."""
        for index, choices in enumerate(self._parts):
            for choice in choices if count_keys([choices]) > 1 else ():
                ends: Choices = [choice] if isinstance(choice, str) else [choice[:1], choice[-1:]]
                for end in filter(None, ends):
                    yield expand([[end]])[0], self._with(index, [end])


def _which(test: Callable[[str], object], keys: Sequence[str]) -> NDArray[np.bool_]:
    return np.fromiter(map(bool, map(test, keys)), bool, len(keys))


def _as_ranges(choices: Choices) -> list[range]:
    if not any(isinstance(choice, range) for choice in choices):
        return []
    if not all(isinstance(choice, range) or re.fullmatch("[0-9]{1,9}", choice) for choice in choices):
        return []
    return [choice if isinstance(choice, range) else range(int(choice), int(choice) + 1) for choice in choices]


def _number_regex(spans: list[range]) -> str:
    branches = []
    for span in spans:
        if span.step > 1 and len(span) > MAX_ALTERNATIVES:
            raise InputError(f"a range with a step may hold {MAX_ALTERNATIVES:,} numbers at most in a pattern.")
        at = span.start
        while at < span.stop:
            digits = 0  # The last digits that may be anything: 120 to 129 is 12\d.
            while span.step == 1 and at and at % 10 ** (digits + 1) == 0 and at + 10 ** (digits + 1) <= span.stop:
                digits += 1
            branches.append(str(at // 10**digits) + "[0-9]" * digits)
            at += 10**digits * span.step
    return f"(?<![0-9])0*({'|'.join(branches) or '(?!)'})(?![0-9])"
