"""Which of other libraries' kernels something has stood in for, and what this release of torch has no place for."""

from collections.abc import Iterable

_NAMES: set[str] = set()
_LACKING: set[str] = set()


def note_replaced(name: str) -> None:
    _NAMES.add(name)


def replaced() -> list[str]:
    """The kernels that this process has called and got a stand-in for, such as "DeepSpeed's FusedAdam"."""
    return sorted(_NAMES)


def describe_replaced(names: Iterable[str]) -> str:
    """A report's note on what `replaced` gave on any of the ranks. It is empty if that was nothing."""
    listed = ", ".join(sorted(set(names)))
    return listed and f"Replaced by CPU code of the same meaning, and so not checked: {listed}."


def note_lacking(names: Iterable[str]) -> None:
    _LACKING.update(names)


def lacking() -> list[str]:
    """The names in the stand-in's tables that the installed torch does not have."""
    return sorted(_LACKING)


def describe_lacking(names: Iterable[str]) -> str:
    listed = ", ".join(sorted(set(names)))
    return listed and f"This torch lacks what the stand-in would replace, so it may act otherwise on GPUs: {listed}."
