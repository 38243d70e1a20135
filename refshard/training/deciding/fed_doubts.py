"""Whether a difference could come from what the reference was given, or was not: random numbers, labels, a batch."""

import itertools
from collections.abc import Sequence

import numpy as np

from refshard.dtypes import DTYPES, Array, is_floating
from refshard.training.checks.rollouts import policies
from refshard.training.comparison import Obstacle
from refshard.training.feeding import FeedPoint
from refshard.training.matching.names import is_inside
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements
from refshard.training.records.reader import Record
from refshard.training.records.schema import Given, Input, InputKind, Occasion
from refshard.training.wording import format_module, format_place

WHOLE_BATCH = (
    "Give the reference the ranks' whole batch: with --reference-args, if an argument sets its size, or by drawing one "
    "batch for all ranks and giving each its slice."
)


def other_draws(measurements: Measurements, step: int) -> Obstacle | None:
    """Random numbers that were not replayed, or not surely with the samples that they went with."""
    runs = measurements.runs
    draws = [one for _, one in _inputs(runs.reference, step) if one.occasion.is_drawn]
    placed = _placed_rollouts(measurements, step, draws)
    unsure = [one for one in draws if one.occasion not in placed and not _is_sure(measurements, step, one)]
    unsure += _other_imports(measurements, step)
    if any(one.given for one in draws) and not unsure and not _is_guessed(measurements, step):
        return None
    records = (record for record in (runs.reference, runs.candidate, *runs.jittered) if step <= record.steps)
    drawing = [module for record in records for part in record.step(step) for module in part.random_modules]
    theirs, ours = (record.step(step)[0].drawn_to for record in (runs.reference, runs.candidate))
    if not (unsure or drawing or (theirs and theirs != ours)):
        return None
    trace = measurements.trace(step)
    if trace.forward is not None and not trace.forward.is_explained:
        where = format_module(trace.forward.module or "")
    elif (unsure or not drawing) and trace.parts_at_the_loss:
        where = "the loss"
    else:
        return None
    who = format_module(drawing[0]) if drawing and not unsure else "the script"
    place = format_place(unsure[0].occasion.place) if unsure else ""
    message = (
        f"{who} draws random numbers{place} that the reference could not be given, and the runs part at {where}. Turn "
        "that noise off in both runs."
    )
    return Obstacle("draws", message)


