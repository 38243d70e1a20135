"""Whether something that a resumed run lacks was in its checkpoint.

Torch, safetensors, numpy and pickle all write a tensor's bytes and a dict's keys as they are. So the files are searched
for those, whatever their format, and nothing in them is parsed.
"""

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refshard.dtypes import DTYPES
from refshard.training.pieces import Piece
from refshard.training.wording import format_names

_TELLING_BYTES = 8
_MOST_PIECES, _TRIES = 16, 2
_TEXTS = (".log", ".out", ".err", ".py", ".pyc")
MISSING = "It is missing from the checkpoint."


@dataclass(frozen=True)
class SavedFiles:
    """What the first run had written when it was interrupted."""

    paths: Mapping[str, Path]
    """By the names that the script knows."""

    def listing(self) -> str:
        return format_names(sorted(self.paths, key=lambda name: -self.paths[name].stat().st_size) or ["no file"])

    def holder(self, needles: Iterable[bytes]) -> str | None:
        """The first file that has any of them."""
        wanted = list(needles)
        for name, path in self.paths.items():
            if path.stat().st_size and path.suffix not in _TEXTS:
                with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    if any(data.find(needle) >= 0 for needle in wanted):
                        return name
        return None

    def on_values(self, pieces: Sequence[Piece]) -> str:
        """A sentence on whether these were saved."""
        spread = pieces[:: -(-len(pieces) // _MOST_PIECES) or 1]
        holders = [self.holder(needles) for piece in spread if (needles := list(_needles(piece)))]
        if not holders:
            return "Its values are too few or too plain to be looked for in the checkpoint."
        if not any(holders):
            return MISSING
        if not all(holders):
            return "A part of it is missing from the checkpoint, as when only one rank saves its share."
        return f"It is in the checkpoint ({holders[0]}), and was not loaded."

    def on_entry(self, words: Sequence[str], what: str) -> str:
        """A sentence on whether an entry was saved under a name that has one of these words."""
        for word in words:
            if holder := self.holder([word.encode()]):
                return f"The checkpoint has an entry with {word!r} in its name ({holder}), so look at how it is loaded."
        return f"It seems to be missing from the checkpoint, where no entry is named as {what} would be."


def _needles(piece: Piece) -> Iterator[bytes]:
    """A few neighbouring elements, in each type in which they may have been saved."""
    values = piece.record.load(*piece.terms[0]).reshape(-1)
    if values.dtype.kind == "c":
        return
    for dtype in {values.dtype, DTYPES["float32"], DTYPES["bfloat16"], DTYPES["float16"]}:
        count = max(2, _TELLING_BYTES // dtype.itemsize)
        with np.errstate(all="ignore"):
            runs = values[: min(len(values), 4096) // count * count].astype(dtype).reshape(-1, count)
        varied = runs[(runs != 0).all(axis=1) & (runs[:, 0] != runs[:, 1])]
        yield from (run.tobytes() for run in varied[:: max(1, len(varied) // _TRIES)][:_TRIES])
