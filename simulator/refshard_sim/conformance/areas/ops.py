"""Area `ops`: real DTensor ops against the dense result and the model's choice, and the strategy utilities."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from refshard.arrays import DistArray, Trace, trace
from refshard.cases.op_names import BUILT_ON_VIEWS, POSITIONS, PRODUCTS, Op
from refshard.cases.ops import OpCase, StrategyCase
from refshard.defects import Defect, Failure, matching
from refshard.defects.ops.extrema import picks_extremes
from refshard.defects.symptom import Observation, Replay
from refshard.dtypes import Array, as_dtype, is_floating
from refshard.errors import UnsupportedError
from refshard.layout import Layout
from refshard.layout.meaning import shard_of, value_of
from refshard.layout.shard_order import decode_order, encode_order
from refshard.numerics.operand import Operand
from refshard.numerics.reference import Computation, Reference, Unchecked
from refshard.numerics.rounding import unit_roundoff
from refshard.numerics.tolerance import Tolerance
from refshard.redistribute import Topology
from refshard.releases import Release
from refshard.rulecheck.trials import draw_array
from refshard_sim.bridge.op_calls import REFUSALS
from refshard_sim.conformance import scripts
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.areas.ops_calls import run_numpy, torch_calls
from refshard_sim.conformance.areas.ops_cases import MODELLED_OPS, op_cases
from refshard_sim.conformance.areas.ops_utilities import check_utilities, side_of_strategy, utilities_script
from refshard_sim.conformance.areas.redistribute import expected_collectives
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.classes import layout_classes
from refshard_sim.conformance.replay.ops import following_result, replay_op
from refshard_sim.conformance.values import same_values

_LAYOUT_CLASSES = ("uneven", "empty", "nested", "strided", "partial")


def may_refuse(case: OpCase, release: Release) -> bool:
    """Whether torch may decline what the model computes: a view that needs a redistribute, or what a release lacks."""
    is_alias = case.op in (Op.SLICE, Op.SETITEM) and case.argument == (0, case.inputs[0].shape[case.dims[0]])
    averages = case.op == Op.MEAN or any("avg" in layout.partials.values() for layout in case.inputs)
    strided = any(encode_order(layout).is_strided for layout in case.inputs)
    return (
        case.op in (*BUILT_ON_VIEWS, *release.ops.missing)
        or (is_alias and Op.ALIAS in release.ops.missing)
        or (averages and not release.gloo_averages)
        or (strided and not release.plans_undecodable_strided)
    )


def draw_operands(case: OpCase, release: Release, device: str = "cpu") -> list[DistArray]:
    """Values for the case's operands. Divisors are positive, or a sum's terms could be infinities of both signs."""
    generator, arrays = np.random.default_rng(0), []
    for at, layout in enumerate(case.inputs):
        if case.op == Op.EMBEDDING and at:
            ids = generator.integers(0, case.inputs[0].shape[0], layout.shape)
            arrays.append(DistArray(layout, {rank: shard_of(ids, layout, rank) for rank in layout.mesh.members}))
        else:
            arrays.append(draw_array(layout, as_dtype(case.dtype), generator, signed=not (case.op == Op.DIV and at)))
        arrays[-1].torch, arrays[-1].topology = release.name, Topology(device, devices_per_host=1)
    return arrays


def shards_of(array: DistArray) -> dict[int, Array]:
    return {rank: array.local(rank) for rank in array.mesh.members}


class _Modelled(NamedTuple):
    result: Any
    sent: Trace
    refusal: UnsupportedError | None


def _run_model(case: OpCase, arrays: list[DistArray]) -> _Modelled:
    with trace() as sent:
        try:
            return _Modelled(run_numpy(case, arrays), sent, None)
        except UnsupportedError as refusal:
            return _Modelled(None, sent, refusal)


def hold_to_dense(
    check: Check, side: Side, shards: Sequence[Array], layout: Layout | None, reference: Reference, what: str = ""
) -> bool:
    """Whether the shards stand for the dense result, to within rounding. With no layout, each must be all of it."""
    what, (dense,) = what or f"{side}'s result" + (f" as {layout}" if layout else ""), reference.outputs
    if layout and layout.shape != dense.shape:
        return check.compare(side, Failure.WRONG_DATA, f"the shape of {what}", [dense.shape], [layout.shape])

    def cut(whole: Array) -> list[Array]:
        return [shard_of(whole, layout, rank) if layout else whole for rank in range(len(shards))]

    if any((one.shape, one.dtype) != (other.shape, other.dtype) for one, other in zip(cut(dense), shards)):
        return check.compare(side, Failure.WRONG_DATA, what, cut(dense), shards)
    try:
        result = Operand.from_shards(shards, layout) if layout else Operand(shards[:1])
        accepted = reference.nearest(0, result)
    except UnsupportedError as error:
        check.fail(side, Failure.WRONG_DATA, f"{what} stands for no value: {error}")
        return False
    except Unchecked:
        accepted = dense
    if layout and layout.partials:
        first = {rank: group[0] for group in layout.mesh.groups(layout.replica_dims) for rank in group}
        copies = [shards[first[rank]] for rank in range(len(shards))]
        if not check.compare(side, Failure.WRONG_DATA, f"the replicas of {what}", copies, shards, same_values):
            return False
        shards = cut(result.value.astype(dense.dtype))
    return check.compare(side, Failure.WRONG_DATA, what, cut(accepted), shards, same_values)


def _reference(case: OpCase, arrays: list[DistArray]) -> Reference:
    computation = Computation(lambda wholes: [np.asarray(run_numpy(case, wholes))])
    return Reference(computation, [Operand.from_shards(array.locals(), array.layout) for array in arrays])


def _other_tie(case: OpCase, whole: Array, dense: Array, shards: Sequence[Array], layout: Layout) -> Array | None:
    """Torch's indices, if they differ from the dense ones and yet pick equal elements."""
    shapes = [layout.local_shape(rank) for rank in range(len(shards))]
    fits = layout.shape == dense.shape and [shard.shape for shard in shards] == shapes
    if not fits or set(layout.partials.values()) not in (set(), {"min"}, {"max"}):
        return None
    theirs = value_of(shards, layout)
    return theirs if picks_extremes(case, whole, theirs) and not np.array_equal(theirs, dense) else None


