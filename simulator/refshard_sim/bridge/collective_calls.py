"""A c10d or functional collective, described by what its ranks must agree on."""

import math
import traceback
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from refshard.text import format_shape
from refshard_sim.bridge.groups import process_groups
from refshard_sim.bridge.op_facts import OpFacts, leaves
from refshard_sim.bridge.private import private

NAMESPACES = frozenset({"c10d", "_c10d_functional", "_dtensor"})

# Each op's kind, and the parameter whose tensors must be alike on all ranks. Functional ops name theirs `input`.
_KINDS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "allgather_": ("all_gather", "input_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", ""),
    "monitored_barrier_": ("monitored_barrier", ""),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
}
_FUNCTIONAL_KINDS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "shard_dim_alltoall": "all_to_all",
    "broadcast": "broadcast",
    "isend": "send",
    "irecv": "recv",
}


class CollectiveCall(NamedTuple):
    """One rank's call. Ranks are global. The members of a message are its sender, if known, and its receiver."""

    kind: str
    group: str
    members: tuple[int, ...]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    reduce_op: str | None = None
    root: int | None = None
    tag: int | None = None
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """For an all-to-all: how many elements go to each member, and how many are expected from each."""

    @property
    def channel(self) -> tuple[object, ...]:
        """Calls on one channel pair up in the order of issue."""
        return self.group, self.members, self.tag

    def __str__(self) -> str:
        parts = [f"{dtype} {format_shape(shape)}" for dtype, shape in zip(self.dtypes, self.shapes)]
        parts[4:] = [f"{len(parts) - 4} more"] if len(parts) > 4 else []
        if self.splits:
            parts = [self.dtypes[0], f"sends {list(self.splits[0])}", f"expects {list(self.splits[1])}"]
        parts += [self.reduce_op] if self.reduce_op else []
        parts += [] if self.root is None else [f"root {self.root}"]
        return f"{self.kind}({', '.join(parts)}) among {list(self.members)}"


def describe_call(facts: OpFacts, arguments: dict[str, Any]) -> CollectiveCall | None:
    """The call of an op in one of `NAMESPACES`, or None if it does not communicate."""
    if "process_group" in arguments and facts.family in _KINDS:
        kind, parameter = _KINDS[facts.family]
        group, payload = dist.ProcessGroup.unbox(arguments["process_group"]), arguments.get(parameter, [])
        if facts.family == "allgather_" and len({tensor.shape for tensor in leaves(arguments["output_tensors"])}) > 1:
            payload = arguments["output_tensors"]  # NCCL gathers uneven tensors, if all ranks expect the same ones.
    elif "group_name" in arguments and (prefix := next(filter(facts.family.startswith, _FUNCTIONAL_KINDS), None)):
        kind, group, payload = _FUNCTIONAL_KINDS[prefix], arguments["group_name"], arguments[facts.parameters[0]]
        group = private("distributed_c10d:_resolve_process_group")(group) if isinstance(group, str) else group
    else:
        return None
    members = _members(group.group_name, dist.group.WORLD)
    if members is None:
        return None
    tensors = list(leaves(payload))
    dtypes = tuple([str(tensor.dtype).removeprefix("torch.") for tensor in tensors])
    call = CollectiveCall(kind, group.group_name, members, dtypes, tuple([tuple(tensor.shape) for tensor in tensors]))
    if kind in ("send", "recv"):
        return _as_message(call, arguments)
    if kind == "all_to_all" and facts.family != "shard_dim_alltoall":
        return call._replace(dtypes=dtypes[:1], shapes=(), splits=_splits(arguments, len(members)))
    root = arguments.get("root_rank", arguments.get("src"))
    return call._replace(reduce_op=_reduce_op(arguments.get("reduce_op")), root=_global(members, root))


@lru_cache(maxsize=1024)
def _members(name: str, world: object) -> tuple[int, ...] | None:
    """A group's global ranks. Names start afresh with each default group, so that is part of the key."""
    group = process_groups().get(name)
    return None if group is None else tuple(dist.get_process_group_ranks(group))


def _global(members: tuple[int, ...], group_rank: int | None) -> int | None:
    return members[group_rank] if group_rank is not None and 0 <= group_rank < len(members) else group_rank


def _as_message(call: CollectiveCall, arguments: dict[str, Any]) -> CollectiveCall:
    peer = _global(call.members, arguments.get("dst", arguments.get("src")))
    ends = (dist.get_rank(), peer) if call.kind == "send" else (peer, dist.get_rank())
    return call._replace(members=tuple(end for end in ends if end is not None), tag=arguments["tag"])


def _reduce_op(op: Any) -> str | None:
    if isinstance(op, torch.ScriptObject):
        op = dist.ReduceOp.RedOpType(op.op()).name if hasattr(op, "op") else _callers_reduce_op()
    return op and str(op).lower()


def _callers_reduce_op() -> str | None:
    """The reduce op, from the options in the caller's frame. Torch 2.7 cannot open a dispatched ReduceOp."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next((frame for frame in frames if frame.f_globals is vars(dist.distributed_c10d)), None)
    op = caller and getattr(caller.f_locals.get("opts"), "reduceOp", None)
    return None if op is None else str(op.op.name)


def _splits(arguments: dict[str, Any], size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if "input_tensors" in arguments:
        sent, wanted = (
            tuple(tensor.numel() for tensor in arguments[side]) for side in ("input_tensors", "output_tensors")
        )
        return sent, wanted

    def elements(tensor: torch.Tensor, rows: list[int]) -> tuple[int, ...]:
        return tuple(count * math.prod(tensor.shape[1:]) for count in rows) or (tensor.numel() // size,) * size

    source = arguments["input"]
    sent = elements(source, arguments["input_split_sizes"])
    return sent, elements(arguments.get("output", source), arguments["output_split_sizes"])
