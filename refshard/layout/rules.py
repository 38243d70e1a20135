"""Reading one rule of the form `PATTERN=PLACEMENTS on MESH @PART`, of which each piece may be left out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from refshard.dtypes import IntArray
from refshard.errors import InputError
from refshard.layout.braces import read_numbers
from refshard.layout.globs import KeyGlob
from refshard.layout.layout import PlacementsLike
from refshard.layout.mesh import Mesh
from refshard.layout.mesh_parts import EACH, Cut
from refshard.layout.notation import parse_mesh
from refshard.layout.placements import Placement
from refshard.text import counted, quoted

RulesLike = str | Iterable[str] | Iterable[Placement] | Mapping[str, PlacementsLike]

_PIN = r"[\w-]+(?:\s*=\s*[-\d][-\d.+: ]*)?"
_PART = re.compile(rf"@\s*({_PIN}(?:\s*[,@]\s*{_PIN})*)\s*$")
_VIEW = re.compile(r"\son\s+(\d[\dx]*|\w+=\d+(?:,\s*\w+=\d+)*)\s*$")


@dataclass(frozen=True)
class Rule:
    """What a rule says of the keys that `glob` matches. With no glob, it covers the keys that others leave."""

    text: str
    glob: KeyGlob | None
    placements: str | None
    view: Mesh | None
    cuts: dict[int, Cut]
    """The part of each mesh dim that it names. `EACH` deals out a range of the pattern."""

    def matches(self, keys: Sequence[str]) -> NDArray[np.bool_]:
        return np.ones(len(keys), bool) if self.glob is None else self.glob.matches(keys)

    def deal(self, keys: Sequence[str], dim: int, size: int) -> IntArray:
        """The index of a mesh dim marked `EACH` that each key goes to, or -1 if it does not match."""
        assert self.glob is not None
        which = [mesh_dim for mesh_dim, cut in self.cuts.items() if cut == EACH].index(dim)
        numbers, spans = self.glob.numbers_in(keys, which), self.glob.ranges[which]
        index = {text: -1 if text is None else _dealt_to(int(text), spans, size) for text in set(numbers)}
        return np.fromiter(map(index.__getitem__, numbers), np.int64, len(keys))


def _dealt_to(number: int, spans: list[range], parts: int) -> int:
    """Consecutive numbers go together, and the first parts take one more where they do not divide."""
    which = next(index for index, span in enumerate(spans) if number in span)
    place = sum(map(len, spans[:which])) + spans[which].index(number)
    fewest, larger = divmod(sum(map(len, spans)), parts)
    return place // (fewest + 1) if place < larger * (fewest + 1) else (place - larger) // fewest


def read_rules(rules: RulesLike, mesh: Mesh) -> list[Rule]:
    """Rules from text, a list of texts, a mapping from patterns, or one list of placements for every key."""
    if isinstance(rules, Mapping):
        return [_read_rule(_as_text(value), mesh, str(pattern)) for pattern, value in rules.items()]
    listed = _listed(rules)
    written = [rule for rule in listed if isinstance(rule, str)]
    if len(written) < len(listed):  # Placement objects, ours or torch's: one per mesh dim, for every key.
        written = [_as_text(listed)]
    return [_read_rule(rule, mesh) for rule in written]


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _as_text(placements: object) -> str:
    return ",".join(map(str, _listed(placements)))


def _read_rule(text: str, mesh: Mesh, pattern: str | None = None) -> Rule:
    whole_text = text if pattern is None else f"{pattern}={text}"
    if part := _PART.search(text):
        text = text[: part.start()]
    if view := _VIEW.search(text):
        text = text[: view.start()]
    if pattern is None:
        pattern, text = _split_pattern(text)
    glob = None if pattern is None else KeyGlob(pattern)
    cuts = _read_part(part[1], mesh, whole_text) if part else {}
    dealt, ranges = list(cuts.values()).count(EACH), len(glob.ranges) if glob else 0
    if dealt and dealt != ranges:
        raise InputError(
            f"rule {quoted(whole_text)} deals keys out over {counted(dealt, 'mesh dim')}, but its pattern has "
            f"{counted(ranges, 'range')}. Give one for each, like '*.layers.{{0..31}}.*=@pp', or an index, like @pp=0."
        )
    placements = None if part and not view and not text.strip() else text
    return Rule(whole_text, glob, placements, parse_mesh(view[1]) if view else None, cuts)


def _split_pattern(rule: str) -> tuple[str | None, str]:
    # The separator is the last `=` outside brackets: `Shard(dim=0)` has one of its own.
    depth = 0
    for found in reversed(list(re.finditer(r"[()=]", rule))):
        depth += {")": 1, "(": -1, "=": 0}[found[0]]
        if found[0] == "=" and depth == 0:
            return rule[: found.start()].strip(), rule[found.end() :]
    if "*" in rule or "{" in rule:
        raise InputError(f"rule {quoted(rule)} has a pattern and no '='. Write PATTERN=PLACEMENTS or PATTERN=@PART.")
    return None, rule


def _read_part(text: str, mesh: Mesh, rule: str) -> dict[int, Cut]:
    cuts: dict[int, Cut] = {}
    for field in re.split("[,@]", text):
        name, has_index, written = (part.strip() for part in field.partition("="))
        dim = mesh.dim(int(name) if name.isdecimal() and not mesh.names else name)
        if dim in cuts:
            raise InputError(f"rule {quoted(rule)} names mesh dim {name} twice. Join its indices with +, like 0+3.")
        if not has_index:
            cuts[dim] = EACH
            continue
        is_last = written == "-1"
        indices = [mesh.shape[dim] - 1] if is_last else read_numbers(written, f"in rule {quoted(rule)}, {name}")
        if max(indices) >= mesh.shape[dim] or len(set(indices)) < len(indices):
            raise InputError(
                f"rule {quoted(rule)} does not fit mesh {mesh}. Use each of {name}=0..{mesh.shape[dim] - 1} "
                "once at most, or -1 for the last."
            )
        cuts[dim] = indices[0] if is_last or written.isdecimal() else tuple(indices)
    return cuts
