"""Writing reproducers: short programs that need only torch."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from refshard.dtypes import Array
from refshard.layout import Layout, Mesh, Partial, Placement, Shard, StridedShard
from refshard.layout.shard_order import encode_order

_FRAME = '''\
"""Run with `python`. Each rank prints what it expected and what it got, and the script fails if they differ."""

import tempfile
from datetime import timedelta
from math import inf, nan

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
{imports}

def main(rank, folder):
    dist.init_process_group("{backend}", f"file://{{folder}}/store", timedelta(seconds=60), {world_size}, rank)
    wrong = []

    def expect(what, expected, actual):
        print(f"rank {{rank}} {{what}}: expected {{expected}}, got {{actual}}", flush=True)
        if repr(expected) != repr(actual):
            wrong.append(what)

{body}
    dist.barrier()
    assert not wrong, f"rank {{rank}}: wrong {{wrong}}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (folder,), {world_size})
'''
IMPORTED = {"torch", "dist", "DeviceMesh", "DTensor", "Partial", "Replicate", "Shard", "distribute_tensor"}
"""The names that every script has."""


def script(
    world_size: int,
    body: Sequence[str],
    imports: Sequence[str] = (),
    definitions: Sequence[str] = (),
    backend: str = "gloo",
) -> str:
    """A program that runs the lines of `body` on every rank. They can use `rank`, `folder` and `expect`."""
    text = textwrap.indent("\n".join(body), "    ")
    strided = ["from torch.distributed.tensor.placement_types import _StridedShard"] if "_StridedShard" in text else []
    header = "".join(f"{line}\n" for line in [*imports, *strided]) + "".join(
        f"\n{definition}" for definition in definitions
    )
    return _FRAME.format(world_size=world_size, body=text, imports=header, backend=backend)


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def mesh_lines(mesh: Mesh, variable: str = "mesh", device: str = "cpu") -> list[str]:
    """Lines that build the mesh. Its names are made up, so no user's text reaches the program."""
    names = tuple("abcdefghijklmnop"[: mesh.ndim])
    lines = [f"{variable} = DeviceMesh({device!r}, {mesh.ranks.tolist()}, mesh_dim_names={names})"]
    return lines + [f"{variable}[{tuple(names[dim] for dim in dims)}]._flatten()" for dims in mesh.flattened]


def _placement_code(placement: Placement) -> str:
    if isinstance(placement, StridedShard):
        return f"_StridedShard({placement.dim}, split_factor={placement.split_factor})"
    if isinstance(placement, Shard):
        return f"Shard({placement.dim})"
    return f"Partial({placement.reduce_op!r})" if isinstance(placement, Partial) else "Replicate()"


def placements_code(layout: Layout, *, encoded: bool = True) -> str:
    """The layout's placements, with a shard order as strided shards unless `encoded` is off."""
    return f"[{', '.join(map(_placement_code, (encode_order(layout) if encoded else layout).placements))}]"


def tensor_code(array: Array) -> str:
    return f"torch.tensor({array.tolist()}, dtype=torch.{array.dtype}).reshape({array.shape})"


def dtensor_lines(variable: str, shards: Mapping[int, Array], layout: Layout, mesh: str = "mesh") -> list[str]:
    """Lines that build a DTensor from each rank's shard."""
    dtype = next(iter(shards.values())).dtype
    held = [shards.get(rank, np.empty(0)) for rank in range(layout.mesh.world_size)]
    placements = placements_code(layout)
    return [
        f"values, shape = {[(shard.tolist(), shard.shape) for shard in held]}[rank]",
        f"local, whole = torch.tensor(values, dtype=torch.{dtype}).reshape(shape), torch.empty({layout.shape})",
        f"{variable} = DTensor.from_local(local, {mesh}, {placements}, shape=whole.shape, stride=whole.stride())",
    ]


def expect_shard_line(local: str, expected: Sequence[Array]) -> str:
    """The line that compares the tensor `local` with this rank's entry in `expected`."""
    listed = [(shard.shape, shard.tolist()) for shard in expected]
    return f'expect("shard", {listed}[rank], (tuple({local}.shape), {local}.tolist()))'
