"""Recording the data that a rank sees, and replacing it with the data of the run that it follows."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from refshard.dtypes import Array
from refshard.training.feeding import Fed, Feed, FeedPoint, target_key
from refshard.training.records.schema import Batch, ModuleCall, RecordedStep, Stored
from refshard_sim.bridge.patching import intercept
from refshard_sim.capture.training.modules import wrapped_by
from refshard_sim.capture.training.nests import tensors_in, with_tensors
from refshard_sim.capture.training.randomness import generators_kept
from refshard_sim.capture.training.samples import contents_of

LOSSES = (
    "cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "kl_div",
)  # fmt: skip
"""The functions of `torch.nn.functional` whose second argument, `target`, is data."""
Store = Callable[[torch.Tensor], Stored | None]


class DataRecorder:
    """Records batches, arguments and targets. Each method returns what the script is to go on with."""

    def __init__(self, feed: Feed | None) -> None:
        self._loader_feed = feed if feed and feed.source is not FeedPoint.ARGUMENTS else None
        self._argument_feed = feed if feed and feed.source is FeedPoint.ARGUMENTS else None
        self._datasets: list[object] = []
        self._measured: list[object] = []
        self._counts: Counter[object] = Counter()
        self._fed: dict[str, Array] = {}
        self.fetches = 0
        self.epoch_ends: list[list[int]] = []
        self.loader_lengths: list[int] = []
        self._collators: dict[int, Callable[[Any], Any]] = {}
        if self._loader_feed and self._loader_feed.is_collated:
            intercept(DataLoader, "__iter__", self._begin_pass)

    def _begin_pass(self, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        self._collators[id(loader.dataset)] = loader.collate_fn
        return original(loader)

    def _next(self, key: object) -> int:
        self._counts[key] += 1
        return self._counts[key] - 1

    def _loader(self, dataset: object) -> int:
        loader = _position(dataset, self._datasets)
        self.epoch_ends += [[] for _ in range(loader + 1 - len(self.epoch_ends))]
        return loader

    def fetch(self, dataset: object, next_batch: Callable[[], Any]) -> Any:
        """The loader's next batch. A fed loader runs out where the ranks' did, so that epochs and schedules line up."""
        loader = self._loader(dataset)
        self.fetches += 1
        given, ends = self._counts[loader], self.epoch_ends[loader]
        try:
            if self._loader_feed and given not in ends[-1:] and self._loader_feed.ends_epoch(loader, given):
                raise StopIteration
            return next_batch()
        except StopIteration:
            ends.append(given)
            raise

    def length(self, dataset: object, own: int) -> int:
        at = _position(dataset, self._measured)
        self.loader_lengths[at : at + 1] = [min([own, *self.loader_lengths[at : at + 1]])]
        return self._loader_feed.loader_length(at, own) if self._loader_feed else own

    def batch(self, dataset: object, batch: Any, step: RecordedStep, store: Store) -> Any:
        loader = self._loader(dataset)
        index = self._next(loader)
        if self._loader_feed and (whole := self._collated(dataset, self._loader_feed.parts(loader, index))) is not None:
            batch = whole
        elif self._loader_feed and (fed := self._loader_feed.batch(loader, index)):
            batch = with_tensors(batch, fed.arrays)
            step.is_feed_guessed |= fed.is_guessed
        step.batches.append(Batch(loader, _stored(batch, store)))
        return batch

    def _collated(self, dataset: Any, parts: Sequence[Batch]) -> Any:
        """The script's own batch of all the ranks' samples, if it makes each rank's just as that rank did.

        Joining would spoil one that has its chosen answers before its rejected ones, or that is packed into one row.
        """
        collate = self._collators.get(id(dataset))
        if collate is None or not parts or not all(part.indices for part in parts):
            return None

        def batch_of(indices: list[int]) -> Any:
            fetch_all = getattr(dataset, "__getitems__", None)
            return collate(fetch_all(indices) if fetch_all else [dataset[index] for index in indices])

        # The ranks may have other datasets, or load only in workers. Their tensors are then joined.
        with generators_kept(), contextlib.suppress(Exception):
            if all(contents_of(batch_of(list(part.indices))) == part.contents for part in parts):
                return batch_of([index for part in parts for index in part.indices])
        del self._collators[id(dataset)]
        return None

    def arguments(
        self,
        module: nn.Module,
        step: RecordedStep,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        number: int,
        store: Store,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Record or feed the arguments of the step's latest call. `store` gives None for a tensor that is no data."""
        call = step.calls[-1]
        named = named_arguments(module, args, kwargs)
        if self._argument_feed:
            fed = self._argument_feed.call(call.module, number, self._next((call.module, number))) or Fed({})
            self._fed, named = fed.arrays, with_tensors(named, fed.arrays)
            step.is_feed_guessed |= fed.is_guessed
        call.arguments = _stored(named, store)
        return tuple(named.values())[: len(args)], {name: named[name] for name in kwargs}

    def target(self, target: Any, call: ModuleCall, store: Store) -> Any:
        if not isinstance(target, torch.Tensor) or target.requires_grad:
            return target
        key = target_key(len(call.targets))
        target = with_tensors(target, {"": self._fed[key]} if key in self._fed else {})
        call.targets += filter(None, [store(target)])
        return target


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the order of the model's signature, which mostly has the samples first."""
    while (inner := wrapped_by(module)) is not None:
        module = inner
    declared = _positional_names(inspect.getattr_static(type(module), "forward"))
    positional = dict(zip([*declared, *(f"#{at}" for at in range(len(args)))], args))
    return positional | {name: kwargs[name] for name in declared if name in kwargs} | kwargs


def _stored(value: Any, store: Store) -> dict[str, Stored]:
    found = {path: store(tensor) for path, tensor in tensors_in(value)}
    return {path: stored for path, stored in found.items() if stored}


def _position(dataset: object, seen: list[object]) -> int:
    """A dataset's number, in the order in which they are met."""
    if not any(other is dataset for other in seen):
        seen.append(dataset)
    return next(at for at, other in enumerate(seen) if other is dataset)


@functools.cache
def _positional_names(forward: Any) -> list[str]:
    """The names of `forward`'s positional arguments. A scripted module has none, and goes by number."""
    parameters = list(inspect.signature(forward).parameters.values())[1:] if inspect.isfunction(forward) else []
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
