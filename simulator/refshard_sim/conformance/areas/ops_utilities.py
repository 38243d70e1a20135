"""The half of area `ops` that holds our strategy utilities to torch's: same strategies, order, costs and choice."""

import dataclasses
import math
from typing import Any

from refshard import ops
from refshard.cases.ops import StrategyCase
from refshard.defects import Failure
from refshard.defects.symptom import Observation, Replay
from refshard.errors import UnsupportedError
from refshard.layout import Layout, Replicate, StridedShard
from refshard.layout.layout import read_placements
from refshard.layout.notation import format_placements
from refshard.layout.placements import as_plain
from refshard.layout.shard_order import encode_order
from refshard.ops.schema import listed_outputs
from refshard.redistribute import Topology
from refshard.redistribute.strided_as_shard import compare_equal
from refshard.releases import Release
from refshard_sim.conformance import scripts
from refshard_sim.conformance.check import Check, Side

_ABOUT_OWNERSHIP = (
    "is_tensor_dim_sharded", "is_tensor_evenly_shardable_on_dim", "map_placements_after_broadcast",
    "shift_shard_dims_after_insert", "shift_shard_dims_after_remove",
)  # fmt: skip
"""These have one right answer. What the others give is torch's to choose."""


def for_release(case: StrategyCase, release: Release) -> StrategyCase:
    """Less the options that the release does not have."""
    has_out, allow_uneven = release.ops.checks_written_args, release.ops.pointwise == "expand"
    return dataclasses.replace(case, has_out=case.has_out and has_out, allow_uneven=case.allow_uneven and allow_uneven)


def _helpers(case: StrategyCase, release: Release) -> dict[str, Any]:
    spec, shape, dim = ops.DTensorSpec.from_layout(case.inputs[0]), case.probe_shape, case.dim
    dims_map = ops.infer_broadcast_dims_map(spec.shape, case.operand_shape)
    placed = {
        "map_placements_after_broadcast": ops.map_placements_after_broadcast(spec.placements, spec.shape, dims_map),
        "shift_shard_dims_after_insert": ops.shift_shard_dims_after_insert(spec.placements, dim % len(shape)),
        "shift_shard_dims_after_remove": ops.shift_shard_dims_after_remove(spec.placements, dim % len(shape)),
    }
    return {name: format_placements(placements) for name, placements in placed.items()} | {
        "as_list": ops.as_list((dim,)),
        "normalize_dim": ops.normalize_dim(dim, len(shape)),
        "normalize_dims": ops.normalize_dims([dim, -1], len(shape)),
        "prod": ops.prod(shape),
        "is_tensor_shardable": ops.is_tensor_shardable(shape, spec, torch=release.name),
        "is_tensor_evenly_shardable": ops.is_tensor_evenly_shardable(shape, spec, torch=release.name),
        "is_tensor_evenly_shardable_on_dim": ops.is_tensor_evenly_shardable_on_dim(shape, spec, dim),
        "is_tensor_dim_sharded": ops.is_tensor_dim_sharded(spec, dim),
        "is_tensor_partial": ops.is_tensor_partial(spec),
        "infer_broadcast_dims_map": dims_map,
    }


def _described(strategy: ops.OpSpec) -> tuple[list[str | None], list[str], list[float]]:
    return (
        [None if spec is None else str(spec) for spec in listed_outputs(strategy.output_specs)],
        [str(spec) for spec in strategy.input_specs or ()],
        [cost for costs in strategy.redistribute_cost or () for cost in costs],
    )


