"""Pairing the candidate's tensors with the reference's: by values first, then by names, then by shapes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from refshard.dtypes import as_dtype
from refshard.numerics.noise import working
from refshard.text import format_ranks, format_shape
from refshard.training.groups import partitions
from refshard.training.matching.held import Held, alike, held_tensors, names_in_use
from refshard.training.matching.hints import Hints, pattern_for
from refshard.training.matching.locating import locate
from refshard.training.matching.names import ModuleNames
from refshard.training.matching.placing import place_by_shape
from refshard.training.matching.renumbering import renumber
from refshard.training.matching.wholes import Basis, Part, Parts, Whole, whole_tensors
from refshard.training.records.reader import Record
from refshard.training.regions import Region

_MOST_SEARCHED = 2**30
_FEW_TENSORS = 64
_TRIES = 8
"""The budget for searching under other names: this many tries for each tensor of either run."""


@dataclass(frozen=True)
class Matching:
    """Every tensor of the reference, with the candidate's parts of it."""

    reference: Record
    candidate: Record
    wholes: tuple[Whole, ...]
    modules: ModuleNames
    unplaced: Mapping[Held, str]
    """The candidate's tensors that have no place, and why."""
    names: frozenset[str]
    """The names of the tensors that were matched, or tried."""

    def is_outgrown_by(self, reference: Record) -> bool:
        """Whether a longer run of the reference has tensors in use that the run which was matched had not."""
        known = {name for header in self.reference.headers for name in header.tensors}
        return not names_in_use(reference) <= known & self.names


def match(reference: Record, candidate: Record, hints: Hints) -> Matching:
    return _Matcher(reference, candidate, hints).run()


