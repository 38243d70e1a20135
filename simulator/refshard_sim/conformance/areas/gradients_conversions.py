"""Area `gradients`: the backward of `redistribute`, `from_local` and `to_local`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refshard.arrays import DistArray
from refshard.cases.layouts import RedistributeCase
from refshard.cases.ops import BackwardCase, Conversion
from refshard.defects import Defect, Failure, matching
from refshard.defects.symptom import Observation, Replay
from refshard.errors import UnsupportedError
from refshard.execution.steps import run_steps
from refshard.layout import Layout, Placement
from refshard.layout.meaning import value_of
from refshard.layout.shard_order import decode_order, encode_order
from refshard.redistribute import BackwardPlan, Topology, gradient_layout
from refshard.redistribute.backward import plan_for, torch_target
from refshard.redistribute.refusals import backend_limit
from refshard.releases import Release
from refshard_sim.conformance import scripts
from refshard_sim.conformance.areas.redistribute import REFUSALS, expected_collectives
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.redistribute_cases import torch_plan_of
from refshard_sim.conformance.replay.redistribute import replay_redistribute
from refshard_sim.conformance.values import hold_to_meaning, source_shards


def _defects_of(move: RedistributeCase, release: Release) -> tuple[Defect, ...]:
    return matching(torch_plan_of(move, release).diagnose(move), release)


def _runnable(case: BackwardCase, release: Release, device: str = "cpu") -> BackwardCase | None:
    """`case` with a forward that this release gets through, if there is one. The backward does not depend on it."""
    if case.call is Conversion.FROM_LOCAL and not release.gradients.from_local_takes_placements:
        return replace(case, grad_placements=None)
    if case.dst is None:
        return case
    for dst in (case.dst, case.layout if release.public_keeps_partial else gradient_layout(case.layout)):
        forward = RedistributeCase(case.layout, dst, case.dtype, device)
        plan = torch_plan_of(forward, release)
        limit = backend_limit(plan.attempted, Topology(device).backend, release)
        if dst == case.layout or not (plan.refusal or limit or _defects_of(forward, release)):
            return replace(case, dst=dst)
    return None


def _move(case: BackwardCase, release: Release, device: str = "cpu") -> RedistributeCase:
    """The redistribute that torch's backward runs."""
    target = case.grad if case.call is Conversion.TO_LOCAL else torch_target(case, release)
    return RedistributeCase(case.grad, target, case.dtype, device)


def conversion_defects(case: BackwardCase, release: Release) -> tuple[Defect, ...]:
    """The backward's own entries, and those of its redistribute."""
    runnable = _runnable(case, release)
    if runnable is None:
        return ()
    moved = () if case.call is Conversion.TO_LOCAL else _defects_of(_move(runnable, release), release)
    return (*matching(runnable, release), *moved)


def check_conversion(drawn: BackwardCase, check: Check) -> None:
    case, release = _runnable(drawn, check.release, check.device), check.release
    if case is None:
        check.unchecked.add("a redistribute's backward, where torch gets through no forward from that input")
        return
    if case.grad_placements != drawn.grad_placements:
        check.unchecked.add("from_local's grad_placements, which this release lacks")
    move = _move(case, release, check.device)
    shards = source_shards(case.grad, move.dst, case.dtype)
    value, plan, refusal = value_of(shards, case.grad), None, None
    try:
        plan = plan_for(case, Topology(check.device), release)
        ours = DistArray(plan.dst, run_steps(plan.steps, shards)).locals()
        hold_to_meaning(check, Side.MODEL, ours, plan.dst, value, reduced=True)
    except UnsupportedError as error:
        refusal = error
    replay = replay_redistribute(move, shards, release, check.backend) if check.defects else Replay()
    observation = Observation(case, inputs=[shards], replay=replay)
    bare = case.call is Conversion.FROM_LOCAL and bool(check.defects)
    with check.observing(observation):
        seen = check.on_ranks(
            "bridge.gradients:conversion_backward", case, shards, bare, check.device,
            refusal=refusal, may_refuse=_may_refuse(move, check), saying=REFUSALS,
            refusing_ranks=case.grad.mesh.members,
        )  # fmt: skip
    if seen is not None and plan is not None:
        layout = _labelled(plan.dst, seen[plan.dst.mesh.members[0]]["placements"])
        theirs = [answer["shard"] for answer in seen]
        with check.observing(replace(observation, actual=theirs, layout=layout)):
            if hold_to_meaning(check, Side.TORCH, theirs, layout, value, reduced=True):
                _compare_choices(plan, seen, check)


