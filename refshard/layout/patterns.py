"""Placements for a whole state dict, chosen by key."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from refshard.errors import InputError
from refshard.layout.layout import Layout, PlacementsLike, read_placements
from refshard.layout.mesh import Mesh
from refshard.layout.notation import format_placements
from refshard.layout.placements import REPLICATE, AnyShard, Placement
from refshard.text import quoted

RulesLike = str | Iterable[str] | Iterable[Placement] | Mapping[str, PlacementsLike]
_ANY_SHAPE = (1,) * 32


class PlacementRules:
    """Rules of the form `PATTERN=PLACEMENTS`, or bare `PLACEMENTS` for the keys that no pattern matches.

    Patterns are shell globs over flat keys, and the first match wins. A tensor that lacks a sharded dim is
    replicated along that mesh dim, and so is a key that no rule covers.

    >>> rules = PlacementRules(Mesh(2), ["*.wo.weight=S(1)", "S(0)"])
    >>> str(rules.layout("a.wo.weight", (4, 4))), str(rules.layout("a.bias", (4,))), str(rules.layout("step", ()))
    ('S(1)', 'S(0)', 'R')
    """

    def __init__(self, mesh: Mesh, rules: RulesLike) -> None:
        self.mesh = mesh
        pairs = _read_rules(rules)
        defaults = [placements for pattern, placements in pairs if pattern is None]
        if len(defaults) > 1:
            raise InputError(f"{quoted(defaults)} all apply to every key. Keep one, and write the rest as PATTERN=...")
        self._patterns = [(pattern, placements) for pattern, placements in pairs if pattern is not None]
        self._rules = [*self._patterns, ("*", defaults[0] if defaults else [REPLICATE] * mesh.ndim)]
        for _, placements in self._rules:
            Layout(_ANY_SHAPE, mesh, placements)
        self._layouts: dict[tuple[int, tuple[int, ...]], Layout] = {}

    def layout(self, key: str, shape: Iterable[int]) -> Layout:
        """The layout for one tensor. Tensors with the same rule and shape share one object."""
        rule = next(index for index, (pattern, _) in enumerate(self._rules) if _matches(key, pattern))
        shape = tuple(shape)
        if (rule, shape) not in self._layouts:
            placements, turns = read_placements(self._rules[rule][1])
            lacks = [isinstance(each, AnyShard) and not -len(shape) <= each.dim < len(shape) for each in placements]
            fitted = format_placements(
                [REPLICATE if lacking else placement for placement, lacking in zip(placements, lacks)],
                tuple(None if lacking else turn for turn, lacking in zip(turns, lacks)),
            )
            self._layouts[rule, shape] = Layout(shape, self.mesh, fitted)
        return self._layouts[rule, shape]

    def check_patterns_match(self, keys: Iterable[str]) -> None:
        """Refuse a pattern that decides no key, since a typo or a wrong order would silently give other placements."""
        listed = left = list(keys)
        for pattern, _ in self._patterns if listed else ():
            if not any(_matches(key, pattern) for key in listed):
                raise InputError(
                    f"pattern {quoted(pattern)} matches no key. Patterns are globs over whole keys, "
                    f"such as {quoted(listed[0])}: add * where a part may vary."
                )
            unmatched = [key for key in left if not _matches(key, pattern)]
            if len(unmatched) == len(left):
                raise InputError(
                    f"pattern {quoted(pattern)} never applies: earlier patterns match all its keys, and the first "
                    "match wins. Put it before them."
                )
            left = unmatched


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)


def _read_rules(rules: RulesLike) -> list[tuple[str | None, PlacementsLike]]:
    if isinstance(rules, Mapping):
        return [(str(pattern), placements) for pattern, placements in rules.items()]
    listed = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    written = [rule for rule in listed if isinstance(rule, str)]
    if len(written) < len(listed):  # Placement objects, ours or torch's: one per mesh dim, for every key.
        return [(None, ",".join(map(str, listed)))]
    return [_split_rule(rule) for rule in written]


def _split_rule(rule: str) -> tuple[str | None, str]:
    # The separator is the last `=` outside brackets: `Shard(dim=0)` has one of its own.
    depth = 0
    for found in reversed(list(re.finditer(r"[()=]", rule))):
        depth += {")": 1, "(": -1, "=": 0}[found[0]]
        if found[0] == "=" and depth == 0:
            return rule[: found.start()].strip(), rule[found.end() :]
    return None, rule
