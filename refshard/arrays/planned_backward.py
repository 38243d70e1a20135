"""One op's backward from shapes alone: where each gradient ends up, and what is sent for it."""

from typing import NamedTuple

from refshard.arrays.derivatives import differentiate
from refshard.arrays.derivatives.registry import BACKWARDS
from refshard.arrays.graph import Node
from refshard.arrays.meta import MetaArray
from refshard.arrays.tracing import Trace, backward_of, trace
from refshard.cases.op_names import Op
from refshard.dtypes import is_floating
from refshard.errors import UnsupportedError
from refshard.layout.layout import Layout
from refshard.ops import Choice, DTensorSpec


class InputGradient(NamedTuple):
    input: int
    """Counted among the op's tensor arguments."""
    layout: Layout
    sent: Trace


def plan_op_backward(choice: Choice, grad: Layout) -> list[InputGradient]:
    """The gradient of each floating input, when that of the op's result arrives as `grad`."""
    schema, name = choice.op_schema, choice.op_schema.name.removesuffix("_")
    dtype = schema.kwargs_schema.get("dtype", choice.operands[0].dtype)
    if name not in BACKWARDS or not is_floating(dtype):
        raise UnsupportedError(f"{name} in {dtype} has no derivative here. Only real floating results have one.")

    def meta(spec: DTensorSpec) -> MetaArray:
        return MetaArray(spec.layout, spec.dtype, schema.topology, schema.torch)

    args = [meta(argument) if isinstance(argument, DTensorSpec) else argument for argument in schema.args_schema]
    result, arriving = (meta(DTensorSpec.from_layout(layout, dtype)) for layout in (choice.outputs[0], grad))
    node, gradients = Node(name, args, schema.kwargs_schema, [result], {}), []
    for index, at in enumerate(at for at, argument in enumerate(args) if isinstance(argument, MetaArray)):
        if is_floating(args[at].dtype) and (name, at) != (Op.WHERE, 0):
            with trace() as sent, backward_of(name):
                gradients.append(InputGradient(index, differentiate(node, [arriving], [at])[at].layout, sent))
    return gradients