class _Matcher:
    def __init__(self, reference: Record, candidate: Record, hints: Hints) -> None:
        self.reference, self.candidate, self.hints = reference, candidate, hints
        self.names = names_in_use(reference, candidate)
        self.helds = held_tensors(candidate, self.names)
        self.wholes = whole_tensors(held_tensors(reference, self.names), self.helds, hints, partitions(reference))
        hints.require_matches([*(held.name for held in self.helds), *(whole.name for whole in self.wholes)])
        self.modules = ModuleNames()
        self.homes: dict[Held, Whole] = {}
        self.unplaced: dict[Held, str] = {}
        self._positions = {whole: at for at, whole in enumerate(self.wholes)}
        self._by_name: dict[str, list[Whole]] = defaultdict(list)
        self._by_values: dict[object, list[Whole]] = defaultdict(list)
        self._by_pattern: dict[str, list[Whole]] = defaultdict(list)
        for whole in self.wholes:
            for name in dict.fromkeys((whole.first.whole_name, *whole.first.names[1:])):
                self._by_name[name].append(whole)
            self._by_values[whole.shape, whole.first.digest].append(whole)
            self._by_pattern[pattern_for(whole.first.name)].append(whole)
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for name in self._by_name:
            for ending in _endings(name):
                self._by_ending[ending].append(name)
        self._renumbered: set[Whole] = set()
        """Tensors placed only by the order of the ranks, with no help from values or names."""
        self._last_found: dict[object, int] = {}
        self._searched = 0
        self._tries_left = _TRIES * (len(self.wholes) + len(self.helds) + _FEW_TENSORS)

    def run(self) -> Matching:
        found = self._match_by_value()
        left = [held for held in self.helds if held not in self.homes]
        # A constant goes with the rest of its layer or its expert, in whatever order the ranks have those.
        left = [h for h in left if h.constant is None or not self.modules.is_in_known_member(h.ranks[0], h.name)]
        self._pair(self._renumber(left, found))
        self._match_by_name()
        self._match_the_rest()
        pending: dict[Whole, list[Held]] = defaultdict(list)
        placed = {part.held for parts in found.values() for part in parts}
        for held, whole in self.homes.items():
            if held not in placed:
                pending[whole].append(held)
        in_order = {whole: found.get(whole, Parts()) for whole in self.wholes}
        parts = place_by_shape(pending, in_order, self.hints, partitions(self.candidate), self._renumbered)
        placed = {part.held for own in parts.values() for part in own}
        for held, whole in self.homes.items():
            if held not in placed:
                self.unplaced[held] = (
                    f"it is {format_shape(whole.shape)} in the reference and {format_shape(held.shape)} on "
                    f"{format_ranks(held.ranks)}, and neither values nor shapes say which part that is"
                )
        parts = self._without_namesakes({whole: _in_use(own, whole.shape) for whole, own in parts.items()})
        wholes = tuple(replace(whole, candidate=own) for whole, own in parts.items())
        return Matching(self.reference, self.candidate, wholes, self.modules, self.unplaced, self.names)

    def _renumber(self, helds: Sequence[Held], found: Collection[Whole]) -> dict[Held, Whole]:
        homes = renumber([held for held in helds if not self._is_renamed(held)], self.wholes, found, self._named)
        self._renumbered.update(homes.values())
        return homes

    def _is_renamed(self, held: Held) -> bool:
        return self.hints.renamed(held.name, held.ranks[0]) is not None

    def _without_namesakes(self, parts: dict[Whole, Parts]) -> dict[Whole, Parts]:
        """Unplace unequal tensors of one name that may be different layers or experts, and not replicas that differ.

        They may be if the reference has others like them that no rank was found to have, or if the model grows with the
        ranks, as a router does where each rank has one expert.
        """
        vacant = {whole.shape for whole, own in parts.items() if not own and whole.first.is_parameter_in_use}
        is_larger = any(
            math.prod(held.shape) >= 2 * math.prod(whole.shape) > 0 and held.is_parameter_in_use
            for held, whole in self.homes.items()
        )
        kept = {}
        for whole, own in parts.items():
            is_unequal = len({(part.region.key, part.held.digest) for part in own}) > len({p.region.key for p in own})
            is_doubtful = whole.kind == "parameter" and is_unequal and (is_larger or whole.shape in vacant)
            kept[whole] = Parts() if is_doubtful else own
            for part in own if is_doubtful else ():
                self.unplaced[part.held] = "ranks have different tensors of this name, and nothing says which is which"
        return kept

    def _pair(self, homes: dict[Held, Whole]) -> None:
        self.homes |= homes
        for held, whole in homes.items():
            name = held.name if held.name in whole.first.names else whole.first.name
            for rank in () if held.declared.share and held.declared.share.is_tied else held.ranks:
                self.modules.learn(rank, held.name, name)

    def _named(self, held: Held, name: str | None = None) -> Whole | None:
        """The whole tensor of the same name. If the reference has one on each rank, it is that of this rank."""
        hinted = self.hints.renamed(held.name, held.ranks[0])
        names = [hinted] if hinted else [name] if name else [held.whole_name, *held.names[1:]]
        found = [whole for name in names for whole in self._by_name.get(name, ())]
        if not found and not hinted:
            shorter = [ending for ending in _endings(names[0]) if ending in self._by_name]
            ends = [*self._by_ending.get(names[0], [])[:2], *shorter]
            found = self._by_name[ends[0]] if len(ends) == 1 else []
        found = [whole for whole in found if whole.kind == held.declared.kind]
        return max(found, key=lambda whole: held.ranks[0] in whole.ranks, default=None)

    def _match_by_value(self) -> dict[Whole, Parts]:
        telling = [held for held in self.helds if held.constant is None and not self.hints.for_tensor(held.name)]
        telling = [held for held in telling if not (held.is_fused and self._is_declared(held))]
        found: dict[Held, tuple[Whole, Region]] = {}
        cache: dict[object, tuple[Whole, Region] | None] = {}
        for held in telling:
            key = held.shape, held.digest, self._named(held)
            if key not in cache:
                cache[key] = self._search(held)
            if place := cache[key]:
                found[held] = place
        # Ranks that draw from one seed repeat parts of the reference's stream by chance. Such matches leave gaps.
        is_one_start = all(held in found and found[held][0] is self._named(held) for held in telling)
        is_one_start &= len({whole for whole, _ in found.values()}) > 1
        while True:
            parts: dict[Whole, list[Part]] = defaultdict(list)
            for held, (whole, region) in found.items():
                parts[whole].append(Part(held, region, Basis.VALUES))
            complete = {whole for whole, own in parts.items() if is_one_start or Parts(own).cover(whole.shape)}
            kept = {
                held: (whole, region)
                for held, (whole, region) in found.items()
                if whole in complete and (self._named(held) or whole) in complete
            }
            if len(kept) == len(found):
                break
            found = kept
        repeats = self._repeated_draws({held: whole for held, (whole, _) in found.items()})
        self._pair({held: whole for held, (whole, _) in found.items()} | repeats)
        kept_parts = {whole: Parts(part for part in own if part.held not in repeats) for whole, own in parts.items()}
        return {whole: own for whole, own in kept_parts.items() if own}

    def _is_declared(self, held: Held) -> bool:
        """Whether its framework gives it a name and a whole shape that the reference has."""
        region = held.declared_region
        return bool(region and any(whole.shape == region.shape for whole in self._by_name.get(held.whole_name, ())))

    def _repeated_draws(self, found: dict[Held, Whole]) -> dict[Held, Whole]:
        """The true places of layers that only look like replicas of the first ones, as all stages draw from one seed.

        The sign of that is that the reference's later layers are on no rank, and no rank has made their draws.
        """
        claimed = {*found.values(), *map(self._named, self.helds)}
        made = {draw.values for part in self.candidate.start for draw in part.unused_draws}
        patterns = set()
        for whole in (whole for whole in self.wholes if whole not in claimed):
            origin = self.reference.start[whole.first.ranks[0]].origins.get(whole.first.name)
            if origin and origin.draws and made.isdisjoint(draw.values for draw in origin.draws):
                patterns.add(pattern_for(whole.first.name))
        helds = [held for held in self.helds if pattern_for(held.name) in patterns] if patterns else []
        homes = self._renumber(helds, ()) if helds else {}
        return {held: whole for held, whole in homes.items() if found.get(held) is not whole}

    def _search(self, held: Held) -> tuple[Whole, Region] | None:
        values = held.start()
        for whole in self._likely_wholes(held):
            if (whole.shape, whole.first.digest) == (held.shape, held.digest) and len(whole.reference) == 1:
                return whole, Region.everything(whole.shape)
            dtype = min(map(as_dtype, (held.stored.dtype, whole.first.stored.dtype)), key=lambda kind: kind.itemsize)
            part, within = (working(array.astype(dtype, copy=False)) for array in (values, whole.start()))
            if region := locate(part, within):
                return whole, region
        return None

    def _likely_wholes(self, held: Held) -> Iterator[Whole]:
        """Where to look for a tensor, likeliest first.

        The search is bounded, as it fails for any shard drawn on a rank.
        """
        named = self._named(held)
        yield from [named] if named else ()
        if self._is_renamed(held) or self._is_declared(held):
            return
        is_spare = held.declared.is_spare
        twins = (whole for whole in self._by_values.get((held.shape, held.digest), ()) if whole is not named)
        # A moving average starts as a copy of the model, and is no replica of it.
        yield from sorted(
            (whole for whole in itertools.islice(twins, _TRIES) if whole.kind == held.declared.kind),
            key=lambda whole: whole.first.declared.is_spare != is_spare,
        )
        pattern = pattern_for(held.name)
        same_role = self._by_pattern.get(pattern, [])
        for group, wholes in [(pattern, same_role), *([] if named else [("", self.wholes)])]:
            # A stage's next layer is most likely the one after its last.
            first = self._last_found.get((group, held.ranks), 0)
            for at in itertools.chain(range(first, len(wholes)), range(first)):
                if self._tries_left <= 0 or self._searched >= _MOST_SEARCHED:
                    return
                self._tries_left -= 1
                if wholes[at] is not named and _may_hold(wholes[at], held):
                    self._searched += math.prod(wholes[at].shape)
                    self._last_found[group, held.ranks] = at
                    yield wholes[at]

    def _match_by_name(self) -> None:
        previous: dict[int, Whole] = {}
        for held in self.helds:
            rank = held.ranks[0]
            if held not in self.homes:
                name = held.declared.layer_name or self.modules.translate(rank, held.name)
                is_unnumbered = name is None and not self._is_renamed(held)
                whole = self._by_order(held, previous.get(rank)) if is_unnumbered else self._named(held, name)
                if whole and is_unnumbered and held.constant is None:
                    self._renumbered.add(whole)
                if whole := whole or self._named(held):
                    self._pair({held: whole})
            if held in self.homes:
                previous[rank] = self.homes[held]

    def _match_the_rest(self) -> None:
        """Place each tied copy with its twin.

        Then pair what is left in order, if the shapes are the same in both runs.
        """
        for same in alike(held for held in self.helds if held.constant is None):
            if twin := next((other for other in same if other in self.homes), None):
                self.homes |= {held: self.homes[twin] for held in same if held not in self.homes}
        left: dict[tuple[int, ...], list[Held]] = defaultdict(list)
        for held in (held for held in self.helds if held not in self.homes):
            left[held.ranks].append(held)
        claimed = set(self.homes.values())
        free = [whole for whole in self.wholes if whole not in claimed]
        for helds in left.values():
            if [(held.shape, held.constant) for held in helds] == [
                (whole.shape, whole.first.constant) for whole in free
            ]:
                self._pair(dict(zip(helds, free)))
            for held in (held for held in helds if held not in self.homes):
                self.unplaced[held] = f"{format_ranks(held.ranks)} has it, and the reference has nothing like it"

    def _by_order(self, held: Held, previous: Whole | None) -> Whole | None:
        """Place a constant of a renumbered list at the nearest like it after the rank's last tensor, or before its
        next.
        """
        if previous is not None:
            positions = range(self._positions[previous] + 1, len(self.wholes))
        else:
            homes = (self.homes[other] for other in self.helds if other.ranks == held.ranks and other in self.homes)
            following = next(homes, None)
            positions = range(self._positions[following] - 1 if following else -1, -1, -1)
        nearby = (self.wholes[at] for at in positions)
        leaf = held.name.rpartition(".")[2]
        alike_ones = (whole for whole in nearby if whole.first.name.rpartition(".")[2] == leaf)
        return next((whole for whole in alike_ones if whole.first.constant == held.constant), None)


def _endings(name: str) -> list[str]:
    """`b.c` and `c`, for `a.b.c`."""
    words = name.split(".")
    return [".".join(words[at:]) for at in range(1, len(words))]


def _may_hold(whole: Whole, held: Held) -> bool:
    is_larger = whole.shape != held.shape and all(map(int.__le__, held.shape, whole.shape))
    is_alike = whole.kind == held.declared.kind and len(whole.shape) == len(held.shape)
    return is_larger and is_alike and whole.first.constant is None


def _in_use(parts: Parts, shape: Sequence[int]) -> Parts:
    """The parts, without copies that their ranks never use, such as a moving average that only rank 0 keeps up."""
    if (busy := Parts(part for part in parts if not part.held.is_idle)).cover(shape):
        return busy
    kept_up = Parts(part for part in parts if 0 in part.held.ranks or not part.held.is_untouched)
    is_changed = not all(part.held.is_untouched for part in kept_up)
    return kept_up if is_changed and kept_up.cover(shape) else parts
