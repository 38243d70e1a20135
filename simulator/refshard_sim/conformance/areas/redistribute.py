"""Area `redistribute`: each rank's shard, and the collectives that torch really issues."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from refshard import strategies
from refshard.arrays import DistArray
from refshard.cases.layouts import Flaw, RedistributeCase
from refshard.defects import Defect, Failure, matching
from refshard.defects.symptom import Observation
from refshard.dtypes import Array, as_dtype
from refshard.errors import UnsupportedError
from refshard.execution.steps import run_steps
from refshard.layout.meaning import shard_of, value_of
from refshard.layout.reductions import check_reducible
from refshard.redistribute import Collective, RedistributePlan, Step, plan_redistribute
from refshard.redistribute.refusals import backend_limit, check_public_target
from refshard.redistribute.traffic import buffer_shapes
from refshard.releases import Release
from refshard_sim.conformance import scripts
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.classes import LAYOUT_CLASSES, layout_classes
from refshard_sim.conformance.redistribute_cases import (
    redistribute_cases,
    redistribute_script,
    runnable,
    spec_lines,
    topology_of,
    torch_plan_of,
)
from refshard_sim.conformance.replay.redistribute import every_step_is_right, replay_redistribute
from refshard_sim.conformance.values import hold_to_meaning, same_values, source_shards, term_dtype

REFUSALS = (
    "even sharding|only support replicate to|only Shard to Partial|unable to be interpreted into a|"
    "Unsupported Float8|Float8 dtypes|fp8|FP8|invalid argument|"
    "internal use only|not supported|unsupported|Invalid scalar type|not implemented for|Cannot use ReduceOp|"
    "does not support|can't be cast to the desired output type|Float8_e8m0fnu without overflow"
)


def _public_refusal(case: RedistributeCase, release: Release) -> UnsupportedError | None:
    try:
        check_public_target(case.src, case.dst, release)
    except UnsupportedError as refusal:
        return refusal
    return None


def _is_public(case: RedistributeCase, release: Release) -> bool:
    """Whether to call `DTensor.redistribute`. Most of the Partial targets that it refuses go to what ops call."""
    return case.as_strided and (not _public_refusal(case, release) or case.src.numel % 4 == 1)


def _plan(case: RedistributeCase, planner: str, release: Release) -> RedistributePlan:
    return plan_redistribute(
        case.src, case.dst, dtype=case.dtype, topology=topology_of(case), planner=planner, torch=release.name
    )


def _hold_result(check: Check, side: Side, plan: RedistributePlan, shards: Sequence[Array], value: Array) -> bool:
    """Hold a plan's result to the meaning. Its dtype must stay, unless it has terms of a sum made by division."""
    if shards[plan.dst.mesh.members[0]].dtype != value.dtype:
        value = value.astype(term_dtype(plan.dst, value.dtype, check))
    return hold_to_meaning(check, side, shards, plan.dst, value, reduced=bool(plan.src.partials))


def _observation(case: RedistributeCase, shards: dict[int, Array], check: Check) -> Observation:
    if not check.defects:
        return Observation(case)
    is_public = _is_public(case, check.release)
    return Observation(case, replay=replay_redistribute(case, shards, check.release, check.backend, is_public))


def expected_collectives(steps: Sequence[Step], world_size: int) -> list[list[tuple[str, tuple[int, ...], int]]]:
    """What each rank should issue: the kind, the group, and the bytes handed in."""
    issued: list[list[tuple[str, tuple[int, ...], int]]] = [[] for _ in range(world_size)]
    for step in (step for step in steps if step.collective is not Collective.NONE):
        sizes = (buffer_shapes(step).prod(axis=1) * step.dtype.itemsize).tolist()
        apart = expected_collectives(step.unmerged, world_size)
        for group in step.src.mesh.groups(step.mesh_dims):
            for rank in group:
                merged = [(step.collective.value, tuple(sorted(group)), sizes[rank])]
                issued[rank] += apart[rank] if rank in step.unmerged_ranks else merged
    return issued


