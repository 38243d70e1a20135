"""NCCL's collectives over Gloo: its results where Gloo has none or others, and its refusals.

These are kernels of the `c10d` ops, which every caller reaches: `torch.distributed`, the functional collectives, DDP's
reducer. A call that Gloo serves as NCCL would is passed on. The rest are done before the call returns, from an
all-reduce or an all-to-all of bytes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from refshard_sim.standin.in_flight import Flight, add_flight, finish, in_flight
from refshard_sim.standin.locations import is_on_host
from refshard_sim.standin.memory_order import is_dense, is_in_order, raw_memory
from refshard_sim.standin.patching import register_kernel
from refshard_sim.standin.process_groups import backends_of, is_nccl_only
from refshard_sim.standin.reductions import NamedReduceOp, take_reduction

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_GLOO_DTYPES = (*_FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool)
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_GLOO_REDUCTIONS = ("SUM", "PRODUCT", "MIN", "MAX")
_TAKE_COMPLEX = ("allreduce_", "broadcast_", "reduce_")
_CPU = torch.device("cpu")
_wait, _is_completed = dist.Work.wait, dist.Work.is_completed  # Ours are not the script's, which races are judged by.


@dataclass(frozen=True)
class _Call:
    """One call of a collective on an NCCL group."""

    group: Any
    arguments: dict[str, Any]
    reduction: NamedReduceOp
    proceed: Callable[..., Any]

    def pass_on(self, **changes: Any) -> Any:
        """Leave the call to Gloo. Returns its work, or None if that is done."""
        arguments = {**self.arguments, **changes}
        if arguments.get("async_op", True):
            return tree_leaves(self.proceed(**arguments))[-1]
        finish(in_flight((self.group, None)))
        # Gloo's thread lets go of its tensors in its own time, and when memory is freed must not depend on that.
        copies = tree_map_only(torch.Tensor, torch.clone, arguments)
        dist.Work.unbox(tree_leaves(self.proceed(**copies))[-1]).wait()
        written = next(iter(arguments))
        for output, copy in zip(tree_leaves(arguments[written]), tree_leaves(copies[written])):
            output.copy_(copy)
        return None

    def reduced(self, tensor: torch.Tensor) -> torch.Tensor:
        """The reduction of every rank's `tensor`, in a new one."""
        reduction, size = self.reduction.name, self.group.size()
        _check_reduction(reduction, tensor.dtype)
        finish(in_flight((self.group, None)))
        total = tensor.to(torch.float32 if tensor.dtype in _FLOAT8 else tensor.dtype, copy=True).contiguous()
        if reduction == "PREMUL_SUM":
            total *= self.reduction.factor
        elif reduction == "AVG" and total.is_floating_point():
            total *= 1 / size  # NCCL scales floats before it adds them, and divides integers afterwards.
        by_gloo = getattr(ReduceOp, reduction if reduction in _GLOO_REDUCTIONS else "SUM")
        self.group._get_backend(_CPU).allreduce([total], by_gloo).wait()
        if reduction == "AVG" and not total.is_floating_point():
            total.div_(size, rounding_mode="trunc")
        return total.to(tensor.dtype)

    def exchange(self, sent: dict[int, torch.Tensor], received: dict[int, torch.Tensor]) -> None:
        """Send and receive tensors of any sizes, by the peer's rank in the group."""
        finish(in_flight((self.group, None)))
        peers = range(self.group.size())
        sizes_out, sizes_in = ([side[at].nbytes if at in side else 0 for at in peers] for side in (sent, received))
        nothing = torch.empty(0, dtype=torch.uint8, device=_CPU)
        outgoing = torch.cat([nothing, *(_bytes(sent[peer].contiguous()) for peer in sorted(sent))])
        incoming = nothing.new_empty(sum(sizes_in))
        gloo = self.group._get_backend(_CPU)
        gloo.alltoall_base(incoming, outgoing, sizes_in, sizes_out, c10d.AllToAllOptions()).wait()
        for peer, piece in enumerate(incoming.split(sizes_in)):
            if piece.numel():
                received[peer].copy_(piece.clone().view(received[peer].dtype).view(received[peer].shape))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor as one flat run. Torch refuses it unless it is contiguous, in the collectives that use this."""
    if not is_in_order(tensor):
        raise ValueError("Tensors must be contiguous")
    return raw_memory(tensor)


def _as_sent(tensor: torch.Tensor) -> torch.Tensor:
    return raw_memory(tensor).view(tensor.shape)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return _flat(tensor).view(torch.uint8)


def _check_reduction(reduction: str, dtype: torch.dtype) -> None:
    if dtype in _FLOAT8[2:]:
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if reduction == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if reduction == "PREMUL_SUM" and dtype not in _FLOATS:
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")


def _all_reduce(call: _Call, tensors: list[torch.Tensor], **_: Any) -> Any:
    (tensor,) = tensors
    if tensor.is_sparse and is_nccl_only(call.group):
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors.")
    flat = tensor if tensor.is_sparse else _flat(tensor)
    if call.reduction.name in _GLOO_REDUCTIONS and tensor.dtype in _GLOO_DTYPES:
        return call.pass_on(tensors=[tensor if tensor.is_sparse or tensor.is_contiguous() else flat])
    flat.copy_(call.reduced(flat))
    return None


def _all_reduce_each(call: _Call, tensors: list[torch.Tensor], **_: Any) -> None:
    if not all(map(is_dense, tensors)):
        raise ValueError("Tensors must be non-overlapping and dense")
    for flat in map(raw_memory, tensors):
        flat.copy_(call.reduced(flat))


def _reduce(call: _Call, tensors: list[torch.Tensor], root_rank: int, **_: Any) -> None:
    """Reduce to the root. Gloo would leave partial results on the other ranks, where NCCL leaves them alone."""
    total = call.reduced(_flat(tensors[0]))
    if call.group.rank() == root_rank:
        _flat(tensors[0]).copy_(total)


def _reduce_scatter_list(call: _Call, output_tensors: Any, input_tensors: Any, **_: Any) -> None:
    pieces, output = input_tensors[0], output_tensors[0]
    flat, is_even = _flat(output), _are_even(pieces)
    finish(in_flight((call.group, None)))
    total = call.reduced(torch.cat([piece.reshape(-1) if is_even else raw_memory(piece) for piece in pieces]))
    flat.copy_(total.split([piece.numel() for piece in pieces])[call.group.rank()])


def _are_even(pieces: list[torch.Tensor]) -> bool:
    """Whether the pieces have one shape. Torch then copies them through a buffer, so their strides don't matter."""
    return all(piece.shape == pieces[0].shape for piece in pieces)


