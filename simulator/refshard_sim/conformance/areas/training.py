"""Area `training`: a few steps of a generated model under a generated plan, held to dense torch."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refshard.cases.training import Plan, TrainingCase
from refshard.defects import Defect, Failure, LayoutCase, Observation, ReadsCase, matching
from refshard.defects.training.entry import RELEASES
from refshard.errors import CheckerError, UnavailableError
from refshard.parallel import Holding, holdings, refusals, step_collectives, tensors_of, why_not_predicted
from refshard.parallel.collectives import Issued
from refshard.parallel.shards import layout_of
from refshard.releases import Release
from refshard.strategies import training_cases
from refshard.training import Comparison
from refshard.training.comparison import Measurement, TrainingFinding
from refshard.training.records.reader import Record
from refshard.training.records.schema import START
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import CASE_SECONDS, Check, Side, equal
from refshard_sim.conformance.training.reproducer import reproducer
from refshard_sim.conformance.training.shrinking import simpler
from refshard_sim.ranks.outcome import describe_failures


class TrainingArea(Area[TrainingCase]):
    name = "training"
    classes = ("ddp", "fsdp1", "fsdp2", "hybrid", "tensor", "context", "pipeline", "product", "uneven", "empty", "save")

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[TrainingCase]:
        return training_cases(world_size, ("cpu", "cpu", "cuda") if device == "cpu" else ("cuda",))

    def world_size(self, case: TrainingCase) -> int:
        return case.plan.world_size

    def classify(self, case: TrainingCase) -> set[str]:
        plan = case.plan
        sizes = [{element.size for element in holding.elements.values()} for holding in holdings(case, plan)]
        ways = plan.batches > 1, plan.context > 1, plan.tensor > 1, plan.stages > 1
        holds = {
            plan.data: bool(plan.data),
            "hybrid": plan.replicas > 1 and plan.shards > 1,
            "tensor": plan.tensor > 1,
            "context": plan.context > 1,
            "pipeline": plan.stages > 1,
            "product": sum(ways) > 1,
            "uneven": any(len(size) > 1 for size in sizes),
            "empty": any(0 in size for size in sizes),
            "save": bool(case.save),
        }
        return {name for name, is_true in holds.items() if is_true}

    def check(self, case: TrainingCase, check: Check) -> None:
        if check.release.name not in RELEASES:
            raise UnavailableError(f"its program needs torch {RELEASES[0]} or newer")
        predicted = [holdings(case, plan) for plan in case.plans]
        for holding in (holding for leg in predicted for holding in leg):
            _hold_model_to_meaning(holding, check)
        home = check.worlds
        check.worlds = home.on_gpus if case.device == "cuda" else home.on_cpus
        unmodelled, allowed = why_not_predicted(case, case.plan), "|".join(refusals(case))
        with check.shared_folder() as folder:
            folders = [Path(folder, f"leg{leg}") for leg in range(len(case.legs))]
            call = "conformance.training.records:train_on_ranks", case, folders, unmodelled is None
            # Only the ranks of one stage may have what torch refuses.
            refusing = () if any(plan.stages > 1 for plan in case.plans) else None
            issued = check.on_ranks(*call, may_refuse=allowed, saying=allowed, refusing_ranks=refusing)
            if issued is None:
                return
            outcome = home.on_cpus.run(1, "conformance.training.judging:judge_case", (case, folders), CASE_SECONDS)
            if outcome.failures:
                raise CheckerError("the dense runs", describe_failures(outcome.failures))
            for leg, (comparison, reference, obstacle) in enumerate(outcome.values[0]):
                _enter(comparison, obstacle, leg, case, check)
                if check.mismatches:
                    return
                _hold_shards(predicted[leg], Record(folders[leg]), Record(reference), check)
        if unmodelled:
            check.unchecked.add(f"the collectives, which are not modelled for {unmodelled}")
        else:
            _hold_collectives(issued, case, case.plan, check)

    def defects(self, case: TrainingCase, release: Release) -> tuple[Defect, ...]:
        """The area's own entries, and those that a save or a load of its DTensors meets."""
        plans = [plan for plan in case.plans if case.save and plan.data == "fsdp2" and plan.tensor_style]
        layouts = {layout_of(tensor, plan) for plan in plans for tensor in tensors_of(case.net, plan)}
        moves = (move for layout in layouts for move in (ReadsCase(layout, layout), LayoutCase(layout, scatter=True)))
        return tuple(dict.fromkeys(defect for part in (case, *moves) for defect in matching(part, release)))

    def signature(self, check: Check) -> Hashable:
        """The side, the failure and an error's first words, since a simpler case may raise for another reason."""
        first = check.unexcused[0]
        words = re.findall("[A-Za-z]{2,}", first.message.partition(" raised ")[2].partition("\n")[0])
        return first.side, first.failure, *words[:5]

    def simpler(self, case: TrainingCase) -> Iterator[TrainingCase]:
        return simpler(case)

    def script(self, case: TrainingCase, release: Release) -> str:
        return reproducer(case)


