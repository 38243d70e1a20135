"""Area `fsdp`: the extension hooks and their dispatchers, with no extension, the tensor-parallel one, and a user's."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from refshard import strategies
from refshard.cases.layouts import RedistributeCase
from refshard.cases.state import FsdpCase, TensorCase
from refshard.defects import Defect, matching
from refshard.dtypes import Array
from refshard.layout import Layout, Mesh, Replicate, Shard
from refshard.layout.meaning import owned_indices, shard_of
from refshard.releases import Release
from refshard.sharded.nested_array import NestedShardedArray
from refshard.state_dict import fsdp
from refshard.state_dict.tensor_parallel import DTensorExtensions
from refshard.strategies import one_in, pick
from refshard_sim.conformance.areas import redistribute
from refshard_sim.conformance.state import drawing
from refshard_sim.conformance.state.area import Answers, StateArea
from refshard_sim.conformance.state.tensors import (
    described,
    described_boxes,
    expected,
    modelled,
    recipe,
    show_array,
    whole_of,
)


class _Flip(DTensorExtensions):
    def __init__(self, value: str | None) -> None:
        self.value = value

    def pre_flatten_transform(self, tensor: Any) -> tuple[Any, Any]:
        return tensor[::-1], self.value

    def post_unflatten_transform(self, tensor: Any, param_extension: Any) -> Any:
        return tensor[::-1]


_EXTENSIONS = {
    "none": None,
    "tensor-parallel": DTensorExtensions(),
    "flipping": _Flip("flipped"),
    "forgetful": _Flip(None),
}


@st.composite
def _cases(draw: st.DrawFn, world_size: int) -> FsdpCase:
    hook = pick(draw, ("chunk_tensor", "chunk_dtensor") * 2 + ("flatten",))
    extension = pick(
        draw, ("tensor-parallel", "none", "tensor-parallel") + (("flipping", "forgetful") if hook == "flatten" else ())
    )
    mesh = draw(
        strategies.meshes(
            world_size, max_dims=2 if hook == "chunk_tensor" else 3, permuted=False, subsets=False, flattened=False
        )
    )
    if extension == "tensor-parallel" and mesh.ndim == 1 and not one_in(draw, 4):
        mesh = Mesh((1, world_size))
    # FSDP flattens parameters, which have gradients and so are floats.
    dtype = pick(draw, ("float32", "bfloat16")) if hook == "flatten" else drawing.draw_dtype(draw)
    shape = drawing.draw_shape(draw, min_dims=int(hook != "chunk_tensor"))
    if extension != "tensor-parallel" or mesh.ndim == 1 or not shape or one_in(draw, 6):
        return FsdpCase(mesh, hook, TensorCase(shape, dtype), extension)
    dim = pick(draw, (*range(len(shape)), 0, None))
    if dim is not None and not one_in(draw, 3):
        shape = (*shape[:dim], mesh.shape[-1] * -(-shape[dim] // mesh.shape[-1]), *shape[dim + 1 :])
    chunks = TensorCase(shape, dtype, dim=dim or 0, owners=tuple(range(mesh.shape[-1])))
    # Torch cannot rebuild a ShardedTensor that has a chunk past its end, as the ledger says elsewhere.
    if hook == "chunk_tensor" and not chunks.has_shard_past_the_end and one_in(draw, 2):
        return FsdpCase(mesh, hook, chunks, extension)
    layout = Layout(shape, Mesh(mesh.shape[-1]), [Replicate() if dim is None else Shard(dim)])
    return FsdpCase(mesh, hook, TensorCase(shape, dtype, layout), extension)


def _column_of(case: FsdpCase, rank: int) -> int:
    return rank % case.mesh.shape[-1]


def _weight_layout(case: FsdpCase) -> Layout | None:
    tensor = case.tensor
    return Layout(tensor.shape, Mesh(len(tensor.owners)), [Shard(tensor.dim)]) if tensor.owners else tensor.layout


def _before_fsdp(case: FsdpCase, rank: int) -> Array:
    whole, layout = whole_of(case.tensor), _weight_layout(case)
    return shard_of(whole, layout, _column_of(case, rank)) if layout else whole


def _redistributes(case: FsdpCase) -> list[RedistributeCase]:
    """What `chunk_dtensor` and `all_gather_dtensor` ask of torch, whose own defects then apply."""
    tensor, replicas = case.tensor, [Replicate()] * case.mesh.ndim
    whole = Layout(tensor.shape, case.mesh, [*replicas[1:], *tensor.layout.placements] if tensor.layout else replicas)
    placements = list(whole.placements)
    placements[-2 if tensor.layout else -1 if case.extension == "none" else 0] = Shard(0)
    cut = Layout(tensor.shape, case.mesh, placements)
    return [RedistributeCase(whole, cut, tensor.dtype), RedistributeCase(cut, whole, tensor.dtype)]


def _chunk_meaning(case: FsdpCase, rank: int) -> dict[str, Any]:
    """A rank holds its share of the rows of its tensor-parallel shard, and no shard at all if that share is empty."""
    mine, layout = _before_fsdp(case, rank), _weight_layout(case)
    rows, turn = Layout(mine.shape, Mesh(case.mesh.shape[0]), "S(0)"), rank // (case.mesh.size // case.mesh.shape[0])
    piece = shard_of(mine, rows, turn)
    if len(mine) and not len(piece):
        return {"held": [], "held at": [], "holder": []}
    outer = layout.offsets[_column_of(case, rank)] if layout else np.zeros(mine.ndim, int)
    start = [int(indices[0]) if len(indices) else 0 for indices in owned_indices(rows, turn)]
    return {"held": [show_array(piece)], "held at": [tuple((outer + start).tolist())], "holder": [rank]}


def _chunked(case: FsdpCase, tensor: Any, extension: Any) -> Answers:
    groups, answers = case.mesh.groups((0,)), {}
    for group in groups:
        chunked = fsdp.ext_chunk_tensor(tensor, len(group), 1, group if case.tensor.is_plain else groups, extension)
        inner, shards = fsdp.ext_pre_load_state_dict_transform(chunked, extension)
        is_nested = isinstance(chunked, NestedShardedArray)
        for rank in group:
            placed = chunked.inner_shards(rank) if is_nested else shards[rank]
            answers[rank] = {
                "held": [show_array(shard.tensor) for shard in shards[rank]],
                "held at": [shard.metadata.shard_offsets for shard in placed],
                "holder": [shard.metadata.rank for shard in shards[rank]],
                "outer boxes": [box[:2] for box in described_boxes(chunked.metadata().shards_metadata)],
                "inner boxes": described_boxes((inner[rank] if is_nested else inner).metadata().shards_metadata),
            }
    return [answers[rank] for rank in case.mesh.members]


def _flattened(case: FsdpCase, tensor: Any, extension: Any) -> Answers:
    flat, value = fsdp.ext_pre_flatten_transform(tensor, extension)
    back = fsdp.ext_post_unflatten_transform(flat, value, extension)
    columns = [_column_of(case, rank) for rank in case.mesh.members]
    return [
        {
            "restored": described(back, at),
            "flat": (described(flat[at] if case.tensor.layout else flat, at), value is None),
        }
        for at in columns
    ]


def _distributed(case: FsdpCase, tensor: Any, extension: Any) -> Answers:
    chunked = fsdp.ext_chunk_dtensor(tensor, case.mesh, extension)
    gathered = fsdp.ext_all_gather_dtensor(chunked, case.mesh, extension)
    shared = {
        "shape": chunked.shape,
        "placements": [getattr(placement, "dim", None) for placement in chunked.placements],
    }
    return [
        {"gathered": show_array(gathered[rank]), "chunked": described(chunked, rank), **shared}
        for rank in case.mesh.members
    ]


class FsdpArea(StateArea[FsdpCase]):
    name = "fsdp"
    classes = ("uneven", "empty", "tensor-parallel", "row-sharded", "subgroup", "user-extension", "plain-on-a-grid")
    metadata_names = frozenset({"held at", "holder", "shape"})
    isolated_names = frozenset({"holder"})
    refusal_pattern = "at least a 1-dimensional tensor|meshes must be at least 2D"

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[FsdpCase]:
        return _cases(world_size)

    def world_size(self, case: FsdpCase) -> int:
        return case.mesh.size

    def classify(self, case: FsdpCase) -> set[str]:
        layout, rows = _weight_layout(case), case.tensor.shape[:1]
        holds = {
            "uneven": rows and rows[0] % case.mesh.shape[0],
            "empty": rows and rows[0] < case.mesh.shape[0],
            "tensor-parallel": layout,
            "row-sharded": layout and layout.splits[0],
            "subgroup": case.mesh.shape[0] < case.mesh.size,
            "plain-on-a-grid": case.hook == "chunk_dtensor"
            and case.extension != "none"
            and not layout
            and case.mesh.ndim > 1,
            "user-extension": case.extension in ("flipping", "forgetful"),
        }
        return (drawing.state_classes(case.tensor) | {name for name, held in holds.items() if held}) & set(self.classes)

    def defects(self, case: FsdpCase, release: Release) -> tuple[Defect, ...]:
        moves = _redistributes(case) if case.hook == "chunk_dtensor" else []
        inherited = [defect for move in moves for defect in redistribute.AREA.defects(move, release)]
        return tuple(dict.fromkeys([*matching(case, release), *inherited]))

    def meaning(self, case: FsdpCase) -> Answers | None:
        ranks, tensor = case.mesh.members, case.tensor
        if case.hook == "flatten":
            return [{"restored": expected(tensor, _column_of(case, rank))} for rank in ranks]
        if case.hook == "chunk_tensor":
            return [_chunk_meaning(case, rank) for rank in ranks] if tensor.shape else None
        if case.extension != "none" and case.mesh.ndim == 1:
            return None
        return [{"gathered": show_array(_before_fsdp(case, rank)), "shape": tensor.shape} for rank in ranks]

    def model(self, case: FsdpCase, release: Release) -> Answers:
        run = {"flatten": _flattened, "chunk_tensor": _chunked, "chunk_dtensor": _distributed}[case.hook]
        return run(case, modelled(case.tensor, release), _EXTENSIONS[case.extension])

    def call(self, case: FsdpCase) -> tuple[str, SimpleNamespace]:
        call = SimpleNamespace(mesh=case.mesh.ranks.tolist(), tensor=recipe(case.tensor), extension=case.extension)
        return f"fsdp:{case.hook}", call


AREA = FsdpArea()