def _reduce_scatter(call: _Call, output_tensor: Any, input_tensor: Any, **_: Any) -> None:
    if input_tensor.dtype != output_tensor.dtype:
        raise TypeError("input tensor must be the same type as the output tensor.")
    if input_tensor.numel() != output_tensor.numel() * call.group.size():
        raise ValueError("input tensor must be the same size as output size times world size")
    total = call.reduced(raw_memory(input_tensor))
    raw_memory(output_tensor).copy_(total.view(call.group.size(), output_tensor.numel())[call.group.rank()])


def _check_gathered(call: _Call, output: torch.Tensor, piece: torch.Tensor) -> None:
    if piece.dtype != output.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if output.numel() != piece.numel() * call.group.size():
        raise ValueError("output tensor size must be equal to world_size times input tensor size")


def _all_gather(call: _Call, output_tensor: Any, input_tensor: Any, **_: Any) -> Any:
    """Gather flat tensors. NCCL counts elements, where Gloo wants the inputs' shapes joined along dim 0."""
    _check_gathered(call, output_tensor, input_tensor)
    as_carried = _flat if input_tensor.dtype in _GLOO_DTYPES else _bytes
    whole, piece = as_carried(output_tensor), as_carried(input_tensor)
    return call.pass_on(output_tensor=whole, input_tensor=piece) if piece.numel() else None


def _all_gather_each(call: _Call, outputs: Any, inputs: Any, **_: Any) -> None:
    for output, piece in zip(outputs, inputs):
        _check_gathered(call, output, piece)
        rows = raw_memory(output).view(call.group.size(), piece.numel())
        call.exchange(dict.fromkeys(range(call.group.size()), raw_memory(piece)), dict(enumerate(rows)))


def _reduce_scatter_each(call: _Call, outputs: Any, inputs: Any, **_: Any) -> None:
    for output, whole in zip(outputs, inputs):
        _reduce_scatter(call, output, whole)


def _all_gather_list(call: _Call, output_tensors: Any, input_tensors: Any, **_: Any) -> Any:
    pieces, mine = output_tensors[0], input_tensors[0]
    if mine.numel() != pieces[call.group.rank()].numel():
        raise ValueError("The input tensor must have the same number of elements as this rank's output tensor")
    flat, is_even = _flat(mine), _are_even(pieces)
    if mine.dtype in _GLOO_DTYPES and is_even:
        return call.pass_on(input_tensors=[flat.view(pieces[0].shape) if mine.is_contiguous() else mine.contiguous()])
    sent, received = (mine, pieces) if is_even else (flat, map(raw_memory, pieces))
    call.exchange(dict.fromkeys(range(call.group.size()), sent), dict(enumerate(received)))
    return None


def _broadcast(call: _Call, tensors: list[torch.Tensor], **_: Any) -> Any:
    (tensor,) = tensors
    return call.pass_on(tensors=[tensor if tensor.is_contiguous() and tensor.dtype in _GLOO_DTYPES else _bytes(tensor)])


