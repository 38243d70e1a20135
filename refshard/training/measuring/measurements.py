"""All that is measured of two aligned runs. What only a difference calls for is worked out when it is asked for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from refshard.numerics.noise import MARGIN, assumed_noise, distance
from refshard.training.alignment import Alignment, count_microbatches
from refshard.training.comparison import relative
from refshard.training.matching.wholes import Whole
from refshard.training.measuring.allowances import largest_in_module, root_count, settle_noise
from refshard.training.measuring.gaps import Gap, Tensor
from refshard.training.measuring.growth import Growth
from refshard.training.measuring.outputs import Output, outputs_of
from refshard.training.measuring.patterns import Explanation, Suspect, divisors_of
from refshard.training.measuring.replicas import LateReduction, reduction_of, with_replicas_judged
from refshard.training.measuring.samples import StepData, data_of
from refshard.training.measuring.trace import StepActivations
from refshard.training.pieces import assemble
from refshard.training.runs import Runs

_LARGE_TENSOR = 2**20
_THREADS = 2
"""Few, because each holds several copies of a tensor."""


@dataclass(frozen=True)
class Measurements:
    alignment: Alignment
    by_tensor: Mapping[Whole, tuple[Gap, ...]]
    reductions: Mapping[Whole, LateReduction]
    untraced: tuple[Whole, ...]
    """Parameters whose gradients reach the optimizer in tensors that could not be traced to them."""
    _traces: dict[int, StepActivations] = field(default_factory=dict, repr=False)
    _data: dict[int, StepData] = field(default_factory=dict, repr=False)
    _patterns: dict[Gap, Explanation | None] = field(default_factory=dict, repr=False)
    _divisors: dict[int, dict[int, list[str]]] = field(default_factory=dict, repr=False)

    @property
    def runs(self) -> Runs:
        return self.alignment.runs

    @cached_property
    def by_step(self) -> Mapping[int, list[Gap]]:
        found: dict[int, list[Gap]] = {step: [] for step in range(1, self.alignment.last_step + 1)}
        for gaps in self.by_tensor.values():
            for gap in gaps:
                found[gap.step].append(gap)
        return found

    @cached_property
    def outputs(self) -> list[Output]:
        """The modules' outputs, which are compared only if the script takes no optimizer step."""
        is_measured = self.alignment.last_step and self.alignment.is_start_shared
        has_updates = self.runs.reference.has_updates or self.runs.candidate.has_updates
        return outputs_of(self.trace(1)) if is_measured and not has_updates else []

    @cached_property
    def growth(self) -> Growth:
        return Growth(self.alignment)

    def trace(self, step: int) -> StepActivations:
        if step not in self._traces:
            self._traces[step] = StepActivations(self.runs, self.alignment.matching.modules, step)
        return self._traces[step]

    def data(self, step: int) -> StepData:
        if step not in self._data:
            self._data[step] = data_of(self.alignment.matching, self.runs.reference, step)
        return self._data[step]

    def divisors(self, step: int) -> dict[int, list[str]]:
        if step not in self._divisors:
            counts = (count_microbatches(record, step) for record in (self.runs.candidate, self.runs.reference))
            self._divisors[step] = divisors_of(self.runs.partitions, *counts)
        return self._divisors[step]

    def suspect(self, gap: Gap) -> Suspect | None:
        """The values behind a gap, if the candidate has any that are wrong."""
        sides = Tensor(self.runs, gap.whole).sides(gap.kind, gap.step, gap.key) if gap.wrong else None
        wrong_ranks = {piece.ranks for piece in gap.wrong}
        wrong = [piece for piece in sides.pieces if piece.ranks in wrong_ranks] if sides else []
        if sides is None or not wrong:
            return None
        return Suspect(sides, wrong, gap.size, gap.whole_allowance, self.runs.partitions, self.divisors(gap.step))

    def pattern(self, gap: Gap) -> Explanation | None:
        """The first of the patterns that faults leave which this difference has."""
        if gap not in self._patterns:
            suspect = self.suspect(gap)
            self._patterns[gap] = suspect.explain() if suspect else Explanation("missing", "")
        return self._patterns[gap]

    @cached_property
    def noisy_gradients(self) -> list[Gap]:
        """Those that moved further between two runs of the reference than their dtype leads one to expect."""
        expected = 2 * assumed_noise(self.runs.roundoff)
        found = []
        for gaps in self.by_step.values():
            largest = largest_in_module(gaps)
            gradients = (gap for gap in gaps if gap.kind == "gradient")
            found += [gap for gap in gradients if gap.jitter > expected * largest[gap.whole.module] * root_count(gap)]
        return found

    def step_to_repeat(self, last_step: int) -> int | None:
        """How far a repeat must go: to the first noisy step, or to a later one that is much noisier still."""
        worst: dict[int, float] = {}
        for gap in self.noisy_gradients:
            if gap.step <= last_step:
                worst[gap.step] = max(worst.get(gap.step, 0), min(1, relative(gap.jitter, gap.size)))
        if not worst:
            return None
        first = min(worst)
        return max(step for step, noise in worst.items() if step == first or noise > MARGIN * worst[first])

    @cached_property
    def unrepeatable(self) -> Gap | None:
        """The first noisy gradient that also moves between two undisturbed runs of the reference."""
        repeated = self.runs.repeated
        for gap in self.noisy_gradients:
            if repeated is not None and gap.step <= repeated.steps:
                runs = [
                    gap.whole.reference.in_run(record).gradients(gap.step) for record in (self.runs.reference, repeated)
                ]
                if not all(runs) or distance(*map(assemble, runs)) > gap.jitter / 10:
                    return gap
        return None


