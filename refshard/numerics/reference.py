"""An operation on whole tensors, and how far rounding lets its sharded result stray from that.

Most results agree bit for bit. For the rest, the allowance comes from the dtype and the operands:

- Ops that only move data get none, and nor do integer results.
- Sums and products are allowed a few roundings of the same op on the operands' sizes: 2**-7 * |A| @ |B| for a
  bfloat16 matmul.
- For any other op, the inputs are jiggled by one rounding, in float64, to see how much each result moves.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from refshard.dtypes import Array, accumulator, is_integral
from refshard.numerics.operand import Operand
from refshard.numerics.rounding import beyond, smallest_step, unequal, unit_roundoff, widen

EXACT_COMPARISON = "an exact comparison of a Partial"

_MOST_JIGGLES = 32
_JIGGLE_MARGIN = 4
# Adding one rounding of float64 to a float64 would itself be rounded away.
_LEAST_JIGGLE = 2.0**-51
# How many of its own roundings an element may be off by, on the evidence of the kernel's error on other elements.
_MOST_BORROWED = 16


class Unchecked(Exception):
    """Carries the reason why an operation's values cannot be checked."""


@dataclass(frozen=True)
class Computation:
    """A function from input tensors to a list of outputs, and what kind of arithmetic it does."""

    run: Callable[[list[Any]], list[Any]]
    """It may not change the arrays that it is given."""
    moves_data: bool = False
    is_linear: bool = False
    """In each input, with no negative coefficients."""
    is_pointwise: bool = False
    via: str | None = None
    """A dtype that values pass through, besides those of the inputs and outputs."""
    tests_equality: bool = False
    least_roundoff: float = 0.0
    """That of a kernel which rounds its operands further than their dtype does, as to TF32."""
    cancels_beside: int | None = None
    """An input that is multiplied by a difference such as 1 - y, and so by all of y's rounding."""


