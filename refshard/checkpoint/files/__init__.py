"""Checkpoints on disk, read and written without torch."""

from refshard.checkpoint.files.checkpoint import Checkpoint, open_checkpoint
from refshard.checkpoint.files.entries import StoredTensor
from refshard.checkpoint.files.findings import CheckpointError
from refshard.checkpoint.files.unpickle import Opaque

__all__ = ["Checkpoint", "CheckpointError", "Opaque", "StoredTensor", "open_checkpoint"]
