"""Small draws that shrink well."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

_T = TypeVar("_T")


@cache
def _index(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


def pick(draw: st.DrawFn, choices: Sequence[_T]) -> _T:
    """One of `choices`, shrinking towards the first. Repeat a choice to make it likelier."""
    return choices[draw(_index(len(choices)))]


def one_in(draw: st.DrawFn, odds: int) -> bool:
    """True once in `odds` draws, shrinking towards False."""
    return draw(_index(odds)) == odds - 1


def shuffled(draw: st.DrawFn, items: Sequence[_T]) -> list[_T]:
    left = list(items)
    return [left.pop(draw(_index(len(left)))) for _ in items]
