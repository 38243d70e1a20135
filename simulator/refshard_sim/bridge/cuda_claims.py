"""What we claim that CUDA and NCCL do, in torch alone. A `cuda_` program takes one rank, and an `nccl_` one two."""

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


@contextlib.contextmanager
def raises(pattern: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"nothing raised {pattern!r}")


def ones(*shape: int, dtype: torch.dtype = torch.float32) -> Any:
    return torch.ones(shape, dtype=dtype, device="cuda")


def counting(*shape: int) -> Any:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cuda").view(shape)


def keep_busy() -> None:
    """Keep the current stream busy for about 50 ms."""
    torch.cuda._sleep(10**8)


def new_group() -> Any:
    return dist.new_group(backend="nccl")


def cuda_refuses_ops_on_two_devices() -> None:
    on_gpu, on_host = ones(2, 2) * 2, torch.ones(2, 2) * 2
    for mix in (torch.add, torch.matmul, F.linear, F.mse_loss, torch.equal, lambda *both: torch.cat(both)):
        with raises("same device"):
            mix(on_gpu, on_host)
    with raises("same device"):
        F.embedding(torch.tensor([0, 1]), on_gpu)
    with raises("same device"):
        on_host[on_gpu[0].long() - 1]
    with raises("same device"):
        torch.tensor(0.0).add_(on_gpu.sum())


def cuda_takes_numbers_and_indices_from_the_host() -> None:
    on_gpu = ones(2, 2) * torch.tensor(2.0)
    on_gpu[torch.tensor([True, False])] = 3
    on_gpu[1] = torch.zeros(2)
    on_host = torch.zeros(3)
    on_host[ones(2, dtype=torch.int64)] = 1  # A write moves its indices, where a read refuses them.
    assert on_host.tolist() == [0, 1, 0]
    length = ones(2, dtype=torch.int64).sum()
    made = torch.arange(length), torch.zeros(2, length), torch.randperm(length), torch.tensor([length, length])
    assert all(tensor.is_cpu for tensor in (*made, on_host.repeat(length))) and torch.as_tensor(length).is_cuda
    assert on_gpu[torch.tensor([1, 0])].tolist() == [[0, 0], [3, 3]]
    assert torch.ones(4).view_as(on_gpu).copy_(on_gpu).is_cpu and (torch.tensor(1.0) + on_gpu.sum()).is_cuda
    packed = nn.utils.rnn.pack_padded_sequence(ones(3, 2, 1), torch.tensor([3, 2]))
    assert (torch.arange(2) < nn.utils.rnn.pad_packed_sequence(packed)[1]).all()


def cuda_leaves_on_the_host_what_follows_a_tensor_there() -> None:
    on_gpu, on_host = ones(2), torch.ones(2)
    for old in (torch.FloatTensor([1, 2]), torch.Tensor([1, 2])):  # The stand-in cannot see these being made.
        followers = on_host.to(old.device), on_host.to(old), on_host.type_as(old), torch.ones(2, device=old.device)
        assert all((on_host + follower).sum() == 4 for follower in followers)
    with raises("same device"):
        on_host + on_host.to(on_gpu.device)


def cuda_gives_numpy_no_tensor() -> None:
    with raises("can't convert cuda:. device type tensor to numpy"):
        ones(2).numpy()
    assert ones(2).numpy(force=True).tolist() == ones(2).cpu().numpy().tolist() == [1, 1]


