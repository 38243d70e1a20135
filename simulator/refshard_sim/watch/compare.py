"""Running a script on several ranks and on one, and comparing the two.

The reference runs first, for one step, which shows what its tensors are. Then the candidate runs, untouched. Then the
reference runs again, following the candidate, and once more with its rounding disturbed, which measures the noise.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TextIO

from refshard.errors import RefshardError, UnavailableError, own_faults
from refshard.text import counted
from refshard.training.comparison import Comparison, Finding, Parting
from refshard.training.feeding import Feed, Source, feeds
from refshard.training.groups import format_ranks
from refshard.training.judging.judge import judge, judge_start
from refshard.training.judging.runs import Runs, roundoff_of
from refshard.training.judging.samples import data_of
from refshard.training.matching.hints import Hint, Hints, HintsLike, pattern_for, read_hints
from refshard.training.matching.matcher import Matching, match
from refshard.training.records.reader import Record
from refshard.training.records.schema import Place
from refshard_sim import standin
from refshard_sim.capture.training.settings import DEFAULT_STEPS, Jitter, check_steps
from refshard_sim.ranks.script import Job, warm_up
from refshard_sim.ranks.script.launch import TIMEOUT_SECONDS
from refshard_sim.views import Workspace
from refshard_sim.watch.programs import Launcher, ProgramFailedError
from refshard_sim.watch.wrong_ops import with_wrong_op

_FUSED_STRIDES = (2, 3)
_WAYS_ON = (
    "Give the reference the whole batch with --reference-args, or pass --same-data to feed it what the ranks saw."
)


def compare_script(
    script: str | os.PathLike[str],
    args: Sequence[str] = (),
    *,
    nproc: int,
    steps: int = DEFAULT_STEPS,
    reference_args: Sequence[str] | None = None,
    reference_nproc: int = 1,
    reference_script: str | os.PathLike[str] | None = None,
    same_data: bool = False,
    hints: HintsLike = None,
    module: bool = False,
    nnodes: int = 1,
    device: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    output: TextIO | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Run a torchrun script on `nproc` local ranks and on one, for `steps` optimizer steps, and compare the two.

    The `reference_` arguments replace the script, its arguments and the one rank for the reference. With `same_data`
    the reference is fed what the ranks saw. What the script prints on the ranks goes to `output`, if given. No run
    changes the user's files: what each writes is thrown away, or saved with its record in the new folder `keep`.
    """
    candidate = Job(os.fspath(script), tuple(args), nproc, nnodes, module, device)
    reference = Job(
        os.fspath(reference_script or script),
        tuple(args if reference_args is None else reference_args),
        reference_nproc,
        module=module and not (reference_script and os.path.isfile(reference_script)),
        device=device,
    )
    with Workspace(keep) as workspace:
        return compare_jobs(workspace, candidate, reference, steps, same_data, read_hints(hints), timeout, output)


