"""Whether a difference in training comes from one op that is wrong on its own inputs, as in a defect of torch's."""

import io
from dataclasses import replace

from refshard.training.comparison import TrainingFinding
from refshard.training.records.reader import Record
from refshard_sim.ranks.script import Job
from refshard_sim.watch.compare.launching import WRAPPERS, RunStarter
from refshard_sim.watch.run import MAX_ELEMENTS, watch_job

_OF_THE_SCRIPT = ("summed", "averaged", "unreduced", "one-rank", "missing", "settings", "not-updated", "scaled")
_OF_ONE_OP = ("wrong-value", "wrong-shape", "wrong-dtype", "lost-write", "stale-view", "partial-read")


def with_wrong_op(finding: TrainingFinding, job: Job, record: Record, launcher: RunStarter) -> TrainingFinding:
    """Unless the cause is plain, run the candidate again under `refshard run`'s checks, and add what they find."""
    parting = finding.parting
    if parting is None or finding.kind not in ("gradient", "parameter", "buffer", "output"):
        return finding
    if parting.is_explained and finding.cause in (*_OF_THE_SCRIPT, "unknown"):
        return finding
    if not any(part.has_meshes for part in record.step(finding.step)):
        return finding
    options = finding.step, MAX_ELEMENTS, launcher.is_wide
    job = replace(job, wrapper=f"{WRAPPERS}:capture_first_steps", options=options, preload=(WRAPPERS,))
    view = launcher.workspace.new_view("candidate-ops")
    found = watch_job(replace(job, view=view), launcher.timeout, keep_going=False, output=io.StringIO()).findings
    launcher.workspace.discard(view)
    wrong = next((finding for finding in found if finding.known or finding.kind in _OF_ONE_OP), None)
    if wrong is None:
        return finding
    lines = [f"One op is wrong by itself, at {wrong.site}: {wrong.message}"]
    lines += [f"That is a known defect of torch's: {defect}" for defect in wrong.known]
    parting = replace(parting, lines=(*parting.lines, *lines))
    return replace(finding, parting=parting, known=tuple(defect.id for defect in wrong.known))
