"""Running an op on `DistArray`s: choose a strategy, redistribute the inputs, and compute on each rank's shards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refshard.arrays.dist_array import DistArray, distribute
from refshard.arrays.graph import connect
from refshard.arrays.meta import MetaArray
from refshard.arrays.shards import checked_shards
from refshard.arrays.tracing import record
from refshard.dtypes import DType, is_integral
from refshard.errors import InputError
from refshard.execution.steps import run_steps
from refshard.layout.layout import Layout
from refshard.layout.placements import REPLICATE, AnyShard
from refshard.ops import Choice, DTensorSpec, OpSchema, propagate_op_sharding
from refshard.ops.rules.reductions import inner_plans
from refshard.redistribute.plan import RedistributePlan
from refshard.text import counted


def arrays_in(arguments: object) -> list[DistArray]:
    """The `DistArray`s among nested arguments, in order."""
    if isinstance(arguments, list | tuple):
        return [array for argument in arguments for array in arrays_in(argument)]
    return [arguments] if isinstance(arguments, DistArray) else []


def _swapped(arguments: Any, swap: Callable[[DistArray], object]) -> Any:
    if type(arguments) in (list, tuple):
        return type(arguments)(_swapped(argument, swap) for argument in arguments)
    return swap(arguments) if isinstance(arguments, DistArray) else arguments


def as_operands(values: Sequence[Any], *others: object, keep_scalars: bool = False) -> list[Any]:
    """Plain arrays become replicated on the mesh of the first `DistArray`. Every rank has them, so nothing is sent."""
    like = arrays_in([*values, *others])[0]
    return [
        value
        if isinstance(value, DistArray) or (keep_scalars and (value is None or np.isscalar(value)))
        else distribute(value, like.mesh, [REPLICATE] * like.mesh.ndim, topology=like.topology, torch=like.torch)
        for value in values
    ]


class PlacedOp:
    """An op whose strategy is chosen and whose inputs are in place. Its derivative is `op`'s, or else `like`'s."""

    def __init__(
        self, op: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, like: str | None = None
    ) -> None:
        self._args, self._kwargs = args, kwargs or {}
        self._arrays = arrays_in([*args, *self._kwargs.values()])
        self._first = self._arrays[0]
        schema = OpSchema(
            op,
            *self._arguments(lambda array: DTensorSpec.from_layout(array.layout, array.dtype)),
            topology=self._first.topology,
            torch=self._first.torch,
        )
        self._derivative = like or schema.name
        self.choice: Choice = propagate_op_sharding(schema)
        self._is_meta = any(isinstance(array, MetaArray) for array in self._arrays)
        self.ranks = [] if self._is_meta else self._first.mesh.members
        self.inputs = list(map(self._moved, self._arrays, self.choice.plans))
        self.inner_plans = inner_plans(self.choice)
        record(schema.name, self.choice.plans + self.inner_plans, self.choice)

    def _moved(self, array: DistArray, plan: RedistributePlan) -> DistArray:
        shards = {rank: array.local(rank) for rank in self.ranks}
        return self.array(plan.dst, shards and run_steps(plan.steps, shards))

    @property
    def floating_dtype(self) -> DType:
        """That of the first operand which is not of integers."""
        return next((array for array in self._arrays if not is_integral(array.dtype)), self._first).dtype

    def _arguments(self, swap: Callable[[DistArray], object]) -> tuple[list[Any], dict[str, Any]]:
        return _swapped(list(self._args), swap), {name: _swapped(value, swap) for name, value in self._kwargs.items()}

    def local_arguments(self, rank: int) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with one rank's shards in place of the arrays."""
        inputs = iter(self.inputs)
        return self._arguments(lambda _: next(inputs).local(rank))

    def array(self, layout: Layout, shards: Mapping[int, Any]) -> DistArray:
        if self._is_meta:
            dtype = self._kwargs.get("dtype", self.floating_dtype)
            return MetaArray(layout, dtype, self._first.topology, self._first.torch)
        held = {rank: np.asarray(shard) for rank, shard in shards.items()}
        return DistArray(layout, held, self._first.topology, self._first.torch)

    def result(self, shard_of: Callable[[int], Any]) -> DistArray:
        """The op's one output, from each rank's shard of it."""
        result = self.array(self.choice.outputs[0], {rank: shard_of(rank) for rank in self.ranks})
        connect(self._derivative, self._args, self._kwargs, [result])
        return result

    def run(self, kernel: Callable[..., Any]) -> Any:
        """Call `kernel` with each rank's positional arguments."""
        by_rank = {rank: kernel(*self.local_arguments(rank)[0]) for rank in self.ranks}
        if len(self.choice.outputs) == 1:
            return self.result(by_rank.__getitem__)
        results = tuple(
            self.array(layout, {rank: outputs[index] for rank, outputs in by_rank.items()})
            for index, layout in enumerate(self.choice.outputs)
        )
        connect(self._derivative, self._args, self._kwargs, results)
        return results


def call_registered(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a function under a user's rule, and check that the results fit what the rule claims."""
    call, results = PlacedOp(function, args, kwargs), {}
    for rank in call.ranks:
        local_args, local_kwargs = call.local_arguments(rank)
        results[rank] = function(*local_args, **local_kwargs)
    several = isinstance(results[call.ranks[0]], tuple | list)
    by_output = [dict(zip(results, shards)) for shards in zip(*results.values())] if several else [results]
    specs, choice = call.choice.output_specs, call.choice
    claim = f"the rule for {choice.op_schema} chose {choice}"
    if len(specs) != len(by_output):
        raise InputError(f"{claim}, but the function has {counted(len(by_output), 'output')}. Give a spec for each.")
    outputs = []
    for spec, shards in zip(specs, by_output):
        if spec is None:
            outputs.append(shards[call.ranks[0]])
            continue
        layout = choice.layout_for(spec, _global_shape(spec, shards))
        try:
            outputs.append(call.array(layout, checked_shards(shards, layout)))
        except InputError as error:
            raise InputError(f"{claim}, but the results do not fit it: {error}") from None
    unknown = f"{choice.op_schema.name} under a registered rule"
    connect(unknown, arrays_in([*args, *kwargs.values()]), {}, arrays_in(outputs))
    return tuple(outputs) if several else outputs[0]


def _global_shape(spec: DTensorSpec, shards: Mapping[int, Any]) -> tuple[int, ...]:
    """The lengths that the pieces of each dim add up to."""
    shape = []
    for dim in range(min(map(np.ndim, shards.values()))):
        splitting = tuple(
            at
            for at, placement in enumerate(spec.placements)
            if isinstance(placement, AnyShard) and placement.dim == dim
        )
        shape.append(sum(np.shape(shards[rank])[dim] for rank in spec.mesh.groups(splitting)[0]))
    return tuple(shape)
