"""Finding a way to feed the reference under which its samples are the ranks'.

each of up to six feeds         the reference and its jittered run, until one feed works
a join or a divisor in doubt    the reference for one step, fed one rank's batch
a batch that has grown          the reference again, with a count or its learning rate grown too
"""

from collections.abc import Iterator
from dataclasses import replace

from refshard.training.comparison import Obstacle
from refshard.training.deciding.fed_doubts import WHOLE_BATCH, other_draws
from refshard.training.deciding.verdict import Verdict
from refshard.training.feeding import FeedPoint, feeds, is_at_an_epochs_end
from refshard_sim.watch.compare.planner import Planner, ReferenceFailsError, ReferencePlan, wants_feeding


def with_feeding(
    planner: Planner, unfed: Verdict, plan: ReferencePlan, is_asked: bool
) -> tuple[Verdict, ReferencePlan]:
    """Try each feed until the samples agree. Under --no-same-data, only a sampler's padding is made up for."""
    troubles, fallback = [], None
    for feed in feeds(plan.start.matching.reference, plan.start.matching.candidate):
        if not (is_asked or (feed.source is FeedPoint.LOADER and _differs_only_by_padding(unfed))):
            break
        try:
            verdict, trial = _fed(planner, replace(plan, feed=feed))
        except ReferenceFailsError as error:
            troubles.append(f"With {feed.source.value} replaced, it fails.\n{error.failure_text}")
            continue
        obstacle = verdict.obstacle
        if obstacle is None or not (wants_feeding(verdict) or verdict.measurements.runs.reference_failure):
            return _with_growth(planner, verdict, trial)
        troubles.append(f"With {feed.source.value} replaced, {obstacle.message}")
        # A reference that fails later, or draws that were not replayed, say more than that the samples differ.
        if wants_feeding(verdict):
            obstacle = other_draws(verdict.measurements, verdict.step) if len(troubles) == 1 else None
        if obstacle and not fallback:
            fallback = replace(verdict, obstacle=obstacle), trial
        else:
            planner.drop(verdict)
    assert unfed.obstacle is not None
    if fallback or unfed.obstacle.kind != "samples":
        return fallback or (unfed, plan)
    why = troubles[0] if troubles else "Its batches come neither from a DataLoader nor as tensors."
    way_on = f"\nIt could not be fed the ranks' samples. {why}" if is_asked else " Or leave out --no-same-data."
    return replace(unfed, obstacle=Obstacle("samples", f"{unfed.obstacle.message} {WHOLE_BATCH}{way_on}")), plan


def _fed(planner: Planner, plan: ReferencePlan) -> tuple[Verdict, ReferencePlan]:
    """The verdict under one feed. If a divisor may be the script's own batch size, one more run tests that."""
    verdict, plan = planner.with_guesses(plan)
    doubt = verdict.obstacle.kind if verdict.obstacle else None
    may_hide = not (doubt or verdict.is_fail) and verdict.measurements.growth.count_to_grow()
    if plan.feed is None or not (doubt in ("count", "mixed") or may_hide):
        return verdict, plan
    alone = replace(plan, feed=replace(plan.feed, is_last_only=True))
    plan = replace(plan, fed_one_rank=planner.follow("reference-fed-one-rank", alone, 1)[1])
    if doubt == "mixed":  # That doubt may have stood in the way of one about a layout or a tie.
        return planner.with_guesses(plan)
    return planner.judge(replace(verdict.measurements.runs, fed_one_rank=plan.fed_one_rank), plan), plan


def _with_growth(planner: Planner, verdict: Verdict, plan: ReferencePlan) -> tuple[Verdict, ReferencePlan]:
    """Let what the script derives from its own batch size follow the batch that it is fed."""
    assert plan.feed is not None
    growth, feed = verdict.measurements.growth, plan.feed
    if plan.fed_one_rank and (site := growth.count_to_grow()):
        feed = replace(feed, growth=growth.factor, counts=frozenset({site}))
    if (verdict.gaps or verdict.obstacle) and (factor := growth.rate_factor()):
        feed = replace(feed, rate_factor=factor)
    return (verdict, plan) if feed is plan.feed else planner.with_guesses(replace(plan, feed=feed))


def _differs_only_by_padding(unfed: Verdict) -> bool:
    """Whether the samples differ only in an epoch's last batch, which a sampler pads or cuts for the ranks."""
    measurements, candidate = unfed.measurements, unfed.measurements.runs.candidate
    if measurements.runs.reference.steps != candidate.steps:
        return False
    for step in range(unfed.step, candidate.steps + 1):
        data = measurements.data(step)
        if not data.is_seen:
            return False
        is_last = is_at_an_epochs_end(candidate, step) or unfed.step < step == candidate.steps
        if not (data.has_same_samples or (is_last and data.differs_by_fewer_than(candidate.world_size))):
            return False
    return True


def notes_on_feeding(plan: ReferencePlan, is_asked: bool) -> Iterator[str]:
    if plan.feed and not is_asked:
        yield "The ranks' sampler pads or cuts an epoch's last batch."
    if plan.feed:
        yield f"The reference was fed what the ranks saw, as {plan.feed.source.value}."
    if plan.feed and plan.feed.counts:
        yield f"The script divides by its own batch size, so the reference's was taken {plan.feed.growth} times."
    if plan.feed and plan.feed.rate_factor != 1:
        yield f"The script scales its learning rate by {plan.feed.rate_factor:.3g}, so the reference's was too."
