"""On a rank by itself: the dense runs that follow the ranks' records, and `compare`'s verdict on them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from refshard.cases.training import TrainingCase
from refshard.numerics.rounding import unit_roundoff
from refshard.training import Comparison
from refshard.training.deciding.verdict import could_be_chance, could_be_ties
from refshard.training.following import Following
from refshard.training.matching.hints import read_hints
from refshard.training.matching.matcher import match
from refshard.training.pipeline import judge, report
from refshard.training.records.reader import Record
from refshard.training.runs import Runs, roundoff_of
from refshard.training.start.check import check_start
from refshard_sim.capture.training.settings import FURTHER_JITTER_SEEDS, Jitter
from refshard_sim.conformance.training.records import train_densely


def judge_case(case: TrainingCase, folders: Sequence[Path]) -> list[tuple[Comparison, Path, str | None]]:
    """For each of the ranks' records: the report, its reference's folder, and the kind of any obstacle to a verdict."""
    candidates, hints = list(map(Record, folders)), read_hints(None)

    def dense(name: str, followed: Sequence[Following] = (), jitter: Jitter | None = None) -> list[Record]:
        own = [folder.with_name(f"{folder.name}-{name}") for folder in folders]
        train_densely(case, own, followed, jitter)
        return list(map(Record, own))

    followed = [Following(match(form, ranks, hints)) for form, ranks in zip(dense("form"), candidates)]
    roundoff = roundoff_of(candidates[0])
    jitter = Jitter(0, roundoff if roundoff > unit_roundoff(case.dtype) else 0.0)
    references, jittered = dense("reference", followed), dense("jittered", followed, jitter)
    redrawn: list[list[Record]] = []
    tipped: list[list[Record]] = []
    reports = []
    for leg, (reference, candidate) in enumerate(zip(references, candidates)):
        runs = Runs(reference, candidate, candidate.steps, followed[leg], (jittered[leg],), is_one_program=True)
        start = check_start(match(reference, candidate, hints))
        verdict = judge(runs, start)
        if could_be_chance(verdict):
            draws = (replace(jitter, seed=seed) for seed in FURTHER_JITTER_SEEDS)
            redrawn = redrawn or [dense(f"jittered{draw.seed}", followed, draw) for draw in draws]
            runs = replace(runs, jittered=runs.jittered + tuple(records[leg] for records in redrawn))
            verdict = judge(runs, start)
        if any(block.ends_in_rrelu for block in case.net.blocks) and could_be_ties(verdict):
            ways = (replace(jitter, seed=1, tie_direction=direction) for direction in (1, -1))
            tipped = tipped or [dense(f"tipped{way.tie_direction}", followed, way) for way in ways]
            verdict = judge(replace(runs, tipped=tuple(records[leg] for records in tipped)), start)
        reports.append((report(verdict), reference.folder, verdict.obstacle and verdict.obstacle.kind))
    return reports