def _expansion(case: StrategyCase, release: Release) -> dict[str, Any]:
    specs = [ops.DTensorSpec.from_layout(layout, case.dtype) for layout in case.inputs]
    args, kwargs = (specs[:-1], {"out": specs[-1]}) if case.has_out else (specs, {})
    schema = ops.OpSchema("add", args, kwargs, topology=Topology("cpu", case.devices_per_host), torch=release.name)
    try:
        strategy = ops.expand_to_full_mesh_op_strategy(
            specs[0].mesh,
            schema,
            case.rows,
            input_index=case.input_index,
            inplace_op=case.inplace,
            allow_uneven_sharding=case.allow_uneven,
        )
    except UnsupportedError:
        return {"refused": True}
    listed = strategy.strategies
    found = {"refused": False, "strategies": list(map(_described, listed))}
    if not listed:
        return found
    winners = [ops.select_min_cost_strategy(strategy, schema)]
    for candidate, cost in zip(listed, case.trial_costs):
        candidate.redistribute_cost = [[cost]]
    winners.append(ops.select_min_cost_strategy(strategy, schema))
    return found | {"winners": [list(map(id, listed)).index(id(winner)) for winner in winners]}


def _helpers_overlooking_strides(case: StrategyCase, release: Release) -> dict[str, Any]:
    """The helpers' answers where a strided shard counts as a plain one, or else as no shard and is left as it is."""
    first = encode_order(case.inputs[0])
    strided = {at: placement for at, placement in enumerate(first.placements) if isinstance(placement, StridedShard)}
    seen_as = [
        as_plain(placement) if release.strided_is_shard or at not in strided else Replicate()
        for at, placement in enumerate(first.placements)
    ]
    answers = _helpers(dataclasses.replace(case, inputs=(Layout(first.shape, first.mesh, seen_as),)), release)
    for name in ("shift_shard_dims_after_insert", "shift_shard_dims_after_remove"):
        shifted = enumerate(read_placements(answers[name])[0])
        answers[name] = format_placements([strided.get(at, placement) for at, placement in shifted])
    return answers


def _in_place_by_equality(case: StrategyCase, release: Release) -> list[Any]:
    """The strategies of an in-place op, where a strided shard equals a plain one."""
    placements = encode_order(case.inputs[0]).placements
    every = _expansion(dataclasses.replace(case, inplace=False), release)["strategies"]
    return [row[:2] for row in every if all(map(compare_equal, placements, read_placements(row[1][0])[0]))]


