"""`assert_conforms` and `assert_matches_dense` pass what is right, and name what is wrong."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor, ShardMetadata
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

from refshard.errors import InputError
from refshard_sim.testing import assert_conforms, assert_matches_dense, ranks

FULL = torch.arange(1.0, 9.0)


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape)


def from_local(local, placement, shape=None):
    stride = shape and torch.empty(shape).stride()
    return DTensor.from_local(local, mesh(4), [placement], shape=shape, stride=stride)


def sharded_tensor(local, position):
    metadata = ShardMetadata([2 * position], [2], f"rank:{dist.get_rank()}/cpu")
    return ShardedTensor._init_from_local_shards([LocalShard(local.clone(), metadata)], 8)


@pytest.mark.parametrize("rows", [1, 3, 5, 6, 20])
@ranks(4)
def test_uneven_shards_conform(rows):
    full = torch.arange(rows * 3.0).view(rows, 3)
    for placements in ([Shard(0), Shard(0)], [Shard(1), Replicate()]):
        assert_conforms(distribute_tensor(full, mesh(2, 2), placements), full)
    half = distribute_tensor(full / 2, mesh(2, 2), [Replicate(), Shard(0)]).to_local()
    assert_conforms(DTensor.from_local(half, mesh(2, 2), [Partial(), Shard(0)], shape=full.shape, stride=(3, 1)), full)


@ranks(4)
def test_it_does_not_rely_on_torch_to_gather():
    flattened = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    flattened._flatten()
    x = distribute_tensor(FULL[:6], flattened, [Shard(0), Shard(0)])
    assert_conforms(x, FULL[:6].tolist())
    if not torch.equal(x.full_tensor(), FULL[:6]):
        with pytest.raises(AssertionError, match=r"global index \[3\].*padding left in"):
            assert_conforms(x.full_tensor(), FULL[:6])


@ranks(4)
def test_sub_meshes_and_torchs_own_partials_conform():
    rank = dist.get_rank()
    assert_conforms(distribute_tensor(FULL, DeviceMesh("cpu", [1, 3]), [Shard(0)]), FULL)
    column = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"]
    assert_conforms(distribute_tensor(FULL + rank % 2, column, [Shard(0)]), FULL + rank % 2)
    x = distribute_tensor(FULL.view(4, 2), mesh(4), [Shard(0)])
    assert_conforms(x.norm(), FULL.norm())
    tokens = torch.tensor([3, 0, 1])
    looked_up = torch.nn.functional.embedding(distribute_tensor(tokens, mesh(4), [Replicate()]), x)
    assert_conforms(looked_up, FULL.view(4, 2)[tokens])
    looked_up.full_tensor()


FAULTS = {
    r"rank 2 holds 5.5 at global index \[4\], where 5.0": lambda rank: from_local(
        FULL.chunk(4)[rank] + torch.tensor([0.5 * (rank == 2), 0]), Shard(0)
    ),
    "ranks permuted: rank 0 holds the shard of rank 3": lambda rank: from_local(FULL.chunk(4)[3 - rank], Shard(0)),
    "rank 2 holds a shard of shape 3 .* padding left in": lambda rank: DTensor.from_local(
        torch.cat([FULL, torch.zeros(4)]).chunk(4)[rank][: 2 + (rank == 2)]
        * torch.tensor([1, 1, 0])[: 2 + (rank == 2)],
        mesh(4),
        [Shard(0)],
        shape=(8,),
        stride=(1,),
    ),
    "a partial counted 4 times": lambda rank: from_local(FULL, Partial()),
    "a partial counted twice": lambda rank: from_local(FULL * (rank < 2), Partial()),
    "divided by 4 once too often": lambda rank: from_local(FULL / 4, Partial("avg")),
    "replicas differ.*never reduced": lambda rank: from_local(FULL * (rank == 1), Replicate()),
    "replicas differ.*never reduced: the replicas add up": lambda rank: from_local(
        FULL * (0.1 + 0.1 * rank) * (1 + 2**-18), Replicate()
    ),
    r"elements differ\)\.$": lambda rank: from_local(FULL * (rank == 0) * (1 + 2**-17), Partial()),
    r"replicas differ at global index \[0\]: 1.0 on ranks 0-2; 1.0000001 on rank 3": lambda rank: from_local(
        FULL * (1 + 2**-23 * (rank == 3)), Replicate()
    ),
    "ranks disagree.*float32.4. .* on rank 3": lambda rank: from_local(FULL[:7].chunk(4)[rank], Shard(0)),
    "ranks disagree.*float64.8. .* on rank 1": lambda rank: from_local(
        FULL.double() if rank == 1 else FULL, Replicate()
    ),
    "the dtype is float64": lambda rank: from_local(FULL.double(), Replicate()),
    "the global shape is 32": lambda rank: from_local(FULL, Shard(0)),
    "holds? nan": lambda rank: from_local(FULL * torch.nan, Replicate()),
    r"rank 0 holds 7.0 at global index \[0\].*shard of rank 3": lambda rank: sharded_tensor(
        FULL.chunk(4)[3 - rank], rank
    ),
}


@pytest.mark.parametrize("message", FAULTS)
@ranks(4)
def test_each_fault_is_named(message):
    x = FAULTS[message](dist.get_rank())
    with pytest.raises(AssertionError, match=message):
        assert_conforms(x, FULL)


@ranks(4)
def test_a_sharded_tensor_must_fit_its_metadata():
    rank = dist.get_rank()
    x = sharded_tensor(FULL.chunk(4)[3 - rank], 3 - rank)
    assert_conforms(x, FULL)
    if rank == 1:
        x.local_shards()[0].tensor = torch.tensor([5.0, 6.0, 0.0])
    with pytest.raises(AssertionError, match=r"rank 1 holds float32 3 .* padding left in"):
        assert_conforms(x)


@ranks(4)
def test_state_dicts_are_checked_by_key():
    rank = dist.get_rank()
    state = {"w": distribute_tensor(FULL, mesh(4), [Shard(0)]), "optimizer": [{"lr": 0.1, "step": torch.tensor(3)}]}
    expected = {"w": FULL.tolist(), "optimizer": [{"lr": 0.1, "step": 3}]}
    assert_conforms(dict(reversed(state.items())) if rank else state, expected)
    with pytest.raises(AssertionError, match=r"'optimizer.0.lr': it is 0.1, where 0.2.*\n'b': missing from the state"):
        assert_conforms(state, {**expected, "optimizer": [{"lr": 0.2, "step": 3}], "b": FULL})
    with pytest.raises(AssertionError, match=r"'n': replicas differ.*\n'extra': .*missing on ranks 0, 1, 3"):
        assert_conforms({"n": torch.tensor(rank)} | ({"extra": state["w"]} if rank == 2 else {}))


@ranks(4)
def test_tolerances_can_be_given():
    x = from_local(FULL * (1 + 2**-22), Replicate())
    assert_conforms(x, FULL)
    assert_conforms(x, FULL + 0.01, atol=0.02)
    with pytest.raises(AssertionError, match="is right"):
        assert_conforms(x, FULL, rtol=0, atol=0)


def mlp(x, up, down):
    return {"y": torch.nn.functional.gelu(x @ up) @ down, "size": x.numel()}


def mlp_inputs(dtype=torch.float32):
    torch.manual_seed(0)
    specs = [((7, 64), Replicate()), ((64, 256), Shard(1)), ((256, 64), Shard(0))]
    return [distribute_tensor(torch.randn(shape, dtype=dtype), mesh(4), [at]).requires_grad_() for shape, at in specs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@ranks(4)
def test_a_right_function_matches(dtype):
    inputs = mlp_inputs(dtype)
    assert_matches_dense(mlp, *inputs)
    assert all(each.grad is None for each in inputs)


@ranks(4)
def test_wrong_outputs_and_gradients_are_named():
    x, up, _ = mlp_inputs()

    def by_hand(x, up, grad_placements):
        return DTensor.from_local(x.to_local(grad_placements=grad_placements) @ up.to_local(), mesh(4), [Shard(1)])

    assert_matches_dense(functools.partial(by_hand, grad_placements=[Partial()]), x, up, reference=torch.mm)
    with pytest.raises(AssertionError, match=r"^gradient of input\[0\]: replicas differ.*never reduced"):
        assert_matches_dense(functools.partial(by_hand, grad_placements=None), x, up, reference=torch.mm)
    with pytest.raises(AssertionError, match=r"^output: rank 0 holds"):
        assert_matches_dense(
            lambda up: DTensor.from_local(up.to_local().softmax(1), mesh(4), [Shard(1)]),
            up,
            reference=lambda up: up.softmax(1),
        )
    with pytest.raises(AssertionError, match=r"input\[0\], after the call"):
        assert_matches_dense(lambda x: x.mul_(2), x.detach(), reference=lambda x: x * 2)
    with pytest.raises(InputError, match="reference="):
        assert_matches_dense(lambda x: x.to_local(), x)
    with pytest.raises(InputError, match="Pass every DTensor"):
        assert_matches_dense(lambda x: x @ up, x)
    with pytest.raises(AssertionError, match=r"^output: rank \d holds"):
        assert_matches_dense(lambda up: up.sum().item(), up, reference=lambda up: up.sum().item() + 1)


def test_misuse_is_refused():
    with pytest.raises(InputError, match="state dict"):
        assert_conforms(torch.nn.Linear(1, 1))
    with pytest.raises(InputError, match="no DTensor"):
        assert_matches_dense(torch.neg, FULL)
