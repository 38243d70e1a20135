"""`refshard redistribute`: what is sent, and at what cost?"""

import math
from typing import Annotated

import numpy as np
import typer

from refshard.cli import options
from refshard.cli.output import JsonFlag, print_table
from refshard.cli.sharding import showing
from refshard.cli.sharding.model_input import LayoutFlags, open_model, read_shape
from refshard.cli.sharding.rank_report import (
    defects_json,
    exact_total,
    mesh_json,
    print_passages,
    print_rank_table,
    say,
)
from refshard.cli.sharding.topology_option import TopologyOption, read_topology
from refshard.errors import InputError, UnsupportedError
from refshard.layout.placements import Partial
from refshard.redistribute import BackwardPlan, RedistributePlan, Step, plan_backward, plan_redistribute
from refshard.redistribute.refusals import check_public_target
from refshard.redistribute.traffic import step_traffic
from refshard.releases import DEFAULT_RELEASE
from refshard.render.explain_backward import explain_backward
from refshard.render.explain_cost import torch_cost
from refshard.render.plan_views import RedistributeView
from refshard.render.wording import describe_redistribute, ranks_on
from refshard.text import format_bytes

CONTEXT_SETTINGS = options.NEGATIVE_ARGUMENTS


def command(
    source: options.SourceArgument,
    src: options.FromOption,
    dst: options.ToOption,
    mesh: options.OptionalMeshOption = None,
    to_mesh: options.ToMeshOption = None,
    keys: options.KeysOption = None,
    ranks: options.RanksOption = None,
    to_ranks: options.ToRanksOption = None,
    flatten: options.FlattenOption = None,
    dtype: options.DtypeOption = "float32",
    device: options.OptionalDeviceOption = None,
    devices_per_host: options.DevicesPerHostOption = None,
    topology_file: TopologyOption = None,
    planner: Annotated[
        str,
        typer.Option(
            "--planner",
            metavar="torch|graph|direct",
            help="Torch's own choice, its graph search, or our direct exchange.",
        ),
    ] = "torch",
    torch: options.TorchOption = DEFAULT_RELEASE,
    backward: options.BackwardFlag = False,
    grad: options.GradOption = None,
    rank: options.RankOption = None,
    local: showing.LocalOption = None,
    element: showing.ElementOption = None,
    explain: showing.ExplainFlag = False,
    svg: showing.SvgOption = None,
    html: showing.HtmlOption = None,
    no_picture: showing.NoPictureFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the steps of a redistribute, their bytes and torch's price for them; or price a whole model's move.

    Example: refshard redistribute 13x6 --mesh 4 --from 'S(0)' --to 'S(1)'
    """
    sides = (
        LayoutFlags("--from", "--mesh", src, mesh, ranks, flatten),
        LayoutFlags("--to", "--to-mesh", dst, to_mesh, to_ranks),
    )
    topology = read_topology(device, devices_per_host, topology_file)
    asked = showing.Showing(svg, html, no_picture, explain, element, local, as_json)
    if (shape := read_shape(source, keys)) is None:
        from refshard.cli.sharding import redistribute_model

        asked.refuse_for_many_tensors()
        if backward or grad is not None:
            raise InputError("--backward is about one tensor, and a path holds many. Give that tensor's shape instead.")
        redistribute_model.report(open_model(source, keys, dtype), sides, topology, planner, torch, rank, as_json)
        return
    before = sides[0].one_layout(shape)
    after = sides[1].one_layout(shape, before.mesh)
    if after.mesh != before.mesh and planner in ("torch", "graph"):
        raise InputError("torch redistributes within one mesh. Add --planner direct, or drop --to-mesh and --to-ranks.")
    plan = plan_redistribute(before, after, dtype=dtype, topology=topology, planner=planner, torch=torch)
    if backward or grad is not None:
        _show_backward(plan, grad, asked, rank)
    else:
        asked.show(RedistributeView(plan, rank), lambda: _print_tables(plan, rank), lambda: _document(plan))


def _show_backward(forward: RedistributePlan, grad: str | None, asked: showing.Showing, rank: int | None) -> None:
    plan = backward_of(forward, grad)

    def print_tables() -> None:
        _print_opening(forward, plan, is_default=grad is None)
        _print_tables(plan, rank)

    asked.show(RedistributeView(plan, rank), print_tables, lambda: _document(forward) | {"backward": _document(plan)})


def _print_tables(plan: RedistributePlan, rank: int | None) -> None:
    remarks = _remarks(plan)  # First, so that a count past a limit is refused before anything is printed.
    _print_steps(plan)
    print()
    _print_traffic(plan, rank)
    print()
    for line in remarks:
        say(line, indent="  ")


def _public_refusal(plan: RedistributePlan) -> str | None:
    if isinstance(plan, BackwardPlan):
        return None
    if plan.src.mesh != plan.dst.mesh:
        return "DTensor.redistribute refuses to change meshes."
    try:
        check_public_target(plan.src, plan.dst, plan.release)
    except UnsupportedError:
        return "DTensor.redistribute refuses this Partial target. Only torch's ops reach it, internally."
    return None


def _print_steps(plan: RedistributePlan) -> None:
    say(describe_redistribute(plan))
    print()
    if not plan.steps:
        print("No steps: every rank already holds what it should.")
        return
    rows = [
        [
            number,
            step.action,
            ",".join(map(step.src.mesh.dim_name, step.mesh_dims)),
            step.src,
            step.dst,
            format_bytes(exact_total(step_traffic(step).received)),
        ]
        for number, step in enumerate(plan.steps, 1)
    ]
    print_table(["step", "action", "mesh dim", "from", "to", "moved"], rows, right=["step", "moved"])


def _print_traffic(plan: RedistributePlan, only: int | None) -> None:
    columns = {
        "sent": plan.bytes_sent,
        "received": plan.bytes_received,
        "padding": plan.padding_bytes,
        "lower bound": plan.lower_bound,
        "peak buffer": plan.peak_buffer,
    }
    members = ranks_on(plan.src.mesh, plan.dst.mesh)
    print_rank_table(
        list(columns),
        lambda rank: [format_bytes(int(column[rank])) for column in columns.values()],
        members if only is None else np.array([only]),
        notable=[plan.bytes_received, plan.padding_bytes, plan.lower_bound],
        right=list(columns),
        total=[*(format_bytes(exact_total(column)) for column in list(columns.values())[:-1]), ""],
    )


def _remarks(plan: RedistributePlan) -> list[str]:
    moved, least, cost = exact_total(plan.bytes_received), exact_total(plan.lower_bound), torch_cost(plan)
    mover = "Torch" if plan.follows_torch else "This plan"
    if moved == least:
        remarks = [f"{mover} moves {format_bytes(moved)}, which is the lower bound."]
    else:
        ratio = f", {moved / least:.2f} times" if least else " against"
        remarks = [f"{mover} moves {format_bytes(moved)}{ratio} the lower bound of {format_bytes(least)}."]
    remarks.append(f"Torch's cost estimate: {'infinite' if math.isinf(cost) else f'{cost:,.3f} µs'}.")
    if plan.predicted_time is not None:
        remarks.append(f"Predicted time on the calibrated links: {plan.predicted_time:,.0f} µs.")
    if plan.planner != "direct" and not plan.follows_torch:
        remarks.append("Note: torch's own steps would be wrong here, so these are right ones in their place.")
    if refusal := _public_refusal(plan):
        remarks.append(f"Note: {refusal}")
    if plan.backend_limit:
        remarks.append(f"Note: {plan.backend_limit}, so real torch fails on this device.")
    return remarks


def _step_json(step: Step) -> dict[str, object]:
    traffic = step_traffic(step)
    return {
        "action": step.action,
        "collective": str(step.collective),
        "mesh_dims": step.mesh_dims,
        "src": str(step.src),
        "dst": str(step.dst),
        "dtype": step.dtype.name,
        "bytes_sent": traffic.sent,
        "bytes_received": traffic.received,
        "padding_bytes": traffic.padding,
    }


def _document(plan: RedistributePlan) -> dict[str, object]:
    cost = torch_cost(plan)
    return {
        "torch": plan.release.name,
        "shape": plan.src.shape,
        "dtype": plan.dtype.name,
        "src": {"mesh": mesh_json(plan.src.mesh), "placements": str(plan.src)},
        "dst": {"mesh": mesh_json(plan.dst.mesh), "placements": str(plan.dst)},
        "device": plan.topology.device_type,
        "devices_per_host": plan.topology.devices_per_host,
        "planner": plan.planner,
        "algorithm": plan.algorithm,
        "follows_torch": plan.follows_torch,
        "steps": [_step_json(step) for step in plan.steps],
        "bytes_sent": plan.bytes_sent,
        "bytes_received": plan.bytes_received,
        "padding_bytes": plan.padding_bytes,
        "peak_buffer": plan.peak_buffer,
        "lower_bound": plan.lower_bound,
        "cost": None if math.isinf(cost) else cost,
        "predicted_time": plan.predicted_time,
        "public_refusal": _public_refusal(plan),
        "backend_limit": plan.backend_limit,
        "defects": defects_json(plan.defects),
    }


def backward_of(forward: RedistributePlan, grad: str | None) -> BackwardPlan:
    return plan_backward(
        forward.src, forward.dst, grad,
        dtype=forward.dtype, topology=forward.topology, planner=forward.planner, torch=forward.release.name,
    )  # fmt: skip


def _in_short(plan: RedistributePlan) -> str:
    steps = [f"{step.action} on {','.join(map(step.src.mesh.dim_name, step.mesh_dims))}" for step in plan.steps]
    return f"{plan.src} to {plan.dst}, {'by ' + ', then '.join(steps) if steps else 'with no steps'}"


def _print_opening(forward: RedistributePlan, backward: BackwardPlan, is_default: bool) -> None:
    say(f"Forward: {_in_short(forward)}.", indent="  ")
    say(f"Backward: {_in_short(backward)}.", indent="  ")
    terms = backward.src
    for mesh_dim in forward.dst.replica_dims:
        terms = terms.with_placement(mesh_dim, Partial())
    if is_default and terms != backward.src:
        say(
            f"If the ranks use their copies on different data, the gradient arrives as terms (--grad '{terms}'), and "
            f"goes from {_in_short(backward_of(forward, str(terms)))}.",
            indent="  ",
        )
    print_passages([explain_backward(backward)])
    print()
