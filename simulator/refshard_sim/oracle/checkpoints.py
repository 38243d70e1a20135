"""Judging a save or load, from what each rank saw when it held its tensors against the files."""

import contextlib
from collections.abc import Iterable

import torch

from refshard.cases.layouts import ReadsCase
from refshard.defects import Defect, Failure, matching
from refshard.errors import RefshardError
from refshard.layout import Layout
from refshard.releases import nearest_release
from refshard.text import counted
from refshard_sim.bridge.snapshots import Form, layout_for
from refshard_sim.capture.records import CheckpointUse, ShardComparison
from refshard_sim.oracle.report import Finding, Report
from refshard_sim.ranks.sites import short_path

_PER_RANK_VALUES = "a plain tensor that differs between ranks, of which only one rank's is saved"


def check_checkpoint(use: CheckpointUse, report: Report) -> Finding | None:
    """Count each tensor in `report`. The finding describes the first that is wrong."""
    wrong: dict[str, dict[int, ShardComparison]] = {}
    for key, by_rank in use.comparisons.items():
        problems = {rank: record for rank, record in by_rank.items() if record.problem}
        gap = next((record.gap for record in by_rank.values() if record.gap), None)
        is_plain = not any(record.is_damaged or (record.form and record.form.ranks) for record in by_rank.values())
        if use.direction == "save" and is_plain and 0 < len(problems) < len(by_rank):
            problems, gap = {}, _PER_RANK_VALUES
        if problems:
            wrong[key] = problems
        if gap and not problems:
            report.note_unchecked(use.direction, gap, use.site)
        else:
            report.checked[use.direction] += 1
    return _finding(use, wrong) if wrong else None


def _finding(use: CheckpointUse, wrong: dict[str, dict[int, ShardComparison]]) -> Finding:
    key, problems = next(iter(wrong.items()))
    first = problems[min(problems)]
    forms = list(dict.fromkeys(record.form for by_rank in wrong.values() for record in by_rank.values() if record.form))
    verb = "saved to" if use.direction == "save" else "loaded from"
    more = f" {counted(len(wrong) - 1, 'other tensor')} too." if len(wrong) > 1 else ""
    return Finding(
        f"wrong-{use.direction}",
        f"{key} is wrongly {verb} {short_path(use.folder)}, with no error: {first.problem}.{more}",
        use.site,
        tuple(sorted(problems)),
        use.serial,
        f"dcp.{use.direction}",
        tuple(map(str, forms)),
        checkpoint_defects(use.direction, forms, Failure.WRONG_DATA),
    )


def checkpoint_defects(direction: str, forms: Iterable[Form], failure: Failure, report: str = "") -> tuple[Defect, ...]:
    """The ledger's entries for failing so, when saving from these layouts or loading into them."""
    found: dict[str, Defect] = {}
    for form in {form for form in forms if form.ranks and not form.gap}:
        with contextlib.suppress(RefshardError):  # The model refuses some of what torch attempts.
            layout = layout_for(form)
            whole = Layout(layout.shape, layout.mesh, ",".join("R" * layout.mesh.ndim))
            case = ReadsCase(layout, whole) if direction == "save" else ReadsCase(whole, layout)
            entries = matching(case, nearest_release(torch.__version__))
            found |= {entry.id: entry for entry in entries if entry.excuses(failure, report)}
    return tuple(found[name] for name in sorted(found))
