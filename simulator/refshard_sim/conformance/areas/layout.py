"""Area `layout`: each rank's shape, offset, strides and shard."""

from collections.abc import Iterable

import numpy as np
from hypothesis import strategies as st

from refshard import strategies
from refshard.arrays import distribute
from refshard.cases.layouts import Box, LayoutCase
from refshard.defects import Failure
from refshard.defects.symptom import Observation, Replay
from refshard.dtypes import Array
from refshard.errors import UnsupportedError
from refshard.layout import Layout, Replicate
from refshard.layout.meaning import owned_indices, shard_of
from refshard.layout.strides import dense_strides, reported_strides
from refshard.releases import Release
from refshard_sim.conformance import scripts
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.classes import LAYOUT_CLASSES, layout_classes
from refshard_sim.conformance.replay.boxes import replay_distribute, torch_boxes
from refshard_sim.conformance.values import (
    hold_to_meaning,
    is_exactly_reducible,
    same_values,
    source_shards,
    term_dtype,
)

_Box = tuple[tuple[int, ...], tuple[int | None, ...]]
"""A shape and an offset."""
_REFUSALS = (
    "conversion is not supported|Invalid scalar type|not implemented for|Float8_e8m0fnu without overflow|"
    "unsupported placements|even sharding|not supported for NCCL process group"
)


@st.composite
def _cases(draw: st.DrawFn, world_size: int) -> LayoutCase:
    layout = draw(strategies.layouts(mesh=draw(strategies.meshes(world_size, flattened=False))))
    dtype = draw(strategies.dtypes().filter(lambda dtype: is_exactly_reducible([layout], dtype)))
    order = tuple(draw(st.permutations(range(layout.ndim)))) if strategies.one_in(draw, 3) else None
    return LayoutCase(layout, dtype, strategies.one_in(draw, 2), order)


def _array(case: LayoutCase) -> Array:
    mesh = case.layout.mesh
    whole = Layout(case.layout.shape, mesh, [Replicate()] * mesh.ndim)
    return source_shards(whole, case.layout, case.dtype)[mesh.members[0]]


def _box(layout: Layout, rank: int) -> _Box:
    """A rank's shape and offset by the meaning, which gives no offset on a dim where the rank has no indices."""
    if not layout.mesh.on_mesh[rank]:
        return (0,), ()
    owned = owned_indices(layout, rank)
    return tuple(map(len, owned)), tuple(int(indices[0]) if len(indices) else None for indices in owned)


def _fits(meant: _Box, found: _Box) -> bool:
    same_starts = all(start in (None, other) for start, other in zip(meant[1], found[1]))
    return meant[0] == found[0] and len(meant[1]) == len(found[1]) and same_starts


def _reported(layout: Layout, boxes: Iterable[Box]) -> list[_Box]:
    """Boxes in the form that torch returns them."""
    return [
        (shape, offset) if on_mesh or any(shape) else ((0,), ())
        for (offset, shape), on_mesh in zip(boxes, layout.mesh.on_mesh)
    ]


def _model_boxes(layout: Layout, release: Release) -> list[_Box]:
    columns = layout.reported_offsets(release).tolist(), layout.local_shapes.tolist()
    return _reported(layout, ((tuple(offset), tuple(shape)) for offset, shape in zip(*columns)))


