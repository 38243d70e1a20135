"""Faults in random numbers, which dropout turned off and replayed draws would hide: rates, modes, masks and noise."""

from collections import defaultdict
from collections.abc import Iterator

from refshard.numerics.noise import distance
from refshard.text import format_ranks
from refshard.training.checks.replicas import data_parallel_sets, grouped, inputs_of
from refshard.training.comparison import Caution, CheckOutcome, TrainingFinding
from refshard.training.measuring.measurements import Measurements
from refshard.training.pieces import copies, ranks_of
from refshard.training.records.masks import MASKS, RECOMPUTATIONS, Mask, Recomputation, evaluating, has_dropout
from refshard.training.records.reader import Record
from refshard.training.records.schema import NO_GRAD, Given, Place
from refshard.training.wording import format_module, format_place


def check_masks(measurements: Measurements) -> CheckOutcome:
    runs, steps = measurements.runs, measurements.by_step
    faults = (
        *(fault for step in steps for fault in _other_rates(measurements, step)),
        *recomputation_faults(measurements),
        *(fault for step in steps for fault in _other_masks(measurements, step)),
    )
    first = min((step for step in steps if has_dropout(runs.candidate, step)), default=None)
    if faults or first is None:
        return CheckOutcome(faults[:1])
    record = runs.with_dropout
    if not runs.is_followed or (first > 1 and record is None):
        return CheckOutcome(notes=("The ranks did not run with dropout on, so their masks were not checked.",))
    if record is None or len(record.taken_steps) < min(
        record.headers[0].steps_asked, len(measurements.alignment.taken_steps)
    ):
        message = "The ranks train with dropout off, but fail with it on, as the script has it."
        return CheckOutcome(warnings=(Caution("fails-with-dropout", message),))
    return CheckOutcome(warnings=tuple(_same_masks(measurements, record))[:1])


def _other_rates(measurements: Measurements, step: int) -> Iterator[TrainingFinding]:
    """Modules whose dropout rate is not the reference's. In evaluation mode a module's rate counts as 0."""
    runs, names = measurements.runs, measurements.alignment.matching.modules
    expected: dict[str, str] = {}
    for rank, part in enumerate(runs.reference.step(step)):
        expected |= dict.fromkeys(evaluating(runs.reference, rank, step), "0") | part.dropout
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, part in enumerate(runs.candidate.step(step)):
        for own, rate in (dict.fromkeys(sorted(evaluating(runs.candidate, rank, step)), "0") | part.dropout).items():
            if (module := names.translate(rank, own)) is not None and rate != expected.get(module, rate):
                found[module, rate].append(rank)
    for (module, rate), ranks in found.items():
        headline = f"step {step}: the dropout of {format_module(module)} differs on {format_ranks(ranks)}"
        why = f"Its rate is {rate} there, and {expected[module]} in the reference."
        if "0" in (rate, expected[module]):
            why += " Is the model left in evaluation mode in one of them?"
        yield TrainingFinding("dropout", module, step, tuple(ranks), headline, "settings", why)


def recomputation_faults(measurements: Measurements) -> tuple[TrainingFinding, ...]:
    """A recomputation that differs from its forward pass. That is wrong on one rank too, so no reference is used."""
    runs = measurements.runs
    for record in filter(None, (runs.candidate, runs.with_dropout)):
        found = {rank: own[0] for rank, own in enumerate(record.channel(RECOMPUTATIONS, Recomputation)) if own}
        if not found:
            continue
        first, ranks = next(iter(found.values())), tuple(found)
        when = "with dropout on, " if record is runs.with_dropout else ""
        headline = (
            f"step {first.step}: {when}the recomputation of {format_module(first.module)}{format_place(first.place)} "
            f"differs from its forward pass on {format_ranks(ranks)}"
        )
        what = "It draws other random numbers" if first.is_draw else "It puts out other values for the same inputs"
        why = (
            f"{what} in the backward pass, so the gradients are not those of the loss.\nRestore all that it draws from "
            "or changes. checkpoint restores only torch's default generators, and only with preserve_rng_state=True."
        )
        return (
            TrainingFinding("recomputation", first.module, first.step, ranks, headline, "recomputed-differently", why),
        )
    return ()


def _other_masks(measurements: Measurements, step: int) -> Iterator[TrainingFinding]:
    """Replicas that are equal with dropout off, and not with it on."""
    record = measurements.runs.with_dropout
    if record is None or step > record.steps:
        return
    # Gradients that the optimizer reduces differ either way, so then the weights must tell.
    unreduced = {gap.whole for gap in measurements.by_step[step] if gap.kind == "gradient" and gap.drift}
    for gap in measurements.by_step[step]:
        if gap.drift or gap.kind != ("parameter" if gap.whole in unreduced else "gradient"):
            continue
        parts = gap.whole.candidate.in_run(record)
        for first, *others in copies(parts.gradients(step) if gap.kind == "gradient" else parts.values(step)):
            values = first.load() if others else None
            apart = [
                piece for piece in others if values is not None and distance(piece.load(), values) > gap.whole_allowance
            ]
            if apart:
                ranks, name = ranks_of([first, *apart]), gap.whole.name
                headline = f"step {step}: with dropout on, the {gap.kind} of {name} differs on {format_ranks(ranks)}"
                why = (
                    "They hold replicas of it, which agree while dropout is off, so they draw different masks for an "
                    "activation that they share.\nSeed the ranks of a tensor-parallel group alike for that dropout."
                )
                yield TrainingFinding(gap.kind, name, step, ranks, headline, "replicas-differ", why)
                return


def _same_masks(measurements: Measurements, record: Record) -> Iterator[Caution]:
    matching, masks = measurements.alignment.matching, record.channel(MASKS, Mask)
    sets = data_parallel_sets(matching)
    # Ranks that hold different experts are data-parallel in the rest of the model.
    inputs = [inputs_of(matching.candidate, rank) for rank in record.ranks]
    sets.append(tuple(group[0] for group in grouped(filter(inputs.__getitem__, record.ranks), inputs.__getitem__)))
    for ranks in sets:
        drawers: dict[tuple[str | None, Place | None, str], set[int]] = defaultdict(set)
        for rank in ranks:
            for mask in masks[rank]:
                drawers[matching.modules.translate(rank, mask.module), mask.place, mask.drawn_from].add(rank)
        for (module, place, _), alike in drawers.items():
            if module is not None and len(alike) > 1:
                message = (
                    f"{format_ranks(alike).capitalize()} have different samples, but draw the same dropout masks in "
                    f"{format_module(module)}{format_place(place)}. One rank would draw a mask for each sample. Once "
                    "the model is made, seed each data-parallel rank differently."
                )
                yield Caution("same-random-numbers", message, module)


def check_noise(measurements: Measurements) -> CheckOutcome:
    """Data-parallel ranks that draw the same noise for their samples. Replaying it in the reference hides that."""
    reference = measurements.runs.reference
    inputs = (one for step in measurements.by_step for one in reference.step(step)[0].inputs)
    repeated = (one.occasion for one in inputs if one.given == Given.REPEATED and one.occasion.is_drawn)
    # An evaluation may well fix its noise.
    draw = next((occasion for occasion in repeated if not occasion.site.endswith(NO_GRAD)), None)
    if draw is None or all(len(ranks) == 1 for ranks in data_parallel_sets(measurements.alignment.matching)):
        return CheckOutcome()
    message = (
        f"The data-parallel ranks have different samples, but draw the same random numbers for them"
        f"{format_place(draw.place)}. Once the model is made, seed each of them differently."
    )
    return CheckOutcome(warnings=(Caution("same-random-numbers", message),))
