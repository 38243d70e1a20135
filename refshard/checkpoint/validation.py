"""Whether a checkpoint's chunks tile each tensor, in the time of a sort."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard.checkpoint.plans import Metadata, SavePlan, TensorStorageMetadata
from refshard.layout.boxes import tiling_faults
from refshard.layout.specs.checks import first_overlap
from refshard.layout.specs.metadata import format_box
from refshard.reads.chunks import chunk_arrays
from refshard.releases import DEFAULT_RELEASE, get_release
from refshard.text import format_shape, quoted

_FAULTS_PER_KEY = 10


def validate_global_plan(
    global_plan: Sequence[SavePlan], metadata: Metadata, *, torch: str = DEFAULT_RELEASE
) -> list[str]:
    """A message for each chunk out of bounds, overlap and gap, up to ten of each kind per key. Empty chunks pass.

    As in torch, a lone plan may leave gaps, since it may be one rank's part of a save without collectives.
    Torch's own metadata will do in place of ours.
    """
    must_fill = len(global_plan) > 1 or get_release(torch).validates_lone_plan_volume
    entries: dict[str, Any] = metadata.state_dict_metadata
    return [
        f"{quoted(key)} of shape {format_shape(entry.size)}: {fault}"
        for key, entry in entries.items()
        if hasattr(entry, "chunks") and entry.size
        for fault in _faults(key, entry, must_fill)
    ]


def _faults(key: str, entry: TensorStorageMetadata, must_fill: bool) -> list[str]:
    chunks = entry.chunks
    if len(chunks) == 1 and chunks[0].sizes == entry.size and chunks[0].offsets == (0,) * len(entry.size):
        return []
    offsets, sizes = chunk_arrays(chunks, len(entry.size), key)
    solid = np.flatnonzero(sizes.all(axis=1))
    offsets, sizes = offsets[solid], sizes[solid]

    def named(row: int) -> str:
        return f"{solid[row]} {format_box(offsets[row].tolist(), sizes[row].tolist())}"

    outside = np.flatnonzero((offsets + sizes > entry.size).any(axis=1))[:_FAULTS_PER_KEY]
    faults = [f"chunk {named(row)} is out of bounds" for row in outside.tolist()]
    pairs: list[Sequence[int]] = []
    if must_fill:
        found = tiling_faults(entry.size, offsets, sizes, _FAULTS_PER_KEY)
        faults += [f"no chunk covers {format_box(gap.offsets, gap.sizes)}" for gap in found if not gap.boxes]
        pairs += dict.fromkeys(overlap.boxes[:2] for overlap in found if overlap.boxes)
    elif len(solid) > 1:
        pairs += filter(None, [first_overlap(offsets, sizes)])
    return faults + [f"chunks {named(first)} and {named(second)} overlap" for first, second in pairs]
