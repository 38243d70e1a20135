"""`refshard redistribute PATH`: what does it cost to move a live model to another layout?"""

import itertools
from collections.abc import Iterable

from refshard.cli.output import print_json, print_table
from refshard.cli.sharding.model_input import LayoutFlags
from refshard.cli.sharding.model_report import defect_keys_json, describe_model, rules_json, warn_of_keys
from refshard.cli.sharding.rank_report import exact_total, say
from refshard.errors import UnsupportedError, warn
from refshard.models.model import Model
from refshard.models.move import ModelMove, MoveCost, Way, plan_move
from refshard.models.routes import BoxTransfer
from refshard.redistribute import Topology
from refshard.redistribute.plan import check_planner
from refshard.text import counted, format_bytes

_MOST_BOXES, _MOST_BOXES_OF_A_RANK = 20_000, 500_000
_TITLES = {
    "gather": "gather, then slice",
    "torch": "DTensor.redistribute",
    "graph": "the same, by graph search",
    "direct": "direct exchange",
}


def report(
    model: Model,
    sides: tuple[LayoutFlags, LayoutFlags],
    topology: Topology,
    planner: str,
    torch: str,
    rank: int | None,
    as_json: bool,
) -> None:
    """Every way, side by side. `planner` chooses the one whose figures stand at the top of the JSON."""
    check_planner(planner)
    src = sides[0].rules(model)
    move = plan_move(model, src, sides[1].rules(model, src.mesh), topology=topology, torch=torch)
    chosen: Way = getattr(move, planner)
    if rank is not None:
        move.check_rank(rank)
    ways, refusals = {}, {}
    for name in [
        "gather",
        *(["torch"] if move.keeps_a_mesh else []),
        *(["graph"] if planner == "graph" else []),
        "direct",
    ]:
        try:
            ways[name] = getattr(move, name)
        except UnsupportedError as error:
            refusals[name] = str(error)
    if as_json:
        print_json(_document(move, planner, chosen, ways) | {"refusals": refusals} | _transfers_json(move, rank))
        return
    _print_ways(move, ways)
    for name, reason in refusals.items():
        say(f"Not priced: {_TITLES[name]}, since {reason}")
    if rank is not None:
        _print_rank(move, ways, rank)
    warn_of_keys({defect: keys for way in ways.values() for defect, keys in way.defects.items()})


def _format_time(microseconds: float) -> str:
    unit, size = next((pair for pair in (("s", 1e6), ("ms", 1e3)) if microseconds >= pair[1]), ("µs", 1))
    return f"{microseconds / size:,.1f} {unit}"


def _print_ways(move: ModelMove, ways: dict[str, Way]) -> None:
    src, dst = move.src.mesh, move.dst.mesh
    shared = len(set(src.members) & set(dst.members))
    ranks = "the same" if shared == src.size == dst.size else "partly the same" if shared else "other"
    say(f"{describe_model(move.model)}, from mesh {src} to {dst}, on {ranks} ranks ({move.topology.device_type})")
    print()
    costs: dict[str, MoveCost] = {**{_TITLES[name]: way for name, way in ways.items()}, "lower bound": move.bound}
    rows = [
        [
            title,
            *(format_bytes(exact_total(counts)) for counts in (cost.bytes_received, cost.slow_bytes)),
            format_bytes(int(cost.peak_memory.max())),
            _format_time(cost.time),
        ]
        for title, cost in costs.items()
    ]
    columns = "moved", "between hosts", "peak memory", "time"
    print_table(("way", *columns), rows, right=columns)
    print()
    links = "the topology's links" if move.topology.timings else "torch's nominal links; --topology takes measured ones"
    hosts = f"{counted(move.host_size, 'rank')} per host"
    say(f"Peak memory is the fullest rank's. Times are estimates for {hosts} on {links}.")


def _print_rank(move: ModelMove, ways: dict[str, Way], rank: int) -> None:
    rows = []
    for name, way in ways.items():
        arrays = way.bytes_sent, way.bytes_received, way.slow_bytes, way.peak_memory
        rows.append([_TITLES[name], *(format_bytes(int(array[rank])) for array in arrays)])
    columns = "sent", "received", "from other hosts", "peak memory"
    print()
    print_table((f"rank {rank}", *columns), rows, right=columns)
    print()
    say("--json lists its sends and receives in the direct exchange.")


def _cost_json(cost: MoveCost) -> dict[str, object]:
    return vars(cost) | ({"defects": defect_keys_json(cost.defects)} if isinstance(cost, Way) else {})


def _document(move: ModelMove, planner: str, chosen: Way, ways: dict[str, Way]) -> dict[str, object]:
    return {
        "torch": move.release.name,
        "tensors": len(move.model),
        "model_bytes": move.model.nbytes,
        "src": rules_json(move.src),
        "dst": rules_json(move.dst),
        "device": move.topology.device_type,
        "devices_per_host": move.host_size,
        "planner": planner,
        **_cost_json(chosen),
        "predicted_time": chosen.time if move.topology.timings else None,
        "lower_bound": move.lower_bound,
        "ways": {name: _cost_json(way) for name, way in ways.items()},
        "bound": _cost_json(move.bound),
    }


def _transfers_json(move: ModelMove, only: int | None) -> dict[str, object]:
    """Lists by rank, with null for a rank that was not asked about."""
    listings = {"sends": move.sends, "receives": move.receives, "keeps": move.keeps}
    if only is None and move.box_count > _MOST_BOXES:
        return dict.fromkeys(listings)
    return {
        name: [_listed(listing(rank), name) if only in (None, rank) else None for rank in range(move.world_size)]
        for name, listing in listings.items()
    }


def _listed(transfers: Iterable[BoxTransfer], name: str) -> list[dict[str, object]] | None:
    listed = list(itertools.islice(transfers, _MOST_BOXES_OF_A_RANK + 1))
    if len(listed) > _MOST_BOXES_OF_A_RANK:
        warn(f"the rank's {name} are not listed: there are over {_MOST_BOXES_OF_A_RANK:,}. --key picks fewer tensors.")
        return None
    return [transfer._asdict() for transfer in listed]
