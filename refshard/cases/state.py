"""The cases of the areas about state: `sharded-tensor`, `state-dict`, `save-plan` and `fsdp`."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.specs.chunks import chunk_shards
from refshard.layout.specs.metadata import ShardMetadata

PlacedBox = tuple[tuple[int, ...], tuple[int, ...], int]
"""Offsets, sizes and a rank."""
Keyed = dict[str, tuple[tuple[Any, ...], Any]]
"""By flat key, a path and the value there."""


class Terse:
    """A `repr` that leaves out the fields at their defaults."""

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))  # type: ignore[arg-type]
        shown = [f"{field.name}={value!r}" for field, value in values if value != field.default]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class TensorCase(Terse):
    """A DTensor with `layout`, a ShardedTensor with `owners` or `boxes`, or else plain."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: Layout | None = None
    dim: int = 0
    owners: tuple[int, ...] = ()
    """The rank of each chunk of `dim`."""
    boxes: tuple[PlacedBox, ...] = ()
    describes_itself: bool = False
    """Whether `boxes` are those of an object with its own checkpoint methods."""
    device: str = "cpu"
    memory_order: tuple[int, ...] | None = None
    """The dims from the largest stride to the smallest, if it is not row-major."""
    first_value: int = 1

    @property
    def shards(self) -> list[ShardMetadata]:
        if self.owners:
            return chunk_shards(self.shape, self.dim, [f"rank:{rank}/cpu" for rank in self.owners])
        return [ShardMetadata(offsets, sizes, f"rank:{rank}/cpu") for offsets, sizes, rank in self.boxes]

    @property
    def is_sharded(self) -> bool:
        return bool(self.owners or self.boxes) and not self.describes_itself

    @property
    def is_plain(self) -> bool:
        return not (self.layout or self.owners or self.boxes)

    def is_reordered(self, sizes: tuple[int, ...]) -> bool:
        """Whether a dense copy of a box of this tensor, in the tensor's memory order, is not row-major."""
        long_dims = [dim for dim in self.memory_order or () if sizes[dim] > 1]
        return 0 not in sizes and long_dims != sorted(long_dims)

    @property
    def has_shard_past_the_end(self) -> bool:
        return any(offset > length for shard in self.shards for offset, length in zip(shard.shard_offsets, self.shape))


def values_in(tree: Any) -> Iterator[Any]:
    """A state dict, and every container and leaf in it."""
    yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ():
        yield from values_in(child)


def paired(first: Any, second: Any) -> Iterator[tuple[Any, Any]]:
    """What two state dicts hold at each path that both have."""
    yield first, second
    if isinstance(first, dict) and isinstance(second, dict):
        for key in filter(second.__contains__, first):
            yield from paired(first[key], second[key])
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        for pair in zip(first, second):
            yield from paired(*pair)


def is_expanded(value: Any) -> bool:
    """Whether a checkpoint holds a value as anything other than one pickle."""
    return isinstance(value, dict | TensorCase) or (isinstance(value, list) and any(map(is_expanded, value)))


def leaves_of(tree: Any, expands: Callable[[Any], bool] = is_expanded) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The path and value of each thing that a checkpoint holds under a key of its own."""
    for step, value in ((str(key), tree[key]) for key in tree) if isinstance(tree, dict) else enumerate(tree):
        if expands(value) and not isinstance(value, TensorCase):
            yield from (((step, *path), leaf) for path, leaf in leaves_of(value, expands))
        else:
            yield (step,), value


def by_key(tree: Any, expands: Callable[[Any], bool] = is_expanded) -> Keyed:
    return {".".join(map(str, path)): (path, value) for path, value in leaves_of(tree, expands)}


def tensors_in(tree: Any) -> list[TensorCase]:
    return [value for value in values_in(tree) if isinstance(value, TensorCase)]


@dataclass(frozen=True, repr=False)
class ShardedCase(Terse):
    """`operation` is `metadata`, `validate`, `shard` or `gather`."""

    world_size: int
    operation: str
    tensor: TensorCase
    root: int = 0
    """The source of a scatter, within its group, or the destination of a gather."""
    group: tuple[int, ...] | None = None
    names_dtype: bool = True
    """Whether a gather is told the tensor's dtype."""
    placements: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class StateDictCase(Terse):
    """`operation` is `gather`, `offload`, `copy`, `create`, `similar`, `broadcast`, `distribute` or `flatten`."""

    world_size: int
    operation: str
    state: dict[Any, Any]
    other: dict[Any, Any] | None = None
    """The companion, or each rank's local state dict."""
    ranks_only: tuple[int, ...] = ()
    options: tuple[str, ...] = ()
    """Those of `cpu_offload`, `no_type_check`, `strict`, `pin_memory` and `share_memory` that are on."""


@dataclass(frozen=True, repr=False)
class SavePlanCase(Terse):
    """Saving a state dict on the first `savers` ranks, and loading it on the first `loaders`."""

    savers: int
    saved: dict[Any, Any]
    loaders: int
    wanted: dict[Any, Any]
    lowest_rank: bool = False
    partial: bool = False
    earlier: tuple[dict[Any, Any], ...] = ()
    """What was saved before, with plan caching on."""


@dataclass(frozen=True, repr=False)
class FsdpCase(Terse):
    """`hook` is `flatten`, `chunk_tensor` or `chunk_dtensor`, each followed by the hook that undoes it."""

    mesh: Mesh
    hook: str
    tensor: TensorCase
    """A distributed one is a tensor-parallel weight, along the mesh's last dim."""
    extension: str = "none"
    """`none`, `tensor-parallel`, or a user's: `flipping`, or `forgetful`, whose value for undoing is None."""
