"""An op as torch runs it: redistribute each operand, then apply the op to each rank's shards."""

from collections.abc import Sequence

import numpy as np

from refshard.arrays import DistArray
from refshard.cases.layouts import RedistributeCase
from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase
from refshard.defects.symptom import Replay
from refshard.dtypes import Array
from refshard.layout import Layout, Placement, Replicate
from refshard.layout.placements import AnyShard
from refshard.layout.shard_order import encode_order
from refshard.ops.rules.pointwise import UFUNCS
from refshard.ops.utils import on_dim
from refshard.releases import Release
from refshard_sim.conformance.areas.ops_calls import run_numpy
from refshard_sim.conformance.replay.redistribute import replay_redistribute


def _following(case: OpCase, at: int, mesh_dim: int, result: Layout) -> Placement:
    placement, operand = result.placements[mesh_dim], case.inputs[at]
    if isinstance(placement, AnyShard):
        dim = placement.dim - result.ndim + operand.ndim
        return on_dim(placement, dim) if dim >= 0 and operand.shape[dim] == result.shape[placement.dim] else Replicate()
    if case.op.removesuffix("_") not in (Op.MUL, Op.DIV):
        return placement
    # A product keeps one operand's Partial, and the wrong rule for a quotient keeps the divisor's.
    holders = [index for index, operand in enumerate(case.inputs) if operand.placements[mesh_dim] == placement]
    return placement if at in (holders[-1:] if case.op == Op.DIV else holders[:1]) else Replicate()


def following_result(case: OpCase, result: Layout | None) -> Sequence[Layout]:
    """Where a wrong rule takes the operands: with the result in `cat` and elementwise ops, and else nowhere."""
    if result is None or not (case.op == Op.CAT or case.op.removesuffix("_") in UFUNCS):
        return case.inputs
    encoded, mesh = encode_order(result), result.mesh
    return [
        Layout(operand.shape, operand.mesh, [_following(case, at, mesh_dim, encoded) for mesh_dim in range(mesh.ndim)])
        for at, operand in enumerate(case.inputs)
    ]


def _on_one_rank(case: OpCase, shards: list[Array]) -> Array | None:
    """None where the shards do not fit each other or the op, and so torch raises."""
    is_divided = any(shard.dtype == np.float32 for shard in shards)
    try:
        with np.errstate(all="ignore"):
            if case.op == Op.MEAN and not shards[0].size:
                return np.asarray(shards[0].sum(case.dim, keepdims=case.keepdim) * np.nan)
            return np.asarray(run_numpy(case, [shard.astype(np.float32) if is_divided else shard for shard in shards]))
    except (ValueError, IndexError):
        return None


def replay_op(
    case: OpCase, operands: Sequence[DistArray], targets: Sequence[Layout], release: Release, backend: str
) -> Replay:
    """Each rank's part of the result, if the operands are first moved to `targets`."""
    moved = []
    for operand, target in zip(operands, targets):
        move = RedistributeCase(operand.layout, target, operand.dtype.name, operand.topology.device_type, 1)
        replay = replay_redistribute(move, dict(enumerate(operand.locals())), release, backend)
        if not replay.values:
            return replay
        moved.append(replay.values)
    results = [_on_one_rank(case, list(shards)) for shards in zip(*moved)]
    return Replay() if any(result is None for result in results) else Replay(results)
