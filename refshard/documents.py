"""What the readers of our own small files share: a limit on size, a version, and objects whose fields are checked."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

from refshard.errors import InputError
from refshard.text import quoted, suggestion

_LARGEST_NUMBER = 10**12


def read_at_most(path: str | os.PathLike[str], limit: int) -> bytes:
    """A file's bytes. `limit` is a whole number of MiB, in bytes."""
    with open(path, "rb") as file:
        # One read of `limit` bytes would set that much memory aside, even for a small file.
        content = b"".join(itertools.islice(iter(lambda: file.read(2**20), b""), limit // 2**20 + 1))
    if len(content) > limit:
        raise InputError(f"it is above the limit of {limit // 2**20} MiB.")
    return content


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json.loads`, which would keep only the last of two equal keys."""
    merged = dict(pairs)
    if len(merged) < len(pairs):
        refuse_repeats([key for key, _ in pairs])
    return merged


def refuse_repeats(keys: list[str]) -> NoReturn:
    raise InputError(f"key {quoted(Counter(keys).most_common(1)[0][0])} is given twice. Keep one.")


def is_version(written: object, version: int) -> bool:
    """People write version 1 as 1, 1.0, "1" or "v1"."""
    return written == version or bool(re.fullmatch(rf"\s*[vV]?{version}(\.0)*\s*", str(written)))


class JsonObject:
    """An object with just these fields. Its errors give a field's whole path, such as `mesh_dims[1].size`."""

    def __init__(self, value: object, path: str, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        if not isinstance(value, dict):
            raise InputError(f"{path or 'it'} is {quoted(value)}, but must be an object, in braces.")
        self.fields: dict[str, Any] = value
        self._prefix, known = path and f"{path}.", (*required, *optional)
        if unknown := [name for name in value if name not in known]:
            raise InputError(f"{quoted(self.path(unknown[0]))} is not a field. {suggestion(unknown[0], known)}")
        if missing := [name for name in required if name not in value]:
            raise InputError(f"{self.path(missing[0])} is missing. Add it.")

    def path(self, name: str) -> str:
        return self._prefix + name

    def refuse(self, name: str, rule: str) -> NoReturn:
        raise InputError(f"{self.path(name)} is {quoted(self.fields[name])}, but must be {rule}.")

    def number(self, name: str, least: float, default: float = 0.0) -> float:
        if name not in self.fields:
            return default
        value = self.fields[name]
        if type(value) not in (int, float) or not least <= value <= _LARGEST_NUMBER:
            self.refuse(name, f"a number from {least:g} to {_LARGEST_NUMBER:g}, without quotes")
        return float(value)

    def count(self, name: str, least: int = 1, default: int = 1) -> int:
        value = float(self.number(name, least, default))
        if not value.is_integer():
            self.refuse(name, "a whole number")
        return int(value)

    def counts(self, name: str) -> tuple[int, ...]:
        listed = self.fields.get(name, [])
        if not isinstance(listed, list) or not all(type(count) is int and count >= 0 for count in listed):
            self.refuse(name, "a list of whole numbers from 0 up")
        return tuple(listed)

    def text(self, name: str, default: str = "") -> str:
        if not isinstance(text := self.fields.get(name, default), str):
            self.refuse(name, "text, in quotes")
        return text