def _gather(call: _Call, output_tensors: Any, input_tensors: Any, root_rank: int, **_: Any) -> None:
    """Gather to the root. Others' pieces arrive as raw memory, and the root's own is copied by its strides."""
    mine, is_root = input_tensors[0], call.group.rank() == root_rank
    flat, pieces = _flat(mine), output_tensors[0] if is_root else []
    received = {rank: piece if rank == root_rank else _as_sent(piece) for rank, piece in enumerate(pieces)}
    call.exchange({root_rank: mine if is_root else flat}, received)


def _scatter(call: _Call, output_tensors: Any, input_tensors: Any, root_rank: int, **_: Any) -> None:
    mine, is_root = output_tensors[0], call.group.rank() == root_rank
    pieces = input_tensors[0] if is_root else []
    sent = {rank: piece if rank == root_rank else _as_sent(piece) for rank, piece in enumerate(pieces)}
    call.exchange(sent, {root_rank: mine if is_root else _as_sent(mine)})


def _all_to_all_list(call: _Call, output_tensors: Any, input_tensors: Any, **_: Any) -> None:
    call.exchange(dict(enumerate(map(_flat, input_tensors))), dict(enumerate(map(_flat, output_tensors))))


def _all_to_all(call: _Call, output: Any, input: Any, output_split_sizes: Any, input_split_sizes: Any, **_: Any) -> Any:
    output, input = (_flat(tensor).view(tensor.shape) for tensor in (output, input))
    if input.dtype in _GLOO_DTYPES:
        return call.pass_on(output=output, input=input)

    def pieces(tensor: torch.Tensor, sizes: Sequence[int]) -> dict[int, torch.Tensor]:
        return dict(enumerate(tensor.split(list(sizes)) if sizes else tensor.tensor_split(call.group.size())))

    call.exchange(pieces(input, input_split_sizes), pieces(output, output_split_sizes))
    return None


def _pass_on(call: _Call, **_: Any) -> Any:
    return call.pass_on()


def _unsupported(name: str) -> Callable[..., Any]:
    def refuse(call: _Call, **_: Any) -> None:
        raise RuntimeError(f"ProcessGroupNCCL does not support {name}")

    return refuse


# Each takes the op's arguments by name, and returns Gloo's work, or None if it is done.
_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce_each,
    "reduce_": _reduce,
    "reduce_scatter_": _reduce_scatter_list,
    "_reduce_scatter_base_": _reduce_scatter,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter_each,
    "allgather_": _all_gather_list,
    "_allgather_base_": _all_gather,
    "allgather_into_tensor_coalesced_": _all_gather_each,
    "broadcast_": _broadcast,
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all_list,
    "alltoall_base_": _all_to_all,
    "send": _pass_on,
    "recv_": _pass_on,
    "recv_any_source_": _unsupported("recvAnysource"),
    "allgather_coalesced_": _unsupported("allgather_coalesced"),
}


def _run_collective(op: Any, proceed: Any, *args: Any) -> Any:
    arguments = dict(zip((parameter.name for parameter in op._schema.arguments), args))
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    backends, reduction = backends_of(group), take_reduction(arguments.get("reduce_op"))
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if backends.get("cuda") != "nccl" or any(tensor.is_meta for tensor in tensors):
        return proceed(*args)
    if any(map(is_on_host, tensors)):
        if "cpu" in backends:
            return proceed(*args)
        raise RuntimeError("No backend type associated with device type cpu. NCCL takes only tensors on a GPU.")
    for tensor in tensors:
        if tensor.is_complex() and op._opname in _TAKE_COMPLEX:
            arguments["tensors"] = [torch.view_as_real(tensor)]
        elif tensor.dtype not in _GLOO_DTYPES + _FLOAT8:
            name = tensor.type().rpartition(".")[2].removesuffix("Tensor")
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {name}")
    is_message = op._opname in ("send", "recv_")
    finish(flight for flight in in_flight((group, None)) if flight.is_receive and not is_message)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
        work = _COLLECTIVES[op._opname](_Call(group, arguments, reduction, proceed), **arguments)
    if work is None:
        done = torch.futures.Future()
        done.set_result(tree_leaves(args[0]))
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    elif not is_message:
        own = dist.Work.unbox(work)
        add_flight((group, None), Flight(partial(_wait, own), partial(_is_completed, own), tensors, is_receive=False))
    return (args[0], work) if len(op._schema.returns) == 2 else work


def stand_in_for_nccl() -> None:
    """Route the collectives of NCCL groups through this module."""
    for name in _COLLECTIVES:
        register_kernel(f"c10d::{name}", _run_collective, "BackendSelect")
