"""The hunt for the smallest inputs that break a sharding rule."""

import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from refshard.arrays.dist_array import DistArray
from refshard.dtypes import Array, DType, as_dtype, is_integral
from refshard.errors import InputError, UnsupportedError
from refshard.layout.layout import Layout
from refshard.layout.mesh import Mesh
from refshard.layout.placements import REPLICATE, Partial, Placement, Shard
from refshard.numerics.reference import Unchecked
from refshard.rulecheck import trials
from refshard.rulecheck.attempts import Counterexample, dense_outputs
from refshard.rulecheck.functions import Function
from refshard.rulecheck.rules import ShardingRule, needed_ndim, on_mesh
from refshard.rulecheck.trials import ShapeLike, Shapes
from refshard.text import counted, quoted

Attempt: TypeAlias = Callable[[list[DistArray]], Counterexample | None]

_MESHES = ((2,), (3,), (4,), (2, 2), (2, 3), (3, 2), (2, 2, 2), (3, 2, 2))
_MOST_NDIM = 4
_MOST_GUESSED_NDIM = 6


@dataclass
class Search:
    """The cases on which a function's rule is tried."""

    function: Function
    rule: ShardingRule | None
    shapes: Sequence[ShapeLike] | None
    dtypes: Any
    meshes: Sequence[Mesh] | None
    when: Callable[..., bool] | None
    max_cases: int
    seed: int

    def __post_init__(self) -> None:
        self.count = len(self.rule.inputs) if self.rule else len(self.shapes) if self.shapes else self._arity()
        self.dtypes = self.dtypes if isinstance(self.dtypes, list | tuple) else [self.dtypes] * self.count
        self.dtypes = list(map(as_dtype, self.dtypes))
        if len(self.dtypes) != self.count or (self.shapes is not None and len(self.shapes) != self.count):
            raise InputError(f"the rule has {counted(self.count, 'input')}. Give a list of that many shapes or dtypes.")
        self.generator = np.random.default_rng(self.seed)
        self.refusal = "no mesh fits it, or `when` is never true"

    def _arity(self) -> int:
        """The fewest matrices that the function takes."""
        with np.errstate(all="ignore"):
            return next((count for count in (1, 2, 3) if self._takes([np.eye(2)] * count)), 1)

    def run(self, attempt: Attempt, thorough: bool = True) -> Counterexample | None:
        """The first counterexample. Raises `Unchecked`, with the last reason, if no case could be checked."""
        checked, last = 0, None
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            for layouts, signed in self._draws(thorough):
                inputs = [trials.draw_array(*pair, self.generator, signed) for pair in zip(layouts, self.dtypes)]
                try:
                    if found := attempt(inputs):
                        return found
                    checked += 1
                except (UnsupportedError, Unchecked) as error:
                    last = error
        if not checked:
            raise last if isinstance(last, Unchecked) else Unchecked(str(last or self.refusal))
        return None

    def _draws(self, thorough: bool) -> Iterator[tuple[list[Layout], bool]]:
        """A few values can be right by luck, so the first cases are drawn more often."""
        for index, layouts in enumerate(self._cases):
            is_first = index < self.max_cases // 30
            if thorough or is_first:
                yield from ((layouts, signed) for signed in (False, True) * (6 if thorough and is_first else 1))
            else:
                yield layouts, index % 2 == 1

    def _takes(self, arrays: list[Array]) -> bool:
        try:
            dense_outputs(self.function, self.rule, arrays)
        except Unchecked as error:
            self.refusal = str(error)
            return False
        return True

    def _accepts(self, shapes: Shapes) -> bool:
        arrays = [trials.draw_values(*pair, self.generator, False) for pair in zip(shapes, self.dtypes)]
        return self._takes(arrays)

    def _shapes_for(self, patterns: Sequence[trials.Pattern]) -> list[Shapes]:
        sharded = {length for pattern in patterns for length in pattern}
        if self.rule:
            for pattern, claim in zip(patterns, self.rule.inputs):
                if len(pattern) < needed_ndim(claim):
                    raise InputError(f"rule {self.rule} shards a dim that shape {quoted(pattern)} does not have.")
            pairs = zip(patterns, self.rule.inputs)
            sharded = {lengths[dim] for lengths, claim in pairs for dim in trials.sharded_dims(claim, len(lengths))}
        return trials.fill_patterns(patterns, sharded, self._accepts)

    def _all_shapes(self) -> list[Shapes]:
        """With no hint: vectors and matrices, or else the fewest dims that the function and the rule take."""
        if self.shapes is not None:
            return self._shapes_for(list(map(trials.read_pattern, self.shapes)))
        claims = self.rule.inputs if self.rule else [()] * self.count
        least = list(map(needed_ndim, claims))
        if max(least) > _MOST_GUESSED_NDIM:
            raise InputError(
                f"rule {self.rule} needs {max(least)} dims, and shapes are guessed for up to {_MOST_GUESSED_NDIM}. "
                "Give shapes, like shapes=[(1, 1, 'n')]."
            )
        alike = [(ndim,) * self.count for ndim in range(max(1, *least), max(_MOST_NDIM, *least) + 1)]
        mixed = itertools.islice(itertools.product(*(range(start, start + 3) for start in least)), 81)
        found: list[Shapes] = []
        for ndims in (*alike, *mixed):
            if found and (ndims not in alike or ndims[0] > 2):
                break
            found += self._shapes_for(trials.guess_patterns(claims, ndims))
        return found

    @cached_property
    def _cases(self) -> list[list[Layout]]:
        """All of the smallest cases, and a random sample of the rest, up to `max_cases`."""
        chance, shapes = random.Random(self.seed), self._all_shapes()
        meshes = self.meshes or [Mesh(shape) for shape in _MESHES if self._suits(len(shape))]
        placed = list(self._placed(shapes, meshes, chance))
        cases = sorted(
            (layouts for layouts in placed if self.when is None or self.when(*layouts)), key=trials.smallness
        )
        groups = itertools.groupby(cases, lambda layouts: any(map(trials.has_empty_shard, layouts)))
        return [case for _, group in groups for case in trials.thinned(list(group), self.max_cases // 2 or 1)]

    def _suits(self, mesh_ndim: int) -> bool:
        return mesh_ndim == self.rule.mesh_ndim if self.rule and self.rule.mesh_ndim > 1 else mesh_ndim < 3

    def _placed(self, shapes: list[Shapes], meshes: Sequence[Mesh], chance: random.Random) -> Iterator[list[Layout]]:
        for together, mesh in itertools.product(shapes, meshes):
            if self.rule:
                yield [Layout(shape, mesh, on_mesh(claim, mesh)) for shape, claim in zip(together, self.rule.inputs)]
                continue
            count = max(2, 4 * self.max_cases // (len(shapes) * len(meshes)))
            drawn = [
                tuple(_any_layout(*pair, mesh, chance) for pair in zip(together, self.dtypes)) for _ in range(count)
            ]
            yield from map(list, dict.fromkeys(drawn))


def _any_layout(shape: tuple[int, ...], dtype: DType, mesh: Mesh, chance: random.Random) -> Layout:
    ops = ["sum", "max", "min"] + (["avg"] if not is_integral(dtype) else [])
    options: list[Placement] = [REPLICATE, Partial(chance.choice(ops)), *map(Shard, range(len(shape)))]
    return Layout(shape, mesh, [chance.choice(options) for _ in mesh.shape])