def compare_jobs(
    workspace: Workspace,
    candidate: Job,
    reference: Job,
    steps: int,
    same_data: bool,
    hints: Hints,
    timeout: float,
    output: TextIO | None,
) -> Comparison:
    check_steps(steps)
    warm_up(max(candidate.nproc, reference.nproc))
    launcher = Launcher(workspace, timeout)
    reference, first_step = _first_step(launcher, reference, candidate.nproc // candidate.nnodes)
    try:
        record = launcher.record(candidate, steps, output, "candidate")
    except ProgramFailedError as error:
        return _failure(error, candidate, reference, first_step)
    with own_faults("while comparing the runs", passing=RefshardError):
        comparison = _Session(launcher, reference, first_step, record, hints).compare(same_data)
    comparison.notes += [standin.NOTICE] * launcher.has_used_stand_in
    comparison.findings[:1] = [
        with_wrong_op(each, candidate, record, timeout, workspace) for each in comparison.findings[:1]
    ]
    return comparison


def _first_step(launcher: Launcher, reference: Job, gpus: int) -> tuple[Job, Record]:
    """A script that declines a host with one GPU is tried again as one rank on a host with the candidate's."""
    troubles = []
    for job in [reference, *[replace(reference, gpus=gpus)] * (reference.device is None and gpus > reference.nproc)]:
        try:
            return job, launcher.record(job, 1)
        except ProgramFailedError as error:
            troubles.append(error)
    trouble = next((each for each in troubles if each.result), troubles[0])
    raise UnavailableError(
        f"The reference fails on {counted(reference.nproc, 'rank')}, so there is nothing to compare with. If the "
        f"script's arguments ask for more ranks, replace them with --reference-args.\n{trouble}"
    )


def _failure(error: ProgramFailedError, candidate: Job, reference: Job, first_step: Record) -> Comparison:
    """The script runs as the reference and fails on the ranks, which is a finding of its own."""
    failures = error.result.failures if error.result else {}
    if not failures or any(ending.kind == "lost" for ending in failures.values()):
        raise UnavailableError(f"The run on {counted(candidate.nproc, 'rank')} left no whole record.\n{error}")
    ending = next(iter(failures.values()))
    frame = ending.site.own_frame
    kind = ending.kind if ending.kind in ("error", "exit", "crash") else "hang"
    headline = f"the script fails on {format_ranks(failures)}, though it runs on {counted(reference.nproc, 'rank')}"
    parting = Parting("script", None, frame and Place(*frame[:2]), ("`refshard run` checks each op and collective.",))
    finding = Finding(kind, None, 0, tuple(failures), headline, kind, str(error), parting)
    return Comparison(candidate.nproc, reference.nproc, first_step.headers[0].torch, findings=[finding])


@dataclass
class _Session:
    """The runs of the reference that follow one record of the candidate."""

    launcher: Launcher
    reference: Job
    first_step: Record
    candidate: Record
    hints: Hints

    def compare(self, same_data: bool) -> Comparison:
        matching = match(self.first_step, self.candidate, self.hints)
        start = judge_start(matching)
        if start.findings:
            return start
        data = data_of(matching, self.first_step, 1)
        if same_data and data.is_seen and not data.has_same_samples:
            return self._with_same_data(matching)
        comparison = self._with_fused_guesses(matching, None)
        if comparison.has_other_samples and same_data:
            return self._with_same_data(matching)
        if comparison.has_other_samples:
            comparison.inconclusive = f"{comparison.inconclusive} {_WAYS_ON}"
        return comparison

    def _with_same_data(self, matching: Matching) -> Comparison:
        trouble = "Its batches come neither from a DataLoader nor as its top module's arguments."
        for feed in feeds(self.first_step, self.candidate):
            try:
                comparison = self._with_fused_guesses(matching, feed)
            except UnavailableError as error:
                trouble = f"With {feed.source.value} replaced, it fails.\n{error}"
                continue
            if comparison.has_other_samples or self._lacks_labels(comparison, feed):
                trouble = f"It takes data from elsewhere than {feed.source.value} and its loss function's targets."
                continue
            comparison.notes.append(
                f"The reference was fed what the ranks saw, as {feed.source.value}, so the split of the data was not "
                "checked."
            )
            return comparison
        comparison = judge_start(matching)
        comparison.inconclusive = (
            f"--same-data cannot feed this reference, so give it the whole batch with --reference-args. {trouble}"
        )
        return comparison

    def _lacks_labels(self, comparison: Comparison, feed: Feed) -> bool:
        """A loss that is written by hand has labels that are out of reach, and differs for that reason alone."""
        calls = [call for part in self.candidate.step(1) for call in part.calls]
        parting = comparison.findings[0].parting if comparison.findings else None
        if parting is None or feed.source is Source.LOADER or any(call.targets for call in calls):
            return False
        return parting.phase == "backward" and not parting.is_explained and parting.module in {c.module for c in calls}

    def _with_fused_guesses(self, matching: Matching, feed: Feed | None) -> Comparison:
        """Where ranks drew a weight themselves, any layout under which the runs agree is a right one."""
        hints, comparison = self.hints, self._follow(matching, feed)
        while comparison.doubtful and not hints.for_tensor(comparison.doubtful):
            for guess, outcome in self._fused_guesses(hints, comparison.doubtful, feed):
                if outcome.agreement_length > comparison.agreement_length:
                    hints, comparison = guess, outcome
                    break
            else:
                break
        guessed = [
            f"{name} as {hint.stride} fused" for name, hint in hints.tensors.items() if name not in self.hints.tensors
        ]
        comparison.notes += [
            f"The runs agree further with {', '.join(guessed)} matrices, each cut over the ranks."
        ] * bool(guessed)
        return comparison

    def _fused_guesses(self, hints: Hints, name: str, feed: Feed | None) -> Iterator[tuple[Hints, Comparison]]:
        whole = next(each for each in match(self.first_step, self.candidate, hints).wholes if each.name == name)
        lengths = [own for own, full in zip(whole.candidate[0].held.shape, whole.shape) if own != full]
        for stride in (each for each in _FUSED_STRIDES if lengths and lengths[0] % each == 0):
            guess = replace(hints, tensors=hints.tensors | {pattern_for(name): Hint(stride=stride)})
            yield guess, self._follow(match(self.first_step, self.candidate, guess), feed)

    def _follow(self, matching: Matching, feed: Feed | None) -> Comparison:
        def run(jitter: Jitter | None = None) -> Record:
            try:
                return self.launcher.record(
                    self.reference, self.candidate.steps, follow=matching, feed=feed, jitter=jitter
                )
            except ProgramFailedError as error:
                what = "with its rounding disturbed" if jitter else "after its first step, or from the ranks' weights"
                raise UnavailableError(f"The reference fails {what}.\n{error}") from None

        least = roundoff_of(self.candidate) if roundoff_of(self.candidate) > roundoff_of(self.first_step) else 0.0
        runs = Runs(matching, run(), [run(Jitter(0, least))], is_followed=True)
        comparison = judge(runs)
        if (
            self.launcher.has_met_choices
            and comparison.findings
            and comparison.findings[0].cause in ("unknown", "replicas-differ")
        ):
            # One input of a ReLU or a router that rounds the other way moves a gradient far more than rounding does.
            runs.jittered = [*runs.jittered, *(run(Jitter(1, least, direction)) for direction in (1, -1))]
            comparison = judge(runs)
        if least:
            comparison.notes.append("The ranks compute in a narrower type than the reference, and are held to that.")
        return comparison
