"""`refshard op`: which strategy, and why?"""

from typing import Annotated

import typer

from refshard.cli.options import (
    NEGATIVE_ARGUMENTS,
    BackwardFlag,
    DevicesPerHostOption,
    DtypeOption,
    FlattenOption,
    GradOption,
    MeshOption,
    OptionalDeviceOption,
    RanksOption,
    TorchOption,
    read_mesh,
)
from refshard.cli.output import JsonFlag, print_json
from refshard.cli.sharding.topology_option import TopologyOption, read_topology
from refshard.releases import DEFAULT_RELEASE

CONTEXT_SETTINGS = NEGATIVE_ARGUMENTS


def command(
    op: Annotated[
        str, typer.Argument(metavar="OP", help="An einsum such as 'mk,kn->mn', or a name: matmul, add, sum, reshape...")
    ],
    shapes: Annotated[list[str], typer.Argument(metavar="SHAPE...", help="Each tensor's global shape: 8x6.")],
    mesh: MeshOption,
    inputs: Annotated[
        list[str], typer.Option("--inputs", metavar="PLACEMENTS", help="Each tensor's placements. Once per tensor.")
    ],
    dim: Annotated[
        str | None, typer.Option("--dim", "--axis", metavar="DIMS", help="The dims to reduce, join, cut or order.")
    ] = None,
    keepdim: Annotated[bool, typer.Option("--keepdim", help="Keep reduced dims, with length 1.")] = False,
    to: Annotated[
        str | None, typer.Option("--to", metavar="VALUE", help="A new shape, a cast's dtype, a slice's 1:4.")
    ] = None,
    scalar: Annotated[bool, typer.Option("--scalar", help="The operands that have no shape are numbers.")] = False,
    dtype: DtypeOption = "float32",
    ranks: RanksOption = None,
    flatten: FlattenOption = None,
    device: OptionalDeviceOption = None,
    devices_per_host: DevicesPerHostOption = None,
    topology_file: TopologyOption = None,
    torch: TorchOption = DEFAULT_RELEASE,
    backward: BackwardFlag = False,
    grad: GradOption = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every candidate, not only the cheapest.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show an op's candidate strategies with their costs, the winner and why, and the collectives that follow.

    Example: refshard op 'mk,kn->mn' 8x6 6x4 --mesh 2x2 --inputs 'S(0),S(1)' --inputs 'R,S(0)'
    """
    from refshard.cli.sharding.op_report import OpBackward, as_json, print_choice
    from refshard.cli.sharding.op_request import OpRequest
    from refshard.ops import propagate_op_sharding

    request = OpRequest(op, shapes, read_mesh(mesh, ranks, flatten), inputs, dtype, dim, keepdim, to, scalar)
    choice = propagate_op_sharding(request.schema(read_topology(device, devices_per_host, topology_file), torch))
    gradients = OpBackward(choice, grad) if backward or grad is not None else None
    if json:
        print_json(as_json(choice) | ({"backward": gradients.as_json()} if gradients else {}))
        return
    print_choice(choice, show_all)
    if gradients:
        gradients.print()
