"""Device strings, such as `cuda:0` and `rank:1/cuda:0`."""

import re
from collections.abc import Iterable
from typing import TypeAlias

from refshard.errors import InputError
from refshard.layout.integers import as_ints
from refshard.layout.mesh import MAX_RANKS, Mesh
from refshard.text import quoted

_DEVICE = re.compile(
    r"(cpu|cuda|ipu|xpu|mkldnn|opengl|opencl|ideep|hip|ve|fpga|maia|xla|lazy|vulkan|mps|meta|hpu|mtia|privateuseone)"
    r"(:(0|[1-9][0-9]{0,8}))?"
)

GroupLike: TypeAlias = Mesh | Iterable[int] | None
"""A process group: its global ranks, or a mesh of them. None is the whole world."""


def as_device(device: object) -> str:
    """A local device's name, from a string or a `torch.device`."""
    if not _DEVICE.fullmatch(str(device)):
        raise InputError(f"{quoted(device)} is not a device. Write one like 'cpu', 'cuda:0' or 'meta'.")
    return str(device)


def device_type(device: str) -> str:
    return device.partition(":")[0]


def as_group(group: GroupLike, world_size: int) -> tuple[int, ...]:
    """A process group's global ranks, in the order of their group ranks."""
    if group is None:
        if world_size > MAX_RANKS:
            raise InputError(f"rank {world_size - 1:,} is past the limit of {MAX_RANKS:,} ranks. Use a lower rank.")
        return tuple(range(world_size))
    mesh = group if isinstance(group, Mesh) else Mesh(ranks=as_ints(group, "each rank of a process group"))
    return tuple(mesh.members)


class RemoteDevice:
    """Torch's `_remote_device`: `rank:1/cuda:0`, `worker/cpu` or a bare device. The device defaults to the CPU.

    >>> RemoteDevice("rank:1"), RemoteDevice("cuda:0").rank(), RemoteDevice("0").worker_name()
    (rank:1/cpu, None, '0')
    """

    __slots__ = ("_device", "_rank", "_worker_name")

    def __init__(self, remote_device: object) -> None:
        text = str(remote_device)
        owner, slash, device = text.partition("/")
        self._rank: int | None = None
        self._worker_name: str | None = None
        if not slash and _DEVICE.fullmatch(text):
            self._device = text
            return
        rank = re.fullmatch(r"rank:([0-9]{1,18})", owner)
        is_named = bool(owner) and ":" not in owner and not isinstance(remote_device, int | None)
        if not (rank or is_named) or (slash and not _DEVICE.fullmatch(device)):
            raise InputError(
                f"{quoted(remote_device)} is not a placement. Write 'rank:<rank>/<device>', like 'rank:1/cuda:0'; "
                "'<worker>/<device>' and '<device>' also parse."
            )
        self._device = device or "cpu"
        self._rank, self._worker_name = (int(rank[1]), None) if rank else (None, owner)

    def rank(self) -> int | None:
        return self._rank

    def worker_name(self) -> str | None:
        return self._worker_name

    def device(self) -> str:
        return self._device

    def __repr__(self) -> str:
        owner = self._worker_name if self._rank is None else f"rank:{self._rank}"
        return self._device if owner is None else f"{owner}/{self._device}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteDevice) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def as_remote_device(placement: object) -> RemoteDevice:
    return placement if isinstance(placement, RemoteDevice) else RemoteDevice(placement)
