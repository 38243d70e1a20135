"""Which of a step's backward passes are in the gradient that the optimizer received, and with what weights."""

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import distance, fit, magnitude
from refshard.text import format_ranks
from refshard.training.matching.wholes import Part
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.patterns import Explanation, Suspect
from refshard.training.records.schema import sample_stride
from refshard.training.runs import Runs

_ELEMENTS_PER_WEIGHT = 3
"""With fewer, some weights would fit whatever was received."""


def sampled(values: Array) -> Array:
    """The elements that a record has of autograd's gradients."""
    return values.reshape(-1)[:: sample_stride(values.size)]


def explain_accumulation(runs: Runs, gap: Gap, suspect: Suspect) -> Explanation | None:
    """How the microbatches' gradients were added up wrongly, if their sum over all ranks is the reference's."""
    piece = max(suspect.wrong, key=lambda piece: piece.region.size)
    rank = piece.ranks[0]
    part = next(part for part in gap.whole.candidate if rank in part.held.ranks)
    terms = _terms(runs, gap, part)
    expected = sampled(part.region.take(suspect.sides.expected))
    if rank not in terms or {own.shape for own in terms.values()} != {(len(terms[rank]), expected.size)}:
        return None
    totals = np.sum(list(terms.values()), axis=0)
    total = totals.sum(axis=0)
    if not distance(expected, total * fit(expected, total)) <= suspect.slack * magnitude(expected):
        return None

    whole = np.full(gap.whole.shape, np.nan)
    piece.region.put(whole, piece.load())
    received = sampled(part.region.take(whole))
    if (weights := _weights(received, totals, suspect.slack)) is not None:
        return _describe_weights(weights)
    weights = _weights(received, np.concatenate([terms[rank], totals - terms[rank]]), suspect.slack)
    if weights is None:
        return None
    own, others = np.split(weights, 2)
    if not own.all() or others.all():
        return None
    text = f"Of {_name_passes(others == 0)}, {format_ranks([rank])} has only its own term: that is never all-reduced."
    return Explanation("unreduced", text)


def _terms(runs: Runs, gap: Gap, part: Part) -> dict[int, Array]:
    """For each rank that holds the same elements, a row for each backward pass."""
    steps = runs.candidate.step(gap.step)
    return {
        rank: runs.candidate.load(rank, stored).astype(np.float64)
        for other in gap.whole.candidate
        if other.region.key == part.region.key
        for rank in other.held.ranks
        if (stored := steps[rank].gradient_terms.get(other.held.name))
    }


def _weights(received: Array, rows: Array, slack: float) -> Array | None:
    """The weight of each row in `received`, scaled so that the largest is 1.

    A weight within rounding of 0 or 1 is made exactly that. None if no weights fit, or if the rows are too alike to
    tell.
    """
    is_held = np.isfinite(received)
    received, basis = received[is_held], rows.T[is_held]
    if len(received) < _ELEMENTS_PER_WEIGHT * len(rows) or np.linalg.matrix_rank(basis) < len(rows):
        return None
    inverse, allowance = np.linalg.pinv(basis), slack * magnitude(received)
    weights, doubts = inverse @ received, allowance * np.linalg.norm(inverse, axis=1)
    most = weights.max()
    if distance(basis @ weights, received) > allowance or doubts.max() >= most / 4:
        return None
    return np.select([abs(weights) <= doubts, most - weights <= 2 * doubts.max()], [0.0, 1.0], weights / most)


def _describe_weights(weights: Array) -> Explanation | None:
    if (weights == 1).all():
        return None
    if np.isin(weights, (0, 1)).all():
        how = f"the optimizer receives nothing of {_name_passes(weights == 0)}"
    else:
        how = f"they are added up with the weights {', '.join(f'{weight:.3g}' for weight in weights)}"
    return Explanation("accumulation", f"Autograd's gradients for the step's microbatches are right, but {how}.")


def _name_passes(is_meant: Array) -> str:
    numbers = [str(at + 1) for at in np.flatnonzero(is_meant)]
    return f"backward {'pass' if len(numbers) == 1 else 'passes'} {', '.join(numbers)} of {len(is_meant)}"
