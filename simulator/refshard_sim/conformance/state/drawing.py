"""Hypothesis draws for the tensors and state dicts of a case."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hypothesis.strategies import DrawFn, permutations

from refshard import strategies
from refshard.cases.state import PlacedBox, TensorCase, tensors_in, values_in
from refshard.layout import Partial
from refshard.strategies import one_in, pick
from refshard_sim.conformance.classes import layout_classes

_DTYPES = ("float32", "float32", "bfloat16", "int64", "float64", "float16", "int32", "uint8", "bool")
_KEYS = ("a", "b", "w", "z", "a.b", "0")
_VALUES = (1, 2.5, "text", None, b"raw", True)


def draw_shape(draw: DrawFn, min_dims: int = 0) -> tuple[int, ...]:
    return draw(strategies.shapes(min_dims=min_dims, max_side=9))


def draw_dtype(draw: DrawFn) -> str:
    return pick(draw, _DTYPES)


def draw_order(draw: DrawFn, ndim: int) -> tuple[int, ...] | None:
    """Now and then, a memory order that is not row-major."""
    return pick(draw, [tuple(range(ndim))[::-1], (*range(1, ndim), 0)]) if ndim > 1 and one_in(draw, 3) else None


def draw_chunks(draw: DrawFn, tensor: TensorCase, ranks: Sequence[int]) -> TensorCase:
    """Mostly one chunk per rank, in order; sometimes shuffled, and sometimes several or none."""
    owners, ndim = list(ranks), len(tensor.shape)
    if one_in(draw, 4):
        owners = draw(permutations(owners))
    elif one_in(draw, 4):
        owners = [pick(draw, ranks) for _ in range(pick(draw, range(1, len(ranks) + 2)))]
    return replace(tensor, dim=pick(draw, (0, 0, *range(-ndim, ndim))), owners=tuple(owners))


def draw_tiling(draw: DrawFn, shape: tuple[int, ...], world_size: int, empties: bool = True) -> tuple[PlacedBox, ...]:
    """Boxes made by cutting a random box in two, again and again, on random ranks."""
    boxes = [((0,) * len(shape), shape)]
    for _ in range(pick(draw, range(6))):
        turn, dim = pick(draw, range(len(boxes))), pick(draw, range(len(shape)))
        offsets, sizes = boxes[turn]
        cuts = range(1, sizes[dim])
        if empties and all(all(box[1]) for box in boxes) and one_in(draw, 8):
            cuts = range(0, sizes[dim] + 1, sizes[dim])
        if cuts and all(sizes) and all(all(box[1]) for box in boxes):
            cut = pick(draw, cuts)
            first, rest = _with(sizes, dim, cut), _with(sizes, dim, sizes[dim] - cut)
            boxes[turn : turn + 1] = [(offsets, first), (_with(offsets, dim, offsets[dim] + cut), rest)]
    return tuple((offsets, sizes, pick(draw, range(world_size))) for offsets, sizes in boxes)


def _with(numbers: tuple[int, ...], dim: int, value: int) -> tuple[int, ...]:
    return (*numbers[:dim], value, *numbers[dim + 1 :])


def draw_kind(draw: DrawFn, tensor: TensorCase, world_size: int, kinds: Sequence[str]) -> TensorCase:
    """`tensor` made one of `kinds`: plain, distributed, partial, chunks, boxes or self-describing."""
    kind, tensor = pick(draw, kinds), TensorCase(tensor.shape, tensor.dtype, first_value=tensor.first_value)
    if kind in ("distributed", "partial"):
        is_hard = one_in(draw, 3)
        mesh = draw(strategies.meshes(world_size, permuted=is_hard, subsets=is_hard, flattened=False))
        layout = draw(strategies.layouts(tensor.shape, mesh, partial=False, strided=is_hard, ordered=is_hard))
        if kind == "partial" and not layout.is_strided:
            return replace(tensor, dtype="float32", layout=layout.with_placement(0, Partial()))
        return replace(tensor, layout=layout)
    if kind == "plain" or not tensor.shape:
        return replace(tensor, memory_order=draw_order(draw, len(tensor.shape)))
    if kind == "chunks":
        return draw_chunks(draw, tensor, range(world_size))
    boxes = draw_tiling(draw, tensor.shape, world_size, empties=kind == "boxes")
    return replace(tensor, boxes=boxes, describes_itself=kind == "self-describing")


def draw_tensor(draw: DrawFn, world_size: int, kinds: Sequence[str]) -> TensorCase:
    tensor = TensorCase(draw_shape(draw), draw_dtype(draw), first_value=pick(draw, (1, 40, 90)))
    return draw_kind(draw, tensor, world_size, kinds)


def draw_state(draw: DrawFn, tensor: Callable[[], TensorCase], tensors_in_tuples: bool = True) -> dict[Any, Any]:
    """A small nested state dict, with odd keys, odd leaves and empty containers now and then."""

    def entry(depth: int, has_tensors: bool) -> Any:
        kind = pick(draw, "TTTTV" + ("VDDLU" if depth < 2 else ""))
        if kind == "T" and has_tensors:
            return tensor()
        if kind in "TV":
            return {7} if one_in(draw, 8) else pick(draw, _VALUES)
        has_tensors = has_tensors and (kind != "U" or tensors_in_tuples)
        entries = [entry(depth + 1, has_tensors) for _ in range(pick(draw, (1, 1, 2, 2, 0)))]
        if kind == "D":
            return pick(draw, (dict, dict, OrderedDict))((pick(draw, (*_KEYS, "b", 3)), value) for value in entries)
        return entries if kind == "L" else tuple(entries)

    return {pick(draw, _KEYS): entry(0, True) for _ in range(pick(draw, (1, 2, 2, 3)))}


def state_classes(*trees: Any) -> set[str]:
    """The kinds of hard input in some state dicts or tensors."""
    found: set[str] = set()
    for tensor in tensors_in(trees):
        ranks, sizes = [shard.rank for shard in tensor.shards], [shard.shard_sizes for shard in tensor.shards]
        holds = {
            "distributed": tensor.layout,
            "sharded": tensor.is_sharded,
            "self-describing": tensor.describes_itself,
            "uneven": len(set(sizes)) > 1,
            "empty": any(0 in shape for shape in (*sizes, tensor.shape)),
            "permuted": ranks != sorted(ranks),
            "several": len(set(ranks)) < len(ranks),
            "transposed": tensor.memory_order,
            "meta": tensor.device == "meta",
        }
        found |= {name for name, held in holds.items() if held}
        found |= layout_classes(tensor.layout) - {"nested"} if tensor.layout else set()
    inner = [value for tree in trees if isinstance(tree, dict) for value in list(values_in(tree))[1:]]
    return found | ({"nested"} if any(isinstance(value, dict | list | tuple) for value in inner) else set())
