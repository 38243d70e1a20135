"""One safetensors file's header, held to the rules of the safetensors library."""

import codecs
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from refshard.storage.findings import UNSUPPORTED, CheckpointError, CheckpointFinding, brief, problem
from refshard.storage.records.element_types import ELEMENT_TYPES, SAFETENSORS_CODES, is_shape
from refshard.storage.records.payload import Shape
from refshard.storage.sources.source import Source, Span

T = TypeVar("T")

LARGEST_HEADER = 100_000_000
"""The safetensors library's own limit."""

_DTYPE_NAMES = {code: name for name, code in SAFETENSORS_CODES.items()}
_FIELDS = "dtype", "shape", "data_offsets"
_REFUSED = "so the safetensors library refuses the file"


class ListedTensor(NamedTuple):
    """`offsets` are in the whole tensor, and `start` in the file."""

    dtype: str
    offsets: Shape
    sizes: Shape
    start: int
    length: int


class SafetensorsHeader(NamedTuple):
    """`findings` are what the library refuses the file for, though its tensors can still be read."""

    tensors: dict[str, ListedTensor]
    holds_shards: bool
    findings: list[CheckpointFinding]


def read_headers(source: Source, starts: Mapping[str, int]) -> dict[str, SafetensorsHeader | CheckpointFinding]:
    """The header at the given start in each file, or why it cannot be read. A URL takes two rounds of requests."""
    source.look_up(starts)
    lengths = _read_each(source, [Span(name, start, 8) for name, start in starts.items()], _parse_length)
    spans = [Span(name, starts[name] + 8, length) for name, length in lengths.items() if isinstance(length, int)]
    headers = _read_each(source, spans, lambda span, data: _parse_header(data, span, source.size(span.file)))
    return {
        name: length if isinstance(length, CheckpointFinding) else headers[name] for name, length in lengths.items()
    }


def _read_each(
    source: Source, spans: list[Span], parse: Callable[[Span, bytes], T]
) -> dict[str, T | CheckpointFinding]:
    results: dict[str, T | CheckpointFinding] = {}
    with source.reading_ahead(span for span in spans if span.start + span.length <= source.size_if_present(span.file)):
        for span in spans:
            try:
                with source.window(*span) as window:
                    results[span.file] = parse(span, window.read(0, span.length))
            except ValueError as error:
                results[span.file] = CheckpointFinding(
                    "bad-metadata", f"the header is malformed: {error}", file=span.file
                )
            except CheckpointError as error:
                results[span.file] = error.finding
    return results


def _parse_length(_: Span, prefix: bytes) -> int:
    length = int.from_bytes(prefix, "little")
    if prefix == b"version ":
        raise problem("bad-metadata", "it is a Git LFS pointer, not the file. Fetch it with `git lfs pull`")
    if length > LARGEST_HEADER:
        raise problem("bad-metadata", f"it is not a safetensors file: its header would have {length:,} bytes")
    return length


def json_object(text: bytes | str, **hooks: Any) -> dict[str, Any]:
    try:
        document = json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"), **hooks)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError("its JSON is not an object")
    return document


