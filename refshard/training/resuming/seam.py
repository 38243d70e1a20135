"""What a resumed run starts from. Loading copies, so its weights and state must be the first run's bit for bit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refshard.numerics.noise import distance, magnitude
from refshard.numerics.rounding import unit_roundoff
from refshard.text import counted, format_ranks
from refshard.training.comparison import TrainingFinding
from refshard.training.matching.matcher import Matching
from refshard.training.matching.wholes import Parts, Whole
from refshard.training.pieces import Piece, assemble, ranks_of
from refshard.training.records.reader import Record
from refshard.training.records.schema import MASTER, START, OptimizerState
from refshard.training.resuming.files import SavedFiles
from refshard.training.wording import format_names


@dataclass(frozen=True)
class Seam:
    """The two runs, if the second goes on after step `after` of the first."""

    first: Record
    after: int
    matching: Matching
    """The two runs' tensors from that step on, with the resumed run as the candidate."""
    files: SavedFiles

    @property
    def resumed(self) -> Record:
        return self.matching.candidate

    def finding(
        self,
        kind: str,
        cause: str,
        what: str,
        *why: str,
        name: str | None = None,
        step: int = START,
        ranks: Sequence[int] = (),
    ) -> TrainingFinding:
        """A finding about the resumed run. `step` counts from the seam."""
        where = f" on {format_ranks(ranks)}" if 0 < len(ranks) < self.resumed.world_size else ""
        headline, ranks = f"resumed after step {self.after}: {what}{where}", tuple(ranks or self.resumed.ranks)
        return TrainingFinding(kind, name, self.after + step, ranks, headline, cause, "\n".join(filter(None, why)))

    @cached_property
    def lost(self) -> dict[Whole, list[Piece]]:
        """The tensors that start otherwise, with their wrong pieces. Where ranks each had their own, any will do."""
        versions: dict[object, list[Piece]] = defaultdict(list)
        keys = {one: (one.first.name, one.shape) if one.kind == "buffer" else one for one in self.matching.wholes}
        for whole, key in keys.items():
            versions[key] += whole.reference.values(START)
        found = {whole: unlike(whole.candidate.values(START), versions[key]) for whole, key in keys.items()}
        return {whole: pieces for whole, pieces in found.items() if pieces}

    def lost_weights(self) -> Iterator[TrainingFinding]:
        """A finding on saved tensors that were not restored. An unsaved buffer may be a cache, and is left out."""
        lost = {whole: pieces for whole, pieces in self.lost.items() if whole.first.declared.persistent}
        if lost:
            yield self.on_weights(lost)

    def on_weights(self, lost: dict[Whole, list[Piece]]) -> TrainingFinding:
        first, names = next(iter(lost)), [whole.name for whole in lost]
        how = f"{format_names(names)} {'has' if len(names) == 1 else 'have'} other values than the first run had then."
        saved = [piece for whole in lost for piece in whole.reference.values(START)]
        where = self.files.on_values(saved)
        if all(_is_rounded(pieces, whole.reference.values(START)) for whole, pieces in lost.items()):
            where = "The values are right to 16 bits, so they were rounded as they were saved or loaded."
        is_all = all(whole in lost for whole in self.matching.wholes if whole.first.declared.is_optimized)
        what = "the weights were not restored" if is_all else "some of the model's tensors were not restored"
        ranks = ranks_of(piece for pieces in lost.values() for piece in pieces)
        return self.finding(first.kind, "weights", what, how, where, name=first.name, ranks=ranks)

    def lost_state(self) -> Iterator[TrainingFinding]:
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        counts: dict[str, tuple[int, int]] = {}
        ranks: set[int] = set()
        saved: list[Piece] = []
        stepped = [whole for whole in self.matching.wholes if self._is_stepped(whole)]
        for whole in stepped:
            theirs = whole.reference.in_run(self.first)
            step = next((step for step in range(self.after, START, -1) if _states(theirs, step)), START)
            for key, how, wrong_ranks in self._other_tensors(whole, theirs, step):
                names[key, how].append(whole.name)
                ranks.update(wrong_ranks)
                saved += theirs.states(step, key)
            expected = {state.counts["step"] for state in _states(theirs, step) if "step" in state.counts}
            found = {state.counts.get("step", 0) for state in _states(whole.candidate, START)} or {0}
            if expected and not found <= expected:
                counts[whole.name] = min(found - expected), min(expected)
        if names or counts:
            yield self.finding(
                "optimizer-state",
                "optimizer-state",
                "the optimizer's state was not restored",
                _describe_state(names, counts, len(stepped)),
                self.files.on_values(saved) if saved else self.files.on_entry(["step"], "a count of steps"),
                name=next(iter(names.values()), list(counts))[0],
                ranks=sorted(ranks),
            )

    def _is_stepped(self, whole: Whole) -> bool:
        """Whether an optimizer steps it after the seam. Its state is recorded only just before that."""
        return any(whole.candidate.updates(step) for step in range(1, self.resumed.steps + 1))

    def _other_tensors(self, whole: Whole, theirs: Parts, step: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        has_state = any(state.counts or state.tensors.keys() - {MASTER} for state in _states(whole.candidate, START))
        for key in dict.fromkeys(key for state in _states(theirs, step) for key in state.tensors):
            expected, ours = theirs.states(step, key), whole.candidate.states(START, key)
            if not expected or (key == MASTER and whole in self.lost):
                continue
            if wrong := unlike(ours, expected):
                how = "rounded to 16 bits" if _is_rounded(wrong, expected) else "not as it was"
                yield key, how if any(piece.load().any() for piece in wrong) else "zero", ranks_of(wrong)
            elif not (ours or has_state or key == MASTER) and assemble(expected).any():
                yield key, "zero", ()  # An optimizer makes its state when it first needs it.


def unlike(ours: Sequence[Piece], theirs: Sequence[Piece]) -> list[Piece]:
    """Those of our pieces that no rank had in the other run."""
    expected = assemble(theirs) if theirs else None

    def is_right(piece: Piece) -> bool:
        values, copies = piece.load(), (other.load() for other in theirs if other.region.key == piece.region.key)
        if expected is None or np.array_equal(values, piece.region.take(expected), equal_nan=True):
            return True
        return any(np.array_equal(values, copy, equal_nan=True) for copy in copies)

    return [piece for piece in ours if not is_right(piece)]


def _is_rounded(ours: Sequence[Piece], theirs: Sequence[Piece]) -> bool:
    """Whether they are what a cast to a 16-bit float and back leaves."""
    expected = assemble(theirs)
    for piece in ours:
        values, wanted = piece.load(), piece.region.take(expected)
        is_short = values.dtype == np.float32 and not (np.ascontiguousarray(values).view(np.uint32) % 2**13).any()
        if not is_short or distance(values, wanted) > unit_roundoff("bfloat16") * magnitude(wanted):
            return False
    return all(piece.dtype == "float32" for piece in theirs)


def _states(parts: Parts, step: int) -> list[OptimizerState]:
    helds = [part.held for part in parts]
    found = (held.record.step(step)[rank].states.get(held.name) for held in helds for rank in held.ranks)
    return [state for state in found if state]


def _describe_state(names: dict[tuple[str, str], list[str]], counts: dict[str, tuple[int, int]], total: int) -> str:
    def which(some: Sequence[str]) -> str:
        return f"all {counted(total, 'parameter')}" if len(some) == total > 1 else format_names(some)

    keys: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (key, how), some in names.items():
        keys[how, which(some)].append(key)
    clauses = [
        f"{format_names(own)} {'is' if len(own) == 1 else 'are'} {how} for {some}" for (how, some), own in keys.items()
    ]
    if counts:
        found, expected = next(iter(counts.values()))
        clauses.append(f"step is {found} where it was {expected}" + ("" if clauses else f", for {which(list(counts))}"))
    return ", and ".join(clauses) + "."
