"""Ranks that share out a batch must miss none of it. A fed reference would miss the same samples, and agree."""

from refshard.text import counted
from refshard.training.comparison import Finding, Outcome
from refshard.training.feeding import is_at_an_epochs_end
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.samples import data_of, rows_of


def check_missed(measurements: Measurements) -> Outcome:
    """The record that the tensors were matched with is of a reference that was not fed."""
    runs, matching = measurements.runs, measurements.alignment.matching
    if runs.feed is None or measurements.alignment.last_step < 2 or is_at_an_epochs_end(runs.candidate, 1):
        return Outcome()
    first = data_of(matching, matching.reference, 1)
    ours, theirs, later = map(rows_of, (first.candidate, first.reference, measurements.data(2).candidate))
    are_distinct = len(theirs) == sum(len(call.samples) for call in first.reference)
    # Ranks that take fewer samples in a step come to the rest in the next.
    if not (ours and ours < theirs and are_distinct and later.isdisjoint(theirs)):
        return Outcome()
    headline = f"step 1: {len(theirs - ours):,} of the batch's {counted(len(theirs), 'sample')} reach no rank"
    why = "One rank trains on all of them. Is the batch cut by the ranks twice, or is a remainder left over?"
    return Outcome((Finding("samples", None, 1, tuple(runs.candidate.ranks), headline, "dropped-samples", why),))
