"""Where every record lies, and how it is encoded."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from refshard.dtypes import Array, IntArray
from refshard.storage.findings import CheckpointError, CheckpointFinding, problem
from refshard.storage.formats.catalog import NO_RECORD, Catalog
from refshard.storage.records.encodings import Encoding, Unreadable
from refshard.storage.sequential import SequentialReads
from refshard.storage.sources.source import Source, Span, Window

NOT_STORED = CheckpointFinding("missing-record", "the metadata does not say where it is stored")


class Store:
    """`files`, `starts` and `lengths` are indexed by record; `files` indexes `names`.

    Each has one more row at the end, which NO_RECORD selects.
    """

    def __init__(self, source: Source, catalog: Catalog, sequential: SequentialReads) -> None:
        self.source, self.sequential = source, sequential
        self.names, records = catalog.records()
        self._encodings = [*catalog.encodings, Unreadable(NOT_STORED)]
        self.files, self.starts, self.lengths, self._encoded_as = np.concatenate([records, [[NO_RECORD, 0, 0, -1]]]).T

    def name_of(self, record: int) -> str | None:
        return None if record == NO_RECORD else self.names[self.files[record]]

    def encoding_of(self, record: int) -> Encoding:
        encoding: Encoding = self._encodings[self._encoded_as[record]]
        return encoding

    @contextmanager
    def open(self, record: int, nbytes: int | None) -> Iterator[Window]:
        """A record, uncompressed. `nbytes` is the metadata's size for a tensor, and None for a plain value."""
        if record == NO_RECORD:
            raise CheckpointError(NOT_STORED)
        name = self.names[self.files[record]]
        with self.source.window(name, int(self.starts[record]), int(self.lengths[record])) as window:
            if self._is_contested[record]:
                raise problem("shared-record", "the metadata gives its bytes to another record too")
            with self.encoding_of(record).unpacked(window, nbytes) as unpacked:
                yield unpacked

    def spans(self, record: int, stretches: Iterable[tuple[int, int]] | None = None) -> Iterator[Span]:
        """What reading a record, or these stretches of it, takes from its file. Nothing, if it is not there."""
        name, start = self.name_of(record), int(self.starts[record])
        if name is not None and start + self.lengths[record] <= self.source.size_if_present(name):
            whole = self.encoding_of(record).stretches(int(self.lengths[record]))
            yield from (Span(name, start + at, length) for at, length in (whole if stretches is None else stretches))

    def will_not_open(self, records: IntArray) -> Array:
        """For each record, whether `open` is sure to refuse it. Nothing is read."""
        files, inverse = np.unique(self.files[records], return_inverse=True)
        is_short = self.starts[records] + self.lengths[records] > self.file_sizes(files.tolist())[inverse]
        refused: Array = is_short | self._is_contested[records] | self._is_unreadable[records]
        return refused

    def most_bytes(self, records: IntArray) -> Array:
        """The most bytes of tensor that each record could hold."""
        most: Array = np.maximum(self.lengths[records], 1) * self._most_growth[records]
        return most

    def file_sizes(self, files: Sequence[int]) -> IntArray:
        """The size of each of these files, or -1 if it cannot be opened."""
        self.source.look_up(self.names[file] for file in files if file != NO_RECORD)
        sizes = [-1 if file == NO_RECORD else self.source.size_if_present(self.names[file]) for file in files]
        return np.array(sizes, np.int64)

    def _per_record(self, trait: Callable[[Encoding], object]) -> Array:
        traits: Array = np.array(list(map(trait, self._encodings)))[self._encoded_as]
        return traits

    @functools.cached_property
    def _most_growth(self) -> Array:
        return self._per_record(lambda encoding: float(encoding.most_growth))

    @functools.cached_property
    def _is_unreadable(self) -> Array:
        return self._per_record(lambda encoding: isinstance(encoding, Unreadable))

    @functools.cached_property
    def _is_contested(self) -> Array:
        """Records that overlap a neighbour. The rest are disjoint, so they cannot hold more than the files do."""
        order = np.lexsort((self.starts, self.files))
        order = order[(self.lengths[order] > 0) & ~self._per_record(lambda encoding: encoding.may_overlap)[order]]
        earlier, later = order[:-1], order[1:]
        same_file = self.files[earlier] == self.files[later]
        clash = same_file & (self.starts[later] < self.starts[earlier] + self.lengths[earlier])
        contested = np.zeros(len(self.files), bool)
        contested[earlier[clash]] = contested[later[clash]] = True
        return contested
