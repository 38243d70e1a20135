"""Is this sharding rule right? Try it on uneven, empty and nested shards against the dense result."""

import itertools
import random
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refshard.arrays import rule_trials as trials
from refshard.arrays.dist_array import DistArray
from refshard.arrays.rule_trials import ShapeLike, Shapes
from refshard.dtypes import Array, DType, as_dtype, is_integral
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout, PlacementsLike, read_placements
from refshard.layout.meaning import value_of
from refshard.layout.mesh import Mesh
from refshard.layout.notation import format_placements
from refshard.layout.placements import REPLICATE, AnyShard, Partial, Placement, Shard
from refshard.text import counted, format_shape, printable, quoted

Placements: TypeAlias = tuple[Placement, ...]
Attempt: TypeAlias = Callable[[list[DistArray], list[Array]], str | None]
"""Runs the function on sharded inputs, and says what is wrong with its outputs, given the dense ones."""

_MESHES = ((2,), (3,), (4,), (2, 2), (2, 3), (3, 2), (2, 2, 2), (3, 2, 2))
_MOST_NDIM = 4


class Rule(NamedTuple):
    inputs: list[Placements]
    outputs: list[Placements]

    @property
    def mesh_ndim(self) -> int:
        return len(self.inputs[0])

    def __str__(self) -> str:
        return " -> ".join(" ".join(f"[{format_placements(each)}]" for each in side) for side in self)


@dataclass(frozen=True)
class Counterexample:
    """Inputs on which a rule gives something other than the dense result."""

    inputs: tuple[DistArray, ...]
    expected: tuple[Array, ...]
    problem: str

    def __str__(self) -> str:
        mesh = self.inputs[0].mesh
        lines = [f"On mesh {mesh}, {self.problem}"]
        for index, array in enumerate(self.inputs):
            shards = ", ".join(str(array.local(rank).tolist()) for rank in mesh.members)
            lines.append(
                f"  input {index}: {format_shape(array.shape)} {array.dtype} [{array.layout}], shards {shards}"
            )
        return "\n".join(lines)


def read_rule(
    inputs: str | Sequence[PlacementsLike], outputs: Sequence[PlacementsLike] | PlacementsLike | None
) -> Rule:
    """`"S(1),S(0) -> P(sum)"`, with brackets round a tensor's placements on several mesh dims; or two lists."""
    sides: Sequence[Any] = (
        re.split("->|→", inputs) if isinstance(inputs, str) and outputs is None else (inputs, outputs)
    )
    if len(sides) != 2 or sides[1] is None:
        raise InputError(
            f"{quoted(inputs)} is not a rule. Write inputs, an arrow and outputs, like 'S(1),S(0) -> P(sum)'."
        )
    rule = Rule(*map(_read_side, sides))
    if not rule.inputs or not rule.outputs or len({len(each) for each in rule.inputs + rule.outputs}) > 1:
        raise InputError(
            f"rule {rule} is malformed. It needs inputs and outputs, each with one placement per mesh dim."
        )
    return rule


def _read_side(side: Any) -> list[Placements]:
    if isinstance(side, str) and "[" not in side:
        return [(each,) for each in read_placements(side)[0]]
    if isinstance(side, str):
        if re.sub(r"\[[^][]*\]|[\s,;]", "", side):
            raise InputError(f"cannot read {quoted(side)}. Put every tensor's placements in brackets: [S(0),R] [R,R].")
        side = re.findall(r"\[[^][]*\]", side)
    return [read_placements(each)[0] for each in (side if isinstance(side, list | tuple) else [side])]


