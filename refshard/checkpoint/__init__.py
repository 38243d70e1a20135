"""Distributed checkpoints: save and load plans, carried out in memory."""

from refshard.checkpoint.items import (
    create_chunk_list,
    create_default_metadata_only_plan,
    create_read_items,
    create_write_items,
)
from refshard.checkpoint.loading import DefaultLoadPlanner, create_default_local_load_plan, init_state_dict
from refshard.checkpoint.memory import MemoryCheckpoint, load, save
from refshard.checkpoint.nesting import flatten_state_dict
from refshard.checkpoint.plans import (
    BytesStorageMetadata,
    LoadPlan,
    Metadata,
    SavePlan,
    TensorStorageMetadata,
    TensorWriteData,
    WriteItem,
    WriteItemType,
    compare_save_plans,
    merge_delta_local_plans,
)
from refshard.checkpoint.saving import (
    DefaultSavePlanner,
    create_default_global_save_plan,
    create_default_local_save_plan,
    dedup_save_plans,
)
from refshard.checkpoint.validation import validate_global_plan
from refshard.reads import create_read_items_for_chunk_list
from refshard.state_dict.nesting import unflatten_state_dict

__all__ = [
    "BytesStorageMetadata",
    "DefaultLoadPlanner",
    "DefaultSavePlanner",
    "LoadPlan",
    "MemoryCheckpoint",
    "Metadata",
    "SavePlan",
    "TensorStorageMetadata",
    "TensorWriteData",
    "WriteItem",
    "WriteItemType",
    "compare_save_plans",
    "create_chunk_list",
    "create_default_global_save_plan",
    "create_default_local_load_plan",
    "create_default_local_save_plan",
    "create_default_metadata_only_plan",
    "create_read_items",
    "create_read_items_for_chunk_list",
    "create_write_items",
    "dedup_save_plans",
    "flatten_state_dict",
    "init_state_dict",
    "load",
    "merge_delta_local_plans",
    "save",
    "unflatten_state_dict",
    "validate_global_plan",
]
