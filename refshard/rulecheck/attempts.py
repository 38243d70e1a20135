"""Trying a rule on one set of inputs: its values, or its gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard.arrays.dist_array import DistArray
from refshard.defects.symptom import identical
from refshard.dtypes import Array, DType
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.meaning import shard_of
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE
from refshard.numerics.operand import Operand
from refshard.numerics.reference import Computation, Reference, Unchecked
from refshard.numerics.rounding import unequal
from refshard.rulecheck.functions import Function, RuleBroken, ShardedResult, describe_error
from refshard.rulecheck.rules import Placements, ShardingRule, on_mesh
from refshard.rulecheck.trials import draw_values
from refshard.text import counted, format_shape


def judge(name: str, result: ShardedResult, reference: Reference, position: int, mesh: Mesh) -> None:
    """Raise `RuleBroken` unless `result` stands for the reference's output at `position`."""
    dense = reference.outputs[position]
    layout = result.layout or Layout(dense.shape, mesh, [REPLICATE] * mesh.ndim)
    what = f"{name} as [{layout}]"
    if layout.shape != dense.shape:
        raise RuleBroken(f"{what} has shape {layout.shape}, but the dense result has {dense.shape}.")
    _check_shards(result, layout, dense.dtype, what)
    actual = Operand.from_shards({rank: shard.astype(dense.dtype) for rank, shard in result.shards.items()}, layout)
    if reference.wrong_elements(position, actual) is not None:
        raise RuleBroken(f"{what} is {actual.value.tolist()}, but the dense result is {dense.tolist()}.")


def _check_shards(result: ShardedResult, layout: Layout, dtype: DType, what: str) -> None:
    for rank, shard in result.shards.items():
        if shard.shape != (needed := layout.local_shape(rank)):
            raise RuleBroken(f"{what} has shape {shard.shape} on rank {rank}, but that layout needs {needed}.")
        if shard.size and shard.dtype != dtype:
            raise RuleBroken(f"{what} is {shard.dtype} on rank {rank}, but the dense result is {dtype}.")
    for first, *others in layout.mesh.groups(layout.replica_dims):
        for other in others:
            one, copy = result.shards[first], result.shards[other]
            if one.size and unequal(one, copy).any():
                raise RuleBroken(f"{what} is {one.tolist()} on rank {first}, but {copy.tolist()} on rank {other}.")


