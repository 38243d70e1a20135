"""Writing entries of the area `training`."""

from collections.abc import Callable
from typing import Any

from refshard.cases.training import Block, Net, Plan, TrainingCase
from refshard.defects.entry import Defect
from refshard.defects.symptom import Failure, Observation, Symptom
from refshard.layout.splits import piece_length

RELEASES = ("2.13", "2.16")
"""Those that the area runs on. Its program needs calls that earlier ones lack."""
Predicate = Callable[[TrainingCase, Plan], Any]


def case_of(plan: Plan, *blocks: Block, net: Net | None = None, **fields: Any) -> TrainingCase:
    """With as few samples as the plans can share out."""
    plans = plan, fields.get("next_plan", plan)
    rows = max(leg.batches * leg.accumulation * leg.microbatches for leg in plans)
    return TrainingCase(net or (Net(blocks) if blocks else Net()), plan, **{"rows": rows, **fields})


def has_short_cut(case: TrainingCase, plan: Plan) -> bool:
    """Whether tensor parallelism leaves a rank with nothing of some weight."""
    net = case.net
    cut = net.vocabulary, net.width if plan.embedding_dim else net.vocabulary, *(block.up_width for block in net.blocks)
    return any(has_empty_piece(length, plan.tensor) for length in cut)


def has_empty_piece(length: int, parts: int) -> bool:
    return not piece_length(length, parts, parts - 1)


def has_repeated_block(case: TrainingCase) -> bool:
    return any(block.calls > 1 for block in case.net.blocks)


def is_first_gradient(finding: dict[str, Any]) -> bool:
    return bool(finding["kind"] == "gradient" and finding["step"] == 1)


def is_first_to_show(finding: dict[str, Any], case: TrainingCase) -> bool:
    """Clipping takes a wrong scale out, and bfloat16's rounding may hide what is left for a step or two."""
    is_blunt = case.clips and case.precision in ("bfloat16", "autocast")
    return bool(finding["kind"] == "gradient" and (finding["step"] == 1 or is_blunt))


def error_with(*texts: str) -> str:
    """A pattern for a traceback that matches all of these, in any order. `run` and `compare` go by that alone."""
    return rf"\A(?s:{''.join(f'(?=.*({text}))' for text in texts)})"


def found(text: str, test: Callable[[dict[str, Any], TrainingCase, Plan], Any]) -> Symptom:
    """The symptom that a finding of `compare`'s judge, as JSON, passes a test under the plan that it ran by."""

    def holds(seen: Observation) -> bool:
        return seen.failure is Failure.WRONG_DATA and bool(test(seen.actual[0], seen.case, seen.expected[0]))

    return Symptom(text, holds)


def entry(
    id: str,
    cause: str,
    pinned: TrainingCase,
    predicate: Predicate,
    *,
    error: str = "",
    symptom: Symptom | None = None,
    failures: tuple[Failure, ...] = (Failure.WRONG_DATA,),
    releases: tuple[str, ...] = RELEASES,
    upstream: str | None = None,
) -> Defect:
    """`predicate` holds for a plan that meets the defect. For wrong data, first search torch's tracker."""
    failures = (failures if symptom else ()) + ((Failure.ERROR,) if error else ())

    def applies(case: TrainingCase) -> bool:
        return any(predicate(case, plan) for plan in case.plans)

    def shows(seen: Observation) -> bool:
        is_under_its_plan = not seen.expected or predicate(seen.case, seen.expected[0])
        return bool(is_under_its_plan and symptom and symptom.test and symptom.test(seen))

    return Defect(
        id, "training", cause, releases, failures, pinned, applies, upstream, error,
        symptom=symptom and Symptom(symptom.text, shows),
        was_searched_for=Failure.WRONG_DATA in failures and not upstream,
    )  # fmt: skip
