"""Reading the arguments of `refshard op`."""

import re
from dataclasses import dataclass
from typing import Any

from refshard.cases.op_names import Op, public_name
from refshard.dtypes import as_dtype
from refshard.errors import InputError
from refshard.layout import Layout, Mesh
from refshard.layout.notation import parse_integers
from refshard.layout.pasted import Unspecified
from refshard.ops import DTensorSpec, OpSchema
from refshard.ops.registry import STRATEGIES
from refshard.ops.rules.common import checked_dims
from refshard.ops.rules.pointwise import ARITIES, TORCH_NAMES
from refshard.ops.rules.reductions import PENDING, SELF_REDUCING
from refshard.redistribute import Topology
from refshard.releases import get_release
from refshard.text import counted, quoted, suggestion

_ALIASES = TORCH_NAMES | {
    "@": Op.MATMUL, "+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "/": Op.DIV, "true_divide": Op.DIV, "t": Op.PERMUTE,
    "view": Op.RESHAPE, "flatten": Op.RESHAPE, "concatenate": Op.CAT, "concat": Op.CAT, "cast": Op.TO, "astype": Op.TO,
    "take": Op.EMBEDDING, "vector_norm": Op.NORM, "broadcast_to": Op.EXPAND,
}  # fmt: skip
_UNNAMED = (Op.EINSUM, Op.SLICE_BACKWARD, Op.EMBEDDING_BACKWARD)
_EXAMPLES_OF_TO: dict[str, str] = {Op.TO: "int64", Op.SLICE: "1:4", Op.EXPAND: "2x4x5"}
_OPTIONS: dict[str, tuple[str, ...]] = {
    **{name + suffix: ("--scalar",) for name, arity in ARITIES.items() for suffix in ("", "_") if arity > 1},
    **dict.fromkeys((*PENDING, *SELF_REDUCING), ("--dim", "--keepdim")),
    **dict.fromkeys((Op.SOFTMAX, Op.LOG_SOFTMAX, Op.CAT, Op.PERMUTE, Op.TRANSPOSE, Op.EMBEDDING), ("--dim",)),
    **dict.fromkeys((Op.RESHAPE, Op.EXPAND, Op.TO), ("--to",)),
    Op.SLICE: ("--dim", "--to"),
}


def _read_name(text: str) -> str:
    """A name as torch or numpy spells it, with or without `aten.`, `torch.` or an overload."""
    known = [*(name for name in STRATEGIES if isinstance(name, str) and name not in _UNNAMED), Op.TRANSPOSE]
    words = [_ALIASES.get(word) or public_name(word) for word in re.split(r"\.|::", text.strip().lower())]
    found = next((word for word in words if word in known), None)
    if found is None:
        named = [name for name in known if name.removesuffix("_") not in ARITIES]
        raise InputError(
            f"{quoted(text)} is not an op with a rule. {suggestion(words[-1], ['add', 'mul', 'exp', *named])} "
            "Any other numpy ufunc will do too, and so will an einsum like 'mk,kn->mn'."
        )
    return found


@dataclass(frozen=True)
class OpRequest:
    op: str
    shapes: list[str]
    mesh: Mesh
    inputs: list[str]
    dtype: str
    dim: str | None
    keepdim: bool
    to: str | None
    scalar: bool

    def schema(self, topology: Topology, torch: str) -> OpSchema:
        name = Op.EINSUM if re.search(",|->|→", self.op) else _read_name(self.op)
        given = {
            "--dim": self.dim is not None,
            "--keepdim": self.keepdim,
            "--to": self.to is not None,
            "--scalar": self.scalar,
        }
        for option in given:
            if given[option] and option not in _OPTIONS.get(name, ()):
                raise InputError(f"{name} takes no {option}. Leave it out.")
        specs = self._specs(name)
        arguments: list[object] = [self.op, *specs] if name == Op.EINSUM else list(specs)
        if arity := ARITIES.get(name.removesuffix("_")):
            if len(specs) > arity and name != Op.POINTWISE:
                raise InputError(f"{name} takes {counted(arity, 'operand')}, not {len(specs)}. Drop a shape.")
            if (len(specs) < arity) != self.scalar:
                raise InputError(
                    f"{name} takes {counted(arity, 'operand')}, and has {counted(len(specs), 'tensor')}. "
                    "Give a shape for each, or --scalar if the rest are numbers."
                )
            arguments += [1.0] * (arity - len(specs))
        keywords = self._keywords(name, specs[0])
        op = Op.PERMUTE if name == Op.TRANSPOSE else name
        return OpSchema(op, arguments, keywords, topology=topology, torch=get_release(torch).name)

    def _specs(self, name: str) -> list[DTensorSpec]:
        if len(self.shapes) != len(self.inputs):
            raise InputError(
                f"there are {counted(len(self.shapes), 'shape')}, {quoted(self.shapes)}, and {len(self.inputs)} "
                "--inputs. Give --inputs once for each shape, in the same order."
            )
        dtypes = [self.dtype] + [Unspecified("int64") if name == Op.EMBEDDING else self.dtype] * len(self.shapes)
        layouts = (Layout(shape, self.mesh, placements) for shape, placements in zip(self.shapes, self.inputs))
        return list(map(DTensorSpec.from_layout, layouts, dtypes))

    def _keywords(self, name: str, first: DTensorSpec) -> dict[str, Any]:
        keywords: dict[str, Any] = {"keepdim": True} if self.keepdim else {}
        if self.dim is not None:
            keywords["dim"] = checked_dims(parse_integers(self.dim, "dims", "0,1"), OpSchema(name, [first]))
        if name == Op.TRANSPOSE and len(swapped := keywords.get("dim", ())) == 2:
            keywords["dim"] = [dict(zip(swapped, swapped[::-1])).get(dim, dim) for dim in range(first.ndim)]
        if name in _EXAMPLES_OF_TO and self.to is None:
            raise InputError(f"{name} needs --to, like --to {_EXAMPLES_OF_TO[name]}.")
        if name == Op.TO:
            keywords["dtype"] = as_dtype(self.to)
        elif name in (Op.RESHAPE, Op.EXPAND):
            keywords["shape"] = parse_integers(self.to or "-1", "shape", "4x-1")
        elif name == Op.SLICE:
            cut, dims = _read_slice(self.to or ""), keywords.get("dim", (0,))
            keywords["key"] = tuple(cut if dim in dims else slice(None) for dim in range(max(dims, default=0) + 1))
        return keywords


def _read_slice(text: str) -> slice:
    found = re.fullmatch(r"(-?\d{1,20})?:(-?\d{1,20})?(?::(-?\d{1,20})?)?", text.replace(" ", ""))
    if not found:
        raise InputError(f"{quoted(text)} is not a slice. Write start:stop or start:stop:step, like 1:4.")
    return slice(*(None if number is None else int(number) for number in found.groups()))
