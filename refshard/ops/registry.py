"""Which rule shards which op."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from refshard.errors import InputError, UnsupportedError
from refshard.ops.expand import generate_redistribute_costs
from refshard.ops.schema import OpSchema, OpSpec, OpStrategy, OutputSharding
from refshard.ops.utils import as_list
from refshard.text import quoted

StrategyFunction: TypeAlias = Callable[[OpSchema], OpStrategy]
_Strategy = TypeVar("_Strategy", bound=StrategyFunction)
_Rule = TypeVar("_Rule", bound=Callable[[OpSchema], OutputSharding])

STRATEGIES: dict[object, StrategyFunction] = {}
"""The rules that we ship are under torch's names. Users' are under a name or a function."""


def register_op_strategy(op: object) -> Callable[[_Strategy], _Strategy]:
    """Decorate a function that lists the strategies for `op`: a numpy function, a name, or a list of them.

    `DistArray` uses a rule for a numpy function in place of any that we ship. Names serve `propagate_op_sharding`.
    """

    def register(function: _Strategy) -> _Strategy:
        STRATEGIES.update(dict.fromkeys(as_list(op), function))
        return function

    return register


def register_prop_rule(op: object) -> Callable[[_Rule], _Rule]:
    """Decorate a function that gives the one output sharding for the inputs as they are, or asks for other inputs."""

    def register(rule: _Rule) -> _Rule:
        register_op_strategy(op)(lambda op_schema: _follow_rule(rule, op_schema))
        return rule

    return register


def _follow_rule(rule: Callable[[OpSchema], OutputSharding], op_schema: OpSchema) -> OpStrategy:
    answer = rule(op_schema)
    if not isinstance(answer, OutputSharding):
        raise InputError(f"the rule for {op_schema} returned {quoted(answer)}. Return an OutputSharding.")
    wanted = answer.redistribute_schema or op_schema
    outputs = rule(wanted).output_spec if answer.output_spec is None else answer.output_spec
    if outputs is None:
        raise InputError(
            f"the rule for {op_schema} gives no output spec for {wanted}. Return one, or a redistribute_schema with "
            "inputs that it has one for."
        )
    inputs = wanted.args_spec + wanted.kwargs_spec
    costs = list(map(generate_redistribute_costs, op_schema.args_strategy + op_schema.kwargs_strategy, inputs))
    return OpStrategy([OpSpec(outputs, inputs, costs)])


def no_rule(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has no sharding rule, and nothing is gathered unasked. Register one with "
        f"@refshard.ops.register_op_strategy({name}); register_op_strategy({name})(replicate_op_strategy) replicates "
        "every operand. Or call it on x.full()."
    )
