"""The records that a save or a load is planned with, and the comparisons that plan caching makes."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refshard.errors import InputError
from refshard.layout.specs.metadata import TensorProperties
from refshard.reads.chunks import ChunkStorageMetadata, MetadataIndex, ReadItem


class WriteItemType(enum.Enum):
    TENSOR = "tensor"
    SHARD = "shard"
    BYTE_IO = "byte_io"


@dataclass(frozen=True, slots=True)
class TensorWriteData:
    """A chunk, and the properties and shape of the whole tensor."""

    chunk: ChunkStorageMetadata
    properties: TensorProperties
    size: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class WriteItem:
    """One record for a rank to write: a chunk of a tensor, or any other value whole."""

    index: MetadataIndex
    type: WriteItemType
    tensor_data: TensorWriteData | None = None

    def tensor_storage_size(self) -> int | None:
        """The bytes of the whole tensor, not of the chunk, as in torch."""
        data = self.tensor_data
        return None if data is None else math.prod(data.size) * int(data.properties.dtype.itemsize)


@dataclass(frozen=True)
class SavePlan:
    """What one rank writes. A plan that is not `usable` says that the cached one still holds."""

    items: list[WriteItem]
    storage_data: Any = None
    planner_data: Any = None
    usable: bool = True


@dataclass(frozen=True)
class LoadPlan:
    """What one rank reads."""

    items: list[ReadItem]
    storage_data: Any = None
    planner_data: Any = None


@dataclass(frozen=True)
class TensorStorageMetadata:
    """A saved tensor, with its chunks in rank order."""

    properties: TensorProperties
    size: tuple[int, ...]
    chunks: list[ChunkStorageMetadata]


@dataclass(frozen=True)
class BytesStorageMetadata:
    """A saved value that is not a tensor."""


@dataclass(frozen=True)
class Metadata:
    """A checkpoint's table of contents. `planner_data` gives each flat key's path."""

    state_dict_metadata: dict[str, TensorStorageMetadata | BytesStorageMetadata]
    planner_data: Any = None


def _compared(item: WriteItem) -> tuple[object, ...]:
    data = item.tensor_data
    return item.type, item.index, item.index.index, data and (data.size, data.chunk)


def compare_save_plans(plan: SavePlan, other_plan: SavePlan) -> bool:
    """Whether two plans write the same boxes in order. As in torch, properties such as dtype are ignored."""
    return plan.usable == other_plan.usable and [*map(_compared, plan.items)] == [*map(_compared, other_plan.items)]


def contains_usable_plan(delta_plans: Sequence[SavePlan | None]) -> bool:
    """Whether any rank's plan has changed."""
    return any(plan is not None and plan.usable for plan in delta_plans)


def merge_delta_local_plans(cached_plans: Sequence[SavePlan], delta_plans: Sequence[SavePlan]) -> list[SavePlan]:
    """Each rank's new plan, or its cached one where the new one is not usable."""
    if len(cached_plans) != len(delta_plans):
        raise InputError(
            f"plans are cached for {len(cached_plans)} ranks, but there are new ones for {len(delta_plans)}. "
            "Use a new planner when the world changes."
        )
    return [cached if delta and not delta.usable else delta for cached, delta in zip(cached_plans, delta_plans)]
