"""Races of our own, for two ranks. Each has its `earlier` and its `later` line, and `--fixed` adds what it lacks."""

import io
import sys

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import nn
from torch.distributed import _functional_collectives as functional

FIXED = "--fixed" in sys.argv
dist.init_process_group("nccl")
RANK, GLOO, OTHER = dist.get_rank(), dist.new_group(backend="gloo"), dist.new_group()
torch.cuda.set_device(RANK)
DEFAULT, SIDE, THIRD = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()


def ones(*shape):
    """On the GPU, and ready for every stream."""
    tensor = torch.ones(shape, device="cuda")
    torch.cuda.synchronize()
    return tensor


def fix(call, *args):
    if FIXED:
        call(*args)


def race_gradient_read_before_its_all_reduce():
    gradient = ones(4)
    work = dist.all_reduce(gradient, async_op=True)  # earlier
    fix(work.wait)
    gradient.norm()  # later
    work.wait()


def race_input_overwritten_before_its_all_gather():
    shard, whole = ones(2), ones(4)
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)  # earlier
    fix(work.wait)
    shard.zero_()  # later
    work.wait()


def race_only_the_last_of_two_over_gloo_awaited():
    first, second = torch.ones(4), torch.ones(4)
    work = dist.all_reduce(first, group=GLOO, async_op=True)  # earlier
    dist.all_reduce(second, group=GLOO, async_op=True).wait()
    fix(work.wait)
    first.tolist()  # later
    work.wait()


def race_buffer_reused_before_its_send_over_gloo():
    buffer = torch.ones(4)
    work = (dist.irecv if RANK else dist.isend)(buffer, 1 - RANK, group=GLOO)  # earlier
    if FIXED:
        work.wait()
    buffer.add_(1)  # later
    if not FIXED:
        work.wait()


def race_batch_of_messages_read_early():
    mine, theirs = ones(4), ones(4)
    batch = [dist.P2POp(dist.isend, mine, 1 - RANK), dist.P2POp(dist.irecv, theirs, 1 - RANK)]
    (work,) = dist.batch_isend_irecv(batch)  # earlier
    fix(work.wait)
    theirs.sum()  # later
    work.wait()


def race_awaited_on_another_stream():
    value = ones(4)
    work = dist.all_reduce(value, async_op=True)  # earlier
    with torch.cuda.stream(DEFAULT if FIXED else SIDE):
        work.wait()
    value.mul_(2)  # later


def race_two_groups_reduce_one_tensor():
    value = ones(4)
    work = dist.all_reduce(value, async_op=True)  # earlier
    fix(work.wait)
    dist.all_reduce(value, group=OTHER)  # later
    work.wait()


def race_chained_future_not_awaited():
    value = ones(4)
    future = dist.all_reduce(value, async_op=True).get_future().then(lambda done: done.value()[0].div_(2))  # earlier
    fix(future.wait)
    value.sum()  # later
    future.wait()


def race_functional_collectives_input_overwritten():
    shard = ones(2)
    whole = functional.all_gather_tensor(shard, 0, dist.group.WORLD)  # earlier
    fix(whole.wait)
    shard.zero_()  # later
    whole.wait()


def race_collective_ahead_of_the_stream_that_fills_it():
    bucket = ones(4)
    bucket.div_(2)  # earlier
    fix(SIDE.wait_stream, DEFAULT)
    with torch.cuda.stream(SIDE):
        dist.all_reduce(bucket)  # later


def race_side_stream_reads_early():
    weight = ones(4)
    weight.normal_()  # earlier
    fix(SIDE.wait_stream, DEFAULT)
    with torch.cuda.stream(SIDE):
        weight.sum()  # later


def race_overwritten_while_a_side_stream_reads():
    weight, average = ones(4), ones(4)
    with torch.cuda.stream(SIDE):
        average.lerp_(weight, 0.1)  # earlier
    fix(DEFAULT.wait_stream, SIDE)
    weight.sub_(1)  # later


def race_side_stream_overwrites_what_the_default_reads():
    batch = ones(4)
    batch.sum()  # earlier
    fix(SIDE.wait_stream, DEFAULT)
    with torch.cuda.stream(SIDE):
        batch.zero_()  # later


def race_event_recorded_too_soon():
    value, event = ones(4), torch.cuda.Event()
    with torch.cuda.stream(SIDE):
        event.record()
        value.mul_(2)  # earlier
        fix(event.record)
    event.wait()
    value.sum()  # later


def race_wait_the_wrong_way_round():
    value = ones(4)
    with torch.cuda.stream(SIDE):
        value.mul_(2)  # earlier
    DEFAULT.wait_stream(SIDE) if FIXED else SIDE.wait_stream(DEFAULT)
    value.cpu()  # later


def race_chain_of_waits_with_a_gap():
    value = ones(4)
    with torch.cuda.stream(SIDE):
        value.mul_(2)  # earlier
    fix(THIRD.wait_stream, SIDE)
    DEFAULT.wait_stream(THIRD)
    value.add_(1)  # later


