"""Torch's own strategy utilities, run on the model's inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from refshard.cases.ops import StrategyCase
from refshard.layout import Placement
from refshard.layout.notation import format_placements
from refshard_sim.bridge.convert import from_torch_placement, to_torch_placements
from refshard_sim.bridge.dtensors import spec_of
from refshard_sim.bridge.meshes import as_if_on, device_mesh
from refshard_sim.bridge.private import private

_UTILS = "tensor._ops.utils"
_REFUSALS = ("in-place operations that require placement changes", "no valid sharding strategy")


def _text(placements: Sequence[Any]) -> str:
    return format_placements([from_torch_placement(placement) for placement in placements])


def as_strategy(spec: Any) -> Any:
    """The argument of a rule that has this spec."""
    one = private("tensor._op_schema:OpSpec", "tensor._op_schema:PlacementStrategy")
    return private("tensor._op_schema:OpStrategy")([one(spec)])


def schema_of(args: Sequence[Any], out: Any = None) -> Any:
    op = torch.ops.aten.add.Tensor if out is None else torch.ops.aten.add.out
    return private("tensor._op_schema:OpSchema")(op, tuple(args), {} if out is None else {"out": out})


def torch_rows(rows: Sequence[Sequence[Placement | None]]) -> list[list[Any]]:
    return [[placement and to_torch_placements([placement])[0] for placement in row] for row in rows]


def describe_strategy(strategy: Any) -> tuple[list[str | None], list[str], list[float]]:
    """Outputs, inputs and costs, in the model's notation."""
    outputs = strategy.output_specs if isinstance(strategy.output_specs, tuple) else [strategy.output_specs]
    return (
        [spec and _text(spec.placements) for spec in outputs],
        [_text(spec.placements) for spec in strategy.input_specs],
        [float(cost) for costs in strategy.redistribute_cost for cost in costs],
    )


def _select(strategy: Any, schema: Any) -> int:
    propagator = DTensor._op_dispatcher.sharding_propagator
    if hasattr(propagator, "_select_strategy"):
        winner = propagator._select_strategy(strategy)
    else:
        winner = private("tensor._sharding_prop:_select_min_cost_strategy")(strategy, schema)
    return next(index for index, candidate in enumerate(strategy.strategies) if candidate is winner)


def _expansion(case: StrategyCase, mesh: Any, specs: list[Any]) -> dict[str, Any]:
    args, out = (specs[:-1], specs[-1]) if case.has_out else (specs, None)
    schema = schema_of(list(map(as_strategy, args)), out and as_strategy(out))
    options = {"allow_uneven_sharding": True} if case.allow_uneven else {}
    try:
        strategy = private(f"{_UTILS}:expand_to_full_mesh_op_strategy")(
            mesh, schema, torch_rows(case.rows), input_index=case.input_index, inplace_op=case.inplace, **options
        )
    except RuntimeError as error:
        if any(words in str(error) for words in _REFUSALS):
            return {"refused": True}
        raise
    found = {"refused": False, "strategies": list(map(describe_strategy, strategy.strategies))}
    if not strategy.strategies:
        return found
    winners = [_select(strategy, schema_of(args, out))]
    for candidate, cost in zip(strategy.strategies, case.trial_costs):
        candidate.redistribute_cost = [[cost]]
    return found | {"winners": [*winners, _select(strategy, schema_of(args, out))]}


def _helpers(case: StrategyCase, spec: Any) -> dict[str, Any]:
    """The answer of each small function that this release has."""
    shape, dims_map = case.probe_shape, private(f"{_UTILS}:infer_broadcast_dims_map")(spec.shape, case.operand_shape)
    calls = {
        "as_list": ((case.dim,),),
        "normalize_dim": (case.dim, len(shape)),
        "normalize_dims": ([case.dim, -1], len(shape)),
        "prod": (shape,),
        "is_tensor_shardable": (shape, spec),
        "is_tensor_evenly_shardable": (shape, spec),
        "is_tensor_evenly_shardable_on_dim": (shape, spec, case.dim),
        "is_tensor_dim_sharded": (spec, case.dim),
        "is_tensor_partial": (spec,),
        "infer_broadcast_dims_map": (spec.shape, case.operand_shape),
        "map_placements_after_broadcast": (spec.placements, spec.shape, dims_map),
        "shift_shard_dims_after_insert": (spec.placements, case.dim % len(shape)),
        "shift_shard_dims_after_remove": (spec.placements, case.dim % len(shape)),
    }
    answers = {}
    for name, arguments in calls.items():
        if hasattr(private(_UTILS), name):
            answer = getattr(private(_UTILS), name)(*arguments)
            answers[name] = _text(answer) if name.startswith(("map_", "shift_")) else answer
    return answers


def run_utilities(case: StrategyCase, device: str) -> dict[str, Any] | None:
    """What torch's utilities give, from the mesh's first rank; nothing here depends on the rank."""
    mesh = device_mesh(case.inputs[0].mesh, device)
    if dist.get_rank() != case.inputs[0].mesh.members[0]:
        return None
    specs = [spec_of(layout, case.dtype, mesh, as_strided=True) for layout in case.inputs]
    with as_if_on(mesh.device_type, case.devices_per_host, mesh):
        return {"helpers": _helpers(case, specs[0]), **_expansion(case, mesh, specs)}
