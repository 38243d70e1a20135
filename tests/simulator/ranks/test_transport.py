import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refshard as rs
from refshard import strategies
from refshard.dtypes import same_bits
from refshard_sim.conformance.values import distinct_values, source_shards
from refshard_sim.ranks import shared_pool
from refshard_sim.ranks.transport import run_over_gloo, run_rank

MESHES = strategies.meshes(6)


@settings(max_examples=50)
@given(
    MESHES.flatmap(lambda mesh: strategies.layout_pairs(mesh=mesh)),
    st.sampled_from(["torch", "direct"]),
    st.sampled_from(["cpu", "cuda"]),
    st.sampled_from(["bfloat16", "int16", "float8_e4m3fn"]),
)
def test_plans_give_the_same_shards_and_bytes_over_gloo(pair, planner, device, dtype):
    src, dst = pair
    if src.partials:
        dtype = "int16" if set(src.partials.values()) & {"band", "bor", "bxor"} else "bfloat16"
    topology, shards = rs.Topology(device), source_shards(src, dst, dtype)
    plan = rs.plan_redistribute(src, dst, dtype=dtype, planner=planner, topology=topology)
    expected = rs.from_locals(shards, src).redistribute(dst, planner=planner, topology=topology)
    results = shared_pool(6).run(run_rank, plan.steps, shards).unwrap()
    assert all(same_bits(results[rank][0], expected.local(rank)) for rank in dst.mesh.members)
    assert [received for _, received in results] == plan.bytes_received.tolist()


@settings(max_examples=40)
@given(st.data(), strategies.shapes())
def test_a_direct_plan_between_meshes_receives_the_index_set_bound_at_the_transport(data, shape):
    src, dst = (data.draw(strategies.layouts(shape, data.draw(MESHES), partial=False)) for _ in range(2))
    numbers = np.arange(src.numel).reshape(shape)
    held, wanted = (rs.distribute(numbers, layout.mesh, str(layout)).locals() for layout in (src, dst))
    plan = rs.plan_redistribute(src, dst, dtype="int64", planner="direct")
    results = shared_pool(6).run(run_rank, plan.steps, {rank: held[rank] for rank in src.mesh.members}).unwrap()
    lacked = [8 * len(set(need.flat) - set(have.flat)) for have, need in zip(held, wanted)]
    assert [received for _, received in results] == lacked == plan.lower_bound.tolist()
    assert all(same_bits(results[rank][0], wanted[rank]) for rank in dst.mesh.members)


def test_run_over_gloo_returns_an_array_and_checks_its_input():
    x = rs.distribute(distinct_values((7, 3), "float32"), rs.Mesh(6), "S(0)")
    plan = rs.plan_redistribute(x.layout, rs.Layout(x.shape, x.mesh, "S(1)"))
    moved = run_over_gloo(plan, x)
    assert moved.layout == plan.dst and same_bits(moved.full(), x.full())
    with pytest.raises(rs.InputError, match="the plan needs"):
        run_over_gloo(plan, moved)
