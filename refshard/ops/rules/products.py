"""Einsum, and matmul as an einsum."""

import re
import string
from typing import NamedTuple

from refshard.cases.op_names import Op
from refshard.errors import InputError
from refshard.layout.placements import REPLICATE, Placement, Shard
from refshard.ops.registry import register_op_strategy
from refshard.ops.rules.common import AVG, SUM, expand, operands, shard_or_whole, with_exact_terms
from refshard.ops.schema import OpSchema, OpStrategy, describe
from refshard.text import counted, quoted

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_MATMULS = [Op.MATMUL, Op.MM, Op.BMM, Op.DOT]


class Equation(NamedTuple):
    """An einsum with one letter for every dim."""

    inputs: list[str]
    output: str


def parse_equation(text: str, op_schema: OpSchema) -> Equation:
    """Numpy's notation: `...` and an implicit output are spelt out."""
    specs = op_schema.args_spec
    left, arrow, right = re.sub(r"\s", "", text).replace("→", "->").partition("->")
    terms = left.split(",")
    if len(text) > 1000 or not all(re.fullmatch(_TERM, term) for term in (*terms, right)):
        raise InputError(f"{quoted(text)} is not an einsum. Give each dim a letter, like 'mk,kn->mn'.")
    if len(terms) != len(specs):
        raise InputError(f"einsum {quoted(text)} names {counted(len(terms), 'operand')}, but the call is {op_schema}.")
    hidden = [spec.ndim - len(term.replace("...", "")) for term, spec in zip(terms, specs)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)[: max(0, *hidden)]
    for term, spec, count in zip(terms, specs, hidden):
        if not 0 <= count <= (len(spare) if "..." in term else 0):
            raise InputError(
                f"{quoted(term)} in {quoted(text)} does not fit {describe(spec)}. Give each dim one letter."
            )
    inputs = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden)]
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    output = (right if arrow else "..." + "".join(once)).replace("...", spare)
    if len(set(output)) != len(output) or not set(spare) <= set(output) <= set("".join(inputs)):
        raise InputError(
            f"einsum {quoted(text)} has no valid output. List letters of the inputs, once each, and any '...'."
        )
    return Equation(inputs, output)


def torch_product(op_schema: OpSchema) -> str | None:
    """`dot`, `mm` or `bmm`, if the op is just that. Torch builds any other product from views and one of these."""
    specs = op_schema.args_spec
    if len(specs) != 2 or specs[0].ndim != specs[1].ndim or specs[0].shape[:-2] != specs[1].shape[:-2]:
        return None
    if op_schema.name == Op.EINSUM:
        (left, right), output = parse_equation(str(op_schema.args_schema[0]), op_schema)
        is_matmul = (right[:-1], output) == (left[:-2] + left[-1:], left[:-1] + right[-1:])
        if not is_matmul or len(set(left + right)) != len(left) + 1:
            return None
    elif op_schema.name not in _MATMULS:
        return None
    return {1: Op.DOT, 2: Op.MM, 3: Op.BMM}.get(specs[0].ndim)


def _lengths(equation: Equation, op_schema: OpSchema, broadcasts: str) -> dict[str, int]:
    """Each letter's length. A length of 1 stretches, for the letters in `broadcasts`."""
    found: dict[str, set[int]] = {}
    for term, spec in zip(equation.inputs, op_schema.args_spec):
        for letter, length in zip(term, spec.shape):
            found.setdefault(letter, set()).add(length)
    for letter, lengths in found.items():
        if len(lengths - {1} if letter in broadcasts else lengths) > 1:
            raise InputError(
                f"{op_schema} does not fit {','.join(equation.inputs)}->{equation.output}: {letter} has the lengths "
                f"{' and '.join(map(str, sorted(lengths)))}. Make them equal."
            )
    return {letter: max(lengths - {1} or {1}) for letter, lengths in found.items()}


def _product_strategy(op_schema: OpSchema, equation: Equation, broadcasts: str) -> OpStrategy:
    lengths, specs = _lengths(equation, op_schema, broadcasts), op_schema.args_spec
    terms, output = equation

    def turn(letter: str) -> tuple[int, str]:
        """Torch's order: batch letters, contracted ones, then each operand's own."""
        holders = [index for index, term in enumerate(terms) if letter in term]
        return 1 if letter not in output else 0 if len(holders) == len(terms) else 2 + holders[0], letter

    rows: list[list[Placement]] = []
    for letter in sorted(lengths, key=turn):
        if all(term.count(letter) < 2 for term in terms):
            dims = [term.find(letter) for term in terms]
            dims = [dim if dim >= 0 and spec.shape[dim] == lengths[letter] else -1 for dim, spec in zip(dims, specs)]
            rows.append([Shard(output.index(letter)) if letter in output else SUM, *map(shard_or_whole, dims)])
    linear = (torch_product(op_schema) or Op.MM) in op_schema.release.ops.partial_matmuls
    for partial in (SUM, AVG) if linear else ():
        rows += [
            [partial, *(partial if index == at else REPLICATE for index in range(len(specs)))]
            for at in range(len(specs))
        ]
    shape = [lengths[letter] for letter in output]
    kinds = None if linear else [Shard(0)]
    return expand(op_schema, with_exact_terms(rows, op_schema), shape, allow_uneven=False, shard_kinds=kinds)


@register_op_strategy(Op.EINSUM)
def einsum_strategy(op_schema: OpSchema) -> OpStrategy:
    """Shard any one letter, which leaves a sum pending if it is contracted; or let one operand be Partial."""
    equation = parse_equation(str(op_schema.args_schema[0]), op_schema)
    return _product_strategy(op_schema, equation, string.ascii_letters)


def matmul_equation(op_schema: OpSchema) -> Equation:
    """Numpy's matmul: vectors lose their dim, and batch dims broadcast."""
    left, right = operands(op_schema, 2)
    if not left.ndim or not right.ndim:
        raise InputError(f"{op_schema} has a 0-d operand, which has no dim to contract. Multiply with * instead.")
    rows, columns = "m" if left.ndim > 1 else "", "n" if right.ndim > 1 else ""
    return parse_equation(f"...{rows}k,...k{columns}->...{rows}{columns}", op_schema)


@register_op_strategy(_MATMULS)
def matmul_strategy(op_schema: OpSchema) -> OpStrategy:
    equation = matmul_equation(op_schema)
    return _product_strategy(op_schema, equation, equation.output)