class RedistributeArea(Area[RedistributeCase]):
    name = "redistribute"
    classes = LAYOUT_CLASSES

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[RedistributeCase]:
        return redistribute_cases(world_size, device, strategies.shapes())

    def world_size(self, case: RedistributeCase) -> int:
        return case.src.mesh.world_size

    def classify(self, case: RedistributeCase) -> set[str]:
        return layout_classes(case.src, case.dst)

    def defects(self, case: RedistributeCase, release: Release) -> tuple[Defect, ...]:
        case = runnable(case, release)
        if _is_public(case, release) and _public_refusal(case, release):
            return ()
        return matching(torch_plan_of(case, release).diagnose(case), release)

    def check(self, case: RedistributeCase, check: Check) -> None:
        case = runnable(case, check.release, check.device, check.unchecked)
        shards = source_shards(case.src, case.dst, case.dtype)
        try:
            if _is_public(case, check.release):
                check_public_target(case.src, case.dst, check.release)
            plan = _plan(case, "graph" if case.min_cost else "torch", check.release)
        except UnsupportedError as refusal:
            with check.observing(_observation(case, shards, check)):
                self._run_torch(case, shards, check, refusal=refusal)
            return
        try:
            value = value_of(shards, case.src)
            for reduce_op in case.dst.partials.values():
                check_reducible(reduce_op, as_dtype(case.dtype))
        except UnsupportedError:
            check.unchecked.add("values, where a Partial that is never reduced has no meaning for the dtype")
            value = None
        ours = self._run_model(plan, shards, value, check)
        if value is not None and not ("avg" in case.src.partials.values() and as_dtype(case.dtype).kind in "iub"):
            self._run_model(_plan(case, "direct", check.release), shards, value, check)
        torch_plan = torch_plan_of(case, check.release)
        if Flaw.OWNERSHIP in torch_plan.flaws and every_step_is_right(case, check.release):
            check.fail(Side.MODEL, Failure.WRONG_PLAN, "the model finds torch's plan unsound, but every step is right")
        observation = _observation(case, shards, check)
        with check.observing(observation):
            limit = backend_limit(torch_plan.attempted, check.backend, check.release)
            seen = self._run_torch(case, shards, check, may_refuse=limit)
        if seen is not None:
            with check.observing(replace(observation, actual=[answer["shard"] for answer in seen])):
                self._compare(plan, value, ours, seen, check)

    def _run_model(
        self, plan: RedistributePlan, shards: dict[int, Array], value: Array | None, check: Check
    ) -> list[Array]:
        result = DistArray(plan.dst, run_steps(plan.steps, shards)).locals()
        if value is not None:
            _hold_result(check, Side.MODEL, plan, result, value)
        return result

    def _run_torch(
        self, case: RedistributeCase, shards: dict[int, Array], check: Check, **refusals: Any
    ) -> list[Any] | None:
        return check.on_ranks(
            "bridge.dtensors:redistribute", case, shards, _is_public(case, check.release), check.device,
            saying=REFUSALS, refusing_ranks=case.src.mesh.members, **refusals,
        )  # fmt: skip

    def _compare(
        self, plan: RedistributePlan, value: Array | None, ours: list[Array], seen: list[Any], check: Check
    ) -> None:
        theirs = [answer["shard"] for answer in seen]
        if not all(answer["labelled"] for answer in seen):
            check.fail(
                Side.TORCH,
                Failure.WRONG_METADATA,
                "the result does not have the placements, shape and device asked for",
            )
        if value is not None and not _hold_result(check, Side.TORCH, plan, theirs, value):
            return
        if not plan.follows_torch:
            check.unchecked.add("collectives, where torch's plan is unsound but happened to give the right shards")
            return
        if plan.dst.partials or value is None:
            side = Side.TORCH if check.defects else Side.BEHAVIOUR
            check.compare(side, Failure.WRONG_DATA, "each rank's term", ours, theirs, same_values)
        expected, issued = (
            expected_collectives(plan.steps, check.world_size),
            [answer["collectives"] for answer in seen],
        )
        check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, "collectives as (kind, group, bytes in)", expected, issued)

    def script(self, case: RedistributeCase, release: Release) -> str:
        case = runnable(case, release)
        shards, ranks = source_shards(case.src, case.dst, case.dtype), range(self.world_size(case))
        body = scripts.dtensor_lines("x", shards, case.src)
        if _is_public(case, release):
            call = f"local = x.redistribute(mesh, {scripts.placements_code(case.dst)}).to_local()"
        else:
            body, call = (
                body + spec_lines(case),
                "local = _redistribute.redistribute_local_tensor(x.to_local(), src, dst)",
            )
        try:
            plan = _plan(case, "graph" if case.min_cost else "torch", release)
        except UnsupportedError:
            return redistribute_script(case, [*body, call, 'expect("outcome", "an error", local)'], [])
        if case.dst.partials:
            expected = DistArray(case.dst, run_steps(plan.steps, shards)).locals()
        else:
            expected = [shard_of(value_of(shards, case.src), case.dst, rank) for rank in ranks]
        body += ["with CommDebugMode() as seen:", f"    {call}", scripts.expect_shard_line("local", expected)]
        if plan.follows_torch:
            counts = list(map(len, expected_collectives(plan.steps, len(ranks))))
            body.append(f'expect("collectives", {counts}[rank], seen.get_total_counts())')
        return redistribute_script(case, body, ["from torch.distributed.tensor.debug import CommDebugMode"])


AREA = RedistributeArea()
