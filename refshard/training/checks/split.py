"""How the samples are shared out over the ranks, which feeding them to the reference would hide."""

from collections.abc import Iterator, Sequence

from refshard.text import counted
from refshard.training.checks import epochs as rules
from refshard.training.checks.epochs import RankEpoch, epochs_of
from refshard.training.checks.replicas import data_parallel_sets, grouped, inputs_of
from refshard.training.checks.twins import Twins
from refshard.training.comparison import Caution, CheckOutcome, TrainingFinding
from refshard.training.feeding import is_at_an_epochs_end
from refshard.training.matching.matcher import Matching
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.samples import data_of, rows_of
from refshard.training.records.split import TRAFFIC, CollectivesSeen

Result = TrainingFinding | Caution | str | None
"""A text is a note."""


def check_split(measurements: Measurements) -> CheckOutcome:
    """Check the split of the samples, from the candidate's record and that of a reference that was not fed."""
    if not measurements.runs.candidate.has_updates:
        return CheckOutcome()
    results = list(dict.fromkeys(_results(measurements)))
    return CheckOutcome(
        tuple(result for result in results if isinstance(result, TrainingFinding))[:1],
        tuple(result for result in results if isinstance(result, Caution)),
        tuple(result for result in results if isinstance(result, str)),
    )


def _results(measurements: Measurements) -> Iterator[Result]:
    matching, is_fed = measurements.alignment.matching, measurements.runs.feed is not None
    twins, ours, theirs = Twins(matching), epochs_of(matching.candidate), epochs_of(matching.reference)
    if finding := twins.find():
        is_meant = not is_fed and _may_be_meant(matching, twins, finding.ranks[0], has_loader=bool(ours))
        message = f"{finding.headline.capitalize()}. {finding.explanation}".replace("\n", " ")
        yield Caution("same-samples", message) if is_meant else finding
        return
    for dataset, epochs in ours.items():
        yield from _of_dataset(matching, epochs, theirs[dataset][0] if ours.keys() == theirs.keys() else [])
    if not ours:
        yield rules.repeated_inputs({rank: twins.rows(rank) for rank in data_parallel_sets(matching)[0]})
    if not ours and is_fed:
        yield "The samples come from no DataLoader, so it was not checked that an epoch has each just once."


def _may_be_meant(matching: Matching, twins: Twins, rank: int, has_loader: bool) -> bool:
    """Whether equal samples may be intended: as a benchmark's dummy batch, or on ranks that never communicate."""
    traffic = matching.candidate.channel(TRAFFIC, CollectivesSeen)[rank]
    if traffic and not traffic[0].has_communicated:
        return True
    return twins.has_one_batch(rank) and not (has_loader and _has_other_samples_to_give(matching, rank))


def _has_other_samples_to_give(matching: Matching, rank: int) -> bool:
    streams = (stream for epochs in epochs_of(matching.candidate).values() for stream in epochs[0])
    return any(stream.rank == rank and stream.epoch.fingerprint for stream in streams)


def _of_dataset(matching: Matching, epochs: list[list[RankEpoch]], reference: Sequence[RankEpoch]) -> Iterator[Result]:
    first, record = epochs[0], matching.candidate
    is_whole = all(stream.epoch.is_whole for stream in first)
    if any(stream.epoch.rows for stream in first):
        yield from (rules.repeated_rows(used) for streams in epochs if (used := _in_use(matching, streams)))
        if is_whole and reference and reference[0].epoch.length and not reference[0].epoch.indices:
            yield rules.dropped(first, reference)
        else:
            yield "No whole epoch of the IterableDataset was seen, so it was not checked that one has every sample."
    elif not (is_whole and reference and all(stream.epoch.indices for stream in reference)):
        yield "No whole epoch of a sampler could be read, so it was not checked that one has each sample once."
    elif rules.takes_each_once(reference):
        yield from (rules.repeated(used, reference) for streams in epochs if (used := _in_use(matching, streams)))
        yield rules.dropped(first, reference)
        if len(first) > 1 and not all(stream.epoch.fingerprint for stream in first):
            yield "The ranks' datasets could not be told apart, so samples that two ranks repeat may have passed."
    else:
        yield "On one rank too the sampler does not take each sample once, so the ranks' epoch was not held to that."
    yield from rules.same_order(epochs)
    if len(epochs) == 1 and first[0].epoch.is_shuffled and record.headers[0].final_step is None:
        note = "No second epoch began, so it was not checked that it has another order."
        if first[0].epoch.awaits_set_epoch:
            note += " It will have this one's unless the script calls the sampler's set_epoch, which it has not yet."
        yield note


def _in_use(matching: Matching, streams: Sequence[RankEpoch]) -> list[RankEpoch]:
    """The streams that are trained on. A later stage, or a rank whose peer sends it batches, may ignore its loader."""
    record = matching.candidate
    holders = ({rank for part in whole.candidate for rank in part.held.ranks} for whole in matching.wholes)
    first_stage = next((ranks for ranks in holders if 0 in ranks), set(record.ranks))
    groups = grouped(sorted(first_stage), lambda rank: inputs_of(record, rank) or rank)
    return [stream for stream in streams if stream.rank in {group[0] for group in groups}]


def check_missed(measurements: Measurements) -> CheckOutcome:
    """Ranks that share out a batch must miss none of it. A fed reference would miss the same samples, and agree.

    So this reads the record that the tensors were matched with, whose reference was not fed.
    """
    runs, matching = measurements.runs, measurements.alignment.matching
    if runs.feed is None or measurements.alignment.last_step < 2 or is_at_an_epochs_end(runs.candidate, 1):
        return CheckOutcome()
    first = data_of(matching, matching.reference, 1)
    ours, theirs, later = map(rows_of, (first.candidate, first.reference, measurements.data(2).candidate))
    are_distinct = len(theirs) == sum(len(call.samples) for call in first.reference)
    # Ranks that take fewer samples in a step come to the rest in the next.
    if not (ours and ours < theirs and are_distinct and later.isdisjoint(theirs)):
        return CheckOutcome()
    headline = f"step 1: {len(theirs - ours):,} of the batch's {counted(len(theirs), 'sample')} reach no rank"
    why = "One rank trains on all of them. Is the batch cut by the ranks twice, or is a remainder left over?"
    return CheckOutcome(
        (TrainingFinding("samples", None, 1, tuple(runs.candidate.ranks), headline, "dropped-samples", why),)
    )
