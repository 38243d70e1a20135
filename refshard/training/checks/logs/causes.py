"""Why the ranks show another number than the reference. Each cause is tested on the values that left tensors."""

from collections.abc import Iterator, Sequence
from enum import Enum

from refshard.training.checks.logs.sources import NumberSource, Tally, pooled

_FAIR_CHANCE = 0.25


class Cause(Enum):
    """In the order in which they are preferred."""

    MEAN = "It is rank {rank}'s own, and the mean over the ranks would be right."
    WEIGHTED = "It is rank {rank}'s own, and the mean over all ranks' samples or tokens would be right."
    SUM = "It is rank {rank}'s own, and the sum over the ranks would be right."
    UNEQUAL = "It is a mean of the ranks' means, which are over unequal counts. Reduce the sums and the counts."
    LARGE = "It is {factor} times too large, as when the ranks' values are summed and not averaged."
    SMALL = "It is {factor} times too small, as when one rank's sum stands for all, or a mean is divided again."
    OWN = "It is rank {rank}'s own, and the other ranks have other values."
    UNKNOWN = "The cause is unknown. Check that it is reduced over the ranks."


def is_fair(source: NumberSource) -> bool:
    return source.chance < _FAIR_CHANCE


def is_one_of_several(source: NumberSource) -> bool:
    """Whether it is one rank's value, where the ranks have different ones."""
    return source.is_own and len(_distinct(source.by_rank)) > 1


def _distinct(by_rank: Sequence[Tally]) -> list[Tally]:
    """Ranks that share their samples, as under tensor parallelism, count once."""
    return list({tuple(read.value for read in tally.reads): tally for tally in by_rank}.values())


def repairs(source: NumberSource) -> Iterator[tuple[Cause, float]]:
    """For each way to reduce the values over the ranks, its cause and the number that would then be shown."""
    own, by_rank = source.own, source.by_rank
    whole = pooled(by_rank)
    averaged = [sum(means) / len(means) for means in zip(*(tally.means for tally in by_rank))]
    weighted = [*zip(range(3), whole.means), (0, whole.means[1]), (0, _weighted_by_batch(by_rank))]
    ratios: list[tuple[Cause, float, float]] = []
    if is_one_of_several(source):
        distinct = pooled(_distinct(by_rank))
        ratios += [(Cause.MEAN, right, had) for right, had in zip(averaged, own.means)]
        ratios += [(Cause.WEIGHTED, right, own.means[kind]) for kind, right in weighted]
        ratios += [(Cause.SUM, tally.total, own.total) for tally in (whole, distinct)]
        ratios += [(Cause.SUM, tally.weighted, own.weighted) for tally in (whole, distinct)]
    elif source.is_own and float(own.total).is_integer():
        ratios.append((Cause.SUM, whole.total, own.total))  # The ranks' own counts are often equal.
    elif not source.is_own:
        ratios += [(Cause.UNEQUAL, right, averaged[kind]) for kind, right in weighted]
    return ((cause, source.value * right / had) for cause, right, had in ratios if had)


def _weighted_by_batch(by_rank: Sequence[Tally]) -> float:
    """The mean over batches, once the ranks' have been joined one by one."""
    longest = max(len(tally.reads) for tally in by_rank)
    joined = (Tally([read for tally in by_rank for read in tally.reads[at : at + 1]]) for at in range(longest))
    return sum(tally.means[1] for tally in joined) / longest
