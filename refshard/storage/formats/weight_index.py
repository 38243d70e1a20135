"""Hugging Face's `*.index.json`, which says in which file each key is."""

import codecs
from collections.abc import Mapping

from refshard.storage.findings import CheckpointError, CheckpointFinding
from refshard.storage.formats.catalog import Catalog
from refshard.storage.formats.safetensors_header import LARGEST_HEADER, json_object
from refshard.storage.sources.source import Source


class WeightIndex:
    def __init__(self, source: Source, name: str) -> None:
        data = source.read(name, LARGEST_HEADER)
        try:
            document = json_object(data)
            file_of, totals = document.get("weight_map"), document.get("metadata")
            if not isinstance(file_of, dict) or not all(isinstance(file, str) for file in file_of.values()):
                raise ValueError("it has no weight_map from keys to file names")
        except ValueError as error:
            raise CheckpointError(CheckpointFinding("bad-metadata", str(error), file=name)) from None
        total = totals.get("total_size") if isinstance(totals, dict) else None
        self._name, self._has_mark = name, data.startswith(codecs.BOM_UTF8)
        self.file_of: dict[str, str] = file_of
        self.files = sorted(set(file_of.values()))
        self.total_size = total if type(total) is int else 0

    def declare_lost_keys(self, catalog: Catalog, failures: Mapping[str, CheckpointFinding]) -> None:
        """Give a problem to each key whose file failed, or lacks it."""
        catalog.indexes.append(self._name)
        lacking = CheckpointFinding("missing-record", f"{self._name} lists it here, but the file lacks it")
        for key, file in self.file_of.items():
            if file in failures or key not in catalog.declarations:
                catalog.declare_unreadable(key, failures.get(file, lacking).at(file=file))
        if self._has_mark:
            cause = "it starts with a byte-order mark, so transformers refuses it"
            catalog.findings.append(CheckpointFinding("bad-metadata", cause, file=self._name))