def race_views_that_share_one_element():
    buffer = ones(8)
    with torch.cuda.stream(SIDE):
        buffer[: 4 if FIXED else 5].zero_()  # earlier
    buffer[4:].zero_()  # later


def race_a_row_and_a_column():
    matrix = ones(4, 4)
    with torch.cuda.stream(SIDE):
        matrix[:, 0].zero_()  # earlier
    (matrix[:, 1] if FIXED else matrix[1]).sum()  # later


def race_hook_reduces_on_a_stream_that_has_not_waited():
    def reduce(weight):
        fix(SIDE.wait_stream, torch.cuda.current_stream())
        with torch.cuda.stream(SIDE):
            dist.all_reduce(weight.grad)  # later

    weight = ones(4).requires_grad_()
    weight.register_post_accumulate_grad_hook(reduce)
    (weight * weight).sum().backward()  # earlier
    DEFAULT.wait_stream(SIDE)


def race_backward_of_a_side_stream_reads_what_the_default_one_writes():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(_, tensor):
            return tensor * 2

        @staticmethod
        def backward(_, gradient):
            with torch.cuda.stream(DEFAULT):
                factor.fill_(2)  # earlier
            fix(torch.cuda.current_stream().wait_stream, DEFAULT)
            return gradient * factor  # later

    weight, factor = ones(4).requires_grad_(), ones(4)
    with torch.cuda.stream(SIDE):
        scaled = Scale.apply(weight)
    DEFAULT.wait_stream(SIDE)
    scaled.record_stream(DEFAULT)
    scaled.sum().backward()


def race_gradient_of_a_side_streams_backward_pass():
    weight = ones(4).requires_grad_()
    with torch.cuda.stream(SIDE):
        (weight * weight).sum().backward()  # earlier
    fix(DEFAULT.wait_stream, SIDE)
    weight.grad.norm()  # later


def race_pinned_batch_refilled_before_its_copy():
    staging = torch.ones(4).pin_memory()
    staging.cuda(non_blocking=True)  # earlier
    fix(DEFAULT.synchronize)
    staging.zero_()  # later


def race_pinned_batch_refilled_through_numpy():
    staging = torch.ones(4).pin_memory()
    array = staging.numpy()
    batch = staging.cuda(non_blocking=True)  # earlier
    fix(DEFAULT.synchronize)
    array[:] = 2
    batch.sum().item()  # later


def right_lent_memory_is_overwritten_by_its_own_stream_and_filled_in_parts():
    staging = torch.ones(2, 4).pin_memory()
    array = staging.numpy()
    for row in range(2):
        array[row] = 3
        batch = staging[row].cuda(non_blocking=True)
    staging[1].copy_(batch * 2)


def race_safetensors_saved_before_its_copy_to_the_host():
    on_host = ones(4).to("cpu", non_blocking=True)  # earlier
    fix(DEFAULT.synchronize)
    save({"weight": on_host})  # later


def race_loss_read_before_its_copy_to_the_host():
    on_host = ones(4).sum().to("cpu", non_blocking=True)  # earlier
    fix(DEFAULT.record_event().synchronize)
    on_host.item()  # later


def race_numpy_reads_before_the_copy_to_the_host():
    on_host = ones(4).to("cpu", non_blocking=True)  # earlier
    counts = on_host.numpy()  # later
    fix(DEFAULT.synchronize)
    counts.sum()


def race_saved_before_its_copy_to_the_host():
    staging = torch.empty(4, pin_memory=True)
    with torch.cuda.stream(SIDE):
        staging.copy_(ones(4), non_blocking=True)  # earlier
    (SIDE if FIXED else DEFAULT).synchronize()
    torch.save(staging, io.BytesIO())  # later


def race_gloo_reduces_before_the_copy_to_the_host():
    on_host = ones(4).to("cpu", non_blocking=True)  # earlier
    fix(torch.cuda.synchronize)
    dist.all_reduce(on_host, group=GLOO)  # later


def race_freed_while_a_side_stream_reads():
    activation = ones(4)
    with torch.cuda.stream(SIDE):
        activation.sum()  # earlier
    fix(activation.record_stream, SIDE)
    del activation
    torch.zeros(4, device="cuda")  # later


def race_prefetched_batch_freed_while_in_use():
    model, batches = nn.Linear(4, 4).cuda(), torch.ones(2, 4).pin_memory()
    for batch in batches:
        with torch.cuda.stream(SIDE):
            on_gpu = batch.cuda(non_blocking=True)  # later
        DEFAULT.wait_stream(SIDE)
        fix(on_gpu.record_stream, DEFAULT)
        torch.mv(model.weight.detach(), on_gpu)  # earlier
        del on_gpu


