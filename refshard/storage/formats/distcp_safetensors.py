"""What torch writes with `serialization_format=SAFETENSORS`.

Each `.distcp` file has its plain values as usual, and then all its tensors as one safetensors file. The metadata
gives every one of those tensors the offset at which that starts, so only its header says where each lies.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, problem
from refshard.storage.formats.catalog import NO_RECORD, Catalog
from refshard.storage.formats.safetensors_header import SafetensorsHeader, read_headers
from refshard.storage.records.element_types import ELEMENT_TYPES
from refshard.storage.records.encodings import BARE, TORCH_SAVE, Unreadable, refuse_mismatch
from refshard.storage.records.payload import Shape
from refshard.storage.sources.source import Source

_SAMPLE = 8


class _Chunk(NamedTuple):
    key: str
    dtype: str
    offsets: Shape
    sizes: Shape
    record: int


def relocate_if_safetensors(source: Source, catalog: Catalog) -> None:
    """Point each tensor's record at its elements, if the checkpoint was written this way."""
    records, texts = catalog.record_rows(), list(catalog.texts)
    sample = list(_tensor_chunks(catalog, _SAMPLE))
    # Nothing in the metadata names the format, but `torch.save` never stores the elements with nothing around them.
    if not sample or any(records[chunk.record, 2] != _nbytes(chunk) for chunk in sample):
        return
    if catalog.encodings[records[sample[0].record, 3]] is not TORCH_SAVE:
        if len(sample) > 1:  # One compressed record can have that length by chance.
            raise problem(UNSUPPORTED, "it was saved with both serialization_format=SAFETENSORS and a stream transform")
        return
    chunks = list(_tensor_chunks(catalog, None))
    starts = {texts[records[chunk.record, 0]]: int(records[chunk.record, 1]) for chunk in chunks}
    headers = read_headers(source, starts)
    for chunk in chunks:
        row = records[chunk.record]
        try:
            row[1:] = *_place(chunk, headers[texts[row[0]]]), catalog.encoding_number(BARE)
        except CheckpointError as error:
            row[2:] = 0, catalog.encoding_number(Unreadable(error.finding))
    catalog.findings += [
        found for header in headers.values() if isinstance(header, SafetensorsHeader) for found in header.findings
    ]
    catalog.notes.append(
        "It was saved with serialization_format=SAFETENSORS, which torch 2.13's FileSystemReader cannot load. "
        "`refshard ckpt reshard` writes a copy that it can."
    )


def _tensor_chunks(catalog: Catalog, limit: int | None) -> Iterator[_Chunk]:
    rows, texts, tuples = catalog.chunk_rows(), list(catalog.texts), list(catalog.tuples)
    is_tensor = np.zeros(len(texts), bool)
    is_tensor[[catalog.texts[key] for key, known in catalog.declarations.items() if known.dtype in ELEMENT_TYPES]] = (
        True
    )
    chosen = np.flatnonzero(is_tensor[rows[:, 0]] & (rows[:, 3] != NO_RECORD))[:limit]
    for key, offsets, sizes, record in rows[chosen, :4].tolist():
        declared = catalog.declarations[texts[key]]
        yield _Chunk(declared.saved_as or texts[key], declared.dtype or "", tuples[offsets], tuples[sizes], record)


def _nbytes(chunk: _Chunk) -> int:
    return math.prod(chunk.sizes) * ELEMENT_TYPES[chunk.dtype].itemsize


def _place(chunk: _Chunk, header: SafetensorsHeader | CheckpointFinding) -> tuple[int, int]:
    """A chunk's start and length in its file."""
    if isinstance(header, CheckpointFinding):
        raise CheckpointError(header)
    listed = header.tensors.get(chunk.key)
    if listed is None or listed.offsets != chunk.offsets:
        raise problem("missing-record", "the file's safetensors header does not list this chunk")
    refuse_mismatch(listed.dtype, listed.sizes, chunk.dtype, chunk.sizes)
    return listed.start, listed.length
