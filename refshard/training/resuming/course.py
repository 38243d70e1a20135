"""Whether a resumed run goes on as the first did: with its settings, its samples and its random numbers, to its end."""

from collections.abc import Callable, Iterator

from refshard.text import counted
from refshard.training.comparison import TrainingFinding
from refshard.training.matching.held import digest
from refshard.training.measuring.exact import other_settings
from refshard.training.measuring.samples import StepData, data_of
from refshard.training.records.reader import Record, RecordEnding
from refshard.training.records.saves import SAVES, Save
from refshard.training.records.schema import START, Input, InputKind, Stored
from refshard.training.resuming.files import MISSING
from refshard.training.resuming.seam import Seam
from refshard.training.resuming.window import StepWindow

_OF_A_SCHEDULE = ("last_epoch", "scheduler", "last_batch_iteration")
_OF_A_SCALER = ("_growth_tracker", "scaler", "loss_scale")
_OF_A_LOADER = ("loader", "sampler", "consumed", "cursor", "position", "batch_idx", "epoch")


def has_same_ranks(seam: Seam) -> bool:
    return seam.first.world_size == seam.resumed.world_size


def lost_settings(seam: Seam, step: int) -> Iterator[TrainingFinding]:
    theirs, ours = (record.step(step)[0].loss_scale for record in (seam.matching.reference, seam.resumed))
    # Where float16 overflows depends on the ranks, and so does the scale from then on.
    if theirs != ours and (step == 1 or has_same_ranks(seam)):
        how = f"At step {seam.after + step} it is {ours or 'none'}, and the first run's is {theirs or 'none'}."
        where = seam.files.on_entry(_OF_A_SCALER, "a gradient scaler's")
        yield seam.finding("settings", "settings", "the loss scale was not restored", how, where, step=step)
    for whole in seam.matching.wholes:
        if found := other_settings(whole.candidate, whole.reference, step):
            text = found.text.replace("The optimizer's", "its").replace("the reference's", "the first run's")
            where = seam.files.on_entry(_OF_A_SCHEDULE, "a scheduler's")
            what, how = "the optimizer's settings were not restored", f"At step {seam.after + step} {text}"
            yield seam.finding("settings", "settings", what, how, where, name=whole.name, step=step, ranks=found.ranks)
            return


def has_other_samples(seam: Seam, step: int) -> bool:
    data = data_of(seam.matching, seam.matching.reference, step)
    return data.is_seen and not (data.has_same_samples and data.mispairing() is None)


def source_of_samples(seam: Seam, step: int) -> int | None:
    """The first run's step, nearest to the right one, that had the samples which the resumed run has in this one."""
    ours, right = data_of(seam.matching, seam.matching.reference, step).candidate, seam.after + step
    for other in sorted(range(1, seam.first.steps + 1), key=lambda other: abs(other - right)):
        data = StepData(data_of(seam.matching, StepWindow(seam.first, other - 1, 1), 1).reference, ours)
        if data.is_seen and data.has_same_samples:
            return other
    return None


def lost_data(seam: Seam, step: int) -> Iterator[TrainingFinding]:
    """A finding if the place in the data was lost. On other ranks, only another step's samples prove that."""
    source, right = source_of_samples(seam, step), seam.after + step
    if source is None and not has_same_ranks(seam):
        return
    if source is None and _is_noise_on_the_same_data(seam, step):
        yield lost_randomness(seam, step)
        return
    what, where = "the place in the data was not restored", seam.files.on_entry(_OF_A_LOADER, "a loader's place")
    how = f"Step {right} has the samples that the first run had in step {source}."
    if source is None:
        data = data_of(seam.matching, seam.matching.reference, step).describe_samples()
        data = data.replace("the ranks", "it").replace("the reference", "the first run")
        how = f"Step {right} has other samples: {data}. Restore the sampler, and all that loading draws from."
    elif source == right:
        how = f"Step {right} has the first run's samples, with other labels, positions or masks."
    elif abs(source - right) == 1:
        what = f"step {source} is repeated" if source < right else f"step {right} is skipped"
        where = "The count of steps or of batches is off by one, as it is saved or as it is loaded."
    yield seam.finding("samples", "data", what, how, where, step=step)


