"""Placements for a whole state dict, chosen by key."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from refshard.dtypes import as_dtype
from refshard.errors import InputError, warn
from refshard.layout.layout import Layout, interpret_strided, read_placements, read_spec
from refshard.layout.mesh import Mesh
from refshard.layout.mesh_parts import EACH, Cut, MeshParts
from refshard.layout.notation import format_placements
from refshard.layout.pasted import without_dtype
from refshard.layout.placements import REPLICATE, AnyShard
from refshard.layout.rule_matches import RuleMatches, Site, rules_on
from refshard.layout.rules import Rule, read_rules
from refshard.layout.rules import RulesLike as RulesLike
from refshard.text import counted, quoted

_ANY_SHAPE = (1,) * 32


class PlacementRules:
    """Rules of the form `PATTERN=PLACEMENTS`, or bare `PLACEMENTS` for the keys that no pattern matches.

    Patterns are shell globs over flat keys, and the first match wins. A tensor that lacks a sharded dim is
    replicated along that mesh dim, and so is a key that no rule covers.

    >>> rules = PlacementRules(Mesh(2), ["*.wo.weight=S(1)", "S(0)"])
    >>> str(rules.layout("a.wo.weight", (4, 4))), str(rules.layout("a.bias", (4,))), str(rules.layout("step", ()))
    ('S(1)', 'S(0)', 'R')

    `@pp=1` puts tensors on a part of the mesh, and `@pp` deals the pattern's range out along that dim.

    >>> rules = PlacementRules(Mesh((2, 2), ("pp", "tp")), ["layers.{0..3}.*=@pp", "S(0)"])
    >>> rules.layout("layers.2.weight", (4, 4)).mesh.members
    [2, 3]
    """

    def __init__(self, mesh: Mesh, rules: RulesLike) -> None:
        self.mesh = mesh
        self._rules = sorted(read_rules(rules, mesh), key=lambda rule: rule.glob is None)
        for dim in None, *range(mesh.ndim):
            answering = [self._rules[at] for at in rules_on(self._rules, dim)]
            if len(bare := [rule.text for rule in answering if rule.glob is None]) > 1:
                raise InputError(f"{quoted(bare)} all apply to every key. Keep one, and write the rest as PATTERN=...")
        for rule in self._rules:
            self._check_placements(rule)
        self._checked: frozenset[str] = frozenset()
        self._matches = RuleMatches(self._rules, mesh, [])
        self._parts: dict[tuple[object, ...], MeshParts] = {}
        self._layouts: dict[tuple[object, ...], Layout] = {}

    def _check_placements(self, rule: Rule) -> None:
        if rule.placements is None:
            return
        placements, turns = read_spec(rule.placements)[:2]
        count, mesh = len(placements), rule.view or self.mesh
        is_for_a_part = rule.view is None and any(rule.cuts for rule in self._rules) and 0 < count < mesh.ndim
        Layout(_ANY_SHAPE, Mesh((1,) * count) if is_for_a_part else mesh, format_placements(placements, turns))

    @property
    def texts(self) -> list[str]:
        """The rules, as `PlacementRules` and the command line take them."""
        return [rule.text for rule in self._rules]

    def layout(self, key: str, shape: Iterable[int]) -> Layout:
        """The layout for one tensor. Tensors with the same rule, part and shape share one object."""
        site = self._matches.site_by_key.get(key) or RuleMatches(self._rules, self.mesh, [key]).sites[0]
        parts, part = self.part_at(site)
        return self.layout_on(parts, part, site, tuple(shape), key)

    def match(self, keys: Iterable[str]) -> RuleMatches:
        """What the rules say of each key. This is most of the work on a large model, so the last answer is kept."""
        listed, matches = list(keys), self._matches
        if listed != matches.keys:
            self._matches = matches = RuleMatches(self._rules, self.mesh, listed)
        return matches

    def part_at(self, site: Site) -> tuple[MeshParts, int]:
        """The part of the mesh that a site names, among those like it."""
        rule, cuts = site[0], site[1:]
        view = None if rule is None else self._rules[rule].view
        family = tuple([EACH if isinstance(cut, int) else cut for cut in cuts])
        if (family, view) not in self._parts:
            self._parts[family, view] = MeshParts(self.mesh, family, view)
        return self._parts[family, view], self._parts[family, view].index(cuts)

    def layout_on(self, parts: MeshParts, part: int, site: Site, shape: tuple[int, ...], key: str) -> Layout:
        """A site's placements for `shape` on one of `parts`. `key` is for messages."""
        known = parts, part, site[0], shape
        if known not in self._layouts:
            mesh, rule = parts.mesh(part), None if site[0] is None else self._rules[site[0]]
            replicated = [REPLICATE] * mesh.ndim
            self._layouts[known] = (
                self._apply(rule, mesh, site, shape, key) if rule else Layout(shape, mesh, replicated)
            )
        return self._layouts[known]

    def _apply(self, rule: Rule, mesh: Mesh, site: Site, shape: tuple[int, ...], key: str) -> Layout:
        written = read_spec(rule.placements or "")
        if not written.describes_a_tensor:
            layout = Layout(shape, mesh, self._fitted(rule, site[1:], shape, key))
            return interpret_strided(layout) if written.is_ambiguous else layout
        try:
            return without_dtype(Layout(shape, mesh, rule.placements or ""))
        except InputError as error:
            raise InputError(f"tensor {quoted(key)}: {error}") from None

    def _fitted(self, rule: Rule, cuts: Sequence[Cut], shape: tuple[int, ...], key: str) -> str:
        """The rule's placements, less those of mesh dims that the part lacks and of dims that the tensor lacks."""
        listed = list(zip(*read_placements(rule.placements or "")))
        if rule.view is None:
            free = [dim for dim, cut in enumerate(cuts) if cut is None]
            spanned = [dim for dim, cut in enumerate(cuts) if not isinstance(cut, int)]
            dims = {len(dims): dims for dims in (free, spanned, list(range(len(cuts))))}.get(len(listed))
            if dims is None:
                raise InputError(
                    f"rule {quoted(rule.text)} has {counted(len(listed), 'placement')}, but {quoted(key)} spans "
                    f"{counted(len(spanned), 'dim')} of mesh {self.mesh}. Give one for each of those, or for each "
                    f"of the mesh's, or put the tensor on a part of the mesh, like '{key}=@{self.mesh.dim_name(0)}=0'."
                )
            by_dim = dict(zip(dims, listed))
            listed = [by_dim.get(dim, (REPLICATE, None)) for dim in spanned]
        kept = [
            (REPLICATE, None) if _lacks_dim(placement, len(shape)) else (placement, turn) for placement, turn in listed
        ]
        splits = [
            (placement.dim % len(shape), turn) if isinstance(placement, AnyShard) else (0, None)
            for placement, turn in kept
        ]
        turns = tuple(
            None if turn is None else sum(dim == other and its is not None and its < turn for other, its in splits)
            for dim, turn in splits
        )
        return format_placements([placement for placement, _ in kept], turns) or "R"

    def check_patterns_match(self, keys: Iterable[str]) -> None:
        """Refuse a pattern that decides no key, since a typo or a wrong order would silently give other placements.

        Warn of one that is doubtful. If `keys` maps to things with a `.shape`, that includes a dim that none has.
        """
        listed = keys if isinstance(keys, Mapping) else dict.fromkeys(keys)
        if not listed or self._checked.issuperset(self.texts):
            return
        matches = self.match(listed)
        for at, rule in enumerate(self._rules):
            if rule.text in self._checked:
                continue
            matched, others = matches.split_by_rule(at)
            if rule.glob and not matched:
                rule.glob.refuse_if_unmatched(listed)
                raise InputError(
                    f"pattern {quoted(rule.glob.text)} never applies: earlier patterns match all its keys, and the "
                    "first match wins. Put it before them."
                )
            if rule.glob:
                rule.glob.warn_of_doubts(matched, listed)
            self._warn_of_short_range(rule, others)
            _warn_of_missing_dims(rule, map(listed.get, matched))
            _check_pasted_dtype(rule, matched, listed)

    def _warn_of_short_range(self, rule: Rule, keys: Collection[str]) -> None:
        """A layer that a dealt range just misses would land wherever the other keys do."""
        dealt = {dim for dim, cut in rule.cuts.items() if cut == EACH}
        missed = set(rule.glob.just_outside(keys)) if rule.glob and dealt else set()
        for other in self._rules:
            if missed and other.glob and dealt & other.cuts.keys():
                missed -= set(other.glob.select(missed))
        if missed:
            warn(f"rule {quoted(rule.text)} just misses {quoted(min(missed))}. Widen its range, or add a rule for it.")

    def as_checked(self) -> "PlacementRules":
        """These rules, taken as checked: for a selection of their keys, of which a pattern may match none."""
        checked = copy.copy(self)
        checked._checked = frozenset(self.texts)
        return checked

    def overridden_by(self, rules: Sequence[str]) -> "PlacementRules":
        """These rules, after others that may hide them."""
        combined = PlacementRules(self.mesh, [*rules, *self.texts])
        combined._checked = frozenset(self.texts) - frozenset(rules)
        return combined

    def __repr__(self) -> str:
        return f"PlacementRules({self.mesh!r}, {self.texts!r})"


def _lacks_dim(placement: object, ndim: int) -> bool:
    return isinstance(placement, AnyShard) and not -ndim <= placement.dim < ndim


def _check_pasted_dtype(rule: Rule, keys: Iterable[str], tensors: Mapping[str, Any]) -> None:
    pasted = read_spec(rule.placements or "").dtype
    for key in keys if pasted is not None else ():
        if (dtype := as_dtype(getattr(tensors[key], "dtype", pasted))) != pasted:
            raise InputError(
                f"tensor {quoted(key)} is {dtype}, but the pasted spec says {pasted}. Give only the spec's placements."
            )


def _warn_of_missing_dims(rule: Rule, tensors: Iterable[Any]) -> None:
    missing, most = list(read_spec(rule.placements).placements if rule.placements else ()), 0
    for tensor in tensors:
        most = max(most, len(getattr(tensor, "shape", ())))
        missing = [placement for placement in missing if _lacks_dim(placement, most)]
        if not missing:
            return
    if most:
        warn(
            f"rule {quoted(rule.text)} has {missing[0]}, but its tensors have {counted(most, 'dim')} at most, "
            "so they are replicated there. Dims count from 0."
        )
