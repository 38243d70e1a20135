"""The channels that say how a rank came by its samples."""

from dataclasses import dataclass

from refshard.training.records.schema import Stored

EPOCHS, TRAFFIC = "epochs", "traffic"


@dataclass(frozen=True)
class Epoch:
    """One pass over a `DataLoader` whose batches were trained on."""

    dataset: int
    """Datasets are numbered in the order in which they were first trained on. A `Subset` counts as its parent."""
    step: int
    """The first step that trained on it."""
    batch_size: int
    batches_per_step: int
    workers: int
    is_whole: bool
    """Whether `indices` or `rows` go to its end."""
    indices: Stored | None = None
    """What its sampler hands out, beyond the last step too."""
    rows: tuple[tuple[int, ...], ...] = ()
    """If it has no indices: a hash of each sample of each batch that was fetched."""
    length: int = 0
    """The length of the loader's dataset. For an `IterableDataset`, as many items as one rank was seen to have."""
    fingerprint: str = ""
    """Equal for datasets that give the same samples from the same seed. Empty if that is not known."""
    is_shuffled: bool = False
    awaits_set_epoch: bool = False
    """Whether it is a `DistributedSampler`'s, whose `set_epoch` had not been called."""


@dataclass(frozen=True)
class CollectivesSeen:
    """Whether the rank took part in any collective between its first two updates."""

    has_communicated: bool
