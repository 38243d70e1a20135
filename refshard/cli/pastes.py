"""What a pasted mesh, spec or DTensor says stands in for the arguments that were left out.

Only the gaps are filled here. The model refuses an argument that contradicts a paste, as it does in Python.
"""

import re
from typing import Any

from typer.core import TyperCommand

from refshard.errors import InputError
from refshard.layout.notation.meshes import read_mesh_text
from refshard.layout.notation.specs import is_whole_spec, parse_spec
from refshard.layout.pasted import Unspecified
from refshard.text import format_shape

_PASTE = re.compile(r"(?:mesh|spec|dtensor)\s*\(", re.IGNORECASE)
_PLACEMENT_FLAGS = ("--placements", "--from", "--inputs", "--to", "--grad")
_MESH_FLAGS = ("--mesh", "--from-mesh", "--to-mesh")


class PasteCommand(TyperCommand):
    """A command that looks for pastes before it decides what is missing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_a_mesh = any(flag in _MESH_FLAGS for parameter in self.params for flag in parameter.opts)
        if not takes_a_mesh or not any(map(_PASTE.search, args)):
            return super().parse_args(ctx, args)
        given = self.make_parser(ctx).parse_args(list(args))[0]
        arguments = _Arguments(self.params, given)
        shape = arguments.take_spec_from_shape()
        arguments.fill_from_specs()
        arguments.fill_device()
        ctx.default_map = arguments.defaults
        rest = super().parse_args(ctx, args)
        ctx.params |= shape | arguments.unspecified(ctx.params)
        return rest


class _Arguments:
    """A command's arguments as text, by flag. The shape goes by `SHAPE`."""

    def __init__(self, parameters: list[Any], given: dict[str, Any]) -> None:
        self._parameters = {
            "SHAPE" if str(parameter.metavar).startswith("SHAPE") else flag: parameter
            for parameter in parameters
            for flag in parameter.opts
        }
        self._given = given
        self.defaults: dict[str, Any] = {}

    def _texts(self, flag: str) -> list[str]:
        name = self._parameters[flag].name if flag in self._parameters else ""
        value = self.defaults.get(name, self._given.get(name))
        return [value] if isinstance(value, str) else list(value) if isinstance(value, list | tuple) else []

    def _repeats(self, flag: str) -> bool:
        return bool(self._parameters[flag].multiple or self._parameters[flag].nargs < 0)

    def _fill(self, flag: str, texts: list[str]) -> None:
        if flag in self._parameters and texts and not self._texts(flag):
            self.defaults[self._parameters[flag].name] = texts if self._repeats(flag) else texts[0]

    def take_spec_from_shape(self) -> dict[str, Any]:
        """Move whole specs from the shape's place to that of the placements. Returns what the shape then is."""
        specs = self._texts("SHAPE")
        if not specs or not all(map(is_whole_spec, specs)):
            return {}
        flag = next(flag for flag in _PLACEMENT_FLAGS if flag in self._parameters)
        if self._texts(flag) not in ([], specs):
            raise InputError(f"the spec in the shape's place gives the placements already. Drop {flag}.")
        self._fill(flag, specs)
        shapes = list(map(_shape_of, specs))
        return {self._parameters["SHAPE"].name: shapes if self._repeats("SHAPE") else shapes[0]}

    def fill_from_specs(self) -> None:
        for flag in _PLACEMENT_FLAGS:
            specs = list(filter(is_whole_spec, self._texts(flag)))
            if not self._texts("SHAPE"):
                self._fill("SHAPE", list(map(_shape_of, specs)))
            own_mesh = f"{flag}-mesh" if "--from-mesh" in self._parameters else "--mesh"
            self._fill(own_mesh, [spec.mesh_text for spec in map(parse_spec, specs) if spec.mesh_text])

    def fill_device(self) -> None:
        """A topology file has a device type of its own, which the model compares with the mesh's."""
        specs = [parse_spec(text) for flag in _PLACEMENT_FLAGS for text in self._texts(flag) if is_whole_spec(text)]
        meshes = [text for flag in _MESH_FLAGS for text in self._texts(flag)] + [spec.mesh_text for spec in specs]
        devices = [read_mesh_text(text).mesh.device_type for text in meshes if text]
        if not self._texts("--topology"):
            self._fill("--device", [device for device in devices if device in ("cpu", "cuda")])

    def unspecified(self, values: dict[str, Any]) -> dict[str, Any]:
        """The default dtype, marked as one that a pasted spec may replace."""
        name = self._parameters["--dtype"].name if "--dtype" in self._parameters else ""
        return {name: Unspecified(values[name])} if values.get(name) and not self._texts("--dtype") else {}


def _shape_of(spec: str) -> str:
    shape = parse_spec(spec).shape
    if shape is None:
        raise InputError(
            "the paste does not give the tensor's global shape. Give that first, and the paste as the placements."
        )
    return format_shape(shape)
