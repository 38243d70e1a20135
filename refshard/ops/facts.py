"""How a shipped rule's choice stands to real torch."""

from refshard.cases.op_names import Op
from refshard.cases.ops import OpCase
from refshard.defects import Defect, matching
from refshard.layout.integers import as_ints
from refshard.ops.choice import Choice
from refshard.ops.rules.pointwise import ARITIES
from refshard.ops.rules.products import torch_product
from refshard.ops.rules.reductions import PENDING

TORCHS_BACKWARDS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.EXP, Op.TANH, Op.DOT, Op.MM, Op.BMM, Op.SUM, Op.MEAN)


def is_torchs_choice(choice: Choice) -> bool:
    """Whether the rule is torch's, candidate for candidate. The others promise only the same values."""
    name = choice.op_schema.name
    if (torch_product(choice.op_schema) or name) in choice.op_schema.release.ops.missing:
        return False
    return name in PENDING or name.removesuffix("_") in ARITIES or torch_product(choice.op_schema) is not None


def is_torchs_backward(choice: Choice) -> bool:
    """Whether the op's backward is made of the ops that torch runs, each under torch's rule."""
    schema = choice.op_schema
    return is_torchs_choice(choice) and (torch_product(schema) or schema.name.removesuffix("_")) in TORCHS_BACKWARDS


def defects_of(choice: Choice) -> tuple[Defect, ...]:
    """The ledger entries that make real torch wrong in this op, or in the redistributes before it."""
    schema, first = choice.op_schema, choice.operands[0]
    keywords = schema.kwargs_schema
    dims = None if keywords.get("dim") is None else tuple(dim % first.ndim for dim in as_ints(keywords["dim"], "a dim"))
    scalars = [argument for argument in schema.args_schema if isinstance(argument, int | float)]
    argument = next(iter(scalars), keywords.get("dtype", keywords.get("shape", keywords.get("ord"))))
    layouts = tuple(spec.layout for spec in schema.args_spec)
    name = torch_product(schema) or schema.name
    case = OpCase(name, layouts, first.dtype.name, dims, bool(keywords.get("keepdim")), argument)
    found = [*matching(case, schema.release), *(defect for plan in choice.plans for defect in plan.defects)]
    return tuple({defect.id: defect for defect in found}.values())
