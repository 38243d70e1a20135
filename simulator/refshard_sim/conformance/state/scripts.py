"""The parts that reproducers about state dicts share: code that builds a case's tensors, and code that shows them."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard.cases.state import TensorCase
from refshard.dtypes import Array
from refshard.layout import Layout
from refshard_sim.conformance import scripts
from refshard_sim.conformance.state.tensors import local_of, whole_of

_SHOW = '''
def show(value):
    """A state dict, with this rank's part of each tensor as text."""
    if isinstance(value, dict):
        return type(value)((key, show(entry)) for key, entry in value.items())
    if isinstance(value, list | tuple):
        return type(value)(map(show, value))
    if isinstance(value, DTensor):
        return "distributed", tuple(value.shape), show(value.to_local())
    if hasattr(value, "local_shards"):
        held = [(tuple(each.metadata.shard_offsets), show(each.tensor)) for each in value.local_shards()]
        return "sharded", tuple(value.size()), held
    if hasattr(value, "pieces"):
        return "sharded", tuple(value.shape), show(list(value.pieces.items()))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.wait() if hasattr(value, "wait") else value
    return f"{str(value.dtype)[6:]}{list(value.shape)} {'meta' if value.is_meta else value.tolist()}"
'''
_DISTRIBUTED = """
def distributed(shards, mesh, placements, shape, rank=None):
    local = shards.get(dist.get_rank() if rank is None else rank, next(iter(shards.values())))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=torch.empty(shape).stride())
"""
_SHARDED = """
def sharded(whole, spec, group=None):
    options = {"layout": torch.strided, "pin_memory": False, "requires_grad": False}
    tensor = ShardedTensor(spec, whole.shape, process_group=group, dtype=whole.dtype, **options)
    for shard in tensor.local_shards():
        box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes)
        shard.tensor.copy_(whole[tuple(slice(at, at + size) for at, size in box)])
    return tensor
"""
_SELF_DESCRIBING = """
class SelfDescribing(torch.Tensor):
    def holding(self, boxes):
        mine = [(at, sizes) for at, sizes, owner in boxes if owner == dist.get_rank()]
        whole = self.as_subclass(torch.Tensor)
        self.pieces = {at: whole[tuple(slice(a, a + n) for a, n in zip(at, sizes))].clone() for at, sizes in mine}
        return self

    def __create_chunk_list__(self):
        return [dcp.ChunkStorageMetadata(torch.Size(at), piece.shape) for at, piece in self.pieces.items()]

    def __create_write_items__(self, fqn, _):
        properties, kind = dcp.metadata.TensorProperties(self.dtype), dcp.planner.WriteItemType.SHARD
        data = [dcp.planner.TensorWriteData(chunk, properties, self.shape) for chunk in self.__create_chunk_list__()]
        index = dcp.metadata.MetadataIndex
        return [dcp.WriteItem(index(fqn, each.chunk.offsets), kind, tensor_data=each) for each in data]

    def __get_tensor_shard__(self, index):
        return self.pieces[tuple(index.offset)]
"""
_REFUSED = """
def refused(call, *arguments):
    try:
        call(*arguments)
    except (ValueError, RuntimeError):
        return "refused"
"""
_TOGETHER = """
@contextlib.contextmanager
def failing_together():
    errors, error = [None] * dist.get_world_size(), None
    try:
        yield
    except dcp.CheckpointException as failure:
        error = repr(failure)
    dist.all_gather_object(errors, error)
    if any(errors):
        raise RuntimeError(next(filter(None, errors)))
"""
_NEEDED_BY = {
    "failing_together(": "import contextlib",
    "OrderedDict(": "from collections import OrderedDict",
    "dcp.": "import torch.distributed.checkpoint as dcp",
    "utils.": "from torch.distributed import _state_dict_utils as utils",
    "specs.": "from torch.distributed._shard import sharding_spec as specs",
    "sharded(": "from torch.distributed._shard.sharded_tensor import ShardedTensor",
    "hooks.": "from torch.distributed.fsdp import _fsdp_extensions as hooks",
    "DTensorExtensions": "from torch.distributed.tensor.parallel.fsdp import DTensorExtensions",
}
_DEFINITIONS = {
    "show(": _SHOW,
    "distributed(": _DISTRIBUTED,
    "sharded(": _SHARDED,
    "SelfDescribing": _SELF_DESCRIBING,
    "refused(": _REFUSED,
    "failing_together(": _TOGETHER,
}


def state_script(world_size: int, body: Sequence[str]) -> str:
    """A program that runs `body` on every rank, with just the imports and helpers that it names."""
    text = "\n".join(body)
    imports, definitions = (
        [code for name, code in table.items() if name in text] for table in (_NEEDED_BY, _DEFINITIONS)
    )
    return scripts.script(world_size, body, imports, definitions)


def plain_code(array: Array, tensor: TensorCase) -> str:
    code, order = scripts.tensor_code(array), tensor.memory_order
    if order and array.shape == tensor.shape:
        code += f".permute({order}).contiguous().permute({tuple(np.argsort(order).tolist())})"
    return code + ('.to("meta")' if tensor.device == "meta" else "")


def shards_code(tensor: TensorCase) -> str:
    listed = (f'{list(shard.shard_offsets)}, {list(shard.shard_sizes)}, "{shard.placement}"' for shard in tensor.shards)
    return f"[{', '.join(f'specs.ShardMetadata({arguments})' for arguments in listed)}]"


def spec_code(tensor: TensorCase) -> str:
    if not tensor.owners:
        return f"specs.EnumerableShardingSpec({shards_code(tensor)})"
    return f"specs.ChunkShardingSpec({tensor.dim}, {[f'rank:{rank}/cpu' for rank in tensor.owners]})"


def distributed_code(tensor: TensorCase, layout: Layout, mesh: str, rank: str = "") -> str:
    """`mesh` is code. So is `rank`, for where the shards are not listed by global rank."""
    whole = whole_of(tensor)
    shards = ", ".join(
        f"{member}: {plain_code(local_of(tensor, whole, member), tensor)}" for member in layout.mesh.members
    )
    return f"distributed({{{shards}}}, {mesh}, {scripts.placements_code(layout)}, {tensor.shape}{rank and ', '}{rank})"


def value_code(value: Any) -> str:
    """An expression for a state dict, or anything in one."""
    if isinstance(value, dict):
        code = f"{{{', '.join(f'{key!r}: {value_code(entry)}' for key, entry in value.items())}}}"
        return f"OrderedDict({code})" if isinstance(value, OrderedDict) else code
    if isinstance(value, list | tuple):
        entries = ", ".join(map(value_code, value))
        return f"[{entries}]" if isinstance(value, list) else f"({entries}{',' if len(value) == 1 else ''})"
    if not isinstance(value, TensorCase):
        return repr(value)
    if value.layout:
        return distributed_code(value, value.layout, f'DeviceMesh("cpu", {value.layout.mesh.ranks.tolist()})')
    whole = plain_code(whole_of(value), value)
    if value.describes_itself:
        return f"{whole}.as_subclass(SelfDescribing).holding({value.boxes})"
    return f"sharded({whole}, {spec_code(value)})" if value.is_sharded else whole
