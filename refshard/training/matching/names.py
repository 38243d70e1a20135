"""The reference's names for the candidate's modules, which pipeline stages and experts often number from 0."""

from collections import defaultdict


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(module: str) -> list[str]:
    """A module, and those that it is inside."""
    return [module, *lineage(parent(module))] if module else [module]


def is_inside(name: str, module: str) -> bool:
    """Whether `name` is `module`, or belongs to it."""
    return not module or f"{name}.".startswith(f"{module}.")


class ModuleNames:
    """Each rank's module names in the reference's terms, learnt from the parameters that have been paired."""

    def __init__(self) -> None:
        self._pairs: dict[int, dict[str, str]] = defaultdict(dict)
        self._renumbered: dict[int, set[str]] = defaultdict(set)

    def learn(self, rank: int, own: str, reference: str) -> None:
        """From two names of a tensor, pair its modules upwards as far as the names run alike."""
        while own and reference and own.rpartition(".")[2] == reference.rpartition(".")[2]:
            own, reference = parent(own), parent(reference)
            self._pairs[rank].setdefault(own, reference)
        if own.rpartition(".")[2].isdigit():
            self._renumbered[rank].add(parent(own))

    def is_in_known_member(self, rank: int, name: str) -> bool:
        """Whether a tensor belongs to a layer or an expert that has been placed."""
        return any(above.rpartition(".")[2].isdigit() and above in self._pairs[rank] for above in lineage(name))

    def translate(self, rank: int, name: str) -> str | None:
        """The reference's name for a rank's module. None for a member of a renumbered list that nothing has placed."""
        module = name
        while module not in self._pairs[rank]:
            if not module:
                return name
            if parent(module) in self._renumbered[rank] and module.rpartition(".")[2].isdigit():
                return None
            module = parent(module)
        return ".".join(filter(None, (self._pairs[rank][module], name[len(module) :].removeprefix("."))))
