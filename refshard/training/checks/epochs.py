"""Whether an epoch has each sample once, and in a new order. What one rank's sampler does is taken as meant."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array
from refshard.text import counted, format_ranks
from refshard.training.comparison import Caution, TrainingFinding
from refshard.training.records.reader import Record
from refshard.training.records.split import EPOCHS, Epoch

CHANCE, _UNLIKELY = 1e-6, 1e-3
"""How rarely independent draws may pass for repeats: in a finding, and in a warning."""
_FEWEST_SHUFFLED = 10
_ONE_SHUFFLE = "Shuffle with one seed on all ranks and give each its share, as DistributedSampler does."
Batches = Sequence[Sequence[Hashable]]
"""The samples of each batch."""


class RankEpoch(NamedTuple):
    """One rank's part of an epoch."""

    rank: int
    epoch: Epoch
    indices: Array

    @property
    def dataset(self) -> Hashable:
        """What tells its dataset apart. An index means the same on two ranks only if their datasets are the same."""
        return self.epoch.fingerprint or self.rank

    @property
    def key(self) -> Hashable:
        return (self.dataset, self.indices.tobytes()) if self.indices.size else self.epoch.rows or self.rank


def epochs_of(record: Record) -> dict[int, list[list[RankEpoch]]]:
    """For each dataset, its epochs in order, each with the streams of the ranks that have it."""
    found: dict[int, dict[int, list[RankEpoch]]] = defaultdict(lambda: defaultdict(list))
    for rank, entries in enumerate(record.channel(EPOCHS, Epoch)):
        numbers: dict[int, int] = defaultdict(int)
        for epoch in entries:
            indices = record.load(rank, epoch.indices).reshape(-1) if epoch.indices else np.zeros(0, np.int64)
            found[epoch.dataset][numbers[epoch.dataset]].append(RankEpoch(rank, epoch, indices))
            numbers[epoch.dataset] += 1
    return {dataset: list(epochs.values()) for dataset, epochs in found.items()}


def distinct(streams: Sequence[RankEpoch]) -> list[RankEpoch]:
    """One stream of each set of equal ones. Ranks with equal streams share the samples, or slice each batch."""
    return list({stream.key: stream for stream in reversed(streams)}.values())[::-1]


def count_samples(streams: Sequence[RankEpoch]) -> tuple[int, int]:
    """How many indices are handed out, and how many different samples they stand for."""
    by_dataset: dict[Hashable, list[Array]] = defaultdict(list)
    for stream in distinct(streams):
        by_dataset[stream.dataset].append(stream.indices)
    joined = [np.concatenate(indices) for indices in by_dataset.values()]
    return sum(map(len, joined)), sum(len(np.unique(indices)) for indices in joined)


