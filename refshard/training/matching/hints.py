"""What a user can say of plain tensors where the two runs leave their place in doubt."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from refshard.documents import JsonObject, is_version, read_at_most
from refshard.errors import InputError
from refshard.text import quoted, suggestion

VERSION = 1
MAX_BYTES = 2**22
HintsLike: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Hints | None"


@dataclass(frozen=True)
class Hint:
    """The candidate's tensors that match a pattern are shards along `dim`, in the order of their ranks."""

    dim: int | None = None
    stride: int = 1
    sections: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rename:
    """On these ranks, or on all, the module or tensor `name` is the reference's `to`."""

    name: str
    to: str
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Hints:
    tensors: dict[str, Hint] = field(default_factory=dict)
    rename: tuple[Rename, ...] = ()

    def for_tensor(self, name: str) -> Hint | None:
        return next((hint for pattern, hint in self.tensors.items() if fnmatchcase(name, pattern)), None)

    def renamed(self, name: str, rank: int) -> str | None:
        for rule in self.rename:
            if (not rule.ranks or rank in rule.ranks) and f"{name}.".startswith(f"{rule.name}."):
                return (rule.to + name[len(rule.name) :]).removeprefix(".")
        return None

    def require_matches(self, names: Iterable[str]) -> None:
        """Refuse a hint that names nothing. It is a typo, and would leave in force the guess that it should replace."""
        known = list(names)
        for pattern in self.tensors:
            if not any(fnmatchcase(name, pattern) for name in known):
                raise InputError(f"The hint for {quoted(pattern)} matches no tensor. {suggestion(pattern, known[:20])}")
        for rule in self.rename:
            if not any(f"{name}.".startswith(f"{rule.name}.") for name in known):
                raise InputError(f"No module or tensor is called {quoted(rule.name)}, which the hints rename.")


def pattern_for(name: str) -> str:
    """The pattern that matches this tensor in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def read_hints(source: HintsLike) -> Hints:
    """From a JSON file, or from the same as a dict."""
    if source is None or isinstance(source, Hints):
        return source or Hints()
    title = "The hints" if isinstance(source, Mapping) else f"The hints in {quoted(os.fspath(source))}"
    try:
        return _hints(
            json.loads(json.dumps(source) if isinstance(source, Mapping) else read_at_most(source, MAX_BYTES))
        )
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{title} cannot be read: {error}".removesuffix(".") + ".") from error


def _hints(document: object) -> Hints:
    # The version comes first, since a later one may have other fields.
    if isinstance(document, dict) and not is_version(version := document.get("version", VERSION), VERSION):
        raise InputError(f"they are of version {quoted(version)}, and this refshard reads {VERSION}")
    top = JsonObject(document, "", (), ("version", "tensors", "rename"))
    if not isinstance(tensors := top.fields.get("tensors", {}), dict):
        top.refuse("tensors", "an object, from patterns of names to hints")
    if not isinstance(rules := top.fields.get("rename", []), list):
        top.refuse("rename", "a list")
    return Hints(
        {pattern: _hint(hint, pattern) for pattern, hint in tensors.items()},
        tuple(_rename(rule, index) for index, rule in enumerate(rules)),
    )


def _hint(value: object, pattern: str) -> Hint:
    hint = JsonObject(value, f"tensors[{quoted(pattern)}]", (), ("dim", "stride", "sections"))
    dim = None if hint.fields.get("dim") is None else hint.count("dim", least=0)
    return Hint(dim, hint.count("stride"), hint.counts("sections"))


def _rename(value: object, index: int) -> Rename:
    rule = JsonObject(value, f"rename[{index}]", ("name", "to"), ("ranks",))
    return Rename(rule.text("name"), rule.text("to"), rule.counts("ranks"))
