"""Holding a failed call to the symptoms of entries that other areas have pinned."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from refshard.cases.layouts import RedistributeCase
from refshard.defects import Defect, Failure, Observation
from refshard.defects.aten.entry import CallObservation, is_alike
from refshard.defects.symptom import Replay
from refshard_sim.bridge.private import RELEASE
from refshard_sim.capture.records import Operation
from refshard_sim.conformance.replay.redistribute import replay_redistribute
from refshard_sim.oracle.as_run import on_plain_tensors
from refshard_sim.oracle.known import op_case_of


def shown_entries(
    entries: Sequence[Defect], record: Operation, kind: str, observations: Sequence[CallObservation]
) -> list[Defect]:
    """The entries whose symptom the call's first result shows."""
    seen = [one for observation in observations for one in _as_other_areas_see(observation, record, kind)]
    return [entry for entry in entries if any(map(entry.explains, seen))]


def _as_other_areas_see(seen: CallObservation, record: Operation, kind: str) -> Iterator[Observation]:
    if not all(seen.actual):
        return
    as_op = Observation(
        op_case_of(record, kind),
        actual=[np.asarray(results[0]) for results in seen.actual],
        inputs=seen.given,
        layout=next(iter(seen.results), None),
        same=is_alike,
        report=seen.report,
        replay=_replayed(seen, record),
        compute=lambda arrays: np.asarray((on_plain_tensors(record, arrays) or [None])[0]),
    )
    yield from (replace(as_op, failure=failure) for failure in (Failure.WRONG_DATA, Failure.WRONG_METADATA))


def _replayed(seen: CallObservation, record: Operation) -> Replay:
    """The op on what torch's redistributes make of each operand, with their known defects."""
    moved = []
    for operand, shards in zip(seen.case.operands, seen.given):
        move = RedistributeCase(operand.given, operand.layout, operand.dtype)
        moved.append(replay_redistribute(move, shards, RELEASE).values if operand.moved_from else list(shards.values()))
    results = [on_plain_tensors(record, list(shards)) for shards in zip(*moved)]
    return Replay([np.asarray(result[0]) for result in results if result] if all(results) else ())