class Reference:
    """The right outputs for these inputs. Constructing it may raise `Unchecked`.

    >>> tiny = Reference(Computation(lambda x: [x[0].sum()]), [Operand([np.float32([1e-6, 3e-6])])])
    >>> tiny.wrong_elements(0, Operand([np.array(1e-6, np.float32)]))
    array(True)
    """

    def __init__(self, computation: Computation, inputs: Sequence[Operand]) -> None:
        self._computation = computation
        self._inputs = inputs
        self._values = [operand.value for operand in inputs]
        self._rounded = any(operand.is_rounded for operand in inputs)
        self.outputs = self.run_again()

    def run_again(self) -> list[Any]:
        """The computation on the inputs. One that is random would pass for sensitive, and so be allowed anything."""
        return self._run([value.astype(operand.dtype, copy=False) for operand, value in self._pairs()])

    def _pairs(self) -> "zip[tuple[Operand, Array]]":
        return zip(self._inputs, self._values)

    def _run(self, arrays: list[Array]) -> list[Any]:
        try:
            results = self._computation.run(arrays)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise Unchecked(f"it raises {type(error).__name__} on whole inputs") from error
        return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]

    def nearest(self, position: int, output: Operand) -> Array:
        """The right output, with `output`'s own elements wherever rounding explains them: for comparing exactly."""
        wrong = self.wrong_elements(position, output)
        actual = output.value.astype(output.dtype, copy=False)
        return actual if wrong is None else np.where(wrong, self.outputs[position], actual)

    def wrong_elements(self, position: int, output: Operand) -> Array | None:
        """Where an output of the right shape and dtype is not what rounding can explain, or None if nowhere."""
        actual, expected = output.value, self.outputs[position]
        if _same_bits(actual, expected):
            return None
        if is_integral(expected.dtype):
            wrong = self._wrong_integers(position, actual)
        elif self._computation.moves_data and not (self._rounded or output.is_rounded):
            wrong = unequal(actual, expected)
        else:
            wrong = self._wrong_floats(position, output)
        return np.asarray(wrong) if wrong.any() else None

    def _wrong_integers(self, position: int, actual: Array) -> Array:
        if self._rounded and self._computation.tests_equality:
            raise Unchecked(EXACT_COMPARISON)
        low = high = self.outputs[position]
        # A comparison or a cast can go either way when a Partial's value is on the edge.
        for sample in range(_MOST_JIGGLES if self._rounded else 0):
            jiggled = self._jiggled(sample, only_rounded=True)
            if jiggled is None or jiggled[position].shape != actual.shape:
                break
            low, high = np.minimum(low, jiggled[position]), np.maximum(high, jiggled[position])
        return np.asarray((actual < low) | (actual > high))

    def _wrong_floats(self, position: int, output: Operand) -> Array:
        dtypes = [output.dtype.name, self._computation.via or "bool", *(operand.dtype.name for operand in self._inputs)]
        roundoff = max(self._computation.least_roundoff, *map(unit_roundoff, dtypes))
        step = max(map(smallest_step, dtypes))
        working = accumulator(output.dtype)
        fine_roundoff = min(roundoff, max(unit_roundoff(working.name), unit_roundoff("float32")))
        actual = output.value.astype(working, copy=False)
        dense = self.outputs[position].astype(working, copy=False)
        own_error = 2 * roundoff * output.spread.astype(working, copy=False).real + 4 * step * output.ranks
        if (factor := self._computation.cancels_beside) is not None:
            own_error = own_error + 8 * roundoff * np.abs(self._values[factor]).astype(working).real
        wrong = beyond(actual, dense, own_error)
        if wrong.any() and self._computation.is_linear and self._sizes is not None:
            sizes = np.abs(self._sizes[position].astype(working, copy=False))
            gain = 2 * roundoff + fine_roundoff * (4 + math.sqrt(self._terms_per_element(actual.size)))
            wrong &= beyond(actual, dense, own_error + gain * sizes)
        if wrong.any() and (self._rounded or output.is_rounded):  # Terms can overflow, or cancel infinities, alone.
            wrong &= np.isfinite(actual) | np.isfinite(dense)
        if wrong.any():
            wrong &= self._beyond_sensitivity(position, actual, own_error, fine_roundoff, wrong)
        return wrong

    def _terms_per_element(self, outputs: int) -> int:
        return max([max([1, value.size // max(outputs, 1), *value.shape]) for value in self._values], default=1)

    @cached_property
    def _sizes(self) -> list[Any] | None:
        """The computation on the sizes of its floating inputs."""
        return self._try(
            [
                operand.spread.astype(accumulator(value.dtype)) if _is_inexact(operand) else value
                for operand, value in self._pairs()
            ]
        )

    def _beyond_sensitivity(self, position: int, actual: Array, error: Array, roundoff: float, wrong: Array) -> Array:
        dense = widen(self.outputs[position])
        precise = dense if self._precise is None else widen(self._precise[position])
        if precise.shape != dense.shape:
            return wrong
        usable = np.isfinite(precise) & np.isfinite(dense)
        # Cancellation inside a kernel, as in 1 + erf(x), shows neither in its inputs nor in its result.
        typical = np.abs(precise[usable & (precise != 0)])
        error = error + (256 * roundoff * np.quantile(typical, 0.25) if typical.size else 0)
        # The kernel's own error on whole inputs shows how it accumulates.
        kernel_error = np.where(usable, np.abs(dense - precise), 0)
        worst = 0 if self._computation.is_pointwise else kernel_error.max()
        last_rounding = unit_roundoff(self.outputs[position].dtype.name) * np.abs(precise)
        moved = np.zeros(precise.shape)
        for sample in range(_MOST_JIGGLES):
            kernel = np.fmax(kernel_error, np.fmin(worst, _MOST_BORROWED * (last_rounding + moved)))
            wrong = wrong & beyond(actual, precise, error + 2 * kernel + _JIGGLE_MARGIN * moved)
            jiggled = self._jiggled(sample) if wrong.any() else None
            if jiggled is None or jiggled[position].shape != precise.shape:
                break
            moved = np.fmax(moved, np.abs(widen(jiggled[position]) - precise))
        swamped = moved.max() > np.abs(precise).max() / 2
        if wrong.any() and swamped and self._rounded and not self._computation.is_pointwise:
            raise Unchecked("the rounding of a Partial's terms swamps the result")
        return wrong

    @cached_property
    def _precise(self) -> list[Any] | None:
        return self._try([value if is_integral(value.dtype) else widen(value) for value in self._values])

    def _jiggled(self, sample: int, only_rounded: bool = False) -> list[Any] | None:
        random = np.random.default_rng(sample)
        arrays = []
        for operand, value in self._pairs():
            array = value if is_integral(value.dtype) else widen(value)
            if _is_inexact(operand) and (operand.is_rounded or not only_rounded):
                roundoff = max(unit_roundoff(operand.dtype.name), unit_roundoff(self._computation.via or "bool"))
                size = widen(operand.spread) * max(roundoff, _LEAST_JIGGLE) * (1 + only_rounded)
                jiggle = size * random.uniform(-1, 1, value.shape)
                array = np.asarray(array + np.nan_to_num(jiggle, posinf=0, neginf=0))
            arrays.append(array)
        return self._try(arrays)

    def _try(self, arrays: list[Array]) -> list[Any] | None:
        """The computation in another precision, if it has a kernel for that. If not, the allowance is smaller."""
        try:
            return self._run(arrays)
        except Unchecked:
            return None


def _is_inexact(operand: Operand) -> bool:
    return operand.has_values and not is_integral(operand.dtype)


def _same_bits(first: Array, second: Array) -> bool:
    """`dtypes.same_bits` without its two copies, for arrays of one shape. Nearly every op of a run ends here."""
    if first.dtype != second.dtype or first.itemsize > 8:
        return False
    return bool((first.view(f"u{first.itemsize}") == second.view(f"u{first.itemsize}")).all())
