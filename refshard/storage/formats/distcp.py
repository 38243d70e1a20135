"""Torch's own distributed format: `.distcp` files, and `.metadata` or one `__N.metadata` for each rank."""

import re

from refshard.storage.findings import CheckpointError, CheckpointFinding
from refshard.storage.formats.catalog import Catalog
from refshard.storage.formats.distcp_metadata import read_metadata
from refshard.storage.formats.distcp_safetensors import relocate_if_safetensors
from refshard.storage.formats.file_names import first_absent, numbered
from refshard.storage.formats.format import Format
from refshard.storage.sources.source import Source

_RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")
_RANK_DATA = re.compile(r"__(\d{1,9})_\d+\.distcp")


def has_metadata(names: list[str]) -> bool:
    return ".metadata" in names or any(map(_RANK_METADATA.fullmatch, names))


def _recognises(_: Source, names: list[str]) -> bool:
    return has_metadata(names) or any(name.endswith(".distcp") for name in names)


def _read(source: Source, names: list[str]) -> Catalog:
    if ".metadata" not in names and has_metadata(names):
        catalog = _read_per_rank(source, names)
    elif ".metadata" in names or source.size_if_present(".metadata") >= 0:
        catalog = read_metadata(source, {".metadata": None})
    else:
        cause = (
            "the folder has .distcp files but no metadata. It is written last, so the save may not have finished; "
            "it is also a hidden file, which `cp folder/*` leaves behind"
        )
        raise CheckpointError(CheckpointFinding("missing-metadata", cause, file=".metadata"))
    relocate_if_safetensors(source, catalog)
    return catalog


def _read_per_rank(source: Source, names: list[str]) -> Catalog:
    rank_of = numbered(_RANK_METADATA, names)
    highest = max(rank_of.values())
    while source.size_if_present(name := f"__{highest + 1}.metadata") >= 0:  # A web server may not list them.
        rank_of[name] = highest = highest + 1
    catalog = read_metadata(source, dict(sorted(rank_of.items(), key=lambda item: item[1])))
    for rank in first_absent(set(rank_of.values()), 0):
        cause = f"rank {rank}'s metadata is missing, and with it any key that only this rank saved"
        catalog.findings.append(CheckpointFinding("missing-metadata", cause, file=f"__{rank}.metadata"))
    catalog.notes.append(
        f"Each rank saved its own metadata, and none gives the world size: keys saved only by ranks above {highest} "
        "would be missed."
    )
    if later := [name for name, rank in numbered(_RANK_DATA, names).items() if rank > highest]:
        catalog.notes.append(f"{later[0]} is from a higher rank: a stray, or that rank's metadata is lost.")
    return catalog


DISTCP = Format(
    "distcp",
    _recognises,
    _read,
    usual_names=(".metadata", "__0.metadata", "__0_0.distcp"),
    limits=(
        "Records do not name their key or region, so two of one shape and dtype could have been swapped.",
        "The metadata has no checksum, so a key could have been renamed or dropped.",
    ),
)