def _same_costs(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and all(math.isclose(*pair, rel_tol=1e-9) for pair in zip(ours, theirs))


def side_of_strategy(check: Check) -> Side:
    """A strategy is torch's to choose, except where the ledger says that it is wrong and the model has another."""
    return Side.TORCH if any(Failure.WRONG_PLAN in defect.failures for defect in check.defects) else Side.BEHAVIOUR


def check_utilities(case: StrategyCase, check: Check) -> None:
    case = for_release(case, check.release)
    helpers, ours = _helpers(case, check.release), _expansion(case, check.release)
    seen = check.on_ranks("bridge.op_strategies:run_utilities", case, check.device)
    if seen is None:
        return
    theirs = seen[case.inputs[0].mesh.members[0]]
    overlooking = _helpers_overlooking_strides(case, check.release) if check.defects else helpers
    for name, answer in helpers.items():
        if name not in theirs["helpers"]:
            check.unchecked.add(f"{name}, which this torch does not have")
            continue
        side = Side.TORCH if name in _ABOUT_OWNERSHIP else Side.BEHAVIOUR
        with check.observing(Observation(case, replay=Replay([overlooking[name]]))):
            check.compare(side, Failure.WRONG_METADATA, name, [answer], [theirs["helpers"][name]])
    side = side_of_strategy(check)
    check.refused = ours["refused"] and theirs["refused"]
    listed = [(answer["refused"], [row[:2] for row in answer.get("strategies", ())]) for answer in (ours, theirs)]
    costs = [[cost for row in answer.get("strategies", ()) for cost in row[2]] for answer in (ours, theirs)]
    replay = Replay([(False, _in_place_by_equality(case, check.release))] if side is Side.TORCH else ())
    with check.observing(Observation(case, replay=replay)):
        is_same = check.compare(side, Failure.WRONG_PLAN, "refusal and strategies", listed[:1], listed[1:])
    if is_same:
        check.compare(side, Failure.WRONG_COST, "the strategies' costs", costs[:1], costs[1:], _same_costs)
        winners = [answer.get("winners") for answer in (ours, theirs)]
        check.compare(side, Failure.WRONG_PLAN, "the winners, by real and trial costs", winners[:1], winners[1:])


def utilities_script(case: StrategyCase, release: Release) -> str:
    """Checks the helpers that take a spec, the number of strategies and their total finite cost."""
    case, mesh = for_release(case, release), case.inputs[0].mesh
    helpers, ours = _helpers(case, release), _expansion(case, release)
    body = [*scripts.mesh_lines(mesh), "specs = []"]
    for layout in case.inputs:
        meta = f"TensorMeta(torch.Size({layout.shape}), (1,) * {layout.ndim}, torch.{case.dtype})"
        body.append(f"specs.append(DTensorSpec(mesh, tuple({scripts.placements_code(layout)}), {meta}))")
    shape, dim = case.probe_shape, case.dim
    dims_map = helpers["infer_broadcast_dims_map"]
    calls = {
        "is_tensor_shardable": f"{shape}, specs[0]",
        "is_tensor_evenly_shardable": f"{shape}, specs[0]",
        "is_tensor_evenly_shardable_on_dim": f"{shape}, specs[0], {dim}",
        "is_tensor_dim_sharded": f"specs[0], {dim}",
        "map_placements_after_broadcast": f"specs[0].placements, specs[0].shape, {dims_map}",
        "shift_shard_dims_after_insert": f"specs[0].placements, {dim % len(shape)}",
        "shift_shard_dims_after_remove": f"specs[0].placements, {dim % len(shape)}",
    }
    for name, arguments in calls.items():
        call, answer = f"utils.{name}({arguments})", helpers[name]
        if isinstance(answer, str):
            call, answer = f"list({call})", scripts.placements_code(Layout((1,) * 8, mesh, answer))
        body += [f"if hasattr(utils, {name!r}):", f"    expect({name!r}, {answer}, {call})"]
    return scripts.script(mesh.world_size, body + _expansion_lines(case, ours), _IMPORTS)


_IMPORTS = (
    "from torch.distributed import device_mesh",
    "from torch.distributed.tensor import _op_schema",
    "from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta",
    "from torch.distributed.tensor._ops import utils",
)


def _expansion_lines(case: StrategyCase, ours: dict[str, Any]) -> list[str]:
    if ours["refused"]:
        return []
    one = case.inputs[0].mesh[0]

    def code(cell: Any) -> str:
        return "None" if cell is None else scripts.placements_code(Layout((1,) * 8, one, [cell]))[1:-1]

    rows = ", ".join(f"[{', '.join(map(code, row))}]" for row in case.rows)
    schema = "add.out, tuple(args[:-1]), {'out': args[-1]}" if case.has_out else "add.Tensor, tuple(args), {}"
    options = f"input_index={case.input_index}, inplace_op={case.inplace}" + (
        ", allow_uneven_sharding=True" if case.allow_uneven else ""
    )
    return [
        f"device_mesh._mesh_resources.num_devices_per_host = lambda _: {case.devices_per_host}",
        'one = getattr(_op_schema, "OpSpec", None) or _op_schema.PlacementStrategy',
        "args = [_op_schema.OpStrategy([one(spec)]) for spec in specs]",
        f"schema = _op_schema.OpSchema(torch.ops.aten.{schema})",
        "if mesh.get_coordinate() is not None:",
        f"    found = utils.expand_to_full_mesh_op_strategy(mesh, schema, [{rows}], {options})",
        '    costs = [f"{sum(map(sum, each.redistribute_cost)):.9g}" for each in found.strategies]',
        f'    expect("costs", {[f"{sum(row[2]):.9g}" for row in ours["strategies"]]}, costs)',
    ]