def takes_each_once(reference: Sequence[RankEpoch]) -> bool:
    """Whether the reference's epoch has each sample once: not so with replacement, weights or a subset."""
    (handed, different), epoch = count_samples(reference), reference[0].epoch
    left = max(len(reference) * epoch.batch_size * epoch.batches_per_step, epoch.length // 10)
    return handed > 0 and handed - different < len(distinct(reference)) and epoch.length - different <= left


def repeated(streams: Sequence[RankEpoch], reference: Sequence[RankEpoch]) -> TrainingFinding | None:
    """A finding if the epoch repeats samples. Padding may fill the last step, once every sample has had its turn."""
    streams, (handed, different) = distinct(streams), count_samples(streams)
    last_step = sum(stream.epoch.batch_size * stream.epoch.batches_per_step for stream in streams)
    wanted, again = count_samples(reference)[1], handed - different
    if again < len(streams) or (different >= wanted and again < last_step):
        return None
    why = (
        f"They take {handed:,} samples in it, of which {different:,} differ. The reference takes {wanted:,}, once each."
    )
    return _repeats([stream.rank for stream in streams], streams[0].epoch.step, f"{why}\n{_ONE_SHUFFLE}")


def dropped(streams: Sequence[RankEpoch], reference: Sequence[RankEpoch]) -> TrainingFinding | None:
    """A finding if the epoch lacks samples. `drop_last` may leave out under a step's worth for each bucket."""
    streams, whole = distinct(streams), reference[0].epoch
    epochs = [stream.epoch for stream in streams]
    if whole.indices:
        seen, wanted = count_samples(streams)[1], count_samples(reference)[1]
        allowed = sum(epoch.batch_size * epoch.batches_per_step + max(0, whole.length - wanted) for epoch in epochs)
    else:
        seen, wanted = sum(len(epoch.rows) * epoch.batch_size for epoch in epochs), whole.length
        allowed = sum(epoch.batch_size * epoch.batches_per_step * max(1, epoch.workers) for epoch in epochs)
    if wanted - seen < allowed:
        return None
    ranks, most = tuple(stream.rank for stream in streams), "" if whole.indices else "at least "
    headline = f"an epoch on {format_ranks(ranks)} leaves out {most}{counted(wanted - seen, 'sample')} of {wanted:,}"
    why = (
        "That is more than drop_last explains, and the reference has them.\nIs the data shared out twice, or over more "
        "ranks than are data-parallel?"
    )
    return TrainingFinding("samples", None, epochs[0].step, ranks, headline, "dropped-samples", why)


def repeated_rows(streams: Sequence[RankEpoch]) -> TrainingFinding | None:
    """A finding if the ranks or workers of an `IterableDataset` give the same samples."""
    streams = distinct(streams)
    step, sources = streams[0].epoch.step, list[Batches]()
    for stream in streams:
        workers = max(1, stream.epoch.workers)
        own = [stream.epoch.rows[worker::workers] for worker in range(workers)]
        rounds = [batches for batches in zip(*own) if all(batches)]
        if workers > 1 and len(set(rounds)) > 1 and all(len(set(batches)) == 1 for batches in rounds):
            why = (
                f"Each of its loader's {workers} workers gives the same batches.\nShare the IterableDataset out over "
                "them, with torch.utils.data.get_worker_info()."
            )
            return _repeats([stream.rank], step, why)
        sources += own
    if not (count := count_crossings(sources)):
        return None
    why = (
        f"{counted(count, 'sample')} came from one rank or worker and then from another, before any had repeated one "
        "of its own.\nShare the IterableDataset out over both ranks and workers, before any shuffle of their own."
    )
    return _repeats([stream.rank for stream in streams], step, why)


def repeated_inputs(sources: dict[int, Batches]) -> TrainingFinding | Caution | None:
    """Repeats in a script with no loader, from each rank's samples. A small epoch gives only a warning."""
    if not (count := count_crossings(list(sources.values()), _UNLIKELY)):
        return None
    why = f"{counted(count, 'sample')} went to one rank and then to another, before any had repeated one of its own."
    if not count_crossings(list(sources.values())):
        return Caution("repeated-samples", f"{why} {_ONE_SHUFFLE}")
    return _repeats(list(sources), 1, f"{why}\n{_ONE_SHUFFLE}")


def count_crossings(sources: Sequence[Batches], chance: float = CHANCE) -> int:
    """Samples that come again from another source while new ones still come. 0 if chance could explain them.

    Duplicate rows and draws with replacement come again from the same source too, once in as many times as there are.
    """
    owned: list[set[Hashable]] = [set() for _ in sources]
    seen: set[Hashable] = set()
    crossings = certain = 0
    for batches in zip(*sources):
        if any(len(set(batch) - own) < len(batch) for batch, own in zip(batches, owned)):
            break
        crossings += sum(len(seen.intersection(batch)) for batch in batches)
        if not all(map(seen.issuperset, batches)):
            certain = crossings
        for batch, own in zip(batches, owned):
            own.update(batch)
            seen.update(batch)
    return certain if certain and certain * math.log1p(-1 / len(sources)) < math.log(chance) else 0


def _repeats(ranks: Sequence[int], step: int, why: str) -> TrainingFinding:
    headline = f"an epoch on {format_ranks(ranks)} repeats samples"
    return TrainingFinding("samples", None, step, tuple(ranks), headline, "repeated-samples", why)


def same_order(epochs: Sequence[Sequence[RankEpoch]]) -> Iterator[Caution]:
    orders = {tuple(stream.indices.tobytes() for stream in streams) for streams in epochs}
    is_shuffled = all(stream.epoch.is_shuffled for stream in epochs[0])
    if len(epochs) > 1 and len(orders) == 1 and is_shuffled and count_samples(epochs[0])[1] >= _FEWEST_SHUFFLED:
        message = (
            f"The loader is shuffled, yet its first {len(epochs)} epochs have the same order. Call the sampler's "
            "set_epoch before each, or give each its own seed."
        )
        yield Caution("same-order", message)
