"""Which runs a verdict needs. The judge starts none: it says what stands in a verdict's way, and the planner answers.

always                               the reference for one step, which shows what its tensors are
                                     the candidate, untouched
                                     the reference following it, and beside that with its rounding disturbed
dropout                              the candidate for two steps with dropout on
more noise than the dtype explains   the reference again, undisturbed
only small gradients, in few steps   the reference twice more, with other jitter
a difference with no pattern         the reference twice more, with near ties tipped
a layout that was guessed            the reference under other guesses
other samples or random numbers      those of `feeding`
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from refshard.errors import UnavailableError
from refshard.training.deciding.doubts import doubtful_layout
from refshard.training.deciding.steps import most_steps_as_fed
from refshard.training.deciding.verdict import Verdict, could_be_chance, could_be_ties
from refshard.training.feeding import Feed
from refshard.training.following import Following
from refshard.training.matching.hints import Hint, Hints, pattern_for
from refshard.training.matching.matcher import Matching, match
from refshard.training.measuring.samples import data_of
from refshard.training.pieces import copies
from refshard.training.pipeline import judge, judge_repeated
from refshard.training.records.masks import has_dropout
from refshard.training.records.reader import Record, RecordEnding
from refshard.training.records.schema import START, Given
from refshard.training.runs import MAX_STEPS, Runs, roundoff_of
from refshard.training.start.check import Start, check_start
from refshard_sim.capture.training.settings import FURTHER_JITTER_SEEDS, Fact, Jitter
from refshard_sim.views import View
from refshard_sim.watch.compare.launching import Run, RunSpec, RunStarter
from refshard_sim.watch.compare.request import Request

MOST_GUESSES = 12
"""Layouts that are tried for fused tensors. Every other reason for a further run arises a fixed number of times."""
_FUSED_STRIDES = (2, 3)
_DROPOUT_STEPS = 2
"""The length of the run with dropout on. For a large model it is one step."""


class ReferenceFailsError(UnavailableError):
    def __init__(self, message: str, failure_text: str) -> None:
        super().__init__(f"{message}\n{failure_text}")
        self.failure_text = failure_text


@dataclass(frozen=True)
class ReferencePlan:
    """What the reference is given, and for how many steps."""

    hints: Hints
    start: Start
    steps: int
    feed: Feed | None = None
    fed_one_rank: Record | None = None


class Planner:
    """The further runs for one record of the candidate."""

    def __init__(
        self, launcher: RunStarter, request: Request, steps: int, first_step: Record, run: Run, is_large: bool
    ) -> None:
        assert run.record is not None
        candidate, self._is_large = run.record, is_large
        self._launcher, self._request, self._steps = launcher, request, steps
        self._first_step, self._candidate, self._failure = first_step, candidate, run.failure
        self._with_dropout: Run | None = None
        self._views: dict[Record, View] = {}
        self._guesses_left = MOST_GUESSES
        is_narrower = roundoff_of(candidate) > roundoff_of(first_step)
        self._least_roundoff = roundoff_of(candidate) if is_narrower else 0.0

    def unfed(self) -> tuple[Verdict, ReferencePlan]:
        """The verdict with the reference on its own samples."""
        plan = ReferencePlan(
            self._request.hints, check_start(match(self._first_step, self._candidate, self._request.hints)), self._steps
        )
        if plan.start.faults:
            return judge(Runs(self._first_step, self._candidate, 1), plan.start), plan
        data = data_of(plan.start.matching, self._first_step, 1)
        # If the first samples differ, one step will most likely show it.
        is_brief = data.is_seen and not data.has_same_samples and not self._failure
        verdict, plan = self._attempt(replace(plan, steps=1)) if is_brief else self.with_guesses(plan)
        if is_brief and not wants_feeding(verdict):
            verdict, plan = self.with_guesses(replace(plan, steps=self._steps))
        return verdict, replace(plan, steps=self._steps)

    def with_guesses(self, plan: ReferencePlan) -> tuple[Verdict, ReferencePlan]:
        """The verdict under a plan, trying other layouts for fused weights.

        A layout that makes the runs agree is right.
        """
        verdict, plan = self._attempt(plan)
        while better := self._better_layout(verdict, plan):
            verdict, plan = better
            if not (verdict.is_fail or verdict.obstacle) or (verdict.obstacle and verdict.obstacle.kind != "layout"):
                verdict, plan = self._attempt(replace(plan, steps=self._steps))
        return verdict, plan

    def _better_layout(self, verdict: Verdict, plan: ReferencePlan) -> tuple[Verdict, ReferencePlan] | None:
        for guess in self._fused_guesses(verdict, plan):
            if not self._guesses_left:
                break
            self._guesses_left -= 1
            outcome = self._attempt(guess)
            if _agreement(outcome[0]) > _agreement(verdict):
                return outcome
            self.drop(outcome[0])
        return None

    def _fused_guesses(self, verdict: Verdict, plan: ReferencePlan) -> Iterator[ReferencePlan]:
        name = verdict.obstacle.name if verdict.obstacle and verdict.obstacle.kind == "layout" else None
        whole = next((whole for whole in plan.start.matching.wholes if whole.name == name), None)
        whole = whole or (doubtful_layout(verdict.measurements, verdict.step) if verdict.gaps else None)
        if whole is None or plan.hints.for_tensor(whole.name):
            return
        lengths = [own for own, full in zip(whole.candidate[0].held.shape, whole.shape) if own != full]
        for stride in (stride for stride in _FUSED_STRIDES if lengths and lengths[0] % stride == 0):
            hints = replace(plan.hints, tensors=plan.hints.tensors | {pattern_for(whole.name): Hint(stride=stride)})
            start = check_start(match(plan.start.matching.reference, self._candidate, hints))
            if not start.faults:
                yield replace(plan, hints=hints, start=start, steps=self._steps_to(verdict))

    def _steps_to(self, verdict: Verdict) -> int:
        """How many steps reach the one at which a verdict stopped."""
        return max(1, self._candidate.taken_through(verdict.step))

    def _attempt(self, plan: ReferencePlan) -> tuple[Verdict, ReferencePlan]:
        """A verdict under one plan. The plan comes back with any tensors that the first step did not show."""
        steps = plan.steps
        if plan.feed and plan.steps == self._steps > len(self._candidate.taken_steps):
            # The ranks have ended, and only its own end shows whether the reference would have as soon.
            steps = min(MAX_STEPS, max(steps, most_steps_as_fed(self._candidate) + 1))
        (reference, record), (jittered, jittered_record) = self._with_and_without_jitter(plan, steps)
        if plan.start.matching.is_outgrown_by(record):
            plan = replace(plan, start=check_start(match(record, self._candidate, plan.hints)))
            (reference, record), (jittered, jittered_record) = self._with_and_without_jitter(plan, steps)
        is_whole = plan.steps == self._steps
        runs = Runs(
            record,
            self._candidate,
            plan.steps,
            _following(plan),
            (jittered_record,),
            with_dropout=self._dropout_record(plan.start.matching) if is_whole else None,
            fed_one_rank=plan.fed_one_rank,
            is_one_program=self._request.is_one_program,
            reference_failure=reference.failure
            or (jittered.failure if jittered_record.steps < self._candidate.steps else None),
            candidate_failure=self._failure if is_whole else None,
        )
        verdict = self.judge(runs, plan)
        if could_be_chance(verdict):
            others = (Jitter(seed, self._least_roundoff) for seed in FURTHER_JITTER_SEEDS)
            runs = replace(runs, jittered=runs.jittered + self._disturbed("reference-jittered", plan, others))
            verdict = self.judge(runs, plan)
        if Fact.MET_CHOICES in jittered.facts and could_be_ties(verdict):
            # One input of a ReLU or a router that rounds the other way moves a gradient far more than rounding does.
            ways = (Jitter(1, self._least_roundoff, direction) for direction in (1, -1))
            tipped = self._disturbed("reference-tipped", plan, ways)
            verdict = self.judge(replace(runs, tipped=tipped), plan)
        step = None if self._request.is_repeatable else verdict.measurements.step_to_repeat(verdict.step)
        if step and not wants_feeding(verdict):
            steps = self._candidate.taken_through(step)
            is_replayed = any(one.given not in (Given.OWN, Given.ALIKE) for one in record.step(1)[0].inputs)
            is_repeat = step == self._first_step.steps == 1 and not (plan.start.drawn or plan.feed or is_replayed)
            repeated = self._first_step if is_repeat else self.follow("reference-repeated", plan, steps)[1]
            verdict = judge_repeated(verdict, repeated)
        return verdict, plan

    def judge(self, runs: Runs, plan: ReferencePlan) -> Verdict:
        with self._launcher.progress.during("comparing the records"):
            return judge(runs, plan.start)

    def _with_and_without_jitter(self, plan: ReferencePlan, steps: int) -> list[tuple[Run, Record]]:
        jittered = self._spec("reference-jittered", plan, self._shared(plan), Jitter(0, self._least_roundoff))
        return self._follow_together(self._spec("reference", plan, steps), jittered)

    def _disturbed(self, name: str, plan: ReferencePlan, jitters: Iterable[Jitter]) -> tuple[Record, ...]:
        specs = (self._spec(name, plan, self._shared(plan), jitter) for jitter in jitters)
        return tuple(record for _, record in self._follow_together(*specs))

    def _shared(self, plan: ReferencePlan) -> int:
        """How many steps the reference takes to cover the candidate's, and whatever the script does after its last."""
        taken = self._candidate.taken_steps
        goes_further = self._candidate.steps not in taken[-1:] or self._candidate.ending is RecordEnding.FINISHED
        return min(plan.steps, len(taken) + goes_further)

    def _spec(self, name: str, plan: ReferencePlan, steps: int, jitter: Jitter | None = None) -> RunSpec:
        return RunSpec(name, self._request.reference, steps, _following(plan), jitter)

    def follow(self, name: str, plan: ReferencePlan, steps: int) -> tuple[Run, Record]:
        return self._follow_together(self._spec(name, plan, steps))[0]

    def _follow_together(self, *specs: RunSpec) -> list[tuple[Run, Record]]:
        followed = []
        for spec, run in zip(specs, self._launcher.launch_together(*specs)):
            if run.record is None or not run.record.steps:
                what = "with its rounding disturbed" if spec.jitter else "from the ranks' weights"
                way_on = "If the script checks its own numbers exactly, give that check a tolerance."
                raise ReferenceFailsError(
                    f"The reference fails {what}. {way_on}", run.failure.text if run.failure else ""
                )
            self._views[run.record] = run.view
            followed.append((run, run.record))
        return followed

    def drop(self, trial: Verdict) -> None:
        """Free the disk of a trial that has led nowhere."""
        runs = trial.measurements.runs
        for record in self._views.keys() & {runs.reference, runs.repeated, *runs.jittered, *runs.tipped}:
            self._launcher.workspace.discard(self._views.pop(record))

    def _dropout_record(self, matching: Matching) -> Record | None:
        if self._with_dropout is None and has_dropout(self._candidate, 1):
            steps = 1 if self._is_large else min(_DROPOUT_STEPS, self._steps)
            only = _replicated(matching)
            spec = RunSpec("candidate-with-dropout", self._request.candidate, steps, keeps_dropout=True, only=only)
            self._with_dropout = self._launcher.launch(spec)
        return self._with_dropout.record if self._with_dropout else None

    def notes_on(self, verdict: Verdict, plan: ReferencePlan) -> Iterator[str]:
        guessed = {name: hint for name, hint in plan.hints.tensors.items() if name not in self._request.hints.tensors}
        if guessed:
            fused = ", ".join(f"{name} as {hint.stride} fused" for name, hint in guessed.items())
            yield f"The runs agree further with {fused} matrices, each cut over the ranks."
        if self._least_roundoff and verdict.step:
            yield "The ranks compute or reduce in a narrower type than the reference, and are held to that."
        if self._with_dropout and self._with_dropout.failure and not self._with_dropout.record:
            yield f"With dropout on the ranks fail, so their masks were not checked.\n{self._with_dropout.failure.text}"
        goes_on = self._candidate.ending is RecordEnding.COMPLETE and self._candidate.headers[0].final_step is None
        if goes_on and self._request.steps is None and not (verdict.is_fail or verdict.obstacle):
            yield f"The script goes on after step {verdict.step}. To see what first acts later, raise --steps."


def _replicated(matching: Matching) -> frozenset[str]:
    """The names of the tensors of which several ranks hold the same elements."""
    wholes = (whole for whole in matching.wholes if any(others for _, *others in copies(whole.candidate.values(START))))
    return frozenset(part.held.name for whole in wholes for part in whole.candidate)


def _following(plan: ReferencePlan) -> Following:
    return Following(plan.start.matching, plan.start.left_alone, plan.feed)


def wants_feeding(verdict: Verdict) -> bool:
    return verdict.obstacle is not None and verdict.obstacle.kind in ("samples", "unseen-samples", "draws", "mixed")


def _agreement(verdict: Verdict) -> tuple[float, float]:
    """How far the runs get before they part: the step, and how many activations agree in it."""
    if not verdict.gaps and not (verdict.obstacle and verdict.obstacle.kind == "layout"):
        return verdict.step + 1, 0
    trace = verdict.measurements.trace(verdict.step)
    return verdict.step, sum(found.holds for _, found in trace.forward_points) if trace.forward else float("inf")
