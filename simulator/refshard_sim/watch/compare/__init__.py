"""`refshard compare` on a script: launching its runs, and choosing which further ones a verdict needs."""

import os
from collections.abc import Mapping, Sequence
from typing import TextIO

from refshard.training.comparison import Comparison
from refshard.training.matching.hints import HintsLike, read_hints
from refshard_sim.ranks.script import Job
from refshard_sim.ranks.script.launch import TIMEOUT_SECONDS
from refshard_sim.views import Workspace
from refshard_sim.watch.compare.launching import Launcher
from refshard_sim.watch.compare.precisions import compare_jobs
from refshard_sim.watch.compare.progress import Progress
from refshard_sim.watch.compare.request import Request


def compare_script(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    nproc: int,
    steps: int | None = None,
    reference_args: Sequence[str] | None = None,
    reference_nproc: int = 1,
    reference_script: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    reference_env: Mapping[str, str] | None = None,
    same_data: bool = True,
    precision: str = "both",
    hints: HintsLike = None,
    strict: bool = False,
    module: bool = False,
    nnodes: int = 1,
    device: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    output: TextIO | None = None,
    progress: TextIO | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Run a torchrun script on `nproc` local ranks and on one, and compare the two.

    `steps` is 20 by default, or fewer for a large model. The `reference_` arguments replace the script, its arguments
    and the one rank for the reference. Unless `same_data` is False, the reference is fed what the ranks saw where its
    own samples differ. `precision` is "wide", "native" or "both", and `strict` makes findings of warnings. What the
    script prints on the ranks goes to `output`, and a line every few seconds to `progress`, if given. No run changes
    the user's files: what each writes is thrown away, or saved with its record in the new folder `keep`.
    Both runs get the environment variables in `env`, and the reference those in `reference_env` over them.
    """
    candidate = Job(os.fspath(script), tuple(args), nproc, nnodes, module, device, env=env or {})
    reference = Job(
        os.fspath(reference_script or script),
        tuple(args if reference_args is None else reference_args),
        reference_nproc,
        module=module and not (reference_script and os.path.isfile(reference_script)),
        device=device,
        env={**candidate.env, **(reference_env or {})},
    )
    is_one_program = all(getattr(reference, part) == getattr(candidate, part) for part in ("script", "args", "env"))
    request = Request(candidate, reference, is_one_program, steps, same_data, precision, read_hints(hints), strict)
    with Workspace(keep) as workspace:
        return compare_jobs(Launcher(workspace, timeout, Progress(progress)), request, output)