def race_storage_resized_while_a_side_stream_reads():
    gathered = ones(4)
    with torch.cuda.stream(SIDE):
        gathered.sum()  # earlier
    fix(DEFAULT.wait_stream, SIDE)
    gathered.untyped_storage().resize_(0)
    gathered.untyped_storage().resize_(16)
    gathered.zero_()  # later


def right_buckets_of_one_buffer_and_readers_side_by_side():
    buffer, weight = ones(8), ones(4)
    works = [dist.all_reduce(bucket.mul_(2), async_op=True) for bucket in buffer.split(2)]
    with torch.cuda.stream(SIDE):
        weight.sum()
    weight.sum()
    works[-1].wait()
    buffer.sum()
    sent = dist.broadcast(weight, 0, async_op=True) if RANK == 0 else dist.broadcast(ones(4), 0, async_op=True)
    weight.sum()
    sent.wait()


def right_interleaved_views_and_picked_rows():
    buffer, rows = ones(8), torch.tensor([[0], [1]], device="cuda")
    with torch.cuda.stream(SIDE):
        buffer[::2].zero_()
    buffer[1::2].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(SIDE):
        buffer.index_fill_(0, rows[0], 2)
    buffer.index_fill_(0, rows[1], 2)
    torch.cuda.synchronize()


def right_whatever_makes_the_host_wait():
    value = ones(4)
    for wait in (
        lambda: value.sum().item(),
        value.tolist,
        value.cpu,
        value.nonzero,
        lambda: repr(value),
        lambda: value[value > 0],
        torch.ones(1).cuda,
        lambda: torch.tensor([1], device="cuda"),
        lambda: torch.ones(4).copy_(value, non_blocking=True),
        lambda: torch.save(value, io.BytesIO()),
        lambda: DEFAULT.record_event().query(),
        dist.barrier,
    ):
        on_host = value.to("cpu", non_blocking=True)
        wait()
        on_host.sum()


def right_pageable_memory_is_copied_before_the_call_returns():
    batch = torch.ones(4)
    batch.cuda(non_blocking=True)
    batch.zero_()


def right_other_ways_to_wait_over_gloo():
    def poll(work):
        while not work.is_completed():
            pass

    def hand_on(work):
        own = torch.futures.Future()
        work.get_future().then(own.set_result)
        own.wait()

    for wait in (poll, hand_on, lambda work: torch.futures.wait_all([work.get_future()]), lambda _: dist.barrier(GLOO)):
        value = torch.ones(4)
        wait(dist.all_reduce(value, group=GLOO, async_op=True))
        assert value.tolist() == [2] * 4


def right_gloos_wait_finishes_a_reduce_scatter():
    share = torch.ones(2)
    dist.reduce_scatter_tensor(share, torch.ones(4), group=GLOO, async_op=True).wait()
    assert share.tolist() == [2, 2]


def right_a_functional_result_waits_at_its_first_use():
    shard = ones(2)
    functional.all_gather_tensor(shard, 0, dist.group.WORLD).view(2, 2).sum()
    shard.zero_()


def right_a_prefetcher_of_batches_whose_origin_is_unknown():
    torch.save(torch.ones(4), file := io.BytesIO())
    for sample in (torch.load(io.BytesIO(file.getvalue())), torch.Tensor([1, 2, 3, 4]), torch.Tensor(4).zero_()):
        batch = torch.stack([sample, sample]).pin_memory()
        with torch.cuda.stream(SIDE):
            batch.cuda(non_blocking=True).double()
    batch = torch.load(io.BytesIO(file.getvalue())) * 2
    with torch.cuda.stream(SIDE):
        batch.cuda(non_blocking=True).double()


def right_autograd_orders_its_own_streams():
    weight = ones(4).requires_grad_()
    hidden, branches = weight * 2, []
    for stream in (SIDE, THIRD):
        stream.wait_stream(DEFAULT)
        hidden.record_stream(stream)
        with torch.cuda.stream(stream):
            branches.append(hidden.sin())
    for stream, branch in zip((SIDE, THIRD), branches):
        DEFAULT.wait_stream(stream)
        branch.record_stream(DEFAULT)
    sum(branches).sum().backward()
    weight.grad.mul_(2)
    with torch.cuda.stream(SIDE):
        ones(4)


def right_its_own_stream_and_another_each_fill_a_half():
    buffer = ones(4)
    buffer[:2].zero_()
    with torch.cuda.stream(SIDE):
        buffer[2:].zero_()
    DEFAULT.wait_stream(SIDE)


def right_ddp_made_on_a_side_stream_before_a_barrier():
    for options in ({}, {"static_graph": True}, {"find_unused_parameters": True}):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
        with torch.cuda.stream(SIDE):
            model = nn.parallel.DistributedDataParallel(model, **options)
        dist.barrier()
        for _ in range(3):
            model(torch.ones(2, 4, device="cuda")).sum().backward()


for name, function in list(globals().items()):
    if name.startswith(("race_", "right_")):
        function()
        torch.cuda.synchronize()
dist.destroy_process_group()
