"""Each kind of parallel training on GPUs gives the gradients of one GPU. For four ranks."""

import contextlib
import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import GPU, LOCAL_RANK, RANK, WORLD, from_each_rank, run_checks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("nccl")
torch.cuda.set_device(LOCAL_RANK)
torch.manual_seed(0)
LINE, GRID = init_device_mesh("cuda", (WORLD,)), init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
BATCH = torch.randn(8, 4)


def new_model(*middle):
    """A model on the host, and its gradients for the whole batch."""
    model = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 4))
    alone = copy.deepcopy(model)
    alone(BATCH).square().mean().backward()
    return model, [each.grad for each in alone.parameters()]


def assert_gradients(model, expected):
    found = [each.grad.cuda() for each in model.parameters()]
    torch.testing.assert_close([(g.full_tensor() if isinstance(g, DTensor) else g).cpu() for g in found], expected)


def check_ddp_with_synchronised_batch_norm():
    model, expected = new_model(nn.BatchNorm1d(8))
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda(), device_ids=[LOCAL_RANK])
    model(BATCH.chunk(WORLD)[RANK]).square().mean().backward()
    assert_gradients(model, expected)


def check_fsdp1():
    model, expected = new_model()
    model = FullyShardedDataParallel(model, device_id=torch.cuda.current_device(), use_orig_params=True)
    model(BATCH.chunk(WORLD)[RANK].cuda()).square().mean().backward()
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        assert_gradients(model, expected)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        model.load_state_dict(model.state_dict())


def check_fsdp1_accumulates_and_drops_offloaded_gradients():
    model, expected = new_model()
    options = {"cpu_offload": CPUOffload(offload_params=True), "use_orig_params": True}
    model = FullyShardedDataParallel(model, device_id=torch.cuda.current_device(), **options)
    for _ in range(2):
        model.zero_grad()
        for half, context in zip(BATCH.chunk(WORLD)[RANK].cuda(), (model.no_sync, contextlib.nullcontext)):
            with context():
                (model(half).square().mean() / 2).backward()
    squares = sum(each.grad.square().sum() for each in model.parameters() if each.grad is not None)
    total = torch.as_tensor(squares, dtype=torch.float32).cuda()
    dist.all_reduce(total)
    torch.testing.assert_close(total.cpu(), sum(each.square().sum() for each in expected))


def check_fsdp2():
    for options, device in (({}, GPU), ({"offload_policy": CPUOffloadPolicy()}, torch.device("cpu"))):
        model, expected = new_model()
        fully_shard(model, **options)
        model(BATCH.chunk(WORLD)[RANK]).square().mean().backward()
        assert model[0].weight.device == device and model[0].weight.device_mesh.device_type == "cuda"
        assert_gradients(model, expected)


def check_fsdp2_over_tensor_parallelism():
    model, expected = new_model()
    parallelize_module(model, GRID["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=GRID["dp"])
    model(BATCH.chunk(2)[GRID["dp"].get_local_rank()].cuda()).square().mean().backward()
    assert_gradients(model, expected)
    saved = copy.deepcopy(model.state_dict())
    dcp.save(saved, checkpoint_id=sys.argv[1])
    torch.optim.AdamW(model.parameters(), fused=True).step()
    dcp.load(model.state_dict(), checkpoint_id=sys.argv[1])
    assert torch.equal(model[0].weight.full_tensor(), saved["0.weight"].full_tensor())


def check_pipeline():
    model, expected = new_model()
    group, index = GRID.get_group("tp"), GRID.get_local_rank("tp")
    part = (model[:2], model[2:])[index].cuda()
    stage = PipelineStage(part, index, 2, GPU, group=group)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    schedule.step(target=torch.zeros(8, 4, device=GPU)) if index else schedule.step(BATCH.cuda())
    assert_gradients(part, expected[2 * index :][:2])


def check_shard_to_shard_is_an_all_to_all():
    rows = distribute_tensor(BATCH[:7], LINE, [Shard(0)])
    with CommDebugMode() as seen:
        columns = rows.redistribute(placements=[Shard(1)])
    assert [str(op) for op in seen.get_comm_counts()] == ["_dtensor.shard_dim_alltoall"]
    assert columns.device == GPU and torch.equal(columns.to_local().cpu(), BATCH[:7, RANK : RANK + 1])


def check_random_numbers_are_synchronised():
    torch.manual_seed(RANK)
    for _ in range(2):
        ones = distribute_tensor(torch.ones(2, 64), GRID, [Replicate(), Shard(0)])
        for drawn in (nn.functional.dropout(ones), nn.init.normal_(ones.clone()), torch.rand_like(ones)):
            first, second, *replicas = from_each_rank(drawn.to_local().tolist())
            assert first != second and replicas == [first, second]
    assert nn.init.trunc_normal_(ones, a=-2.5, b=2.5).full_tensor().abs().max() <= 2.5


def check_attention_over_heads_and_over_the_sequence():
    torch.manual_seed(0)
    whole = [torch.randn(1, 4, 16, 8, device=GPU, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    expected = nn.functional.scaled_dot_product_attention(*whole, is_causal=True)
    expected = [expected, *torch.autograd.grad(expected.square().sum(), whole)]

    def attend(parts, **options):
        output = nn.functional.scaled_dot_product_attention(*parts, **options)
        return [output, *torch.autograd.grad(output.square().sum(), parts)]

    by_head = [distribute_tensor(each.detach(), LINE, [Shard(1)]).requires_grad_() for each in whole]
    mask = distribute_tensor(torch.ones(16, 16, dtype=torch.bool).tril(), LINE)
    has_rule_for_masks = torch.__version__ >= "2.13"
    for options in [{"is_causal": True}] + [{"attn_mask": mask}] * has_rule_for_masks:
        found = [each.full_tensor() for each in attend(by_head, **options)]
        torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)
    parts = [each.detach().clone() for each in whole]
    with context_parallel(LINE, buffers=parts, buffer_seq_dims=[2] * 3, no_restore_buffers=set(parts)):
        found = attend([each.requires_grad_() for each in parts], is_causal=True)
    found = context_parallel_unshard(LINE, [each.detach() for each in found], [2] * 4)
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0.05)


run_checks(globals())
dist.destroy_process_group()
