"""What describes a sharded tensor: boxes, each on a named rank and device."""

from refshard.layout.specs.checks import check_tensor, validate_non_overlapping_shards_metadata
from refshard.layout.specs.devices import RemoteDevice
from refshard.layout.specs.metadata import ShardedTensorMetadata, ShardMetadata, TensorProperties

__all__ = [
    "RemoteDevice",
    "ShardMetadata",
    "ShardedTensorMetadata",
    "TensorProperties",
    "check_tensor",
    "validate_non_overlapping_shards_metadata",
]
