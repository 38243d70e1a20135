"""Exhaustive laws: every route between two layouts gives the same shards, and no plan beats its lower bound."""

import itertools

import numpy as np
import pytest

from refshard import Collective, Layout, Mesh, Topology, UnsupportedError, distribute, plan_redistribute
from refshard.execution.steps import run_steps
from refshard.execution.transport import Transport
from refshard.layout.meaning import owned_indices, shard_of, value_of
from refshard.redistribute.traffic import traffic_matrix
from tests.spaces import every_layout

ROUTES = [("torch", Topology()), ("graph", Topology("cuda", 2)), ("direct", Topology())]


class Counting(Transport):
    """Delivers in process, and counts every byte. The data has no zeros, so a zero is padding."""

    def __init__(self, world_size):
        self.matrix = np.zeros((world_size, world_size), int)
        self.padding = np.zeros(world_size, int)

    def holds(self, rank):
        return True

    def deliver(self, outbox, expected, dtype):
        assert {pair: message.shape for pair, message in outbox.items()} == expected
        for (sender, receiver), message in outbox.items():
            self.matrix[sender, receiver] += message.nbytes
            self.padding[receiver] += (message == 0).sum() * dtype.itemsize
        return dict(outbox)


def elements(layout, rank):
    return set(itertools.product(*owned_indices(layout, rank))) if rank in layout.mesh.members else set()


def check_route(src, dst, planner, topology):
    array = 720 * np.arange(1.0, 1 + src.numel).reshape(src.shape)
    try:
        plan = plan_redistribute(src, dst, dtype=array.dtype, planner=planner, topology=topology)
    except UnsupportedError:
        assert planner != "direct" and set(dst.partials) - set(src.partials)
        return
    start = distribute(array, src.mesh, str(src))
    shards = {rank: start.local(rank) for rank in src.mesh.members}
    wire = Counting(len(plan.bytes_sent))
    for result in (run_steps(plan.steps, shards), run_steps(plan.steps, shards, wire)):
        assert sorted(result) == sorted(dst.mesh.members)
        assert np.array_equal(value_of(result, dst), array), plan
        if not dst.partials:
            assert all(np.array_equal(result[rank], shard_of(array, dst, rank)) for rank in result), plan
    assert all(first.dst == second.src for first, second in itertools.pairwise(plan.steps))
    assert not plan.steps or (plan.steps[0].src, plan.steps[-1].dst) == (src, dst)
    assert plan.bytes_received.tolist() == wire.matrix.sum(axis=0).tolist(), plan
    assert plan.bytes_sent.tolist() == wire.matrix.sum(axis=1).tolist(), plan
    assert plan.padding_bytes.tolist() == wire.padding.tolist(), plan
    assert (plan.bytes_received >= plan.lower_bound).all(), plan
    if src.mesh.world_size == dst.mesh.world_size:
        assert (sum(map(traffic_matrix, plan.steps)) == wire.matrix).all()
    if not src.partials:
        lacked = [8 * len(elements(dst, rank) - elements(src, rank)) for rank in range(len(wire.matrix))]
        assert plan.lower_bound.tolist() == lacked
        if planner == "direct":
            assert wire.matrix.sum(axis=0).tolist() == lacked
            assert sum(step.collective is not Collective.NONE for step in plan.steps) <= 1


@pytest.mark.parametrize(
    ("shape", "mesh"),
    [
        ((), Mesh((2, 2)).flatten()),
        ((0, 2), Mesh(3)),
        ((5, 3), Mesh(4)),
        pytest.param((1,), Mesh((2, 2)), marks=pytest.mark.long),
        pytest.param((6,), Mesh((2, 2)).flatten(), marks=pytest.mark.long),
        pytest.param((7,), Mesh((3, 2)), marks=pytest.mark.long),
        pytest.param((5,), Mesh(ranks=[[3], [0]], world_size=5).flatten(), marks=pytest.mark.long),
    ],
    ids=repr,
)
def test_every_pair_of_layouts_by_every_planner(shape, mesh):
    for src, dst in itertools.product(every_layout(shape, mesh, partial=True), repeat=2):
        for planner, topology in ROUTES:
            check_route(src, dst, planner, topology)


def test_every_unstrided_pair_of_matrix_layouts():
    for src, dst in itertools.product(every_layout((5, 3), Mesh((2, 3)), strided=False, partial=True), repeat=2):
        for planner, topology in ROUTES:
            check_route(src, dst, planner, topology)


@pytest.mark.long
@pytest.mark.parametrize(
    "mesh", [Mesh((2, 2, 2)).flatten(0, 1).flatten(1, 2).flatten(), Mesh((2, 1, 3)).flatten(0, 2)], ids=repr
)
def test_a_sample_of_pairs_on_three_mesh_dims(mesh):
    rng = np.random.default_rng(0)
    layouts = every_layout((7, 6), mesh, partial=True)
    for first, second in rng.integers(len(layouts), size=(250, 2)):
        for planner, topology in ROUTES:
            check_route(layouts[first], layouts[second], planner, topology)


def test_groups_that_decide_differently_about_merging():
    mesh = Mesh((2, 2, 2)).flatten(0, 1)
    src, dst = Layout((7,), mesh, "P,P,S(0)"), Layout((7,), mesh, "S(0)[1],S(0)[2],S(0)[0]")
    assert plan_redistribute(src, dst).steps[0].unmerged_ranks == {1, 3, 5, 7}
    check_route(src, dst, "torch", Topology())


def test_direct_plans_between_meshes_receive_exactly_what_is_lacked():
    sources, targets = (
        every_layout((5, 4), Mesh((2, 2)), partial=True),
        every_layout((5, 4), Mesh(ranks=[[6, 1, 4], [0, 5, 2]])),
    )
    for src, dst in itertools.product(sources[::2], targets[::3]):
        check_route(src, dst, "direct", Topology())
        check_route(dst, src, "direct", Topology())


@pytest.mark.parametrize("target", ["R,R", "S(0),R", "S(1),S(1)", "S(0),S(1)"])
def test_direct_plans_spread_the_sending_over_replicas(target):
    mesh = Mesh((4, 4))
    plan = plan_redistribute(Layout((16, 16), mesh, "R,S(0)"), Layout((16, 16), mesh, target), planner="direct")
    assert plan.bytes_sent.max() <= plan.bytes_sent.mean() * 4 / 3
