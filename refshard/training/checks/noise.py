"""Data-parallel ranks that draw the same noise for their samples. Replaying it in the reference hides that."""

from refshard.training.checks.replicas import data_parallel_sets
from refshard.training.comparison import Caution, Outcome
from refshard.training.measuring.measurements import Measurements
from refshard.training.records.schema import NO_GRAD, Given
from refshard.training.wording import format_place


def check_noise(measurements: Measurements) -> Outcome:
    reference = measurements.runs.reference
    inputs = (one for step in measurements.by_step for one in reference.step(step)[0].inputs)
    repeated = (one.occasion for one in inputs if one.given == Given.REPEATED and one.occasion.is_drawn)
    # An evaluation may well fix its noise.
    draw = next((occasion for occasion in repeated if not occasion.site.endswith(NO_GRAD)), None)
    if draw is None or all(len(ranks) == 1 for ranks in data_parallel_sets(measurements.alignment.matching)):
        return Outcome()
    message = (
        f"The data-parallel ranks have different samples, but draw the same random numbers for them"
        f"{format_place(draw.place)}. Once the model is made, seed each of them differently."
    )
    return Outcome(warnings=(Caution("same-random-numbers", message),))
