"""The largest or smallest element, and its index."""

import itertools
import math

import numpy as np

from refshard.cases.op_names import ARG_EXTREMA, EXTREMA, POSITIONS, Op
from refshard.cases.ops import OpCase
from refshard.defects.entry import GITHUB, Defect
from refshard.defects.ops.common import lengths_of_its_dims, pending, pinned_op, whole_inputs
from refshard.defects.symptom import Failure, Observation, Symptom, as_replayed
from refshard.dtypes import Array
from refshard.layout.layout import Layout
from refshard.layout.meaning import shard_of, value_of
from refshard.layout.mesh import Mesh
from refshard.layout.placements import Replicate, Shard
from refshard.layout.splits import piece_count
from refshard.releases import ALL_RELEASES, since, until


def _splits_its_dims(case: OpCase) -> bool:
    return any(split.parts > 1 for dim in case.dims for split in case.inputs[0].splits[dim])


def _finds_extremum(case: OpCase) -> bool:
    return case.op in EXTREMA or (case.op == Op.NORM and case.argument in (math.inf, -math.inf))


def _gathers_winners_out_of_order(case: OpCase) -> bool:
    """Each shard's winner is gathered mesh dim by mesh dim, which is their global order only for one leading cut."""
    layout = case.inputs[0]
    cut = [dim for dim in case.dims for split in layout.splits[dim] if split.parts > 1]
    interleaves = any(layout.shape[earlier] > 1 for dim in cut for earlier in case.dims if earlier < dim)
    return case.op in POSITIONS and (len(cut) > 1 or interleaves)


def _scattering_can_leave_an_empty_piece(case: OpCase) -> bool:
    """Torch offers to shard only what is sharded already, and only a dim that is as long as its pieces are many."""
    layout, mesh = case.inputs[0], case.inputs[0].mesh
    if not (pending(layout) and any(layout.splits)):
        return False
    for dim, chosen in itertools.product(case.dims, itertools.product((True, False), repeat=len(layout.partials))):
        scattered = set(itertools.compress(layout.partials, chosen))
        placements = [Shard(dim) if at in scattered else placement for at, placement in enumerate(layout.placements)]
        after = Layout(layout.shape, mesh, placements)
        is_offered = layout.shape[dim] >= math.prod(mesh.shape[split.mesh_dim] for split in after.splits[dim])
        if scattered and is_offered and not after.local_shapes[mesh.on_mesh, dim].all():
            return True
    return False


def _strategy_may_move_kept_dims(case: OpCase) -> bool:
    """Whether gathering the reduced dim, or reducing a Partial, could be priced with other dims cut otherwise."""
    layout = case.inputs[0]
    pieces = [piece_count(chain) for chain in layout.splits]
    kept = [dim for dim in range(layout.ndim) if dim not in case.dims]
    moves = bool(pending(layout)) or any(pieces[dim] > 1 for dim in case.dims)
    if case.op not in ARG_EXTREMA or not (moves and any(layout.splits)):
        return False
    spare = [
        size for size, placement in zip(layout.mesh.shape, layout.placements) if size > 1 and not placement.is_shard()
    ]
    too_short = any(layout.shape[dim] < pieces[dim] for dim in kept)
    return too_short or any(layout.shape[dim] >= pieces[dim] * size for dim in kept for size in spare)


def picks_extremes(case: OpCase, whole: Array, indices: Array) -> bool:
    """Whether each index is that of a largest element of its line, or for argmin a smallest."""
    lines = whole.ravel() if case.dim is None else np.moveaxis(whole, case.dim[0], -1)
    if indices.dtype != np.int64 or indices.size * lines.shape[-1] != lines.size:
        return False
    if not np.isin(indices, range(lines.shape[-1])).all():
        return False
    extremes = (np.min if case.op == Op.ARGMIN else np.max)(lines, -1, keepdims=True)
    return np.array_equal(np.take_along_axis(lines, indices.reshape(extremes.shape), -1), extremes)


def _is_another_tie(seen: Observation) -> bool:
    (whole,) = whole_inputs(seen)
    return seen.layout is not None and picks_extremes(seen.case, whole, value_of(seen.actual, seen.layout))


