"""What a checkpoint holds, from its metadata: each key, the sharding that its chunks imply, and the files' balance."""

import functools
import math
from typing import Any

import numpy as np

from refshard.storage.checkpoint import Checkpoint
from refshard.storage.entries import StoredTensor, StoredValue
from refshard.storage.findings import CheckpointError, brief
from refshard.storage.formats.file_names import natural_order
from refshard.storage.tools.verify import layout_findings
from refshard.text import counted, shown_url

_LARGEST_SHOWN_VALUE = 2**16


def summarize(checkpoint: Checkpoint) -> dict[str, Any]:
    """The document that `refshard ckpt inspect --json` prints."""
    entries, store = [checkpoint.entries[key] for key in sorted(checkpoint, key=natural_order)], checkpoint.store
    tensors = [_tensor(entry) for entry in entries if isinstance(entry, StoredTensor)]
    records = np.concatenate([[-1], *(part for entry in entries for part in (entry.records, entry.copies[:, 1]))])
    records = records[records >= 0]
    counts = np.bincount(store.files[records], minlength=len(store.names))
    sizes = np.bincount(store.files[records], store.lengths[records], len(store.names))
    files = [
        {"name": store.names[file], "records": int(counts[file]), "bytes": int(sizes[file])}
        for file in np.flatnonzero(counts).tolist()
    ]
    values = [entry for entry in entries if isinstance(entry, StoredValue)]
    unreadable = int(store.will_not_open(records).sum())
    with store.source.reading_ahead(span for value in values if _is_shown(value) for span in value.spans()):
        shown = list(map(_value, values))
    return {
        "path": shown_url(checkpoint.path),
        "format": checkpoint.format,
        "framework": checkpoint.framework,
        "bytes": sum(tensor["bytes"] for tensor in tensors),
        "chunks": sum(tensor["chunks"] for tensor in tensors),
        "tensors": tensors,
        "values": shown,
        "files": files,
        "imbalance": float(sizes.max() * len(files) / sizes.sum()) if sizes.sum() else 1.0,
        "unreadable_records": unreadable,
        "findings": [finding.to_json() for finding in layout_findings(checkpoint)],
        "notes": checkpoint.notes,
    }


def _tensor(tensor: StoredTensor) -> dict[str, Any]:
    return {
        "key": tensor.key,
        "shape": tensor.shape,
        "dtype": tensor.dtype_name,
        "bytes": tensor.nbytes,
        "chunks": len(tensor.records),
        "sharding": implied_sharding(tensor),
    }


def _is_shown(value: StoredValue) -> bool:
    return bool(value.record_lengths[0] <= _LARGEST_SHOWN_VALUE)


def _value(value: StoredValue) -> dict[str, Any]:
    size = int(value.record_lengths[0])
    try:
        shown = brief(value.read()) if _is_shown(value) else "(large, not read)"
    except CheckpointError as error:
        shown = f"(unreadable: {error.finding.kind})"
    return {"key": value.key, "bytes": size, "shown": shown}


def implied_sharding(tensor: StoredTensor) -> str:
    """The simplest sharding that gives these chunks, such as `S(0),S(1) over 2x4`.

    Replicas and all but one empty shard leave no trace, so the mesh that saved it may have been larger.
    """
    if tensor.stored is not tensor:
        return f"flattened ranges of {counted(math.prod(tensor.stored.shape[:-1]), 'block')}"
    if tensor.problem:
        return "unreadable"
    edges = tensor.grid_edges() if tensor.size else []
    if edges is None:
        return "irregular"
    if all(len(along) == 2 for along in edges):
        return "whole"
    splits: list[tuple[int, int]] = []
    for dim, along in enumerate(edges):
        counts = _chunk_counts(tuple(np.diff(along).tolist()), has_empty=not tensor.sizes[:, dim].all())
        if counts is None:
            return "irregular"
        splits += [(dim, count) for count in counts if count > 1]
    return f"{','.join(f'S({dim})' for dim, _ in splits)} over {'x'.join(str(count) for _, count in splits)}"


def _split(length: int, count: int) -> list[int]:
    """The sizes of the pieces of `torch.chunk` that are not empty."""
    size = -(-length // count)
    return [size] * (length // size) + ([length % size] if length % size > 0 else [])


@functools.lru_cache(maxsize=1024)
def _chunk_counts(sizes: tuple[int, ...], *, has_empty: bool) -> tuple[int, ...] | None:
    """The counts of one split, or of two nested ones, that give pieces of these sizes."""
    length, pieces = sum(sizes), len(sizes)
    for count in (pieces + 1, pieces) if has_empty else (pieces,):
        if tuple(_split(length, count)) == sizes:
            return (count,)
    for total in range(pieces, pieces + 1 + 8 * has_empty):
        small = [factor for factor in range(2, math.isqrt(total) + 1) if total % factor == 0]
        for outer in [*small, *(total // factor for factor in reversed(small))]:
            if tuple(size for part in _split(length, outer) for size in _split(part, total // outer)) == sizes:
                return outer, total // outer
    return None
