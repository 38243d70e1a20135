"""A model as its tensors' shapes and dtypes, from any of the places that people keep one."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refshard.errors import InputError
from refshard.layout.braces import format_ranges, parse_ranks
from refshard.layout.globs import KeyGlob
from refshard.layout.mesh import Mesh
from refshard.layout.notation import parse_mesh
from refshard.layout.patterns import PlacementRules
from refshard.models.fields import Doubts, read_fields
from refshard.models.modules import module_tensors
from refshard.models.shapes_file import Described, TensorShape, format_document, load_json, read_document
from refshard.text import counted, format_bytes, quoted, suggestion

ModelLike: TypeAlias = Any
"""What `read_model` takes."""
_FIELDS = ("description", "mesh", "ranks", "rules")


class NamedPlacements(NamedTuple):
    """The texts that `--placements`, `--mesh` and `--ranks` would be given."""

    rules: list[str]
    mesh: str | None = None
    ranks: str | None = None


class Model(Mapping[str, TensorShape]):
    """Flat key -> its `shape` and the name of its `dtype`, and the placements that its file names."""

    def __init__(self, described: Described, unselected: Mapping[str, TensorShape] | None = None) -> None:
        self.tensors, self._named = described
        self._all_tensors = self.tensors if unselected is None else unselected

    def __getitem__(self, key: str) -> TensorShape:
        return self.tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<Model of {counted(len(self), 'tensor')}, {format_bytes(self.nbytes)}>"

    @cached_property
    def nbytes(self) -> int:
        """The size of one copy of every tensor."""
        return sum(tensor.nbytes * count for tensor, count in Counter(self.tensors.values()).items())

    def matching(self, patterns: str | Iterable[str]) -> "Model":
        """The tensors whose keys match any of the globs. No glob keeps all, and one that matches nothing is refused."""
        if not (globs := list(map(KeyGlob, [patterns] if isinstance(patterns, str) else patterns))):
            return self
        keys, chosen = list(self.tensors), np.zeros(len(self), bool)
        for glob in globs:
            if not (matches := glob.matches(keys)).any():
                glob.refuse_if_unmatched(keys, "--key")
            glob.warn_of_doubts(list(itertools.compress(keys, matches.tolist())), self.tensors)
            chosen |= matches
        tensors = dict(itertools.compress(self.tensors.items(), chosen.tolist()))
        return Model(Described(tensors, self._named), self._all_tensors)

    @property
    def placement_names(self) -> list[str]:
        return list(self._named)

    def named(self, name: str) -> NamedPlacements:
        """The placements that the file keeps under `name`, as it writes them."""
        if name not in self._named:
            choices = suggestion(str(name), self._named) if self._named else "It names none: give PlacementRules."
            raise InputError(f"the model has no placements named {quoted(name)}. {choices}")
        return _read_named(name, self._named[name])

    def placements(self, name: str, mesh: Mesh | None = None) -> PlacementRules:
        """The placements that the file keeps under `name`, on their own mesh or on `mesh`."""
        named = self.named(name)
        if mesh is None and named.mesh is None:
            raise InputError(f'placements {quoted(name)} have no mesh. Give one, or add "mesh" to them in the file.')
        if mesh is None:
            mesh = parse_mesh(str(named.mesh), None if named.ranks is None else parse_ranks(named.ranks))
        return PlacementRules(mesh, named.rules)

    def checked(self, rules: PlacementRules | str) -> PlacementRules:
        """Rules, or those with a name, once their patterns are checked against every key, selected or not."""
        found = self.placements(rules) if isinstance(rules, str) else rules
        if not isinstance(found, PlacementRules):
            raise InputError(f"expected PlacementRules(mesh, rules), or a name from the file, not {quoted(rules)}.")
        found.check_patterns_match(self._all_tensors)
        return found.as_checked()

    def to_json(self, placements: Mapping[str, PlacementRules] | None = None, description: str | None = None) -> str:
        """The text of a shapes file, with these `placements` beside any that the model already names."""
        named = self._named | {name: _write_named(rules) for name, rules in (placements or {}).items()}
        return format_document(Described(self.tensors, named), description)


def is_shapes_file(source: str | os.PathLike[str]) -> bool:
    """Whether a path names a JSON file of ours, and not a checkpoint or its index."""
    name = os.fspath(source).lower()
    return name.endswith(".json") and not name.endswith(".index.json") and "://" not in name and not os.path.isdir(name)


def read_model(source: ModelLike, *, keys: str | Iterable[str] = (), dtype: object = "float32") -> Model:
    """A model from a shapes file, a checkpoint, safetensors, a torch module, or a mapping to shapes or arrays.

    `keys` are globs that pick tensors. `dtype` is for tensors that are given none. No tensor's data is read.

    >>> read_model({"a.weight": (13, 6), "a.bias": (13,)}, keys="*.weight", dtype="bfloat16")
    <Model of 1 tensor, 156 B>
    """
    if isinstance(source, Model):
        return source.matching(keys)
    name = "the model"
    if isinstance(source, str | os.PathLike):
        name = quoted(os.fspath(source))
        source = load_json(Path(source)) if is_shapes_file(source) else _open_checkpoint(source)
    if hasattr(source, "named_parameters"):
        source = module_tensors(source)
    elif isinstance(source, Mapping):
        source = getattr(source, "tensors", source)  # A checkpoint holds plain values too.
    else:
        raise InputError(
            f"shapes is {quoted(source)}. Give a mapping like {{'weight': (13, 6)}}, a torch module, or the path of a "
            "shapes file or a checkpoint."
        )
    return Model(read_document(source, dtype, name)).matching(keys)


def _open_checkpoint(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    from refshard.storage import open_checkpoint

    return open_checkpoint(path)


def _read_named(name: str, written: Any) -> NamedPlacements:
    """An object with `rules` and perhaps `mesh` and `ranks`, or the rules alone."""
    place, doubts = f"placements {quoted(name)}", Doubts()
    is_object = isinstance(written, Mapping) and any(str(field).lower() in _FIELDS for field in written)
    fields = read_fields(written, _FIELDS, place, doubts) if is_object else {"rules": written}
    doubts.warn()
    rules = fields.get("rules")
    if isinstance(rules, Mapping):
        rules = [isinstance(value, str) and f"{pattern}={value}" for pattern, value in rules.items()]
    rules = [rules] if isinstance(rules, str) else rules
    if not isinstance(rules, list) or not all(isinstance(rule, str) for rule in rules):
        raise InputError(f'{place} need a list of texts under "rules", like ["*.wo.weight=S(1)", "S(0)"].')
    mesh, ranks = fields.get("mesh"), fields.get("ranks")
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{dim}={size}" for dim, size in mesh.items())
    return NamedPlacements(rules, *(None if value is None else str(value) for value in (mesh, ranks)))


def _write_named(rules: PlacementRules) -> dict[str, object]:
    """What `read_named` reads."""
    mesh = rules.mesh
    if mesh.flattened or any(re.search(r"[=,]", name) for name in mesh.names or ()):
        raise InputError(f"a shapes file cannot hold {mesh!r}. Use plain names, and give --flatten with the command.")
    ranks = {} if mesh.members == list(range(mesh.size)) else {"ranks": ",".join(format_ranges(mesh.members))}
    return {"mesh": str(mesh), **ranks, "rules": rules.texts}
