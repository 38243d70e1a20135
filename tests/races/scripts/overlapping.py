"""Torch's own trainers, which overlap on purpose. For four ranks, with the names of some to run just those."""

import contextlib
import functools
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

WIDTH = 32


@functools.cache
def mesh(*shape):
    return dist.init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def layers(count=3):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def batch():
    return torch.ones(4, WIDTH).pin_memory().cuda(non_blocking=True)


def train(model, optimizer=None, loss_of=None, before=None, after=None, without_sync=None):
    """With nothing that makes the host wait, since that would order everything."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loss_of = loss_of or (lambda: model(batch()).float().square().mean())
    for _ in range(3):
        before and before()
        if without_sync:
            with without_sync():
                loss_of().backward()
        loss_of().backward()
        optimizer.step()
        after and after()
        optimizer.zero_grad()


def ddp_plain():
    model = DistributedDataParallel(layers().cuda(), device_ids=[torch.cuda.current_device()], bucket_cap_mb=0.001)
    train(model, loss_of=lambda: model(torch.ones(4, WIDTH)).sum(), without_sync=model.no_sync)


def ddp_with_a_hook():
    model = DistributedDataParallel(layers().cuda(), gradient_as_bucket_view=True, find_unused_parameters=True)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


def racing_ddp_mixed_precision():
    """It runs only if it is named."""
    train(DistributedDataParallel(layers().cuda(), mixed_precision=_MixedPrecision(*[torch.bfloat16] * 3)))


def wrapped(**options):
    policy = ModuleWrapPolicy([nn.Linear])
    return fsdp.FullyShardedDataParallel(
        layers(), auto_wrap_policy=policy, device_id=torch.cuda.current_device(), **options
    )


def fsdp1_prefetching():
    model = wrapped(forward_prefetch=True, use_orig_params=True, limit_all_gathers=False)
    train(model, without_sync=model.no_sync)


def fsdp1_hybrid_in_bfloat16():
    precision = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    train(
        wrapped(sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD, device_mesh=mesh(2, 2), mixed_precision=precision)
    )


def fsdp1_offloading():
    train(wrapped(cpu_offload=fsdp.CPUOffload(True)))


def sharded(*shape, **options):
    model = layers()
    for module in (*model, model):
        fsdp.fully_shard(module, mesh=mesh(*shape or (4,)), **options)
    return model


@contextlib.contextmanager
def turned_off(*switches):
    for switch in switches:
        switch(False)
    yield
    for switch in switches:
        switch(True)


def fsdp2_plain():
    train(sharded())


def fsdp2_accumulating_in_bfloat16():
    model = sharded(mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model, without_sync=lambda: turned_off(model.set_is_last_backward))


def fsdp2_hybrid():
    model = sharded(2, 2, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    train(model, without_sync=lambda: turned_off(model.set_is_last_backward))
    train(model, without_sync=lambda: turned_off(model.set_requires_all_reduce))


def fsdp2_resharding_to_pairs():
    train(sharded(reshard_after_forward=2))


def fsdp2_offloading():
    train(sharded(offload_policy=fsdp.CPUOffloadPolicy()))


def fsdp2_prefetching():
    model = sharded()
    model[0].set_modules_to_forward_prefetch([model[1], model[2]])
    model[0].set_modules_to_backward_prefetch([model[2]])  # It has had its turn, so nothing takes this gather.
    event = torch.cuda.Event()
    train(model, after=lambda: (event.record(), model.set_post_optim_event(event)))


def fsdp2_gathering_asynchronously():
    model = sharded()
    model._set_unshard_async_op(True)
    model[0].set_modules_to_backward_prefetch([model[2]])
    train(model, before=lambda: model[0].unshard(async_op=True))


def fsdp2_with_a_hook():
    model = sharded()
    for layer in model:
        layer.set_all_reduce_hook(lambda gradient: gradient.mul_(2), stream=torch.cuda.Stream())
    train(model)


def fsdp2_with_a_part_of_a_group():
    model = layers()
    for modules in (model[0], [model[1], model[2]], model):
        fsdp.fully_shard(modules, mesh=mesh(4))

    def loss_of():
        hidden = model(batch())
        for chunk in hidden.detach().requires_grad_().chunk(2):
            model[2](chunk).sum().backward()
        return hidden.sum()

    train(model, loss_of=loss_of)


def fsdp2_starting_again_after_an_error():
    def fail(_):
        raise OverflowError

    def fail_a_step(model, in_forward):
        hook = model[1].register_forward_hook(
            lambda _, __, out: fail(out) if in_forward else out.register_hook(fail) and None
        )
        with contextlib.suppress(OverflowError), hook:
            model(batch()).sum().backward()
        model.reset_iter_state()

    for shape, is_async, in_forward in (((2, 2), False, False), ((4,), True, False), ((4,), False, True)):
        model = sharded(*shape)
        model._set_unshard_async_op(is_async)
        train(model, before=functools.partial(fail_a_step, model, in_forward))


def pipeline(schedule, stages_of):
    rank, whole = dist.get_rank(), layers(8).cuda()
    numbers = stages_of(rank)
    stages = [pipelining.PipelineStage(whole[at], at, 4 * len(numbers), whole[at].weight.device) for at in numbers]
    runner = schedule(stages if len(stages) > 1 else stages[0], 8, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(whole.parameters(), 0.1)
    for _ in range(2):
        data = torch.ones(128, WIDTH, device="cuda")  # Each message is too large for NCCL to buffer.
        runner.step(*[data][: stages[0].is_first], target=data if stages[-1].is_last else None)
        optimizer.step()
        optimizer.zero_grad()


def pipeline_one_stage_each():
    for schedule in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        pipeline(schedule, lambda rank: [rank])


def pipeline_in_a_loop():
    for name in ("LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble"):
        pipeline(getattr(pipelining, f"Schedule{name}"), lambda rank: [rank, rank + 4])


def pipeline_there_and_back():
    for name in ("ZBVZeroBubble", "DualPipeV"):
        pipeline(getattr(pipelining, f"Schedule{name}"), lambda rank: [rank, 7 - rank])


PROGRAMS = {
    name: value for name, value in globals().items() if name.startswith(("ddp_", "fsdp1_", "fsdp2_", "pipeline_"))
}

if __name__ == "__main__":
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    for name in sys.argv[1:] or PROGRAMS:
        globals()[name]()
        torch.cuda.synchronize()
    dist.destroy_process_group()
