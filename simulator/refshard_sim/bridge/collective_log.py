"""Recording the collectives that torch really issues."""

import math
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from refshard.dtypes import DTYPES
from refshard_sim.bridge.collective_calls import describe_call
from refshard_sim.bridge.op_facts import facts_of
from refshard_sim.bridge.private import private

_NAMESPACES = ("_c10d_functional", "_dtensor", "c10d")
_KINDS = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "shard_dim_alltoall": "all_to_all",
}
_NOT_COLLECTIVES = ("wait_tensor", "_wrap_tensor_autograd", "mesh_get_process_group")


class CollectiveLog(TorchDispatchMode):
    """While entered, `issued` gains `(kind, sorted group ranks, input bytes)` for each collective on this rank."""

    def __init__(self) -> None:
        super().__init__()
        self.issued: list[tuple[str, tuple[int, ...], int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Stepping aside lets DTensor run its own collectives under this mode.
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if func.namespace in _NAMESPACES and (name := func.overloadpacket.__name__) not in _NOT_COLLECTIVES:
            if func.namespace == "c10d":
                facts = facts_of(func)
                if call := describe_call(facts, facts.bind(args, kwargs or {})):
                    size = sum(
                        math.prod(shape) * DTYPES[dtype].itemsize for dtype, shape in zip(call.dtypes, call.shapes)
                    )
                    self.issued.append((call.kind, tuple(sorted(call.members)), size))
            else:
                group = args[-1]
                if isinstance(group, str):
                    group = private("distributed_c10d:_resolve_process_group")(group)
                ranks = tuple(sorted(dist.get_process_group_ranks(group)))
                self.issued.append((_KINDS.get(name, name), ranks, args[0].nbytes))
        return func(*args, **(kwargs or {}))