def _read_like_inputs(case: OpCase, result: Layout) -> Layout:
    """Strided placements that went in as left-to-right cuts mean the same when they come out."""
    is_left_to_right = all(operand.has_default_order for operand in case.inputs)
    return encode_order(result) if is_left_to_right and any(operand.is_strided for operand in case.inputs) else result


def _replay(case: OpCase, arrays: list[DistArray], sent: Trace, layout: Layout | None, check: Check) -> Replay:
    """Replay the op with its operands where the model's choice takes them, or where a known wrong rule would."""
    if not check.defects:
        return Replay()
    has_wrong_rule = any(isinstance(defect.pinned, OpCase) and defect.symptom for defect in check.defects)
    if (has_wrong_rule and layout and case.op not in PRODUCTS) or case.op not in MODELLED_OPS or not sent.events:
        return replay_op(case, arrays, following_result(case, layout), check.release, check.backend)
    return replay_op(case, arrays, [plan.dst for plan in sent.events[0].plans], check.release, check.backend)


def _check_op(case: OpCase, check: Check) -> None:
    arrays = draw_operands(case, check.release, check.device)
    reference, modelled = _reference(case, arrays), _run_model(case, arrays)
    if isinstance(modelled.result, DistArray):
        hold_to_dense(check, Side.MODEL, modelled.result.locals(), modelled.result.layout, reference)
    elif not modelled.refusal:
        hold_to_dense(check, Side.MODEL, [modelled.result], None, reference)
    inputs, wholes = [(shards_of(array), array.layout) for array in arrays], [array.full() for array in arrays]
    with check.observing(Observation(case, replay=_replay(case, arrays, modelled.sent, None, check))):
        seen = check.on_ranks(
            "bridge.ops:run_calls", torch_calls(case), inputs, wholes, check.device,
            refusal=modelled.refusal, may_refuse=may_refuse(case, check.release), saying=REFUSALS,
        )  # fmt: skip
    if seen is None:
        return
    # Both sides are held to numpy's dense result, so its values and dtype must be those of dense torch.
    hold_to_dense(check, Side.MODEL, [seen[0]["dense"]], None, reference, "dense torch's result, against numpy's")
    shards, layouts = zip(*(answer["held"] for answer in seen))
    if not check.compare(Side.TORCH, Failure.WRONG_METADATA, "the result's layout", layouts[:1] * len(seen), layouts):
        return
    layout = layouts[0] and _read_like_inputs(case, layouts[0])
    observation = Observation(
        case,
        actual=shards,
        inputs=[held for held, _ in inputs],
        layout=layout,
        same=functools.partial(_is_near, wholes),
        replay=_replay(case, arrays, modelled.sent, layout, check),
        compute=lambda arrays: np.asarray(run_numpy(case, arrays)),
    )
    with check.observing(observation):
        (dense,) = reference.outputs
        if case.op in POSITIONS and (tie := _other_tie(case, wholes[0], dense, shards, layout)) is not None:
            check.compare(Side.TORCH, Failure.WRONG_TIE, "the choice among equal elements", [dense], [tie])
            reference = Reference(Computation(lambda _: [tie]), [])
        if hold_to_dense(check, Side.TORCH, shards, layout, reference):
            _compare_choices(case, modelled, layouts[0], [answer["collectives"] for answer in seen], check)