def cuda_refuses_the_other_devices_generator() -> None:
    on_host, on_gpu = torch.Generator(), torch.Generator("cuda")
    with raises("Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.randn(2, device="cuda", generator=on_host)
    with raises("Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.multinomial(ones(2), 1, generator=on_host)
    with raises("Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.randperm(2, generator=on_gpu)
    assert ones(2).normal_(generator=on_gpu).is_cuda and torch.ones(2).normal_(generator=on_host).is_cpu


def cuda_multiplies_no_integer_matrices() -> None:
    with raises("not implemented for 'Long'"):
        ones(2, 2, dtype=torch.int64) @ ones(2, 2, dtype=torch.int64)


def cuda_autocast_refuses_binary_cross_entropy() -> None:
    with torch.autocast("cuda"):
        with raises("unsafe to autocast"):
            F.binary_cross_entropy(ones(2) / 2, ones(2))
        assert F.binary_cross_entropy_with_logits(ones(2).half(), ones(2)).dtype == torch.float32


def cuda_autocast_widens_mixed_operands() -> None:
    wide, narrow, index = ones(2), ones(2, dtype=torch.bfloat16), ones(2, dtype=torch.int64)
    with torch.autocast("cuda", torch.bfloat16):
        mixed = wide.scatter_add(0, index, narrow), narrow.index_put((index,), wide), torch.dot(wide, narrow)
        assert {result.dtype for result in mixed} == {torch.float32}
        assert torch.dot(narrow, narrow).dtype == torch.bfloat16


def cuda_autocast_narrows_products() -> None:
    matrix, narrow = ones(2, 2), ones(2, dtype=torch.float16)
    with torch.autocast("cuda"):
        products = torch.mv(matrix, narrow), torch.addmv(narrow, matrix, narrow), torch.einsum("ij,j", matrix, narrow)
        assert {result.dtype for result in products} == {torch.float16}


def cuda_autocast_keeps_sums_in_float32() -> None:
    narrow = ones(1, 2, 4, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        kept = narrow.softmax(-1), narrow.sum(), narrow**2, F.layer_norm(narrow, [4]), F.interpolate(narrow, 8)
        assert {result.dtype for result in kept} == {torch.float32}
        assert narrow.sum(dtype=torch.bfloat16).dtype == torch.bfloat16


def cuda_autocast_leaves_alone_what_only_the_hosts_casts() -> None:
    narrow = ones(1, 2, 4, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        assert F.pad(narrow, (1, 1), "reflect").dtype == torch.bfloat16
        assert torch.cat([narrow, narrow.half()]).dtype == torch.float32


def cuda_pins_the_result_of_a_non_blocking_copy() -> None:
    assert ones(2).to("cpu", non_blocking=True).is_pinned() and not ones(2).cpu().is_pinned()


def cuda_makes_the_host_wait_where_it_needs_values() -> None:
    on_gpu, on_host = ones(2), torch.ones(2)
    for call in (
        on_gpu.cpu,
        on_gpu.tolist,
        on_gpu.nonzero,
        on_host.cuda,
        lambda: on_gpu[0].item(),
        lambda: on_gpu[on_gpu > 0],
        lambda: on_host.copy_(on_gpu, non_blocking=True),
        lambda: torch.tensor([1, 2], device="cuda"),
    ):
        keep_busy()
        earlier = torch.cuda.current_stream().record_event()
        call()
        assert earlier.query(), call


def cuda_runs_each_backward_op_on_its_forward_ops_stream() -> None:
    default, side, weight, seen = torch.cuda.current_stream(), torch.cuda.Stream(), ones(2).requires_grad_(), []
    first = weight * 2
    side.wait_stream(default)
    with torch.cuda.stream(side):
        second = first * 3
    default.wait_stream(side)
    for tensor in (first, second):
        tensor.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
    second.register_hook(lambda _: keep_busy())
    second.sum().backward()
    assert seen == [side, default] and torch.cuda.current_stream() == default and weight.grad.tolist() == [6, 6]


def cuda_is_there_in_a_child_process() -> None:
    subprocess.run([sys.executable, "-c", "import torch; assert torch.ones(1).cuda().is_cuda"], check=True)


def nccl_takes_no_tensor_from_the_host() -> None:
    with raises("No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1), group=new_group())


def nccl_lacks_some_dtypes_and_reductions() -> None:
    group = new_group()
    with raises("not supported for NCCL process group: Short"):
        dist.broadcast(ones(1, dtype=torch.int16), 0, group)
    with raises("Cannot use ReduceOp.BOR with NCCL"):
        dist.all_reduce(ones(1, dtype=torch.int32), dist.ReduceOp.BOR, new_group())
    with raises("does not support all_reduce with sparse tensors"):
        dist.all_reduce(ones(2).to_sparse(), group=new_group())


def nccl_averages_integers_downwards() -> None:
    dist.all_reduce(value := ones(1, dtype=torch.int64) + dist.get_rank(), dist.ReduceOp.AVG)
    assert value.item() == 1


def nccl_reduces_on_the_root_alone() -> None:
    dist.reduce(value := ones(300), dst=1)
    assert set(value.tolist()) == {1 + dist.get_rank()}


def nccl_refuses_tensors_that_are_not_contiguous() -> None:
    transposed = ones(2, 2).t()
    calls: tuple[Callable[[], object], ...] = (
        lambda: dist.all_reduce(transposed),
        lambda: dist.broadcast(transposed, 0),
        lambda: dist.reduce(transposed, 0),
        lambda: dist.all_gather([ones(2, 2), ones(2, 2)], transposed),
        lambda: dist.all_gather_into_tensor(ones(4, 2), transposed),
        lambda: dist.reduce_scatter(transposed, [ones(2, 2), ones(2, 2)]),
        lambda: dist.all_to_all_single(ones(2, 2), transposed),
        lambda: dist.all_to_all([ones(2, 2), ones(2, 2)], [transposed, transposed]),
    )
    for call in calls:
        with raises("must be contiguous"):
            call()


def nccl_takes_channels_last() -> None:
    dist.all_reduce(images := counting(2, 3, 2, 2).contiguous(memory_format=torch.channels_last))
    assert torch.equal(images, 2 * counting(2, 3, 2, 2))


def nccl_reduce_scatters_a_transposed_tensors_memory() -> None:
    dist.reduce_scatter_tensor(share := ones(1, 2), counting(2, 2).t())
    assert share.tolist() == [[[0, 2]], [[4, 6]]][dist.get_rank()]


def nccl_sends_a_transposed_tensors_memory() -> None:
    if dist.get_rank() == 0:
        dist.send(counting(2, 3).t(), 1)
        dist.recv(transposed := ones(2, 3).t(), 1)
        assert torch.equal(transposed, counting(2, 3).t())
    else:
        dist.recv(received := ones(3, 2), 0)
        assert torch.equal(received, counting(3, 2))
        dist.send(received, 0)


def nccl_sends_no_tensor_with_gaps() -> None:
    with raises("non-overlapping and dense|must be contiguous"):
        dist.isend(ones(4)[::2], 1 - dist.get_rank())


def nccl_gives_one_work_for_a_batch_and_ignores_tags() -> None:
    rank, peer, received = dist.get_rank(), 1 - dist.get_rank(), ones(2)
    batch = [dist.P2POp(dist.irecv, received, peer, tag=1), dist.P2POp(dist.isend, ones(2) * rank, peer, tag=2)]
    (work,) = dist.batch_isend_irecv(batch)
    work.wait()
    assert received.tolist() == [peer, peer]


def nccl_runs_a_groups_collectives_in_order() -> None:
    value = ones(2)
    keep_busy()
    for _ in range(8):
        dist.all_reduce(value, async_op=True)
    dist.all_reduce(ones(1), async_op=True).wait()
    assert value.tolist() == [256, 256]


def nccl_is_done_once_the_device_is() -> None:
    value, received = ones(2), ones(2)
    time.sleep(0.1 * dist.get_rank())
    dist.all_reduce(value, async_op=True)
    torch.cuda.synchronize()
    assert value.tolist() == [2, 2]
    time.sleep(0.1 * dist.get_rank())
    dist.isend(value, 0) if dist.get_rank() else dist.irecv(received, 1)
    torch.cuda.synchronize()
    assert dist.get_rank() or received.tolist() == [2, 2]


def nccl_broadcasts_ddps_complex_buffer() -> None:
    model = nn.Linear(2, 2).cuda()
    model.register_buffer("freqs_cis", torch.polar(ones(2), ones(2) * dist.get_rank()))
    nn.parallel.DistributedDataParallel(model)(ones(2)).sum().backward()
    assert model.freqs_cis.tolist() == [1, 1]
