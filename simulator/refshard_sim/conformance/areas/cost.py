"""Area `cost`: torch's price to nine digits and its planners move for move, on small tensors and huge ones."""

import math

import numpy as np
from hypothesis import strategies as st

from refshard import strategies
from refshard.cases.layouts import RedistributeCase
from refshard.defects import Defect, Failure
from refshard.dtypes import as_dtype
from refshard.errors import UnsupportedError
from refshard.layout import Layout
from refshard.layout.meaning import owned_indices
from refshard.layout.shard_order import encode_order
from refshard.redistribute import Collective, plan_redistribute, redistribute_cost
from refshard.redistribute.route import torch_route
from refshard.releases import Release
from refshard_sim.conformance.area import Area
from refshard_sim.conformance.check import Check, Side
from refshard_sim.conformance.classes import LAYOUT_CLASSES, layout_classes
from refshard_sim.conformance.redistribute_cases import (
    redistribute_cases,
    redistribute_script,
    runnable,
    spec_lines,
    topology_of,
)

_TOLERANCE = 1e-9
_LARGE = 2**20


@st.composite
def _shapes(draw: st.DrawFn) -> tuple[int, ...]:
    """Shapes both small and large, since latency decides the search on the one and bandwidth on the other."""
    scale = strategies.pick(draw, (1, 1, 64, 1000))
    return tuple(side * scale for side in draw(strategies.shapes()))


def _priced_layouts(case: RedistributeCase) -> list[Layout]:
    return [encode_order(layout) if case.as_strided else layout for layout in (case.src, case.dst)]


def _cost(case: RedistributeCase, release: Release) -> float:
    src, dst = _priced_layouts(case)
    return redistribute_cost(
        src, dst, dtype=case.dtype, topology=topology_of(case), torch=release.name, min_cost=case.min_cost
    )


def _moves(case: RedistributeCase, release: Release) -> list[str] | None:
    """The planner's moves, or None where it refuses."""
    dtype, topology = as_dtype(case.dtype), topology_of(case)
    try:
        route = torch_route(case.src, case.dst, dtype, topology, release, always_search=case.min_cost)
    except UnsupportedError:
        return None
    return [_move_text(*move) for move in route.moves]


def _move_text(mesh_dim: int, before: object, after: object) -> str:
    return f"{mesh_dim}: {before}->{after}"


def _lacked_bytes(case: RedistributeCase, rank: int) -> int:
    """From index sets: the bytes of a rank's target shard that are not in its source shard."""
    if not case.src.mesh.on_mesh[rank]:
        return 0
    held, needed = owned_indices(case.src, rank), owned_indices(case.dst, rank)
    shared = math.prod(int(np.isin(wanted, have).sum()) for have, wanted in zip(held, needed))
    reduces = any(case.src.mesh.shape[dim] > 1 for dim in case.src.partials.keys() - case.dst.partials.keys())
    return (math.prod(map(len, needed)) - (0 if reduces else shared)) * as_dtype(case.dtype).itemsize


class CostArea(Area[RedistributeCase]):
    name = "cost"
    classes = (*LAYOUT_CLASSES, "cuda", "large")

    def cases(self, world_size: int, device: str) -> st.SearchStrategy[RedistributeCase]:
        return redistribute_cases(world_size, device, _shapes())

    def world_size(self, case: RedistributeCase) -> int:
        return case.src.mesh.world_size

    def classify(self, case: RedistributeCase) -> set[str]:
        extras = {"cuda": case.device_type == "cuda", "large": case.src.numel >= _LARGE}
        return layout_classes(case.src, case.dst) | {name for name, held in extras.items() if held}

    def defects(self, case: RedistributeCase, release: Release) -> tuple[Defect, ...]:
        """None, since a price is behaviour, however poor, and so nothing excuses a difference."""
        return ()

    def check(self, case: RedistributeCase, check: Check) -> None:
        case = runnable(case, check.release, check.device, check.unchecked)
        cost = _cost(case, check.release)
        self._check_bounds(case, cost, check)
        seen = check.on_ranks("bridge.dtensors:price", case, check.device)
        if seen is None:
            return
        theirs = seen[case.src.mesh.members[0]]
        check.compare(
            Side.BEHAVIOUR, Failure.WRONG_COST, "the cost in microseconds", [cost], [theirs["cost"]],
            lambda ours, torch: math.isclose(ours, torch, rel_tol=_TOLERANCE),
        )  # fmt: skip
        moves = theirs["moves"] and [_move_text(*move) for move in theirs["moves"]]
        check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, "the planner's moves", [_moves(case, check.release)], [moves])

    def _check_bounds(self, case: RedistributeCase, cost: float, check: Check) -> None:
        lacked = [_lacked_bytes(case, rank) for rank in range(check.world_size)]
        # The two readings of one strided placement can own different indices, and still be one spec to torch.
        is_one_spec = len(set(_priced_layouts(case))) == 1
        if cost == 0 and any(lacked) and not is_one_spec and check.release.cost_follows_plan:
            check.fail(Side.MODEL, Failure.WRONG_COST, f"the cost is 0, but the ranks lack {lacked} bytes")
        planner = "graph" if case.min_cost else "torch"
        try:
            plan = plan_redistribute(
                case.src,
                case.dst,
                dtype=case.dtype,
                topology=topology_of(case),
                planner=planner,
                torch=check.release.name,
            )
        except UnsupportedError:
            check.unchecked.add("bytes against the lower bound, where torch prices a plan that it refuses to run")
            return
        if any(step.zero_fills for step in plan.steps):
            lacked = [0] * len(lacked)
        itemsize = as_dtype(case.dtype).itemsize
        narrowest = min(
            [itemsize, *(step.dtype.itemsize for step in plan.steps if step.collective is not Collective.NONE)]
        )
        lacked = [size // itemsize * narrowest for size in lacked]
        check.compare(Side.MODEL, Failure.WRONG_COST, "the lower bound in bytes", lacked, plan.lower_bound.tolist())
        received = plan.bytes_received.tolist()
        check.compare(Side.MODEL, Failure.WRONG_COST, "bytes received, at least", lacked, received, int.__le__)

    def script(self, case: RedistributeCase, release: Release) -> str:
        case = runnable(case, release)
        body = [
            *spec_lines(case),
            "if mesh.get_coordinate() is not None:",
            "    cost = _collective_utils.redistribute_cost(src, dst)",
            f'    expect("cost", "{_cost(case, release):.9g}", f"{{cost:.9g}}")',
            "    infos = _redistribute._gen_transform_infos(src, dst)",
            '    moves = ["{}: {}->{}".format(info.mesh_dim, *info.src_dst_placements) for info in infos]',
            '    moves = [move.replace("_S", "SS").replace(", ", ",") for move in moves]',
            f'    expect("moves", {_moves(case, release)}, moves)',
        ]
        return redistribute_script(case, body, [])


AREA = CostArea()
