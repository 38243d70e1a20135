"""How `layout`, `redistribute` and `reads` tell one tensor from a whole model, and read the placements of either."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from refshard.cli.options import read_mesh
from refshard.dtypes import dtype_name
from refshard.errors import InputError, warn
from refshard.layout import Layout, Mesh, parse_shape
from refshard.layout.layout import read_placements
from refshard.text import quoted

if TYPE_CHECKING:
    from refshard.layout.patterns import PlacementRules
    from refshard.models.model import Model


def read_shape(source: str, keys: list[str] | None, *, prefer_path: bool = False) -> tuple[int, ...] | None:
    """The shape that `source` spells, or None if it is a path. A checkpoint's folder may be named `1000`."""
    exists = os.path.exists(source)
    if re.search(r"/|\.(json|safetensors)$", source) or (exists and (prefer_path or keys)):
        return None
    try:
        shape = parse_shape(source)
    except InputError as error:
        if exists:
            return None
        is_like_a_name = re.match(r"[A-Za-z_.]", source) and not re.search(r"[(\[]", source)
        raise InputError(f"{error} No file or folder has that name either." if is_like_a_name else str(error)) from None
    if keys:
        raise InputError(f"--key picks tensors of a model, and {quoted(source)} is one tensor's shape. Drop --key.")
    return shape


def open_model(source: str, keys: list[str] | None, dtype: str) -> "Model":
    """The model that the argument, `--key` and `--dtype` describe."""
    from refshard.models.model import read_model

    model, default = read_model(source, keys=keys or (), dtype=dtype), dtype_name(dtype)
    if default != "float32" and all(tensor.dtype != default for tensor in model.tensors.values()):
        warn(f"--dtype {dtype} changes nothing: it is for tensors with no dtype of their own, and each has one.")
    return model


class LayoutFlags(NamedTuple):
    """The flags for one layout, as they were given."""

    flag: str
    mesh_flag: str
    placements: list[str] | None
    mesh: str | None
    ranks: str | None = None
    flatten: list[str] | None = None

    def one_layout(self, shape: tuple[int, ...], default_mesh: Mesh | None = None) -> Layout:
        mesh = self._mesh(self.mesh, self.ranks, default_mesh)
        if mesh is None or not self.placements:
            raise InputError(f"a shape does not say how it is sharded. {self._repair}")
        if len(self.placements) > 1:
            repeated = f"{self.flag} is given {len(self.placements)} times, but one tensor has one layout."
            if len(read_placements(self.placements[-1])[0]) != mesh.ndim:
                raise InputError(f"{repeated} Give it once, with commas between mesh dims.")
            warn(f"{repeated} The last is taken.")
        return Layout(shape, mesh, self.placements[-1])

    def rules(self, model: "Model", default_mesh: Mesh | None = None) -> "PlacementRules":
        """The rules for a model. One of them may be a name from its file, and the flags then come before that."""
        from refshard.layout.patterns import PlacementRules

        given = self.placements or []
        names = [text for text in given if text in model.placement_names]
        if len(names) > 1:
            raise InputError(f"{self.flag} is given the names {quoted(names)}. Keep one.")
        named = model.named(names[0]) if names else None
        mesh_text, ranks = self.mesh or (named and named.mesh), self.ranks or (named and named.ranks)
        mesh = self._mesh(mesh_text, ranks, default_mesh)
        own = [text for text in given if text not in names]
        _refuse_unknown_names(own, model)
        if mesh is None or not given:
            choices = (
                f" Or give {self.flag} a name: {', '.join(model.placement_names)}." if model.placement_names else ""
            )
            raise InputError(f"a model's shapes do not say how it is sharded. {self._repair}{'' if named else choices}")
        if named is None:
            return model.checked(PlacementRules(mesh, own))
        rules = model.checked(PlacementRules(mesh, named.rules))
        return model.checked(rules.overridden_by(own)) if own else rules

    def _mesh(self, text: str | None, ranks: str | None, default: Mesh | None) -> Mesh | None:
        if text is None and ranks is not None and default is not None:
            return read_mesh(str(default), ranks).on_device(default.device_type)
        return default if text is None else read_mesh(text, ranks, self.flatten)

    @property
    def _repair(self) -> str:
        return f"Give both {self.mesh_flag} and {self.flag}, like {self.mesh_flag} 4 {self.flag} 'S(0)'."


def _refuse_unknown_names(texts: list[str], model: "Model") -> None:
    """A word that is no placement was meant as a name, if the file has any."""
    from refshard.layout.notation import parse_placements

    for text in texts if model.placement_names else ():
        if re.fullmatch(r"[\w.+-]+", text):
            try:
                parse_placements(text)
            except InputError:
                model.named(text)