def _may_refuse(move: RedistributeCase, check: Check) -> bool:
    is_undecodable = decode_order(move.src) is None and not check.release.plans_undecodable_strided
    limit = backend_limit(torch_plan_of(move, check.release).attempted, check.backend, check.release)
    return is_undecodable or limit is not None


def _labelled(expected: Layout, placements: Sequence[Placement] | None) -> Layout:
    """The layout that torch gave the gradient, with its shards read as `expected`'s are. A local tensor has none."""
    for mesh_dim, (ours, theirs) in enumerate(zip(encode_order(expected).placements, placements or ())):
        expected = expected if ours == theirs else expected.with_placement(mesh_dim, theirs)
    return expected


def _compare_choices(plan: BackwardPlan, seen: list[Any], check: Check) -> None:
    if not plan.follows_torch:
        check.unchecked.add("placements and collectives, where torch's backward is unsound but the gradient is right")
        return
    if plan.case.call is not Conversion.FROM_LOCAL:
        members, placements = plan.dst.mesh.members, encode_order(plan.dst).placements
        ours = [placements if rank in members else None for rank in range(len(seen))]
        theirs = [answer["placements"] for answer in seen]
        check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, "the gradient's placements", ours, theirs)
    expected, issued = expected_collectives(plan.steps, check.world_size), [answer["collectives"] for answer in seen]
    check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, "the backward's collectives", expected, issued)


def conversion_script(drawn: BackwardCase, release: Release) -> str:
    case = _runnable(drawn, release) or drawn
    shards, mesh = source_shards(case.grad, _move(case, release).dst, case.dtype), case.grad.mesh
    wanted = "" if case.grad_placements is None else f"grad_placements={scripts.placements_code(case.grad_placements)}"
    body = [*scripts.mesh_lines(mesh), *scripts.dtensor_lines("arriving", shards, case.grad)]
    body.append(
        f"local = torch.zeros({list(map(case.layout.local_shape, range(mesh.world_size)))}[rank], dtype=local.dtype)"
    )
    placed = f"mesh, {scripts.placements_code(case.layout)}, shape=whole.shape, stride=whole.stride()"
    if case.call is Conversion.FROM_LOCAL:
        body += [
            f"DTensor.from_local(local.requires_grad_(), {placed}, {wanted}).backward(arriving)",
            "grad = local.grad",
        ]
    else:
        call = f"redistribute(mesh, {scripts.placements_code(case.dst)})" if case.dst else f"to_local({wanted})"
        seed = "arriving" if case.dst else "arriving.to_local()"
        body += [
            f"x = DTensor.from_local(local, {placed}).requires_grad_()",
            f"x.{call}.backward({seed})",
            "grad = x.grad.to_local()",
        ]
    try:
        plan = plan_for(case, Topology(), release)
    except UnsupportedError:
        return scripts.script(mesh.world_size, [*body, 'expect("outcome", "an error", grad)'])
    if case.call is not Conversion.FROM_LOCAL:
        body.append(f'expect("placements", {scripts.placements_code(plan.dst)}, list(x.grad.placements))')
    body.append(scripts.expect_shard_line("grad", DistArray(plan.dst, run_steps(plan.steps, shards)).locals()))
    return scripts.script(mesh.world_size, body)
