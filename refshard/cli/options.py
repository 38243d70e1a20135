"""The arguments that several commands share, and how they are read."""

from collections.abc import Sequence
from typing import Annotated

import typer

from refshard.errors import InputError
from refshard.layout import Mesh, parse_mesh
from refshard.layout.braces import parse_ranks

# Lets `-3x4` reach the shape parser, which names the negative size, instead of failing as an unknown option.
NEGATIVE_ARGUMENTS = {"ignore_unknown_options": True}

SourceArgument = Annotated[
    str,
    typer.Argument(
        metavar="SHAPE|PATH", help="One tensor's shape, such as 13x6; or a model: a shapes file or a checkpoint."
    ),
]
MODEL_RULES = "For a model: repeatable, as PATTERN=PLACEMENTS, or a name from its shapes file."
_MESH = typer.Option("--mesh", metavar="MESH", help="4, 2x2 or dp=2,tp=2.")
MeshOption = Annotated[str, _MESH]
OptionalMeshOption = Annotated[str | None, _MESH]
RanksOption = Annotated[
    str | None, typer.Option("--ranks", metavar="RANKS", help="The mesh's ranks in row-major order: 3,1,2,0 or 8..15.")
]
ToRanksOption = Annotated[
    str | None, typer.Option("--to-ranks", metavar="RANKS", help="The ranks of --to-mesh in row-major order.")
]
FlattenOption = Annotated[
    list[str] | None,
    typer.Option("--flatten", metavar="DIMS", help="Mesh dims that torch's _flatten() has joined: dp,tp. Repeatable."),
]
PlacementsOption = Annotated[
    list[str],
    typer.Option(
        "--placements", metavar="PLACEMENTS", help=f"One per mesh dim: R, S(d), SS(d,f) or P(op). {MODEL_RULES}"
    ),
]
_FROM = typer.Option("--from", metavar="PLACEMENTS", help=f"The placements before: 'S(0),R'. {MODEL_RULES}")
FromOption = Annotated[list[str], _FROM]
OptionalFromOption = Annotated[list[str] | None, _FROM]
ToOption = Annotated[list[str], typer.Option("--to", metavar="PLACEMENTS", help=f"The placements after. {MODEL_RULES}")]
ToMeshOption = Annotated[str | None, typer.Option("--to-mesh", metavar="MESH", help="The mesh to end on.")]
RulesOption = Annotated[
    list[str],
    typer.Option(
        "--placements",
        metavar="[PATTERN=]PLACEMENTS",
        help="Placements for the keys that match a glob, or for all others. Repeatable; the first match wins.",
    ),
]
BackwardFlag = Annotated[bool, typer.Option("--backward", help="Show what the backward pass sends, and why.")]
GradOption = Annotated[
    str | None,
    typer.Option("--grad", metavar="PLACEMENTS", help="How the result's gradient arrives. Implies --backward."),
]
DtypeOption = Annotated[str, typer.Option("--dtype", metavar="DTYPE", help="A torch dtype, such as bfloat16.")]
TorchOption = Annotated[str, typer.Option("--torch", metavar="VERSION", help="The torch release to model.")]
_DEVICE = typer.Option("--device", metavar="cpu|cuda", help="The mesh's device type: cpu, unless other input says.")
DeviceOption = Annotated[str, _DEVICE]
OptionalDeviceOption = Annotated[str | None, _DEVICE]
DevicesPerHostOption = Annotated[
    int | None, typer.Option("--devices-per-host", metavar="N", help="For cost. Default: 1 on cpu, 8 on cuda.")
]
RankOption = Annotated[int | None, typer.Option("--rank", metavar="RANK", help="Show this rank in full.")]
KeysOption = Annotated[
    list[str] | None,
    typer.Option("--key", metavar="PATTERN", help="Only the keys that match a glob, such as 'model.*'. Repeatable."),
]
SeedOption = Annotated[int, typer.Option("--seed", metavar="S", help="The same seed gives the same cases.")]
NprocOption = Annotated[
    int | None, typer.Option("--nproc", metavar="N", help="How many ranks in all. Default: the line's, or 4.")
]
NprocPerNodeOption = Annotated[
    int | None, typer.Option("--nproc-per-node", "--nproc_per_node", metavar="N", help="How many ranks on each host.")
]
ScriptArgument = Annotated[str, typer.Argument(metavar="SCRIPT", help="A script that runs under torchrun.")]
LineArgument = Annotated[str, typer.Argument(metavar="SCRIPT", help="A torchrun script, or a whole launch line.")]
ScriptArguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's arguments.")]
ModuleFlag = Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module's name.")]
NnodesOption = Annotated[
    int | None, typer.Option("--nnodes", metavar="N", help="Split the ranks into this many hosts.")
]
RankDeviceOption = Annotated[
    str | None,
    typer.Option("--device", metavar="cpu|cuda", help="cpu: no stand-in for CUDA. cuda: real GPUs, if enough."),
]
TimeoutOption = Annotated[
    float, typer.Option("--timeout", metavar="SECONDS", help="Report a hang when no rank gets on for this long.")
]
StepsOption = Annotated[int, typer.Option("--steps", metavar="N", help="Stop after this many optimizer steps.")]


def count_ranks(nproc: int | None, nproc_per_node: int | None, nnodes: int | None) -> int | None:
    """The ranks that `--nproc`, or else `--nproc-per-node` and `--nnodes`, ask for, if any do."""
    if nproc_per_node is None:
        return nproc
    nnodes = 1 if nnodes is None else nnodes
    if nproc not in (None, nproc_per_node * nnodes):
        raise InputError(f"--nproc {nproc} is not --nproc-per-node {nproc_per_node} times --nnodes {nnodes}. Give one.")
    return nproc_per_node * nnodes


def read_mesh(text: str, ranks: str | None = None, flatten: Sequence[str] | None = None) -> Mesh:
    """The mesh that `--mesh`, `--ranks` and `--flatten` describe."""
    mesh = parse_mesh(text, None if ranks is None else parse_ranks(ranks))
    for listed in flatten or ():
        dims = [dim.strip() for dim in listed.split(",")]
        by_index = {str(index): index for index in range(mesh.ndim)}
        mesh = mesh.flatten(*(dim if dim in (mesh.names or ()) else by_index.get(dim, dim) for dim in dims))
    return mesh
