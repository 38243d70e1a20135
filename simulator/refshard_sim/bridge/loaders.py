"""Torch's private parts that following a `DataLoader` needs, and the count of a rank's collectives."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch.distributed as dist
from torch.utils.data import DataLoader, dataloader

from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.private import private

_FOLLOWER = "_refshard_follower"


class Follower(Protocol):
    """What is told of one pass over a loader."""

    def note_indices(self, indices: Any) -> None:
        """Note one index, or a batch of them. Workers are given theirs some batches ahead."""

    def note_batch(self, batch: Any) -> None: ...

    def note_end(self) -> None: ...


class _Tapped:
    """A sampler's iterator, which can be read ahead."""

    def __init__(self, indices: Iterator[Any], follower: Follower) -> None:
        # A chain stays exhausted, where some samplers start over.
        self._indices: Iterator[Any] = itertools.chain(indices)
        self._follower = follower

    def __iter__(self) -> "_Tapped":
        return self

    def __next__(self) -> Any:
        indices = next(self._indices)
        self._follower.note_indices(indices)
        return indices

    def ahead(self) -> Iterator[Any]:
        self._indices, ahead = itertools.tee(self._indices)
        return ahead


def follow_loaders(begin: Callable[[DataLoader[Any], Callable[[], Iterator[Any]]], Follower | None]) -> None:
    """`begin(loader, ahead)` is called for each pass. `ahead()` gives the indices that are yet to be handed out."""

    def start(original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, loader, *args, **kwargs)
        follower = vars(iterator)[_FOLLOWER] = begin(loader, lambda: tapped.ahead())
        # A subclass may save the state of its sampler's iterator, and so must keep its own.
        if follower and type(iterator).__module__ == dataloader.__name__:
            iterator._sampler_iter = tapped = _Tapped(iterator._sampler_iter, follower)

    def fetch(original: Callable[..., Any], iterator: Any) -> Any:
        follower = vars(iterator).get(_FOLLOWER)
        try:
            batch = original(iterator)
        except StopIteration:
            if follower:
                follower.note_end()
            raise
        if follower:
            follower.note_batch(batch)
        return batch

    intercept(dataloader._BaseDataLoaderIter, "__init__", start)
    intercept(dataloader._BaseDataLoaderIter, "_reset", start)
    intercept(dataloader._BaseDataLoaderIter, "__next__", fetch)


def count_collectives() -> int | None:
    """How many collectives this rank has issued, over all its groups. None if a backend keeps no count."""
    groups = private("distributed_c10d:_world").pg_group_ranks if dist.is_initialized() else ()
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (RuntimeError, AttributeError):
        return None