def _hold_model_to_meaning(holding: Holding, check: Check) -> None:
    held = np.concatenate([element.ravel() for element in holding.elements.values()])
    if (np.bincount(held, minlength=math.prod(holding.tensor.shape)) != holding.copies).any():
        check.fail(Side.MODEL, Failure.WRONG_DATA, f"the shards of {holding.tensor.name} do not tile it")


def _enter(comparison: Comparison, obstacle: str | None, leg: int, case: TrainingCase, check: Check) -> None:
    """Enter a comparison's findings in the check. Each must be some ledger entry's symptom by itself."""
    when = "after the load, " if leg else ""
    findings = comparison.findings
    if obstacle == "start":  # A script may have reasons to start from other weights. This program has none.
        findings = [
            TrainingFinding("parameter", "", START, (), str(comparison.inconclusive).partition(". ")[0], "unknown")
        ]
    for finding in findings:
        seen = finding.to_json() | {"step": first_step_off(finding, comparison.measurements)}
        with check.observing(Observation(case, expected=[case.plans[leg]], actual=[seen])):
            check.fail(Side.TORCH, Failure.WRONG_DATA, when + finding.message)
    if comparison.uncompared or comparison.uncompared_buffers:
        left_out = comparison.uncompared | comparison.uncompared_buffers
        check.fail(Side.TORCH, Failure.WRONG_METADATA, f"{when}these cannot be compared: {left_out}")
    elif obstacle in ("edge", "evidence"):
        check.unchecked.add("the values, for which rounding leaves no verdict")
    elif comparison.inconclusive and not findings:
        check.fail(Side.TORCH, Failure.WRONG_METADATA, when + comparison.inconclusive)


def first_step_off(finding: TrainingFinding, measurements: Sequence[Measurement]) -> int:
    """When a fault began to act, which symptoms go by. In a narrow type it may be clear only a step later.

    An earlier step counts if it was too close to call, and this tensor was already off by half as much there.
    """
    gaps = [gap for gap in measurements if gap.kind == finding.kind]
    errors = {gap.step: gap.error for gap in gaps if gap.name == finding.name}
    least = errors.get(finding.step, math.inf) / 2
    return min([finding.step, *(gap.step for gap in gaps if gap.differs and errors.get(gap.step, 0) >= least)])


def _hold_shards(predicted: list[Holding], ranks: Record, reference: Record, check: Check) -> None:
    """Check that each rank starts with the predicted elements, and that its optimizer's state is cut alike."""
    last = ranks.step(ranks.steps)
    for tensor, elements, _ in predicted:
        whole = reference.load(0, reference.start[0].values[tensor.name]).ravel()
        expected = [np.asarray(whole[elements[rank]]) if rank in elements else None for rank in ranks.ranks]
        stored = [part.values.get(tensor.name) for part in ranks.start]
        actual = [tensor and ranks.load(rank, tensor) for rank, tensor in enumerate(stored)]
        check.compare(Side.BEHAVIOUR, Failure.WRONG_DATA, f"the shard of {tensor.name}", expected, actual, _same)
        states = [part.states[tensor.name].tensors if tensor.name in part.states else {} for part in last]
        if tensor.has_gradient:
            sizes = [{math.prod(parts[0].shape) for parts in state.values()} - {0} for state in states]
            wanted = [set() if shard is None else {shard.size} - {0} for shard in expected]
            check.compare(Side.BEHAVIOUR, Failure.WRONG_METADATA, f"the size of {tensor.name}'s state", wanted, sizes)


def _same(expected: Any, actual: Any) -> bool:
    """Equality of shards, where one with no elements may have any shape."""
    return equal(expected, actual) or (
        expected is not None and actual is not None and expected.size == actual.size == 0
    )


def _hold_collectives(issued: list[Counter[Issued]], case: TrainingCase, plan: Plan, check: Check) -> None:
    expected = [sorted(step_collectives(case, plan, rank, check.release).items()) for rank in range(plan.world_size)]
    actual = [sorted(counts.items()) for counts in issued]
    check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, "the collectives of a step, with their counts", expected, actual)


AREA = TrainingArea()
