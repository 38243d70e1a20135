"""Which steps of two runs go together, and which of their tensors can be held against each other."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from refshard.training.matching.matcher import Matching
from refshard.training.matching.wholes import Whole
from refshard.training.records.reader import Record
from refshard.training.runs import Runs
from refshard.training.start.check import Start


@dataclass(frozen=True)
class Alignment:
    """What can be compared. Steps are paired by number, since one that a gradient scaler skips is in both records."""

    runs: Runs
    start: Start
    last_step: int
    """Steps 1 to this one are compared."""
    wholes: tuple[Whole, ...]
    """The tensors that both runs have whole, and from one start."""
    parameters_left_out: Mapping[str, str]
    buffers_left_out: Mapping[str, str]
    unreadable: frozenset[str]
    """Parameters that are left out because a run could not copy them."""

    @property
    def matching(self) -> Matching:
        return self.start.matching

    @property
    def is_start_shared(self) -> bool:
        """Whether the reference's first forward pass ran on the candidate's weights."""
        if self.start.faults or self.start.unexplained:
            return False
        has_modules = any(part.calls for part in self.runs.reference.step(min(1, self.last_step)))
        return not self.start.drawn or (self.runs.is_followed and has_modules)

    @cached_property
    def taken_steps(self) -> list[int]:
        return [step for step in self.runs.candidate.taken_steps if step <= self.last_step]


def align(runs: Runs, start: Start) -> Alignment:
    matching = start.matching
    left_out: dict[str, dict[str, str]] = {"parameter": {}, "buffer": {}}
    for held, reason in matching.unplaced.items():
        is_buffer = held.declared.in_module and held.declared.kind == "buffer"
        if not held.is_idle or (is_buffer and not held.declared.is_spare):
            left_out["buffer" if is_buffer else "parameter"].setdefault(held.name, reason)
    steps = (record.step(step) for record in (runs.reference, runs.candidate) for step in range(record.steps + 1))
    unreadable = {name: why for parts in steps for part in parts for name, why in part.unrecorded.items()}
    left_out["parameter"] |= unreadable
    wholes, odd_buffers = [], set(start.odd_buffers)
    for whole in matching.wholes:
        # Ranks may well keep a copy that is no module in a form that is not recognised.
        is_bare_copy = whole.first.declared.is_spare and not whole.first.declared.in_module
        missed = left_out["buffer" if whole.kind == "buffer" or is_bare_copy else "parameter"]
        if not whole.candidate.cover(whole.shape):
            missed.setdefault(whole.name, "the ranks hold only a part of it" if whole.candidate else "no rank holds it")
        elif whole in odd_buffers:
            missed[whole.name] = "it starts with other values on the ranks than in the reference"
        else:
            wholes.append(whole)
    return Alignment(
        runs, start, _last_step(runs), tuple(wholes), left_out["parameter"], left_out["buffer"], frozenset(unreadable)
    )


def _last_step(runs: Runs) -> int:
    """The last step to compare: one that every run has, and before any step that only one run skips."""
    needed = (runs.reference, runs.candidate, *(runs.jittered if runs.is_followed else ()))
    last = min(record.steps for record in needed)
    if runs.steps is not None and len(runs.candidate.taken_steps) >= runs.steps:
        last = min(last, runs.candidate.taken_steps[runs.steps - 1])
    skipped_by_one = set(runs.reference.taken_steps) ^ set(runs.candidate.taken_steps)
    return min([last, *(step - 1 for step in skipped_by_one)])


def count_microbatches(record: Record, step: int) -> int:
    """The most forward passes that a rank makes of one module in a step."""
    counts = (Counter(call.module for call in part.calls) for part in record.step(step))
    return max((count for by_module in counts for count in by_module.values()), default=0)


def has_overflowed(record: Record, step: int) -> bool:
    return any(update.has_overflowed for part in record.step(step) for update in part.updates.values())