def measure(alignment: Alignment) -> Measurements:
    runs = alignment.runs
    is_comparable = alignment.is_start_shared and runs.reference.has_updates == runs.candidate.has_updates
    wholes = alignment.wholes if is_comparable else ()
    gaps = settle_noise(runs, (gap for own in _gaps_by_tensor(alignment, wholes) for gap in own))
    by_tensor: dict[Whole, list[Gap]] = defaultdict(list, {whole: [] for whole in wholes})
    for gap in gaps:
        by_tensor[gap.whole].append(gap)
    untraced = _untraced(alignment, gaps)
    reductions = {whole: found for whole, own in by_tensor.items() if (found := reduction_of(own))}
    judged = {
        whole: tuple(with_replicas_judged(runs, own, reductions.get(whole)))
        for whole, own in by_tensor.items()
        if whole not in untraced
    }
    return Measurements(alignment, judged, reductions, tuple(untraced))


def _gaps_by_tensor(alignment: Alignment, wholes: Sequence[Whole]) -> list[list[Gap]]:
    """Measure each tensor. Threads help only with large ones, on which numpy releases the GIL."""

    def gaps_of(whole: Whole) -> list[Gap]:
        return list(Tensor(alignment.runs, whole).gaps(alignment.last_step))

    if not any(math.prod(whole.shape) >= _LARGE_TENSOR for whole in wholes):
        return list(map(gaps_of, wholes))
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(gaps_of, wholes))


def _untraced(alignment: Alignment, gaps: Iterable[Gap]) -> dict[Whole, None]:
    """Parameters whose gradient seems to be missing, and may be in an optimizer's tensor that was not traced."""
    if not has_loose_tensors(alignment):
        return {}
    gradients = (gap for gap in gaps if gap.kind == "gradient" and gap.whole.first.declared.in_module)
    return dict.fromkeys(gap.whole for gap in gradients if gap.wrong and (gap.lacking or not gap.size))


def has_loose_tensors(alignment: Alignment) -> bool:
    """Whether an optimizer updates a tensor that is in no module, and stands for none that is."""
    matching = alignment.matching
    helds = [*matching.unplaced, *(part.held for whole in matching.wholes for part in whole.reference)]
    return any(not held.declared.in_module and not held.is_idle for held in helds)
