"""Looking a failed operation up in the ledger."""

import contextlib
from collections.abc import Iterator

import torch

from refshard.defects import Defect, Failure
from refshard.errors import RefshardError
from refshard.redistribute import plan_redistribute
from refshard.releases import nearest_release
from refshard_sim.bridge.snapshots import layout_for
from refshard_sim.watch.records import Operation


def known_defects(record: Operation, *failures: Failure, kind: str = "error") -> tuple[Defect, ...]:
    """The entries whose predicates hold for this operation, and that name one of these failures."""
    entries = {entry.id: entry for entry in _candidates(record, kind) if set(failures) & set(entry.failures)}
    return tuple(entries.values())


def _candidates(record: Operation, kind: str) -> Iterator[Defect]:
    release = nearest_release(torch.__version__).name
    for source, target in record.routes:
        # The model refuses some of what torch attempts, and then has no entry to offer.
        with contextlib.suppress(RefshardError):
            yield from plan_redistribute(
                layout_for(source), layout_for(target), dtype=source.dtype, torch=release
            ).defects
