"""`refshard compare` on a script: launching its runs, and choosing which further ones a verdict needs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TextIO

from refshard.errors import InputError
from refshard.training.comparison import Comparison
from refshard.training.matching.hints import HintsLike, read_hints
from refshard_sim import standin
from refshard_sim.ranks.launchers import job_from_line, on_ranks
from refshard_sim.ranks.processes import check_world_size
from refshard_sim.ranks.script import SpawnsError
from refshard_sim.ranks.script.gpus import placed_on_gpus
from refshard_sim.ranks.script.launch import TIMEOUT_SECONDS
from refshard_sim.views import Workspace
from refshard_sim.watch.compare.arguments import edited
from refshard_sim.watch.compare.launching import RunStarter
from refshard_sim.watch.compare.precisions import compare_jobs
from refshard_sim.watch.compare.progress import ProgressLines
from refshard_sim.watch.compare.request import Request, Resume


def compare_script(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    nproc: int | None = None,
    steps: int | None = None,
    reference_args: Sequence[str] | None = None,
    reference_set: Sequence[str] = (),
    reference_drop: Sequence[str] = (),
    reference_nproc: int = 1,
    reference_script: str | os.PathLike[str] | None = None,
    resume: bool = False,
    resume_args: Sequence[str] = (),
    resume_nproc: int | None = None,
    env: Mapping[str, str] | None = None,
    reference_env: Mapping[str, str] | None = None,
    candidate_nproc: int | None = None,
    candidate_env: Mapping[str, str] | None = None,
    same_data: bool = True,
    precision: str = "both",
    hints: HintsLike = None,
    strict: bool = False,
    module: bool = False,
    nnodes: int | None = None,
    device: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    output: TextIO | None = None,
    progress: TextIO | None = None,
    keep: str | os.PathLike[str] | None = None,
    launcher: RunStarter | None = None,
) -> Comparison:
    """Run a torchrun script on `nproc` local ranks and on one, and compare the two.

    `script` may be a launch line, or its first word. The ranks are then the line's, and otherwise 4 by default.
    `steps` is 20 by default, or fewer for a large model. The `reference_` arguments replace the script, its arguments
    and the one rank for the reference. Unless `same_data` is False, the reference is fed what the ranks saw where its
    own samples differ. `precision` is "wide", "native" or "both", and `strict` makes findings of warnings. What the
    script prints on the ranks goes to `output`, and a line every few seconds to `progress`, if given. No run changes
    the user's files: what each writes is thrown away, or saved with its record in the new folder `keep`.
    Both runs get the environment variables in `env`, and the reference those in `reference_env` over them.
    `reference_set` changes or adds single arguments, as in `["--tp 1"]`, and `reference_drop` removes some.
    `candidate_nproc` replaces the line's ranks, and `candidate_env` is for the candidate alone.
    Comparisons that are given one `launcher` share its runs, and take its timeout, progress and files.

    With `resume`, the script is held to itself instead: it is interrupted once it has saved, and launched again among
    its files, with `resume_args` added and on `resume_nproc` ranks. Either of those implies `resume`.
    """
    candidate = job_from_line(script, args, nproc=nproc, nnodes=nnodes, module=module, device=device, env=env)
    as_launched = reference = on_ranks(candidate, reference_nproc)
    if reference_script:
        is_module = candidate.module and not os.path.isfile(reference_script)
        reference = replace(reference, script=os.fspath(reference_script), module=is_module)
    words = edited(candidate.args if reference_args is None else reference_args, reference_set, reference_drop)
    reference = replace(reference, args=tuple(words), env={**reference.env, **(reference_env or {})})
    if candidate_nproc is not None:
        candidate = on_ranks(candidate, candidate_nproc)
    candidate = replace(candidate, env={**candidate.env, **(candidate_env or {})})
    is_one_program = reference == replace(as_launched, env={**as_launched.env, **(candidate_env or {})})
    again = Resume(tuple(resume_args), resume_nproc) if resume or resume_args or resume_nproc is not None else None
    has_reference = reference_args is not None or reference_set or reference_drop or reference_script or reference_env
    if again and (has_reference or reference_nproc != 1):
        raise InputError("--resume holds the script to its own uninterrupted run, so it takes no --reference- option.")
    if resume_nproc is not None:
        check_world_size(resume_nproc)
    if is_one_program and not again and nproc is candidate_nproc is None and candidate.nproc == reference.nproc == 1:
        raise InputError(
            "The line starts one rank, as the reference does, so there is nothing to compare. Ask for more in the "
            "line, as with torchrun's --nproc-per-node or accelerate's --multi_gpu --num_processes."
        )
    request = Request(
        candidate, reference, is_one_program, steps, same_data, precision, read_hints(hints), strict, again
    )
    if launcher:
        return _following_spawns(launcher, request, output)
    with Workspace(keep) as workspace:
        return _following_spawns(RunStarter(workspace, timeout, ProgressLines(progress)), request, output)


def _following_spawns(launcher: RunStarter, request: Request, output: TextIO | None) -> Comparison:
    """Start again once a script is seen to start its own ranks. Some do so only where they find several GPUs."""
    try:
        comparison = _on_one_kind_of_device(launcher, request, output)
    except SpawnsError as error:
        seen = error.job
        candidate, reference = (
            replace(job, spawns=True) if job.script == seen.script and job.nproc >= seen.nproc else job
            for job in (request.candidate, request.reference)
        )
        return _following_spawns(launcher, replace(request, candidate=candidate, reference=reference), output)
    if request.candidate.spawns:
        return replace(comparison, notes=[*comparison.notes, SpawnsError.NOTE])
    return comparison


def _on_one_kind_of_device(launcher: RunStarter, request: Request, output: TextIO | None) -> Comparison:
    """Put every run on real GPUs or none, since their kernels and the CPU's round differently."""
    if request.candidate.device != "cuda":
        return compare_jobs(launcher, request, output)
    candidate, reference = request.candidate, request.reference
    resumed = on_ranks(candidate, (request.resume and request.resume.nproc) or candidate.nproc)
    note = standin.ON_REAL_GPUS
    if not all(map(placed_on_gpus, (candidate, reference, resumed))):
        request = replace(request, candidate=replace(candidate, device=None), reference=replace(reference, device=None))
        note = "This host's GPUs cannot take all the ranks, so no run used one."
    comparison = compare_jobs(launcher, request, output)
    return replace(comparison, notes=[*comparison.notes, note])