class LayoutArea(Area[LayoutCase]):
    name = "layout"
    classes = tuple(name for name in LAYOUT_CLASSES if name != "flattened")

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[LayoutCase]:
        return _cases(world_size)

    def world_size(self, case: LayoutCase) -> int:
        return case.layout.mesh.world_size

    def classify(self, case: LayoutCase) -> set[str]:
        return layout_classes(case.layout)

    def check(self, case: LayoutCase, check: Check) -> None:
        self._check_boxes(case, check)
        self._check_shards(case, check)

    def _check_boxes(self, case: LayoutCase, check: Check) -> None:
        layout = case.layout
        meant, ours = [_box(layout, rank) for rank in range(check.world_size)], _model_boxes(layout, check.release)
        check.compare(Side.MODEL, Failure.WRONG_METADATA, "the model's shape and offset", meant, ours, _fits)
        seen = check.on_ranks("bridge.dtensors:describe_layout", case, check.device)
        if seen is None:
            return
        theirs = [(answer["shape"], answer["offset"]) for answer in seen]
        replay = Replay(_reported(layout, torch_boxes(layout, check.release)) if check.defects else ())
        with check.observing(Observation(case, replay=replay)):
            if not check.compare(Side.TORCH, Failure.WRONG_METADATA, "torch's shape and offset", meant, theirs, _fits):
                return
            side = Side.TORCH if theirs == replay.values else Side.BEHAVIOUR
            check.compare(side, Failure.WRONG_METADATA, "the offsets of empty shards", ours, theirs)
        table = reported_strides(layout, seen[0]["global_stride"], check.release).tolist()
        strides = [tuple(row) if on_mesh else None for row, on_mesh in zip(table, layout.mesh.on_mesh)]
        overlaps = any(Failure.WRONG_STRIDES in defect.failures for defect in check.defects)
        side = Side.TORCH if overlaps else Side.BEHAVIOUR
        check.compare(side, Failure.WRONG_STRIDES, "local strides", strides, [answer["stride"] for answer in seen])

    def _check_shards(self, case: LayoutCase, check: Check) -> None:
        layout, array = case.layout, _array(case)
        value = array.astype(term_dtype(layout, array.dtype, check))
        ours, refusal = None, None
        try:
            ours = distribute(array, layout.mesh, str(layout), torch=check.release.name).locals()
        except UnsupportedError as error:
            refusal = error
        # Complex terms have no min or max, so all that can be checked is that each rank holds the value.
        meant = layout
        for mesh_dim, op in layout.partials.items():
            meant = meant.with_placement(mesh_dim, Replicate()) if op in ("min", "max") else meant
        if ours:
            hold_to_meaning(check, Side.MODEL, ours, meant, value, reduced=bool(layout.partials))
        missing = check.release.gloo_missing_dtypes if check.backend == "gloo" else check.release.nccl_missing_dtypes
        uncarried = case.scatter and case.dtype in missing
        theirs = check.on_ranks(
            "bridge.dtensors:distribute", case, array, check.device,
            refusal=refusal, may_refuse=uncarried, saying=_REFUSALS, refusing_ranks=layout.mesh.members,
        )  # fmt: skip
        if not (theirs and ours):
            return
        replay = Replay(replay_distribute(case, array) if check.defects else ())
        with check.observing(Observation(case, actual=theirs, replay=replay)):
            is_right = hold_to_meaning(check, Side.TORCH, theirs, meant, value, reduced=bool(layout.partials))
        if is_right and layout.partials:
            check.compare(Side.BEHAVIOUR, Failure.WRONG_DATA, "each rank's term", ours, theirs, same_values)

    def script(self, case: LayoutCase, release: Release) -> str:
        layout, array, ranks = case.layout, _array(case), range(case.layout.mesh.world_size)
        parts = int(np.prod([layout.mesh.shape[dim] for dim, op in layout.partials.items() if op == "sum"]))
        term = array / parts if "sum" in layout.partials.values() else array
        stride = dense_strides(layout.shape, case.memory_order)
        strides = list(map(tuple, reported_strides(layout, stride, release).tolist()))
        given = "box[0]" if release.strides_follow_shape else "mesh, placements"
        body = [
            *scripts.mesh_lines(layout.mesh),
            f"placements = {scripts.placements_code(layout)}",
            f"box = compute_local_shape_and_global_offset({layout.shape}, mesh, placements)",
            f'expect("shape and offset", {_model_boxes(layout, release)}[rank], box)',
            "if mesh.get_coordinate() is not None:",
            f'    expect("strides", {strides}[rank], compute_local_stride({stride}, {given}))',
            f"whole, source = {scripts.tensor_code(array)}, {0 if case.scatter else None}",
            "local = distribute_tensor(whole, mesh, placements, src_data_rank=source).to_local()",
            scripts.expect_shard_line("local", [shard_of(np.asarray(term), layout, rank) for rank in ranks]),
        ]
        imports = [
            "from torch.distributed.tensor._utils import compute_local_shape_and_global_offset, compute_local_stride"
        ]
        return scripts.script(len(ranks), body, imports)


AREA = LayoutArea()