class _StrictJson:
    """Hooks for `json.loads` that note what Python accepts and the library does not."""

    def __init__(self) -> None:
        self.faults: list[str] = []

    def pairs(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            names = [name for name, _ in pairs]
            own = _FIELDS if "data_offsets" in fields else ("__metadata__",)
            self.faults += [f"{name} is given twice" for name in own if names.count(name) > 1]
            if not all(isinstance(value, str | dict) for _, value in pairs) and own is not _FIELDS:
                self.faults.append("a name is given twice, once with a value of the wrong type")
        for text in (part for pair in pairs for part in pair if isinstance(part, str) and not part.isascii()):
            if any("\ud800" <= char <= "\udfff" for char in text):
                self.faults.append(f"{brief(text)} has half of a surrogate pair")
        return fields

    def constant(self, name: str) -> None:
        self.faults.append(f"the header has {name}, which is not JSON")

    @staticmethod
    def integer(text: str) -> int | float:
        return -0.0 if text == "-0" else int(text)


def _parse_header(data: bytes, span: Span, file_size: int) -> SafetensorsHeader:
    strict, data_start = _StrictJson(), span.start + span.length
    fields = json_object(data, object_pairs_hook=strict.pairs, parse_constant=strict.constant, parse_int=strict.integer)
    faults, extras = strict.faults[:1], fields.pop("__metadata__", None)
    if data.startswith(codecs.BOM_UTF8):
        faults.append("the header starts with a byte-order mark")
    if extras is not None and not (isinstance(extras, dict) and all(isinstance(v, str) for v in extras.values())):
        faults.append(f"__metadata__ may hold only strings, and is {brief(extras)}")
    sharding = extras.get("DCP_SHARDING_INFO") if isinstance(extras, dict) else None
    places = json_object(sharding) if isinstance(sharding, str) else None
    tensors = {key: _read_tensor(key, entry, places, data_start) for key, entry in fields.items()}
    findings = [CheckpointFinding("bad-metadata", f"{fault}, {_REFUSED}") for fault in faults]
    findings += _check_packing(tensors, data_start, file_size)
    return SafetensorsHeader(tensors, places is not None, [finding.at(file=span.file) for finding in findings])


def _check_packing(tensors: dict[str, ListedTensor], start: int, end: int) -> list[CheckpointFinding]:
    """Tensors must lie end to end and fill the file. Those that overlap, or end past it, fail when they are read."""
    position, spare = start, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].length)):
        if not tensor.length and tensor.start != position:
            cause = f"it is empty, but lies at byte {tensor.start - start:,} of the data, where no tensor ends"
            return [CheckpointFinding("bad-metadata", f"{cause}, {_REFUSED}", key)]
        spare += max(0, tensor.start - position)
        position = max(position, tensor.start + tensor.length)
    spare += max(0, end - position)
    return [CheckpointFinding("extra-bytes", f"{spare:,} bytes belong to no tensor, {_REFUSED}")] if spare else []


def _read_tensor(key: str, entry: object, places: dict[str, Any] | None, data_start: int) -> ListedTensor:
    fields = entry if isinstance(entry, dict) else {}
    code, sizes, span = (fields.get(name, ()) for name in _FIELDS)
    has_span = isinstance(span, list) and len(span) == 2 and all(is_shape((end,)) for end in span)
    if not (isinstance(code, str) and isinstance(sizes, list) and is_shape(sizes) and has_span):
        raise ValueError(f"{brief(key)} is described as {brief(entry)}")
    if code not in _DTYPE_NAMES or (code == "F4" and (not sizes or sizes[-1] % 2)):
        raise CheckpointError(
            CheckpointFinding(UNSUPPORTED, f"torch has no dtype for {brief(code)} of this shape", key)
        )
    if code == "F4":  # Safetensors counts 4-bit values, and torch the bytes that hold two.
        sizes = [*sizes[:-1], sizes[-1] // 2]
    length = math.prod(sizes) * ELEMENT_TYPES[_DTYPE_NAMES[code]].itemsize
    if span[1] - span[0] != length:
        raise ValueError(f"{brief(key)} needs {length:,} bytes, but is given {span[1] - span[0]:,}")
    place = {"saved_offsets": [0] * len(sizes)} if places is None else places.get(key)
    offsets = place.get("saved_offsets") if isinstance(place, dict) else None
    if not isinstance(offsets, list) or len(offsets) != len(sizes) or not all(is_shape((at,)) for at in offsets):
        raise ValueError(f"DCP_SHARDING_INFO gives {brief(key)} the offsets {brief(offsets)}")
    return ListedTensor(_DTYPE_NAMES[code], tuple(offsets), tuple(sizes), data_start + span[0], length)
