"""The verdict: FAIL for a difference that no guess of ours could have made, and PASS only on evidence."""

from dataclasses import dataclass, replace

from refshard.training.checks.logged import check_logged
from refshard.training.checks.masks import check_masks, check_noise, recomputation_faults
from refshard.training.checks.rollouts import check_rollouts
from refshard.training.checks.saved import check_saved
from refshard.training.checks.split import check_missed, check_split
from refshard.training.comparison import Caution, CheckOutcome, Obstacle, TrainingFinding
from refshard.training.deciding.doubts import doubt_about, sharper, start_obstacle
from refshard.training.deciding.evidence import Evidence, evidence_of
from refshard.training.deciding.steps import ending_fault, ending_obstacle, failure_of, skipped_step
from refshard.training.measuring.allowances import is_small
from refshard.training.measuring.gaps import Gap
from refshard.training.measuring.measurements import Measurements
from refshard.training.measuring.outputs import Output
from refshard.training.wording import format_share

EDGE = 2.0
"""A difference with no pattern must be this many times its allowance to be a finding."""
_ENOUGH_DRAWS = 3
"""A small tensor's noise is the largest of several steps', and each step is one draw of the jitter."""


@dataclass(frozen=True)
class Verdict:
    """FAIL if anything differs, NO VERDICT if there is an obstacle, and otherwise PASS."""

    measurements: Measurements
    evidence: Evidence
    step: int
    """The last that was looked at."""
    faults: tuple[TrainingFinding, ...] = ()
    """Findings that are complete, and need no diagnosis."""
    gaps: tuple[Gap, ...] = ()
    outputs: tuple[Output, ...] = ()
    obstacle: Obstacle | None = None
    checked: tuple[CheckOutcome, ...] = ()
    marginal: Gap | None = None
    """Of a FAIL: the first difference in an earlier step, which was too close to call."""

    @property
    def is_fail(self) -> bool:
        return bool(self.faults or self.gaps or self.outputs)

    @property
    def warnings(self) -> tuple[Caution, ...]:
        later = (*self.evidence.warnings, *(warning for outcome in self.checked for warning in outcome.warnings))
        return self.measurements.alignment.start.warnings + (() if self.is_fail or self.obstacle else later)


def decide(measurements: Measurements) -> Verdict:
    alignment, evidence = measurements.alignment, evidence_of(measurements)
    if alignment.start.faults:
        return Verdict(measurements, evidence, 0, alignment.start.faults)
    obstacle = start_obstacle(alignment)
    verdict = Verdict(measurements, evidence, 0, obstacle=obstacle) if obstacle else _by_steps(measurements, evidence)
    if measurements.runs.is_resumed:  # The other checks are of whole epochs, or of what both runs have alike.
        return verdict
    # A crash that the reference gets past is certain, whatever is in doubt about the steps before it.
    if not verdict.is_fail and (failure := failure_of(measurements.runs)):
        return Verdict(measurements, evidence, verdict.step, (failure,))
    if verdict.is_fail or verdict.obstacle:
        faults = _faults_of_the_ranks_alone(verdict)
        return Verdict(measurements, evidence, verdict.step, faults) if faults else verdict
    return _with_checks(verdict)


def _faults_of_the_ranks_alone(verdict: Verdict) -> tuple[TrainingFinding, ...]:
    """Faults that show in the candidate's record alone. They may be why the runs could not be compared."""
    measurements = verdict.measurements
    if verdict.obstacle and verdict.step and verdict.obstacle.kind not in ("evidence", "not-finite", "layout"):
        return recomputation_faults(measurements) or check_split(measurements).faults
    # A batch that two ranks have is fed once, and so weighs less in the reference.
    is_fed = verdict.gaps and measurements.runs.feed
    return tuple(fault for fault in check_split(measurements).faults if fault.cause == "same-samples") if is_fed else ()


def _with_checks(verdict: Verdict) -> Verdict:
    checked = tuple(
        check(verdict.measurements)
        for check in (check_masks, check_noise, check_rollouts, check_split, check_missed, check_saved, check_logged)
    )
    return replace(verdict, faults=tuple(fault for outcome in checked for fault in outcome.faults), checked=checked)


