"""A fed reference takes a larger batch than its script believes. These are the places where that belief shows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import MARGIN, assumed_noise, distance, magnitude, working
from refshard.training.alignment import Alignment
from refshard.training.matching.wholes import Parts
from refshard.training.measuring.samples import data_of
from refshard.training.records.reader import Record
from refshard.training.records.schema import Activation, Divisor, Stored

_SAMPLED_ROWS = 32
_NEAR = 0.1
"""Two gradients that are to be told apart differ by a factor of 2 or more."""


@dataclass(frozen=True)
class Growth:
    alignment: Alignment

    @cached_property
    def own_batch(self) -> int:
        return self._batch_size(self.alignment.matching.reference)

    @cached_property
    def factor(self) -> int:
        """1 unless the batch has grown."""
        runs = self.alignment.runs
        return max(1, round(self._batch_size(runs.reference) / self.own_batch)) if runs.feed else 1

    def _batch_size(self, record: Record) -> int:
        calls = data_of(self.alignment.matching, record, 1).reference
        feed = self.alignment.runs.feed
        return max((1, *calls[0].samples.shape[feed.dim :][:1])) if calls and feed else 1

    @cached_property
    def stale_counts(self) -> dict[str, Divisor]:
        """Divisors that may count the script's own batch, where nothing in the loss follows the fed one."""
        runs = self.alignment.runs
        if runs.feed is None or runs.feed.counts:
            return {}
        own, fed = (record.step(1)[0].divisors for record in (self.alignment.matching.reference, runs.reference))
        counts = {site: one for site, one in fed.items() if site in own and float(one.value) >= self.own_batch}
        is_live = any(one != own[site] for site, one in counts.items())
        return {} if is_live or not self._is_loss_a_sum else counts

    @property
    def _is_loss_a_sum(self) -> bool:
        """Whether a sample's gradient stays as it is when its batch grows. It may, until a run has shown otherwise."""
        return self._stays(lambda activation: activation.gradient) is not False

    @property
    def may_mix_samples(self) -> bool:
        """Whether a sample's output depends on the batches that were joined to its own."""
        return self.factor > 1 and not self._stays(lambda activation: activation.value)

    def _stays(self, tensor_of: Callable[[Activation], Stored | None]) -> bool | None:
        """Whether the last rank's rows come out alone as they do in the joined batch. None if that is not known."""
        runs = self.alignment.runs
        alone, joined = (_last_rows(record, tensor_of) for record in (runs.fed_one_rank, runs.reference))
        if alone is None or joined is None or alone.shape[1] != joined.shape[1] or len(alone) >= len(joined):
            return None
        rows = alone[:: max(1, len(alone) // _SAMPLED_ROWS)]
        nearest = np.array([joined[np.abs(joined - row).sum(axis=1).argmin()] for row in rows])
        return distance(nearest, rows) <= min(_NEAR, MARGIN * assumed_noise(runs.roundoff)) * magnitude(rows)

    def count_to_grow(self) -> str | None:
        """The site of a divisor that is the script's batch size, or else a multiple of it."""
        is_unclear = self.alignment.runs.fed_one_rank and self._stays(lambda activation: activation.gradient) is None
        counts = {} if self.factor == 1 or is_unclear else self.stale_counts
        values = {site: float(divisor.value) for site, divisor in counts.items()}
        fitting = [site for site, value in values.items() if value % self.own_batch == 0]
        runs = self.alignment.runs
        steps = [runs.reference.step(step)[0].divisors for step in range(1, runs.reference.steps + 1)]
        steady = [site for site in fitting if all(one.get(site) in (None, steps[0][site]) for one in steps)]
        return min(steady, key=values.__getitem__, default=None)

    def rate_factor(self) -> float | None:
        """By how much the script scales the learning rate that it builds its optimizer with, if by a usual rule."""
        for whole in self.alignment.wholes if self.factor > 1 else ():
            ours, theirs = (_base_rate(parts) for parts in (whole.candidate, whole.reference))
            if ours and theirs:
                rules = self.factor, math.sqrt(self.factor)
                return next((rule for rule in rules if math.isclose(ours / theirs, rule, rel_tol=1e-4)), None)
        return None


def _base_rate(parts: Parts) -> float:
    return next((float(update.base_rate) for _, update in parts.updates(1) if update.base_rate), 0.0)


def _last_rows(record: Record | None, tensor_of: Callable[[Activation], Stored | None]) -> Array | None:
    """Of the last tensor, other than a scalar, that the first call in training puts out."""
    activations = [one for one in record.step(1)[0].activations if one.gradient and one.value.shape] if record else []
    stored = next((tensor_of(one) for one in reversed(activations) if one.call == activations[0].call), None)
    if record is None or stored is None or not math.prod(stored.shape):
        return None
    return working(record.load(0, stored)).reshape(-1, stored.shape[-1] if len(stored.shape) > 1 else 1)