def _is_near(wholes: Sequence[Array], predicted: Array, actual: Array) -> bool:
    """Whether a result is a predicted wrong one. Sums can cancel, which leaves the rounding of their operands."""
    if (predicted.shape, predicted.dtype) != (actual.shape, actual.dtype):
        return False
    size = sum(float(np.abs(whole).sum()) for whole in wholes)
    floor = size * unit_roundoff(actual.dtype.name) if is_floating(actual.dtype) else 0.0
    return not Tolerance(floor=floor).wrong_elements(actual, predicted, actual.dtype.name).any()


def _compare_choices(case: OpCase, modelled: _Modelled, layout: Layout, issued: list[Any], check: Check) -> None:
    if case.op not in MODELLED_OPS:
        check.unchecked.add("placements of ops but matmul, pointwise ops and reductions: only values were compared")
        return
    side = side_of_strategy(check)
    # Torch's result arrives as the order that it decodes to, in which SS(d,1) is S(d), so ours must too.
    placements = [str(encode_order(decode_order(side) or side)) for side in (modelled.result.layout, layout)]
    check.compare(side, Failure.WRONG_PLAN, "the result's placements", placements[:1], placements[1:])
    plans = modelled.sent.events[0].plans
    if not all(plan.follows_torch for plan in plans):
        check.unchecked.add("collectives, where torch's plan for an operand is unsound but the result is right")
        return
    ours = expected_collectives([step for plan in plans for step in plan.steps], check.world_size)
    check.compare(side, Failure.WRONG_PLAN, "the collectives", ours, issued)


class OpsArea(Area[OpCase | StrategyCase]):
    name = "ops"
    classes = (*_LAYOUT_CLASSES, "utilities", "placements-compared", "values-only")

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[OpCase | StrategyCase]:
        return op_cases(world_size, device)

    def world_size(self, case: OpCase | StrategyCase) -> int:
        return case.inputs[0].mesh.world_size

    def classify(self, case: OpCase | StrategyCase) -> set[str]:
        kind = (
            "utilities"
            if isinstance(case, StrategyCase)
            else "placements-compared"
            if case.op in MODELLED_OPS
            else "values-only"
        )
        return layout_classes(*case.inputs) & set(_LAYOUT_CLASSES) | {kind}

    def defects(self, case: OpCase | StrategyCase, release: Release) -> tuple[Defect, ...]:
        """The op's own entries, and those of the redistributes that torch makes for it."""
        found = list(matching(case, release))
        if isinstance(case, OpCase) and case.op in MODELLED_OPS:
            events = _run_model(case, draw_operands(case, release)).sent.events
            found += [defect for event in events for plan in event.plans for defect in plan.defects]
        return tuple({defect.id: defect for defect in found}.values())

    def check(self, case: OpCase | StrategyCase, check: Check) -> None:
        if isinstance(case, StrategyCase):
            check_utilities(case, check)
        else:
            _check_op(case, check)

    def script(self, case: OpCase | StrategyCase, release: Release) -> str:
        if isinstance(case, StrategyCase):
            return utilities_script(case, release)
        arrays = draw_operands(case, release)
        (dense,), result = _reference(case, arrays).outputs, _run_model(case, arrays).result
        body = scripts.mesh_lines(case.inputs[0].mesh)
        for at, array in enumerate(arrays):
            body += scripts.dtensor_lines(f"x{at}", shards_of(array), array.layout)
        body += [f"result = {call}" for call in torch_calls(case)] + (["result = x0"] if case.op == Op.SETITEM else [])
        if case.op in MODELLED_OPS and result is not None:
            body.append(f'expect("placements", {scripts.placements_code(result.layout)}, list(result.placements))')
        rtol, atol = Tolerance().bounds(dense, dense.dtype.name)
        body += [
            f"dense = {scripts.tensor_code(dense)}",
            "full = result.full_tensor() if isinstance(result, DTensor) else torch.tensor(result, dtype=dense.dtype)",
            "alike = (full.shape, full.dtype) == (dense.shape, dense.dtype)",
            f"close = alike and torch.allclose(full, dense, rtol={rtol:.1e}, atol={atol:.1e}, equal_nan=True)",
            'expect("result", dense, dense if close else full)',
        ]
        return scripts.script(self.world_size(case), body)


AREA = OpsArea()