def _by_steps(measurements: Measurements, evidence: Evidence) -> Verdict:
    alignment = measurements.alignment
    marginal: Gap | None = None
    for step, gaps in measurements.by_step.items():
        differing = tuple(gap for gap in gaps if gap.differs)
        if not all(gap.is_finite for gap in gaps if gap.kind != "buffer"):
            # The reference steps on the candidate's gradients, so a huge one there overflows its state too.
            differing = tuple(gap for gap in differing if gap.kind == "gradient")
            if not (differing and all(gap.is_finite for gap in gaps if gap.kind == "gradient")):
                break
        outputs = tuple(output for output in measurements.outputs if output.agreement and not output.agreement.holds)
        if fault := skipped_step(measurements, step, differing):
            return Verdict(measurements, evidence, step, (fault,), marginal=marginal)
        if (differing or outputs) and (doubt := doubt_about(measurements, step, differing)):
            return Verdict(measurements, evidence, step, obstacle=doubt)
        if outputs or any(_is_clear(measurements, gap) for gap in differing):
            return Verdict(measurements, evidence, step, gaps=differing, outputs=outputs, marginal=marginal)
        marginal = marginal or next(iter(differing), None)
    last = alignment.last_step
    if evidence.obstacle is None or evidence.obstacle.kind == "evidence":
        fault = skipped_step(measurements, last + 1, ()) or ending_fault(measurements)
        if fault:
            return Verdict(measurements, evidence, last, (fault,), marginal=marginal)
    obstacle = (marginal and _at_the_edge(measurements, marginal)) or _first(
        evidence.obstacle, ending_obstacle(measurements)
    )
    return Verdict(measurements, evidence, marginal.step if marginal else last, obstacle=obstacle)


def _first(of_evidence: Obstacle | None, of_ending: Obstacle | None) -> Obstacle | None:
    """Which obstacle to report. A run that was cut short comes first, as it explains a lack of evidence."""
    return of_ending if of_ending and (of_evidence is None or of_evidence.kind == "evidence") else of_evidence


def _is_clear(measurements: Measurements, gap: Gap) -> bool:
    is_exact = gap.mismatch is not None and not gap.mismatch.is_harmless
    if is_exact or gap.error > EDGE * gap.whole_allowance:
        return True
    # Behind a narrow layer, rounding moves all of a small gradient by one factor.
    pattern = measurements.pattern(gap)
    return pattern is not None and not (pattern.cause == "scaled" and is_small(gap))


def could_be_chance(verdict: Verdict) -> bool:
    """Whether only small gradients differ, in a run so short that the jitter may have left them alone by chance."""
    wrong = _wrong_gaps(verdict, "gradient")
    is_short = verdict.measurements.alignment.last_step < _ENOUGH_DRAWS
    return _turns_on_noise(verdict) and is_short and bool(wrong) and all(map(is_small, wrong))


def could_be_ties(verdict: Verdict) -> bool:
    """Whether what differs first could come from a near tie that fell the other way."""
    if not _turns_on_noise(verdict):
        return False
    patterns = (verdict.measurements.pattern(gap) for gap in _wrong_gaps(verdict, "gradient", "buffer") if gap.pieces)
    is_unexplained = any(found is None or found.cause in ("replicas-differ", "unexpected") for found in patterns)
    return is_unexplained or bool(verdict.outputs)


def _turns_on_noise(verdict: Verdict) -> bool:
    """Whether a better measure of the noise could change the verdict."""
    return not verdict.faults and (verdict.obstacle is None or verdict.obstacle.kind in ("edge", "unseen-samples"))


def _wrong_gaps(verdict: Verdict, *kinds: str) -> list[Gap]:
    return [gap for gap in verdict.measurements.by_step.get(verdict.step, ()) if gap.wrong and gap.kind in kinds]


def _at_the_edge(measurements: Measurements, gap: Gap) -> Obstacle:
    return Obstacle("edge", f"{describe_marginal(gap)} {sharper(measurements.runs)}")


def describe_marginal(gap: Gap) -> str:
    return (
        f"at step {gap.step} the {gap.kind} of {gap.whole.name} is off by "
        f"{format_share(gap.error / (gap.size or gap.error))}, with no pattern, where rounding explains "
        f"{format_share(gap.whole_allowance / (gap.size or gap.error))}. That is too close to call."
    )