def as_outputs(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def differs(actual: Array, expected: Array, dtypes: Sequence[DType] = ()) -> bool:
    """Whether two results differ by more than rounding, in their dtype or the narrowest of `dtypes`."""
    if actual.shape != expected.shape:
        return True
    if is_integral(actual.dtype) and is_integral(expected.dtype):
        return not np.array_equal(actual, expected)
    widths = [each.itemsize // (1 + (each.kind == "c")) for each in (expected.dtype, *dtypes) if not is_integral(each)]
    tolerance = {1: 0.25, 2: 2**-5, 4: 1e-5}.get(min(widths, default=8), 1e-11)
    wide, wanted = actual.astype(np.complex128), expected.astype(np.complex128)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    return not np.allclose(wide, wanted, rtol=0, atol=tolerance * scale, equal_nan=True)


def compare(actual: Array, expected: Array, inputs: Sequence[DistArray], what: str) -> str | None:
    if differs(actual, expected, [each.dtype for each in inputs]):
        return f"{what} is {actual.tolist()}, but the dense result is {expected.tolist()}."
    return None


def _on_mesh(placements: Placements, mesh: Mesh) -> Placements:
    """A rule for one mesh dim must hold on all of them at once."""
    return placements * (mesh.ndim // len(placements))


def _claimed(function: Callable[..., Any], rule: Rule) -> Attempt:
    def attempt(inputs: list[DistArray], expected: list[Array]) -> str | None:
        mesh, results = inputs[0].mesh, {}
        for rank in mesh.members:
            try:
                results[rank] = as_outputs(function(*(each.local(rank).copy() for each in inputs)))
            except Exception as error:
                return f"rank {rank} raises {type(error).__name__}: {printable(str(error))}"
        for index, (dense, placements) in enumerate(zip(expected, rule.outputs)):
            layout = Layout(dense.shape, mesh, _on_mesh(placements, mesh))
            shards = {rank: np.asarray(outputs[index]) for rank, outputs in results.items()}
            what = f"output {index} as [{layout}]"
            if problem := _misfit(shards, layout, what) or compare(value_of(shards, layout), dense, inputs, what):
                return problem
        return None

    return attempt


def _misfit(shards: dict[int, Array], layout: Layout, what: str) -> str | None:
    for rank, shard in shards.items():
        if shard.shape != layout.local_shape(rank):
            return f"{what} has shape {shard.shape} on rank {rank}, but that layout needs {layout.local_shape(rank)}."
    for first, *others in layout.mesh.groups(layout.replica_dims):
        for other in others:
            if differs(shards[other], shards[first]):
                return (
                    f"{what} is {shards[first].tolist()} on rank {first}, but {shards[other].tolist()} on rank {other}."
                )
    return None


def _registered(function: Callable[..., Any]) -> Attempt:
    def attempt(inputs: list[DistArray], expected: list[Array]) -> str | None:
        try:
            results = as_outputs(function(*(each.copy() for each in inputs)))
        except UnsupportedError:
            raise
        except Exception as error:
            return f"it raises {type(error).__name__}: {printable(str(error))}"
        for index, (result, dense) in enumerate(zip(results, expected)):
            if not isinstance(result, DistArray):
                problem = compare(np.asarray(result), dense, inputs, f"output {index}")
            else:
                what = f"output {index} as [{result.layout}]"
                shards = {rank: result.local(rank) for rank in result.mesh.members}
                problem = _misfit(shards, result.layout, what) or compare(result.full(), dense, inputs, what)
            if problem:
                return problem
        return None

    return attempt


@dataclass
class Search:
    """One hunt for a counterexample. `dense` is the function on whole numpy arrays."""

    dense: Callable[..., Any]
    rule: Rule | None
    shapes: Sequence[ShapeLike] | None
    dtypes: Any
    meshes: Sequence[Mesh] | None
    when: Callable[..., bool] | None
    max_cases: int
    seed: int

    def __post_init__(self) -> None:
        if not callable(self.dense):
            raise InputError(f"{quoted(self.dense)} is not a function. Give the function first, then the rule.")
        self.count = len(self.rule.inputs) if self.rule else len(self.shapes) if self.shapes else _arity(self.dense)
        self.dtypes = self.dtypes if isinstance(self.dtypes, list | tuple) else [self.dtypes] * self.count
        self.dtypes = list(map(as_dtype, self.dtypes))
        if len(self.dtypes) != self.count or (self.shapes is not None and len(self.shapes) != self.count):
            raise InputError(f"the rule has {counted(self.count, 'input')}. Give a list of that many shapes or dtypes.")
        self.generator = np.random.default_rng(self.seed)
        self.refusal = "no mesh fits it, or `when` is never true"

    def run(self, attempt: Attempt) -> Counterexample | None:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            checked = 0
            for layouts, signed in self._draws():
                inputs = [trials.draw_array(*pair, self.generator, signed) for pair in zip(layouts, self.dtypes)]
                if (expected := self._dense([each.full() for each in inputs])) is None:
                    continue
                try:
                    problem = attempt(inputs, expected)
                except UnsupportedError as error:
                    self.refusal = str(error)
                    continue
                if problem:
                    return Counterexample(tuple(inputs), tuple(expected), problem)
                checked += 1
        if not checked:
            raise InputError(
                f"nothing could be checked of rule {self.rule or 'on record'}: {self.refusal.rstrip('.')}. "
                "Say what the function takes, like shapes=['mk', 'kn'] or dtypes=['float64', 'int64']."
            )
        return None

    def _draws(self) -> Iterator[tuple[list[Layout], bool]]:
        """A few values can be right by luck, so the first cases are drawn more often."""
        for index, layouts in enumerate(self._cases()):
            for signed in (False, True) * (6 if index < self.max_cases // 30 else 1):
                yield layouts, signed

    def _dense(self, arrays: list[Array]) -> list[Array] | None:
        """The dense outputs, or None if the function or the rule does not take these inputs."""
        try:
            outputs = [np.asarray(each) for each in as_outputs(self.dense(*arrays))]
        except Exception as error:
            self.refusal = f"the function raises {type(error).__name__}: {printable(str(error))}"
            return None
        if self.rule:
            shapes = " ".join(format_shape(each.shape) for each in outputs)
            fits = len(outputs) == len(self.rule.outputs)
            if not fits or any(each.ndim < _needed_ndim(claim) for each, claim in zip(outputs, self.rule.outputs)):
                self.refusal = f"the function's outputs, of shape {shapes}, cannot be placed so"
                return None
        return outputs

    def _accepts(self, shapes: Shapes) -> bool:
        arrays = [trials.draw_values(*pair, self.generator, False) for pair in zip(shapes, self.dtypes)]
        return self._dense(arrays) is not None

    def _shapes_for(self, patterns: Sequence[trials.Pattern]) -> list[Shapes]:
        sharded = {each for pattern in patterns for each in pattern}
        if self.rule:
            for pattern, claim in zip(patterns, self.rule.inputs):
                if len(pattern) < _needed_ndim(claim):
                    raise InputError(f"rule {self.rule} shards a dim that shape {quoted(pattern)} does not have.")
            pairs = zip(patterns, self.rule.inputs)
            sharded = {each[dim] for each, claim in pairs for dim in trials.sharded_dims(claim, len(each))}
        return trials.fill_patterns(patterns, sharded, self._accepts)

    def _all_shapes(self) -> list[Shapes]:
        """With no hint: vectors and matrices, or else the fewest dims that the function and the rule take."""
        if self.shapes is not None:
            return self._shapes_for(list(map(trials.read_pattern, self.shapes)))
        claims = self.rule.inputs if self.rule else [()] * self.count
        least = list(map(_needed_ndim, claims))
        alike = [(ndim,) * self.count for ndim in range(max(1, *least), max(_MOST_NDIM, *least) + 1)]
        mixed = itertools.islice(itertools.product(*(range(each, each + 3) for each in least)), 81)
        found: list[Shapes] = []
        for ndims in (*alike, *mixed):
            if found and (ndims not in alike or ndims[0] > 2):
                break
            found += self._shapes_for(trials.guess_patterns(claims, ndims))
        return found

    def _cases(self) -> list[list[Layout]]:
        """All of the smallest cases, and a random share of the rest, up to `max_cases`."""
        chance, shapes = random.Random(self.seed), self._all_shapes()
        meshes = self.meshes or [Mesh(shape) for shape in _MESHES if self._suits(len(shape))]
        placed = list(self._placed(shapes, meshes, chance))
        cases = sorted((each for each in placed if self.when is None or self.when(*each)), key=trials.smallness)
        groups = itertools.groupby(cases, lambda layouts: any(map(trials.has_empty_shard, layouts)))
        return [each for _, group in groups for each in trials.thinned(list(group), self.max_cases // 2 or 1)]

    def _suits(self, mesh_ndim: int) -> bool:
        return mesh_ndim == self.rule.mesh_ndim if self.rule and self.rule.mesh_ndim > 1 else mesh_ndim < 3

    def _placed(self, shapes: list[Shapes], meshes: Sequence[Mesh], chance: random.Random) -> Iterator[list[Layout]]:
        for each, mesh in itertools.product(shapes, meshes):
            if self.rule:
                yield [Layout(shape, mesh, _on_mesh(claim, mesh)) for shape, claim in zip(each, self.rule.inputs)]
                continue
            share = max(2, 4 * self.max_cases // (len(shapes) * len(meshes)))
            drawn = [tuple(_any_layout(*pair, mesh, chance) for pair in zip(each, self.dtypes)) for _ in range(share)]
            yield from map(list, dict.fromkeys(drawn))


def _any_layout(shape: tuple[int, ...], dtype: DType, mesh: Mesh, chance: random.Random) -> Layout:
    ops = ["sum", "max", "min"] + ["avg"] * (not is_integral(dtype))
    options = [REPLICATE, Partial(chance.choice(ops)), *map(Shard, range(len(shape)))]
    return Layout(shape, mesh, [chance.choice(options) for _ in mesh.shape])


def _needed_ndim(placements: Placements) -> int:
    return max((max(each.dim + 1, -each.dim) for each in placements if isinstance(each, AnyShard)), default=0)


def _arity(function: Callable[..., Any]) -> int:
    """How many arguments the function needs."""
    import inspect

    if isinstance(function, np.ufunc):
        return function.nin
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 1
    return max(1, sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters))


def check_rule(
    function: Callable[..., Any],
    inputs: str | Sequence[PlacementsLike] | None = None,
    outputs: Sequence[PlacementsLike] | PlacementsLike | None = None,
    *,
    shapes: Sequence[ShapeLike] | None = None,
    dtypes: Any = "float64",
    meshes: Sequence[Mesh] | None = None,
    when: Callable[..., bool] | None = None,
    max_cases: int = 600,
    seed: int = 0,
) -> Counterexample | None:
    """The smallest inputs found on which running `function` shard by shard breaks the rule, or None.

    With no rule, `function` runs on `DistArray`s, which checks the rules on record for the ops that it calls.
    `when` gets the inputs' layouts, and says whether the rule claims to apply.

    >>> print(check_rule(np.mean, "S(0) -> P(avg)"))  # doctest: +ELLIPSIS
    On mesh 2, output 0 as [P(avg)] is ..., but the dense result is ...
      input 0: 3 float64 [S(0)], shards [..., ...], [...]
    >>> check_rule(np.matmul, "S(1),S(0) -> P(sum)") is None
    True
    """
    rule = None if inputs is None else read_rule(inputs, outputs)
    attempt = _registered(function) if rule is None else _claimed(function, rule)
    return Search(function, rule, shapes, dtypes, meshes, when, max_cases, seed).run(attempt)
