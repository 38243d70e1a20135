"""`assert_trains_alike`: `refshard compare` for a function."""

import os
from collections.abc import Callable, Sequence

from refshard.training import Comparison
from refshard.training.matching.hints import HintsLike, read_hints
from refshard.training.wording import describe
from refshard_sim.ranks.script import Job
from refshard_sim.ranks.script.launch import TIMEOUT_SECONDS
from refshard_sim.ranks.shipping import pack_call
from refshard_sim.views import Workspace
from refshard_sim.watch.compare.launching import RunStarter
from refshard_sim.watch.compare.precisions import compare_jobs
from refshard_sim.watch.compare.request import Request

__tracebackhide__ = True

_CALLER = "refshard_sim.testing.training_rank"


def assert_trains_alike(
    train: Callable[..., object],
    *args: object,
    nproc: int = 4,
    steps: int | None = None,
    reference: Callable[..., object] | None = None,
    reference_args: Sequence[object] | None = None,
    reference_nproc: int = 1,
    same_data: bool = True,
    precision: str = "both",
    hints: HintsLike = None,
    strict: bool = False,
    device: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    keep: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Assert that `train(*args)` trains on `nproc` ranks as it does on one. The default process group is ready.

    It fails for a finding, and also if there is no verdict. The other arguments are those of
    `refshard compare`, with the function `reference` in the place of another script.
    """
    calls = [(train, args), (reference or train, args if reference_args is None else tuple(reference_args))]
    with Workspace(keep) as workspace:
        jobs = []
        for at, (call, ranks) in enumerate(zip(calls, (nproc, reference_nproc))):
            file = workspace.folder / f"call-{at}"
            file.write_bytes(pack_call(*call))
            jobs.append(Job(_CALLER, (str(file),), ranks, module=True, device=device))
        is_one_program = reference is None and reference_args is None
        request = Request(jobs[0], jobs[1], is_one_program, steps, same_data, precision, read_hints(hints), strict)
        comparison = compare_jobs(RunStarter(workspace, timeout), request)
    if comparison.exit_status:
        raise AssertionError("\n".join(describe(comparison)))
    return comparison
