"""Torch's default save planner: local plans, deduplication, global metadata and plan caching."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refshard.checkpoint import nesting
from refshard.checkpoint.items import chunk_views, create_write_items
from refshard.checkpoint.plans import (
    BytesStorageMetadata,
    Metadata,
    SavePlan,
    TensorStorageMetadata,
    WriteItem,
    WriteItemType,
    contains_usable_plan,
    merge_delta_local_plans,
)
from refshard.checkpoint.validation import validate_global_plan
from refshard.errors import InputError
from refshard.reads.chunks import MetadataIndex
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.state_dict.nesting import Path, StateDict, check_state_dict
from refshard.state_dict.world import distinct, per_rank
from refshard.text import format_shape, quoted

_FAULTS_SHOWN = 5


def create_default_local_save_plan(
    state_dict: StateDict, is_coordinator: bool = False, rank: int | None = None
) -> SavePlan:
    """Everything that a rank holds of a flat state dict, replicas included."""
    return SavePlan([item for fqn, value in state_dict.items() for item in create_write_items(fqn, value, rank)])


def dedup_save_plans(all_plans: Sequence[SavePlan], save_to_lowest_rank: bool = False) -> list[SavePlan]:
    """Leave each key and offset to one rank: the lowest, or else the one with least to write so far.

    As in torch, a rank is charged for the whole tensor, and ties follow the order of a Python set.
    """
    holders: dict[MetadataIndex, set[int]] = defaultdict(set)
    charges: dict[MetadataIndex, int] = {}
    for rank, plan in enumerate(all_plans):
        for item in plan.items:
            holders[item.index].add(rank)
            charges[item.index] = item.tensor_storage_size() or 1
    loads, writers = [0] * len(all_plans), {}
    for index, ranks in holders.items():
        writers[index] = min(ranks) if save_to_lowest_rank else min(ranks, key=loads.__getitem__)
        loads[writers[index]] += charges[index]
    return [
        replace(plan, items=[item for item in plan.items if writers[item.index] == rank])
        for rank, plan in enumerate(all_plans)
    ]


def create_default_global_save_plan(
    all_plans: Sequence[SavePlan], rewrite_index_hints: bool = True
) -> tuple[list[SavePlan], Metadata]:
    """The metadata of deduplicated plans, and those plans with each chunk's place in it."""
    entries: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}
    plans = []
    for rank, plan in enumerate(all_plans):
        items = []
        for item in plan.items:
            place = _record(item, entries, rank)
            index = MetadataIndex(item.index.fqn, item.index.offset, place)
            items.append(WriteItem(index, item.type, item.tensor_data) if rewrite_index_hints else item)
        plans.append(replace(plan, items=items))
    return plans, Metadata(entries)


def _record(item: WriteItem, entries: dict[str, TensorStorageMetadata | BytesStorageMetadata], rank: int) -> int | None:
    fqn, data = item.index.fqn, item.tensor_data
    if fqn in entries and (item.type is not WriteItemType.SHARD or isinstance(entries[fqn], BytesStorageMetadata)):
        raise InputError(
            f"rank {rank} writes {quoted(fqn)}, and so does an earlier item that holds it whole or in another form. "
            "Deduplicate the plans, and give a key the same kind of value on every rank."
        )
    if data is None:
        entries[fqn] = BytesStorageMetadata()
        return None
    entry = entries.setdefault(fqn, TensorStorageMetadata(data.properties, data.size, []))
    assert isinstance(entry, TensorStorageMetadata)
    if (entry.size, entry.properties.dtype) != (data.size, data.properties.dtype):
        raise InputError(
            f"{quoted(fqn)} is {format_shape(data.size)} {data.properties.dtype} on rank {rank}, but "
            f"{format_shape(entry.size)} {entry.properties.dtype} on an earlier rank. Make it one tensor."
        )
    entry.chunks.append(data.chunk)
    return len(entry.chunks) - 1


