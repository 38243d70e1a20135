"""Placements for a whole state dict, chosen by key."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from refshard.errors import InputError
from refshard.layout.layout import Layout, PlacementsLike, read_placements
from refshard.layout.mesh import Mesh
from refshard.layout.notation import format_placements
from refshard.layout.placements import REPLICATE, AnyShard
from refshard.text import quoted

RulesLike = str | Iterable[str] | Mapping[str, PlacementsLike]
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
        if isinstance(rules, Mapping):
            pairs: list[tuple[str | None, PlacementsLike]] = list(rules.items())
        else:
            pairs = [_split_rule(rule) for rule in ([rules] if isinstance(rules, str) else rules)]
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
        """Refuse a pattern that matches no key, since a typo would silently give the default."""
        listed = list(keys)
        for pattern, _ in self._patterns:
            if listed and not any(_matches(key, pattern) for key in listed):
                raise InputError(
                    f"pattern {quoted(pattern)} matches no key. Patterns are globs over whole keys, "
                    f"such as {quoted(listed[0])}: add * where a part may vary."
                )


def _matches(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)


def _split_rule(rule: str) -> tuple[str | None, str]:
    # The separator is the last `=` outside brackets: `Shard(dim=0)` has one of its own.
    depth = 0
    for found in reversed(list(re.finditer(r"[()=]", rule))):
        depth += {")": 1, "(": -1, "=": 0}[found[0]]
        if found[0] == "=" and depth == 0:
            return rule[: found.start()].strip(), rule[found.end() :]
    return None, rule
