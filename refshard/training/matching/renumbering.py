"""Layers or experts that each rank numbers from 0 and draws for itself, so that no value places them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from refshard.training.matching.held import Held
from refshard.training.matching.wholes import Whole

_LAST_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])(?!.*\.\d+(\.|$))")
_FIRST_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def renumber(
    helds: Sequence[Held], wholes: Sequence[Whole], found: Collection[Whole], named: Callable[[Held], Whole | None]
) -> dict[Held, Whole]:
    """Where the reference has numbers that no rank has, ranks with different tensors are taken to follow each other.

    `found` has the whole tensors that values have placed.
    """
    claimed = {named(held) for held in helds} | set(found)
    homes: dict[Held, Whole] = {}
    for number in (_LAST_NUMBER, _FIRST_NUMBER):
        lists: dict[str, tuple[list[Whole], list[Held]]] = defaultdict(lambda: ([], []))
        for whole in wholes:
            lists[number.sub("#", whole.first.name, count=1)][0].append(whole)
        for held in helds:
            if held not in homes and not held.declared.layer_name:
                lists[number.sub("#", held.name, count=1)][1].append(held)
        for theirs, ours in lists.values():
            if ours and not claimed.issuperset(theirs) and not any(whole in found for whole in theirs):
                homes |= _in_order(ours, theirs)
    return homes


def _in_order(helds: list[Held], wholes: list[Whole]) -> dict[Held, Whole]:
    by_ranks: dict[tuple[int, ...], list[Held]] = defaultdict(list)
    for held in helds:
        by_ranks[held.ranks].append(held)
    stages: dict[object, list[list[Held]]] = defaultdict(list)
    for _, own in sorted(by_ranks.items()):
        stages[tuple((held.digest, held.gradient_digest) for held in own)].append(own)
    lengths = [len(replicas[0]) for replicas in stages.values()]
    if sum(lengths) != len(wholes):
        return {}
    homes: dict[Held, Whole] = {}
    done = 0
    for replicas, length in zip(stages.values(), lengths):
        homes |= {held: whole for own in replicas for held, whole in zip(own, wholes[done:])}
        done += length
    return homes if all(held.shape == whole.shape for held, whole in homes.items()) else {}
