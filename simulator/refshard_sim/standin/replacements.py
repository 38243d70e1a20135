"""Which of other libraries' kernels something has stood in for."""

from collections.abc import Iterable

_NAMES: set[str] = set()


def note_replaced(name: str) -> None:
    _NAMES.add(name)


def replaced() -> list[str]:
    """The kernels that this process has called and got a stand-in for, such as "DeepSpeed's FusedAdam"."""
    return sorted(_NAMES)


def describe_replaced(names: Iterable[str]) -> str:
    """A report's note on what `replaced` gave on any of the ranks. It is empty if that was nothing."""
    listed = ", ".join(sorted(set(names)))
    return listed and f"Replaced by CPU code of the same meaning, and so not checked: {listed}."
