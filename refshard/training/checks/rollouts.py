"""Whether the ranks sampled their rollouts from the reference's model. Replaying their tokens hides that."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refshard.dtypes import Array
from refshard.numerics.noise import MARGIN, assumed_noise
from refshard.text import format_ranks
from refshard.training.comparison import CheckOutcome, TrainingFinding
from refshard.training.feeding import count_rounds
from refshard.training.measuring.measurements import Measurements
from refshard.training.records.reader import Record
from refshard.training.records.schema import Input, InputKind, Occasion
from refshard.training.rollouts import DrawnRows, Rollouts
from refshard.training.runs import Runs
from refshard.training.wording import format_place, format_share

_TOKENS_LOOKED_FOR = 4


class Policy(NamedTuple):
    """One rank's rollout. The error is the median over its tokens, in the log of their probability."""

    occasion: Occasion
    rank: int
    error: float
    allowance: float
    is_trained_on: bool


def check_rollouts(measurements: Measurements) -> CheckOutcome:
    for step in measurements.by_step:
        found = policies(measurements, step)
        if wrong := [policy for policy in found if policy.is_trained_on and policy.error > 2 * policy.allowance]:
            ranks = tuple(sorted({policy.rank for policy in wrong}))
            headline = f"step {step}: the tokens on {format_ranks(ranks)} are sampled from another distribution"
            explanation = (
                f"Those drawn{format_place(wrong[0].occasion.place)} had probabilities that are typically "
                f"{format_share(np.expm1(min(wrong[0].error, 10)))} off the reference's, though the training pass "
                "agrees.\nLook for weights that generation has not been given, or for another temperature."
            )
            return CheckOutcome((TrainingFinding("samples", None, step, ranks, headline, "other-policy", explanation),))
    return CheckOutcome()


def policies(measurements: Measurements, step: int) -> list[Policy]:
    """How far each rank's token probabilities are from the reference's, in this step's replayed rollouts."""
    runs, matching = measurements.runs, measurements.alignment.matching
    draws = _sampled(runs.reference, step)
    if not draws:
        return []
    rollouts = Rollouts(runs.candidate, count_rounds(matching.reference, runs.candidate), is_last_only=False)
    jittered = [_sampled(record, step) for record in runs.jittered]
    logs: dict[object, list[Array]] = defaultdict(list)
    firsts: dict[object, tuple[Occasion, DrawnRows]] = {}
    for occasion, draw in draws.items():
        expected = _log_chances(runs.reference, 0, draw)
        again = (_log_chances(one, 0, own[occasion]) for one, own in zip(runs.jittered, jittered) if occasion in own)
        moved = next((values for values in again if values.shape == expected.shape), expected)
        for share in rollouts.shares(occasion, draw.value.shape):
            key: object = occasion.site, occasion.rollout, share.rank
            firsts.setdefault(key, (occasion, share))
            actual = _log_chances(runs.candidate, share.rank, share.draw)
            logs[key].append(np.stack([actual, expected[share.rows], moved[share.rows]]).reshape(3, -1))
    found = []
    for key, (occasion, share) in firsts.items():
        actual, expected, moved = np.concatenate(logs[key], axis=1)
        error, noise = (float(np.median(np.abs(other - expected))) for other in (actual, moved))
        allowance = MARGIN * max(noise, assumed_noise(runs.roundoff))
        found.append(Policy(occasion, share.rank, error, allowance, _is_trained_on(runs, step, rollouts, share)))
    return found


def _sampled(record: Record, step: int) -> dict[Occasion, Input]:
    """The tokens sampled for a step. The first of them may lie in the record of the step before."""
    parts = (record.step(number)[0] for number in (step - 1, step) if number <= record.steps)
    draws = (one for part in parts for one in part.inputs if one.occasion.kind == InputKind.SAMPLED)
    return {one.occasion: one for one in draws if one.occasion.after == step - 1 and one.chances}


def _log_chances(record: Record, rank: int, draw: Input) -> Array:
    assert draw.chances is not None
    return np.asarray(np.log(np.maximum(record.load(rank, draw.chances), 1e-30)))


def _is_trained_on(runs: Runs, step: int, rollouts: Rollouts, share: DrawnRows) -> bool:
    """Whether at least half of a rollout's rows turn up in the step's samples. An evaluation's rows do not."""
    record, rollout = runs.candidate, rollouts.rollout_of(share)
    draws = [rollout.get(position) for position in range(_TOKENS_LOOKED_FOR)]
    columns = [record.load(share.rank, one.value) for one in draws if one and one.value.shape == share.draw.value.shape]
    if len(columns) < _TOKENS_LOOKED_FOR or columns[0].size != len(columns[0]):
        return False
    stretches = set(_stretches(record, share.rank, step))
    rows = np.column_stack(columns).tolist()
    return 2 * sum(tuple(row) in stretches for row in rows) >= len(rows)


def _stretches(record: Record, rank: int, step: int) -> Iterator[tuple[int, ...]]:
    for stored in (stored for call in record.step(step)[rank].calls for stored in call.arguments.values()):
        if stored.dtype.startswith("int"):
            tokens = record.load(rank, stored).reshape(-1).tolist()
            yield from zip(*(tokens[start:] for start in range(_TOKENS_LOOKED_FOR)))
