"""The reproducer of one call. Its expected values come from the same call on whole tensors."""

from refshard.cases.aten import AtenCall, TensorArgument
from refshard_sim.conformance.scripts import dtensor_lines, mesh_lines, placements_code, script, tensor_code

_COMPARISON = """\
for whole, found in zip(tree_leaves(call(*wholes)), tree_leaves(call(*dtensors))):
    if isinstance(found, DTensor):
        expect("shape", whole.shape, found.shape)
        placements = [Replicate() if each.is_partial() else each for each in found.placements]
        whole = distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()
        found = (found.redistribute(mesh, placements) if tuple(placements) != found.placements else found).to_local()
        is_alike = (whole.shape, whole.dtype) == (found.shape, found.dtype)
        found = whole if is_alike and torch.allclose(whole, found, atol=1e-5, equal_nan=True) else found + 0
    expect("result", whole, found)"""


class _Variable(str):
    __repr__ = str.__str__


def script_for(call: AtenCall) -> str:
    """A program that needs only torch."""
    names = [f"x{at}" for at in range(len(call.operands))]
    remaining = iter(names)
    arguments = call.map_operands(lambda _: _Variable(next(remaining))).arguments
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    # Batch norm writes to its running statistics, and does not return them.
    written = "".join(f", {value!r}" for name, value in arguments.items() if name.startswith("running_"))
    body = [f"def call({', '.join(names)}):", f"    return torch.ops.{call.op}({listed}){written}", ""]
    body += [*mesh_lines(call.mesh), f"wholes = [{', '.join(tensor_code(operand.array) for operand in call.operands)}]"]
    for at, (name, operand) in enumerate(zip(names, call.operands)):
        body += _distributing(name, f"wholes[{at}]", operand)
        if order := operand.memory_order:
            back = [order.index(dim) for dim in range(len(order))]
            body.append(f"{name} = {name}.permute({order}).contiguous().permute({back})")
    body += [f"dtensors = [{', '.join(names)}]", _COMPARISON]
    return script(call.mesh.size, body, ["from torch.utils._pytree import tree_leaves"])


def _distributing(name: str, whole: str, operand: TensorArgument) -> list[str]:
    layout = operand.layout
    if layout.partials or not layout.has_default_order:
        return dtensor_lines(name, operand.shards(), layout)
    return [f"{name} = distribute_tensor({whole}.clone(), mesh, {placements_code(layout)}, src_data_rank=None)"]
