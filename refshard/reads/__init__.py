"""What a resharding load reads: the overlap of saved and wanted chunks."""

from refshard.reads.chunks import (
    ChunkStorageMetadata,
    MetadataIndex,
    ReadItem,
    ReadItems,
    create_read_items_for_chunk_list,
)
from refshard.reads.plan import ReadPlan, plan_reads

__all__ = [
    "ChunkStorageMetadata",
    "MetadataIndex",
    "ReadItem",
    "ReadItems",
    "ReadPlan",
    "create_read_items_for_chunk_list",
    "plan_reads",
]
