"""Faults that our own help would hide: turning dropout off, and feeding the reference the ranks' samples."""

from collections import defaultdict
from collections.abc import Sequence

from refshard.numerics.noise import distance
from refshard.training.comparison import Finding
from refshard.training.groups import format_ranks
from refshard.training.matching.held import digest
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements
from refshard.training.pieces import copies, ranks_of
from refshard.training.records.reader import Record
from refshard.training.wording import format_module

_STEPS_OF_SAMPLES = 2


def hidden_faults(measurements: Measurements, step: int, differing: Sequence[Gap]) -> Finding | None:
    """What is wrong at a step in which all else agrees."""
    if differing:
        return None
    is_due = measurements.runs.feed and step == min(_STEPS_OF_SAMPLES, measurements.alignment.last_step)
    found = _other_dropout(measurements, step) or _other_masks(measurements, step)
    return found or (same_samples(measurements) if is_due else None)


def _other_dropout(measurements: Measurements, step: int) -> Finding | None:
    """Ranks that ask for another rate than the reference, as a model that was left in evaluation mode does."""
    runs, names = measurements.runs, measurements.alignment.matching.modules
    expected = {module: rate for part in runs.reference.step(step) for module, rate in part.dropout.items()}
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, part in enumerate(runs.candidate.step(step)):
        for own, rate in part.dropout.items():
            if (module := names.translate(rank, own)) in expected and module is not None and rate != expected[module]:
                found[module, rate].append(rank)
    for (module, rate), ranks in found.items():
        headline = f"step {step}: the dropout of {format_module(module)} differs on {format_ranks(ranks)}"
        why = f"Its rate is {rate} there, and {expected[module]} in the reference."
        if "0" in (rate, expected[module]):
            why += " Is the model left in evaluation mode in one of them?"
        return Finding("dropout", module, step, tuple(ranks), headline, "settings", why)
    return None


def _other_masks(measurements: Measurements, step: int) -> Finding | None:
    """Replicas whose gradients are equal with dropout off, and not with it on."""
    record = measurements.runs.with_dropout
    if record is None or step > record.steps:
        return None
    for gap in measurements.by_step[step]:
        if gap.kind != "gradient" or gap.drift:
            continue
        for first, *others in copies(gap.whole.candidate.in_run(record).gradients(step)):
            values = first.load() if others else None
            apart = [
                piece for piece in others if values is not None and distance(piece.load(), values) > gap.whole_allowance
            ]
            if apart:
                ranks = ranks_of([first, *apart])
                headline = (
                    f"step {step}: with dropout on, the gradient of {gap.whole.name} differs on {format_ranks(ranks)}"
                )
                why = (
                    "They hold replicas of it, which agree while dropout is off, so they draw different masks for an "
                    "activation that they share.\nSeed the ranks of a tensor-parallel group alike for that dropout."
                )
                return Finding("gradient", gap.whole.name, step, ranks, headline, "replicas-differ", why)
    return None


def same_samples(measurements: Measurements) -> Finding | None:
    """Data-parallel ranks that do the very same work. The reference, fed what they saw, would agree with them."""
    runs, step = measurements.runs, min(_STEPS_OF_SAMPLES, measurements.alignment.last_step)
    samples = [_samples(runs.candidate, rank, step) for rank in runs.candidate.ranks]
    if len(set(filter(None, samples))) == sum(map(bool, samples)):
        return None
    holdings: dict[int, list[object]] = defaultdict(list)
    for whole in measurements.alignment.wholes:
        for part in whole.candidate if whole.kind == "parameter" else ():
            for piece in part.held.values(step):
                for rank in piece.ranks:
                    holdings[rank].append(
                        (whole.name, part.region.key, part.held.declared.is_gathered or piece.region.key)
                    )
    alike: dict[object, list[int]] = defaultdict(list)
    for rank, held in holdings.items():
        alike[tuple(held), samples[rank] or rank].append(rank)
    twins: dict[object, list[int]] = defaultdict(list)
    for at, group in enumerate(group for group in alike.values() if len(group) > 1):
        for rank in group:
            twins[at, _activations(runs.candidate, rank, step) or rank].append(rank)
    ranks = next((ranks for ranks in twins.values() if len(ranks) > 1), None)
    if ranks is None:
        return None
    headline = f"{format_ranks(ranks)} train on the same samples"
    why = (
        "They hold the same model and compute the same activations, so all but one of them add nothing.\n"
        "Give the sampler each rank's own number, or seed each rank's data differently."
    )
    return Finding("samples", None, step, tuple(ranks), headline, "same-samples", why)


def may_share_samples(record: Record) -> bool:
    """False only if each rank is seen to have samples of its own."""
    samples = [_samples(record, rank, 1) for rank in record.ranks]
    return not all(samples) or len(set(samples)) < len(samples)


def _samples(record: Record, rank: int, last_step: int) -> tuple[bytes, ...]:
    """A hash of each tensor that a rank's modules and loss functions are given in the first steps."""
    calls = (call for step in range(1, last_step + 1) for call in record.step(step)[rank].calls)
    tensors = (stored for call in calls for stored in (*call.arguments.values(), *call.targets))
    return tuple(digest(record.load(rank, stored)) for stored in tensors)


def _activations(record: Record, rank: int, last_step: int) -> tuple[bytes, ...]:
    """The same of each tensor that passes between its modules; nothing, if some were left out."""
    parts = [record.step(step)[rank] for step in range(1, last_step + 1)]
    pairs = ((activation.value, activation.gradient) for part in parts for activation in part.activations)
    tensors = dict.fromkeys(stored for pair in pairs for stored in pair if stored)
    return () if any(part.is_trimmed for part in parts) else tuple(digest(record.load(rank, one)) for one in tensors)
