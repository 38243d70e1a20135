"""Torch's vocabulary for an op call and the ways to shard it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from refshard.dtypes import DTYPES, DType, as_dtype
from refshard.errors import InputError
from refshard.layout.layout import Layout, PlacementsLike, interpret_strided, read_spec
from refshard.layout.mesh import Mesh
from refshard.layout.notation import format_placements
from refshard.layout.pasted import FLOAT32, agreed_dtype, without_dtype
from refshard.layout.placements import Placement
from refshard.layout.shard_order import encode_order
from refshard.redistribute.topology import CPU, Topology
from refshard.releases import DEFAULT_RELEASE, Release, get_release
from refshard.text import counted, format_shape, printable, quoted


class TensorMeta(NamedTuple):
    """A tensor less its data. Strides play no part in any choice, so there are none."""

    shape: tuple[int, ...]
    dtype: object = "float32"


class DTensorSpec:
    """Placements on a mesh, with or without a tensor. Wherever a spec is taken, a `Layout` will do too."""

    def __init__(self, mesh: Mesh, placements: PlacementsLike, tensor_meta: TensorMeta | None = None) -> None:
        self.mesh, self.tensor_meta = mesh, tensor_meta
        written = read_spec(placements)
        self.placements, turns = written.placements_alone()
        if len(self.placements) != mesh.ndim:
            raise InputError(
                f"{quoted(str(self))} has {counted(len(self.placements), 'placement')}, but mesh {mesh} has "
                f"{counted(mesh.ndim, 'dim')}. Give one per mesh dim."
            )
        if any(turns):
            raise InputError(f"{quoted(placements)} has a shard order. Write DTensorSpec.from_layout(Layout(...)).")
        if written.is_ambiguous and tensor_meta is not None:
            interpret_strided(Layout(self.shape, mesh, self.placements))

    @staticmethod
    def from_layout(layout: Layout, dtype: object = FLOAT32) -> "DTensorSpec":
        """The spec that torch has for `layout`: a shard order becomes strided placements."""
        dtype, layout = agreed_dtype(dtype, layout), without_dtype(layout)
        encoded = encode_order(layout)
        spec = DTensorSpec(layout.mesh, encoded.placements, TensorMeta(layout.shape, dtype))
        # An order among mesh dims of one rank leaves no mark on the placements, or on who owns what.
        spec.layout, spec.encoded_layout = layout if encoded.is_strided else encoded, encoded
        return spec

    @cached_property
    def layout(self) -> Layout:
        """Which elements each rank holds."""
        return self.encoded_layout

    @cached_property
    def encoded_layout(self) -> Layout:
        """`layout` as torch prices it, with any shard order left as strided placements."""
        return Layout(self.shape, self.mesh, self.placements)

    @property
    def literal_layout(self) -> Layout:
        """Another name for `encoded_layout`."""
        return self.encoded_layout

    @property
    def shape(self) -> tuple[int, ...]:
        if self.tensor_meta is None:
            raise InputError(f"spec {self} has no shape. Give it tensor_meta=TensorMeta(shape, dtype).")
        return tuple(self.tensor_meta.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def dtype(self) -> DType:
        return DTYPES["float32"] if self.tensor_meta is None else as_dtype(self.tensor_meta.dtype)

    def with_placements(self, placements: PlacementsLike) -> "DTensorSpec":
        """The same tensor, placed otherwise."""
        return DTensorSpec(self.mesh, placements, self.tensor_meta)

    def _key(self) -> tuple[object, ...]:
        return self.mesh, self.placements, self.tensor_meta and (self.shape, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DTensorSpec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return format_placements(self.placements)

    def __repr__(self) -> str:
        return f"DTensorSpec({self.mesh!r}, {str(self)!r}, {self.tensor_meta})"


SpecLike: TypeAlias = DTensorSpec | Layout
OutputSpecs: TypeAlias = DTensorSpec | tuple[DTensorSpec | None, ...] | None


def as_spec(spec: SpecLike) -> DTensorSpec:
    """A layout stands for a float32 tensor, unless it was pasted with a dtype."""
    return DTensorSpec.from_layout(spec) if isinstance(spec, Layout) else spec


def listed_outputs(specs: OutputSpecs) -> tuple[DTensorSpec | None, ...]:
    return specs if isinstance(specs, tuple) else () if specs is None else (specs,)


def format_rule(inputs: Iterable[object], outputs: Iterable[object]) -> str:
    """`[S(1),R] [S(0),R] -> [P(sum),R]`, which `check_rule` reads back."""
    return " -> ".join(" ".join(f"[{placements}]" for placements in side) for side in (inputs, outputs)).strip()


@dataclass
class OpSpec:
    """One way to run an op: where its inputs must be, where its outputs then are, and what getting there costs."""

    output_specs: OutputSpecs
    input_specs: Sequence[DTensorSpec] | None = None
    """None means that every input is placed like the output."""
    redistribute_cost: list[list[float]] | None = None
    """Microseconds for each input, from each of the specs that it may have."""

    @property
    def output_spec(self) -> DTensorSpec:
        if not isinstance(self.output_specs, DTensorSpec | Layout):
            raise InputError(f"strategy {self} does not have exactly one output. Read output_specs instead.")
        return as_spec(self.output_specs)

    def input_spec(self, index: int = 0) -> DTensorSpec:
        return self.output_spec if self.input_specs is None else self.input_specs[index]

    @property
    def cost(self) -> float:
        """The total that torch compares."""
        if self.redistribute_cost is None:
            raise InputError(f"strategy {self} has no redistribute_cost. Set it with generate_redistribute_costs.")
        return sum((cost for costs in self.redistribute_cost for cost in costs), 0.0)

    def __str__(self) -> str:
        return format_rule(self.input_specs or (), listed_outputs(self.output_specs))


@dataclass
class OpStrategy:
    """The ways to run an op, in order. As an argument of an op, it is the placements that the argument may have."""

    strategies: list[OpSpec]
    topology: Topology = field(default=CPU, compare=False, repr=False)
    torch: str = field(default=DEFAULT_RELEASE, compare=False, repr=False)
    """Ours, as is `topology`: torch reads both from its process."""

    @property
    def spec(self) -> DTensorSpec:
        """The first strategy's output, which is an argument's present spec."""
        return self.strategies[0].output_spec

    @property
    def mesh(self) -> Mesh:
        return self.spec.mesh

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def tensor_meta(self) -> TensorMeta | None:
        return self.spec.tensor_meta

    def __str__(self) -> str:
        return "\n".join(map(str, self.strategies))


@dataclass
class OpSchema:
    """An op and its arguments, with a spec, layout or strategy in each tensor's place.

    `op` is a name or a function. `topology` and `torch` are ours: torch reads both from its process.
    """

    op: Any
    args_schema: Sequence[Any]
    kwargs_schema: Mapping[str, Any] = field(default_factory=dict)
    topology: Topology = field(default=CPU, kw_only=True)
    torch: str = field(default=DEFAULT_RELEASE, kw_only=True)

    @property
    def name(self) -> str:
        return printable(self.op if isinstance(self.op, str) else getattr(self.op, "__name__", repr(self.op)))

    @property
    def release(self) -> Release:
        return get_release(self.torch)

    @cached_property
    def args_strategy(self) -> tuple[OpStrategy, ...]:
        return tuple(self._strategies(self.args_schema))

    @cached_property
    def kwargs_strategy(self) -> tuple[OpStrategy, ...]:
        return tuple(self._strategies(self.kwargs_schema.values()))

    @property
    def args_spec(self) -> tuple[DTensorSpec, ...]:
        return tuple([operand.spec for operand in self.args_strategy])

    @property
    def kwargs_spec(self) -> tuple[DTensorSpec, ...]:
        return tuple([operand.spec for operand in self.kwargs_strategy])

    @property
    def out_specs(self) -> tuple[DTensorSpec, ...]:
        """The tensors given as `out=`."""
        return tuple([operand.spec for operand in self._strategies([self.kwargs_schema.get("out")])])

    def _strategies(self, arguments: Iterable[object]) -> Iterator[OpStrategy]:
        for argument in arguments:
            if isinstance(argument, DTensorSpec | Layout):
                yield OpStrategy([OpSpec(as_spec(argument))], self.topology, self.torch)
            elif isinstance(argument, OpStrategy):
                yield OpStrategy(argument.strategies, self.topology, self.torch)
            elif isinstance(argument, list | tuple):
                yield from self._strategies(argument)

    def is_inplace_op(self) -> bool:
        return self.name.endswith("_")

    def get_mesh_from_args(self) -> Mesh:
        """The mesh that all tensor arguments share."""
        specs = self.args_spec + self.kwargs_spec
        if not specs:
            raise InputError(f"{self.name} has no tensor argument. Give each tensor as a Layout or a DTensorSpec.")
        for spec in specs:
            if spec.mesh != specs[0].mesh:
                raise InputError(
                    f"{self.name} has operands on different meshes: {describe(specs[0])} on {specs[0].mesh!r}, and "
                    f"{describe(spec)} on {spec.mesh!r}. Move one first: x.redistribute(layout, planner='direct')."
                )
        return specs[0].mesh

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(describe, self.args_spec + self.kwargs_spec))})"


def describe(spec: SpecLike) -> str:
    """`8x6 [S(0),R]`."""
    if isinstance(spec, Layout):
        return f"{format_shape(spec.shape)} [{spec}]"
    return f"[{spec}]" if spec.tensor_meta is None else f"{format_shape(spec.shape)} [{spec}]"


@dataclass
class OutputSharding:
    """A propagation rule's answer: the output's spec, or None and a schema with inputs that the rule can take."""

    output_spec: OutputSpecs
    redistribute_schema: OpSchema | None = None


Row: TypeAlias = Sequence[Placement | None]
"""What one mesh dim does to an op's outputs, then to its inputs. None is an absent tensor."""