class DefaultSavePlanner:
    """Every rank's planner in one object, so the steps that torch takes on each rank take a `rank`.

    With `enable_plan_caching`, reuse the object: a plan that has not changed is passed as an unusable one. Torch's
    cache overlooks a change of dtype, and this one does not. Nested sharded tensors are always flattened.
    """

    def __init__(
        self,
        flatten_state_dict: bool = True,
        flatten_sharded_tensors: bool = True,
        *,
        dedup_save_to_lowest_rank: bool = False,
        enable_plan_caching: bool = False,
        torch: str = DEFAULT_RELEASE,
    ) -> None:
        self.flatten_state_dict, self.dedup_save_to_lowest_rank = flatten_state_dict, dedup_save_to_lowest_rank
        self.enable_plan_caching, self.torch = enable_plan_caching, get_release(torch).name
        self._flat: list[tuple[dict[str, Any], dict[str, Path] | None]] = []
        self._local_plans: list[SavePlan] = []
        self._global_plans: list[SavePlan] = []
        self._metadata = Metadata({})
        self._views: dict[tuple[int, str], dict[Any, Any]] = {}

    @property
    def world_size(self) -> int:
        return len(self._flat)

    def set_up_planner(self, state_dict: Any, *, world_size: int | None = None) -> None:
        """Take one state dict for all ranks, or a list with one per rank."""
        states = per_rank(state_dict, world_size)
        flat = {id(state): self._flattened(state) for state in distinct(states)}
        self._flat, self._views = [flat[id(state)] for state in states], {}
        if len(self._local_plans) != len(states):
            self._local_plans, self._global_plans = [], []

    def _flattened(self, state: StateDict) -> tuple[dict[str, Any], dict[str, Path] | None]:
        if self.flatten_state_dict:
            return nesting.flatten_state_dict(state)
        check_state_dict(state)
        return {str(key): value for key, value in state.items()}, None

    def _state_of(self, rank: int) -> tuple[dict[str, Any], dict[str, Path] | None]:
        if rank not in range(self.world_size):
            raise InputError(
                f"the planner has no rank {quoted(rank)} in its world of {self.world_size}. Set it up first."
            )
        return self._flat[rank]

    def create_local_plan(self, rank: int) -> SavePlan:
        flat, paths = self._state_of(rank)
        plan = replace(create_default_local_save_plan(flat, rank=rank), planner_data=paths)
        return SavePlan([], usable=False) if self._local_plans and plan == self._local_plans[rank] else plan

    def create_global_plan(self, all_plans: Sequence[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        """Deduplicate, build the metadata and validate it. With caching, unchanged plans come back unusable."""
        if self._local_plans and not contains_usable_plan(all_plans):
            return list(all_plans), self._metadata
        local = merge_delta_local_plans(self._local_plans, all_plans) if self._local_plans else list(all_plans)
        plans, metadata = create_default_global_save_plan(dedup_save_plans(local, self.dedup_save_to_lowest_rank))
        if self.flatten_state_dict:
            mappings = distinct([plan.planner_data or {} for plan in plans])
            metadata = replace(
                metadata, planner_data={key: path for mapping in mappings[::-1] for key, path in mapping.items()}
            )
        faults = validate_global_plan(plans, metadata, torch=self.torch)
        if faults:
            raise InputError(f"{'; '.join(faults[:_FAULTS_SHOWN])}. Each element must be in exactly one chunk.")
        unchanged = {rank for rank, pair in enumerate(zip(self._global_plans, plans)) if _same_items(*pair)}
        delta = [SavePlan([], usable=False) if rank in unchanged else plan for rank, plan in enumerate(plans)]
        if self.enable_plan_caching:
            self._local_plans, self._global_plans, self._metadata = local, plans, metadata
        return delta, metadata

    def finish_plan(self, new_plan: SavePlan, rank: int) -> SavePlan:
        """The plan that a rank carries out: the one it was sent, or its cached one."""
        return new_plan if new_plan.usable else self._global_plans[rank]

    def sources(self, rank: int) -> dict[str, Any]:
        """What a rank saves, by flat key."""
        return self._state_of(rank)[0]

    def resolve_data(self, write_item: WriteItem, rank: int) -> Any:
        """The chunk, or the other value, that a rank writes for an item."""
        index, value = write_item.index, self.sources(rank)[write_item.index.fqn]
        if write_item.tensor_data is None:
            return value
        if hasattr(value, "__get_tensor_shard__"):
            return value.__get_tensor_shard__(index)
        if (rank, index.fqn) not in self._views:
            self._views[rank, index.fqn] = chunk_views(index.fqn, value, rank, saving=True)
        if index.offset not in self._views[rank, index.fqn]:
            raise InputError(
                f"{quoted(index.fqn)} has no chunk at {index.offset} on rank {rank}. Use that rank's plan."
            )
        return self._views[rank, index.fqn][index.offset]


def _same_items(old: SavePlan, new: SavePlan) -> bool:
    return old.items == new.items and all(a.index.index == b.index.index for a, b in zip(old.items, new.items))