def drawn_buffers(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if only buffers of a module that draws differ. A quantizer refills unused codes at random."""
    runs = measurements.runs
    parts = (part for record in (runs.reference, runs.candidate) for part in record.step(step))
    drawing = [module for part in parts for module in part.random_modules]
    is_drawn = (gap.kind == "buffer" and any(is_inside(gap.whole.module, own) for own in drawing) for gap in gaps)
    if not (gaps and all(is_drawn)) or any(gap.drift for gap in gaps):
        return None
    message = (
        f"{format_module(drawing[0])} draws random numbers, and at step {step} the runs part at the buffer "
        f"{gaps[0].whole.name} alone, which may be filled by chance. Turn that off in both runs."
    )
    return Obstacle("randomness", message, gaps[0].whole.name)


def _inputs(record: Record, step: int) -> list[tuple[int, Input]]:
    """A step's inputs, with their ranks. Its first batch is made early, and lies in the record of the step before."""
    parts = (pair for number in (step - 1, step) for pair in enumerate(record.step(number)))
    return [(rank, one) for rank, part in parts for one in part.inputs if one.occasion.after == step - 1]


def _placed_rollouts(measurements: Measurements, step: int, draws: Sequence[Input]) -> set[Occasion]:
    """Draws known to be replayed rightly: tokens as likely in both runs, and a shuffle that directly follows them."""
    found = policies(measurements, step)
    if not found or any(policy.error > policy.allowance for policy in found):
        return set()
    placed = {one.occasion for one in draws if one.occasion.kind == InputKind.SAMPLED and one.given}
    pairs = itertools.pairwise(one.occasion for one in draws)
    return placed | {later for earlier, later in pairs if earlier in placed and later.kind == InputKind.PERMUTED}


def _is_sure(measurements: Measurements, step: int, draw: Input) -> bool:
    if draw.given == Given.OWN and draw.occasion.is_early:
        # What is drawn once is a dataset or a table, which the samples show.
        later = (one.occasion for part in measurements.runs.candidate.parts_of(0) for one in part.inputs)
        return not any(occasion.site == draw.occasion.site and not occasion.is_early for occasion in later)
    is_joined = draw.given in (Given.JOINED, Given.REPEATED)
    return draw.given == Given.ALIKE or (is_joined and measurements.data(step).is_in_the_ranks_order)


def _is_guessed(measurements: Measurements, step: int) -> bool:
    runs = measurements.runs
    records = runs.reference, runs.candidate
    return any(part.is_feed_guessed for record in records for at in (step - 1, step) for part in record.step(at))


def _other_imports(measurements: Measurements, step: int) -> list[Input]:
    """Floats from numpy that the ranks have and the reference lacks. They may be draws, which cannot be seen there."""
    runs = measurements.runs
    theirs, ours = (
        [
            (one, np.unique(record.load(rank, one.value)))
            for rank, one in _inputs(record, step)
            if one.occasion.kind == InputKind.IMPORTED and is_floating(DTYPES[one.value.dtype])
        ]
        for record in (runs.reference, runs.candidate)
    )

    def at_site(found: Sequence[tuple[Input, Array]], site: str) -> list[Array]:
        return [values for one, values in found if one.occasion.site == site]

    unsure = []
    for site, first in {one.occasion.site: one for one, _ in theirs}.items():
        own, known = at_site(ours, site), np.concatenate(at_site(theirs, site))
        if not own or (first.given == Given.OWN and all(np.array_equal(values, known) for values in own)):
            continue
        is_held = np.array_equal(np.unique(np.concatenate(own)), np.unique(known))
        is_alike = all(np.array_equal(values, own[0]) for values in own)
        if not (is_held and measurements.data(step).is_in_the_ranks_order) and (
            not is_alike or _changes_each_step(runs.candidate, site)
        ):
            unsure.append(first)
    return unsure


def _changes_each_step(record: Record, site: str) -> bool:
    """Whether a site's values change between steps, as draws do and a table does not. One step counts as changing."""
    inputs = [one for part in record.parts_of(0) for one in part.inputs if one.occasion.site == site]
    firsts = [record.load(0, one.value) for one in inputs if not one.occasion.index][:2]
    return (
        not np.array_equal(firsts[0], firsts[1])
        if len(firsts) == 2
        else not all(one.occasion.is_early for one in inputs)
    )


def unfed_data(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if the feed missed a part of the batch, such as its labels, or had to guess at its padding."""
    runs = measurements.runs
    if runs.feed is None:
        return None
    trace = measurements.trace(step)
    patterns = (measurements.pattern(gap) for gap in gaps if gap.kind == "gradient" and gap.wrong)
    cause = next((pattern.cause for pattern in patterns if pattern), None)
    if cause not in (None, "scaled") and not (trace.parts_at_the_loss or trace.forward):
        return None
    is_padded = any(one.given == Given.GUESSED for _, one in _inputs(runs.reference, step))
    if is_padded or _is_guessed(measurements, step):
        return Obstacle("samples", f"at step {step} the ranks' batches could be joined only by a guess.")
    has_targets = any(call.targets for part in runs.candidate.step(step) for call in part.calls)
    if runs.feed.source is FeedPoint.ARGUMENTS and (cause == "scaled" or (trace.parts_at_the_loss and not has_targets)):
        return Obstacle("samples", "the reference's labels, or its count of them, could not be fed.")
    return None


def mixed_samples(measurements: Measurements, step: int, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if joining the batches made one sequence or graph of them. Batch statistics really do differ."""
    if any(gap.kind == "buffer" for gap in gaps) or not measurements.growth.may_mix_samples:
        return None
    if (parting := measurements.trace(step).forward) is None:
        return None
    where = format_module(parting.module or "")
    return Obstacle("mixed", f"joining the ranks' batches changes what {where} makes of each sample.")


def stale_count(measurements: Measurements, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if the loss sums over the fed batch, and divides by the size that the script believes it has."""
    if not any(gap.kind == "gradient" for gap in gaps) or not (counts := measurements.growth.stale_counts):
        return None
    divisor = next(iter(counts.values()))
    message = (
        f"the script divides by {divisor.value}{format_place(divisor.place)}, which may be a count of its own batch "
        f"and not of the one that the reference was fed, and the gradients differ. {WHOLE_BATCH}"
    )
    return Obstacle("count", message)


def schedule_by_samples(measurements: Measurements, gaps: Sequence[Gap]) -> Obstacle | None:
    """A doubt if the reference's schedule is stretched. That is right if it counts samples, not steps."""
    gap = next((gap for gap in gaps if gap.mismatch and gap.mismatch.cause == "settings"), None)
    runs, growth = measurements.runs, measurements.growth
    if gap is None or runs.feed is None or growth.factor == 1 or runs.candidate.headers[0].loader_lengths:
        return None
    reference = gap.whole.reference.in_run(runs.reference)
    later = range((gap.step - 1) * growth.factor, gap.step * growth.factor + 2)
    steps = [step for step in later if 1 <= step <= runs.reference.steps]
    ours, own, *theirs = (
        next((float(update.settings.get("lr", 0)) for _, update in parts.updates(step)), 0.0)
        for parts, step in ((gap.whole.candidate, gap.step), *((reference, at) for at in (gap.step, *steps)))
    )
    if ours == own or (theirs and not min(theirs) <= ours <= max(theirs)):
        return None
    message = (
        f"at step {gap.step} the learning rate is {ours:g} on the ranks, and {own:g} in the reference, whose schedule "
        f"runs {growth.factor} times as slowly. That is right only if it goes by the samples seen. {WHOLE_BATCH}"
    )
    return Obstacle("schedule", message)