def _is_cut_like_the_input(seen: Observation) -> bool:
    case, (whole,) = seen.case, whole_inputs(seen)
    layout = case.inputs[0]
    for mesh_dim in (split.mesh_dim for dim in case.dims for split in layout.splits[dim]):
        layout = layout.with_placement(mesh_dim, Replicate())
    return all(picks_extremes(case, shard_of(whole, layout, rank), found) for rank, found in enumerate(seen.actual))


ENTRIES = (
    Defect(
        id="extremum-of-empty-shard",
        area="ops",
        cause="max, min and argmax raise on the ranks whose shard is empty, and leave the others waiting.",
        releases=ALL_RELEASES,
        failures=(Failure.ERROR,),
        error_pattern=r"numel\(\) == 0|non-zero size|cannot compute the -?inf norm",
        pinned=pinned_op(Op.MAX, (1,), "S(0)"),
        predicate=lambda case: (
            (_finds_extremum(case) or case.op in ARG_EXTREMA) and not lengths_of_its_dims(case).all()
        ),
    ),
    Defect(
        id="extremum-after-scatter",
        area="ops",
        cause="max and min of a Partial may reduce-scatter it first, and then raise on a rank whose piece is empty.",
        releases=since("2.16"),
        failures=(Failure.ERROR,),
        error_pattern=r"numel\(\) == 0|non-zero size|cannot compute the -?inf norm",
        pinned=OpCase(Op.MAX, (Layout((7,), Mesh((2, 3)), "S(0),P"),)),
        predicate=lambda case: _finds_extremum(case) and _scattering_can_leave_an_empty_piece(case),
    ),
    Defect(
        id="argmax-tie-not-first",
        area="ops",
        cause="Of equal extremes, argmax takes the first in the order that shards are "
        "gathered, and not the tensor's first.",
        releases=since("2.11"),
        was_searched_for=True,
        failures=(Failure.WRONG_TIE,),
        symptom=Symptom("the index of an equal element", _is_another_tie),
        pinned=OpCase(Op.ARGMIN, (Layout((9,), Mesh((3, 2)), "S(0),S(0)"),), dim=(0,)),
        predicate=_gathers_winners_out_of_order,
    ),
    Defect(
        id="argmax-mislabelled",
        area="ops",
        cause="argmax labels its result with the placements of a strategy that it never "
        "applies, so shards do not fit them.",
        releases=since("2.16"),
        was_searched_for=True,
        failures=(Failure.WRONG_DATA,),
        symptom=Symptom("the right indices, cut as the input's kept dims are", _is_cut_like_the_input),
        pinned=OpCase(Op.ARGMAX, (Layout((2, 5), Mesh((2, 2)), "S(1),R"),), dim=(1,)),
        predicate=_strategy_may_move_kept_dims,
    ),
    Defect(
        id="argmax-of-all-gathers-0-d",
        area="ops",
        cause="argmax over a whole sharded tensor hands Gloo a 0-d tensor to gather, which it rejects.",
        releases=("2.11",),
        failures=(Failure.ERROR,),
        error_pattern="invalid size of output tensor",
        pinned=pinned_op(Op.ARGMAX, (2,), "S(0)"),
        predicate=lambda case: case.op in ARG_EXTREMA and case.dim is None and any(case.inputs[0].splits),
    ),
    Defect(
        id="max-indices-of-empty-shard",
        area="ops",
        cause="max and min with indices raise on the ranks whose shard is empty, and leave the others waiting.",
        releases=until("2.11"),
        failures=(Failure.ERROR,),
        error_pattern="non-zero size",
        pinned=pinned_op(Op.MAX_INDICES, (1,), "S(0)", dim=(0,)),
        predicate=lambda case: case.op == Op.MAX_INDICES and not lengths_of_its_dims(case).all(),
    ),
    Defect(
        id="shard-local-indices",
        area="ops",
        cause="max(dim) over a sharded dim gives positions within a shard, not within the tensor.",
        releases=until("2.7"),
        failures=(Failure.WRONG_DATA,),
        symptom=as_replayed("each shard's own index, labelled P(max)"),
        pinned=pinned_op(Op.MAX_INDICES, (4,), "S(0)", dim=(0,)),
        predicate=lambda case: case.op == Op.MAX_INDICES and _splits_its_dims(case),
        upstream=f"{GITHUB}/issues/168940",
    ),
)
