"""Cases of one redistribute, which the `redistribute` and `cost` areas share."""

import dataclasses

from hypothesis import strategies as st

from refshard import strategies
from refshard.cases.layouts import RedistributeCase
from refshard.dtypes import as_dtype
from refshard.layout import Layout
from refshard.layout.shard_order import decode_order, encode_order
from refshard.redistribute import Topology
from refshard.redistribute.torch_plan import TorchPlan, plan_like_torch
from refshard.releases import Release
from refshard_sim.conformance import scripts
from refshard_sim.conformance.values import is_exactly_reducible


@st.composite
def redistribute_cases(
    draw: st.DrawFn, world_size: int, device: str, shapes: st.SearchStrategy[tuple[int, ...]]
) -> RedistributeCase:
    """On CPUs, one case in four is planned, priced and run as it would be on CUDA."""
    mesh = draw(strategies.meshes(world_size))
    src, dst = draw(strategies.layout_pairs(draw(shapes), mesh, new_partials=True))
    dtype = draw(strategies.dtypes().filter(lambda dtype: is_exactly_reducible([src, dst], dtype)))
    on_cuda = device == "cuda" or strategies.one_in(draw, 4)
    devices_per_host = strategies.pick(draw, (8, 1, 2, 4)) if on_cuda else None
    # Strided placements cannot spell every order of one-rank dims, and torch's greedy fallback sees no other spelling.
    ordered = [layout for layout in (src, dst) if not layout.has_default_order]
    spellable = all(decode_order(encode_order(layout)) == layout for layout in ordered)
    falls_back = decode_order(src) is None or decode_order(dst) is None
    as_strided = not ordered or falls_back or (spellable and strategies.one_in(draw, 2))
    return RedistributeCase(
        src, dst, dtype, "cuda" if on_cuda else "cpu", devices_per_host, strategies.one_in(draw, 8), as_strided
    )


def runnable(
    case: RedistributeCase, release: Release, device: str = "cpu", unchecked: set[str] | None = None
) -> RedistributeCase:
    """`case` without the options that this release lacks. What that leaves out is added to `unchecked`."""
    left_out = set() if unchecked is None else unchecked
    if not release.has_shard_order:
        case = dataclasses.replace(case, min_cost=False, as_strided=True)
    if case.device_type != device and not release.gloo_has_all_to_all:
        left_out.add("CUDA's all-to-all, which this release's Gloo cannot stand in for")
        case = dataclasses.replace(case, device_type=device, devices_per_host=topology_of(case).devices_per_host)
    return case


def topology_of(case: RedistributeCase) -> Topology:
    return Topology(case.device_type, case.devices_per_host)


def torch_plan_of(case: RedistributeCase, release: Release) -> TorchPlan:
    dtype = as_dtype(case.dtype)
    return plan_like_torch(case.src, case.dst, dtype, topology_of(case), release, always_search=case.min_cost)


def _spec_code(layout: Layout, as_strided: bool) -> str:
    if as_strided or layout.has_default_order:
        return f"DTensorSpec(mesh, tuple({scripts.placements_code(layout)}), meta)"
    entries = "".join(f"ShardOrderEntry({dim}, {order}), " for dim, order in enumerate(layout.shard_order) if order)
    return f"DTensorSpec(mesh, tuple({scripts.placements_code(layout, encoded=False)}), meta, ({entries}))"


def spec_lines(case: RedistributeCase) -> list[str]:
    """A reproducer's lines that define the specs `src` and `dst`."""
    return [
        f"whole = torch.empty({case.src.shape}, dtype=torch.{case.dtype}, device='meta')",
        "meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)",
        f"src = {_spec_code(case.src, case.as_strided)}",
        f"dst = {_spec_code(case.dst, case.as_strided)}",
    ]


def redistribute_script(case: RedistributeCase, body: list[str], imports: list[str]) -> str:
    """A reproducer that builds the case's mesh and planning options, then runs `body`."""
    setup = scripts.mesh_lines(case.src.mesh)
    if (hosts := topology_of(case).devices_per_host) != 1:
        setup.append(f"dist.device_mesh._mesh_resources.num_devices_per_host = lambda _: {hosts}  # as on CUDA hosts")
    if case.device_type == "cuda":
        setup.append("_collective_utils.local_tensor_mode = lambda: True  # take CUDA's all-to-all path")
    if case.min_cost:
        setup.append("_redistribute._FORCE_MIN_COST_REDISTRIBUTION_PLAN = True")
    text = "\n".join(setup + body)
    wanted = {
        "": ("_collective_utils", "_redistribute"),
        "._dtensor_spec": ("DTensorSpec", "ShardOrderEntry", "TensorMeta"),
    }
    for module, names in wanted.items():
        if used := [name for name in names if f"{name}." in text or f"{name}(" in text]:
            imports = [*imports, f"from torch.distributed.tensor{module} import {', '.join(used)}"]
    return scripts.script(case.src.mesh.world_size, setup + body, imports)