def _digests(record: Record, tensors: Iterator[tuple[int, Stored]]) -> set[bytes]:
    return {digest(record.load(rank, stored)) for rank, stored in tensors}


def _inputs(record: Record, step: int, is_wanted: Callable[[Input], bool]) -> set[bytes]:
    parts = enumerate(record.step(step))
    return _digests(record, ((rank, one.value) for rank, part in parts for one in part.inputs if is_wanted(one)))


def _is_noise(one: Input) -> bool:
    return one.occasion.is_drawn and "float" in one.value.dtype


def _has_other_noise(seam: Seam, step: int) -> bool:
    """Whether the step draws other noise. The draws that a resumed run repeats at its start are allowed for."""
    theirs, ours = (_inputs(record, step, _is_noise) for record in (seam.matching.reference, seam.resumed))
    later = _inputs(seam.resumed, step, lambda one: _is_noise(one) and not one.occasion.is_early)
    return not later <= theirs <= ours


def _batches(record: Record, steps: range) -> set[bytes]:
    """A hash of the last batch that each rank fetched in each step. A resumed run may first drop some."""
    parts = ((rank, part) for step in steps if 0 < step <= record.steps for rank, part in enumerate(record.step(step)))
    last = ((rank, batch) for rank, part in parts for batch in part.batches[-1:])
    return _digests(record, ((rank, stored) for rank, batch in last for stored in batch.tensors.values()))


def _is_noise_on_the_same_data(seam: Seam, step: int) -> bool:
    runs, right = (seam.matching.reference, seam.resumed), seam.after + step
    has_other_noise = _has_other_noise(seam, step)
    if batches := _batches(seam.resumed, range(step, step + 1)):
        # Numpy's noise is seen only as it enters torch, so it takes a loader to tell it from data.
        theirs, ours = (_inputs(record, step, lambda one: one.occasion.kind == InputKind.IMPORTED) for record in runs)
        is_same_data = batches <= _batches(seam.first, range(right - 1, right + 2))
        return is_same_data and (has_other_noise or not theirs <= ours)
    if not has_other_noise:
        return False
    theirs, ours = (_inputs(record, step, lambda one: not one.occasion.is_drawn) for record in runs)
    return not ours or not ours.isdisjoint(theirs)


def draws_otherwise(seam: Seam, step: int) -> bool:
    runs = seam.matching.reference, seam.resumed
    theirs, ours = ([part.drawn_to for part in record.step(step)] for record in runs)
    return (any(theirs) and theirs != ours) or _has_other_noise(seam, step)


def lost_randomness(seam: Seam, step: int) -> TrainingFinding:
    how = f"Step {seam.after + step} draws other dropout masks or noise than it did in the first run."
    saves = [[save for save in own if save.step == seam.after] for own in seam.first.channel(SAVES, Save)]
    states = (own[-1].generators for own in saves if own)
    found = [seam.files.holder([bytes.fromhex(state)]) for own in states for state in own]
    if not any(found):
        where = MISSING.replace("It is", "The state of torch's generators is")
    else:
        where = (
            f"The checkpoint has a state of torch's generators ({next(filter(None, found))}), so that was not loaded, "
            "or is not each rank's own, or the script draws from another. Making a DataLoader's iterator draws too."
        )
    return seam.finding("random", "random", "the random numbers were not restored", how, where, step=step)


def other_end(seam: Seam, resumed: Record) -> Iterator[TrainingFinding]:
    """A finding if the resumed run ends at another step than the first. `resumed` is its whole record."""
    first, end = seam.first, seam.after + (resumed.steps if resumed.has_updates else START)
    is_early = resumed.ending is RecordEnding.FINISHED and end < first.steps
    if is_early or (first.ending is RecordEnding.FINISHED and end > first.steps):
        what = f"the script ends after step {end}" if is_early else f"the script goes on past step {first.steps}"
        more = "" if first.ending is RecordEnding.FINISHED else " or more"
        how = f"The first run takes {counted(first.steps, 'step')}{more}, so the count of steps was not restored."
        yield seam.finding("steps", "settings", what, how, step=min(end, first.steps) + 1 - seam.after)