@dataclass(frozen=True, repr=False)
class Counterexample:
    """Inputs on which a rule gives something other than the dense result."""

    inputs: tuple[DistArray, ...]
    expected: tuple[Array, ...]
    """The dense outputs, or where a gradient is wrong, the dense gradient of each input."""
    problem: str
    grad_outputs: tuple[Array, ...] = ()
    """Where a gradient is wrong, what the backward pass started from."""

    def __str__(self) -> str:
        mesh = self.inputs[0].mesh
        lines = [f"On mesh {mesh}, {self.problem}"]
        for index, array in enumerate(self.inputs):
            shards = ", ".join(str(array.local(rank).tolist()) for rank in mesh.members)
            lines.append(
                f"  input {index}: {format_shape(array.shape)} {array.dtype} [{array.layout}], shards {shards}"
            )
        lines += [f"  gradient of output {index}: {output.tolist()}" for index, output in enumerate(self.grad_outputs)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Counterexample: {self}>"


class NoGradient(Unchecked):
    """There is no dense gradient to compare with."""


def dense_outputs(function: Function, rule: ShardingRule | None, arrays: Sequence[Array]) -> list[Array]:
    """Raises `Unchecked` if the function or the rule does not take these inputs."""
    try:
        outputs = function.run(arrays)
    except Exception as error:
        raise Unchecked(f"the function {describe_error(error)}") from error
    if rule and not rule.fits_outputs([output.ndim for output in outputs]):
        shapes = " ".join(format_shape(output.shape) for output in outputs)
        raise Unchecked(f"the function's outputs, of shape {shapes}, cannot be placed so")
    return outputs


def _operands(inputs: Sequence[DistArray]) -> list[Operand]:
    return [Operand.from_shards(operand.locals(), operand.layout) for operand in inputs]


def _placed(
    by_rank: dict[int, list[Array]], wholes: Sequence[Any], claims: Sequence[Placements], mesh: Mesh
) -> list[ShardedResult]:
    """Each rank's local results, read as the rule says that they are placed."""
    return [
        ShardedResult(
            {rank: results[index] for rank, results in by_rank.items()},
            Layout(whole.shape, mesh, on_mesh(claim, mesh)),
        )
        for index, (whole, claim) in enumerate(zip(wholes, claims))
    ]


def try_values(function: Function, rule: ShardingRule | None, inputs: list[DistArray]) -> Counterexample | None:
    """With no rule, the function runs on sharded arrays. With one, it runs on each rank's shards."""
    reference = Reference(Computation(lambda arrays: dense_outputs(function, rule, arrays)), _operands(inputs))
    if not all(map(identical, reference.outputs, reference.run_again())):
        raise InputError("the function gave two results for the same inputs, so no rule can be checked. Seed it.")
    try:
        results = _run_locally(function, rule, inputs, reference.outputs) if rule else function.run_sharded(inputs)
        if len(results) != len(reference.outputs):
            raise RuleBroken(f"it gives {counted(len(results), 'output')}, not {len(reference.outputs)}.")
        for index, result in enumerate(results):
            judge(f"output {index}", result, reference, index, inputs[0].mesh)
    except RuleBroken as broken:
        return Counterexample(tuple(inputs), tuple(reference.outputs), str(broken))
    return None


def _run_locally(
    function: Function, rule: ShardingRule, inputs: list[DistArray], expected: list[Array]
) -> list[ShardedResult]:
    by_rank = {}
    for rank in inputs[0].mesh.members:
        try:
            by_rank[rank] = function.run([operand.local(rank) for operand in inputs])
        except Exception as error:
            raise RuleBroken(f"rank {rank} {describe_error(error)}") from error
        if len(by_rank[rank]) != len(expected):
            raise RuleBroken(f"rank {rank} gives {counted(len(by_rank[rank]), 'output')}, not {len(expected)}.")
    return _placed(by_rank, expected, rule.outputs, inputs[0].mesh)


def try_gradients(
    function: Function, rule: ShardingRule | None, grad_placements: list[Placements] | None, inputs: list[DistArray]
) -> Counterexample | None:
    """As `try_values`, for the backward pass from uneven weights. All ones would hide a gradient that is misplaced."""
    outputs, generator = dense_outputs(function, rule, [operand.full() for operand in inputs]), np.random.default_rng(0)
    weights = [draw_values(output.shape, output.dtype, generator, signed=False) for output in outputs]
    reference = _dense_gradients(function, inputs, weights)
    try:
        results: Sequence[ShardedResult | None] = (
            _differentiate_locally(function, rule, grad_placements, inputs, weights)
            if rule
            else function.differentiate_sharded(inputs, weights)
        )
        for index, (result, dense) in enumerate(zip(results, reference.outputs)):
            if dense is not None and result is None and dense.any():
                raise RuleBroken(f"input {index} gets no gradient, but the dense one is {dense.tolist()}.")
            if dense is not None and result is not None:
                judge(f"the gradient of input {index}", result, reference, index, inputs[0].mesh)
    except RuleBroken as broken:
        return Counterexample(tuple(inputs), tuple(reference.outputs), str(broken), tuple(weights))
    return None


def _dense_gradients(function: Function, inputs: list[DistArray], weights: list[Array]) -> Reference:
    def run(arrays: list[Array]) -> list[Array | None]:
        try:
            return function.differentiate(arrays[: len(inputs)], arrays[len(inputs) :])
        except Exception as error:
            raise NoGradient(f"its backward {describe_error(error)}") from error

    reference = Reference(Computation(run), [*_operands(inputs), *(Operand([weight]) for weight in weights)])
    gradients = [output for output in reference.outputs if output is not None]
    if not gradients:
        raise NoGradient("no output has a gradient")
    if not all(np.isfinite(gradient).all() for gradient in gradients):
        raise Unchecked("the dense gradient is not finite")
    return reference


def _differentiate_locally(
    function: Function,
    rule: ShardingRule,
    grad_placements: list[Placements] | None,
    inputs: list[DistArray],
    weights: list[Array],
) -> list[ShardedResult]:
    mesh, by_rank = inputs[0].mesh, {}
    layouts = [Layout(weight.shape, mesh, on_mesh(claim, mesh)) for weight, claim in zip(weights, rule.outputs)]
    if grad_placements is None:  # Given placements are read as torch's local_map reads them, which scales nothing.
        counts = [math.prod(np.compress(on_mesh(dims, mesh), mesh.shape)) for dims in rule.averaged_dims()]
        weights = [(weight / count).astype(weight.dtype) for weight, count in zip(weights, counts)]
    for rank in mesh.members:
        shards = [operand.local(rank) for operand in inputs]
        try:
            gradients = function.differentiate(shards, [shard_of(*pair, rank) for pair in zip(weights, layouts)])
        except UnsupportedError:
            raise
        except Exception as error:
            raise RuleBroken(f"the backward on rank {rank} {describe_error(error)}") from error
        by_rank[rank] = [
            np.zeros_like(shard) if gradient is None else gradient for gradient, shard in zip(gradients, shards)
        ]
    return _placed(by_rank, inputs, grad_placements or rule.gradient_placements(), mesh)
