"""Where a run gets its ranks, and which backend and devices each of its worlds has."""

import contextlib
import importlib
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from refshard.errors import InputError, UnavailableError
from refshard.redistribute import Topology
from refshard.text import counted, quoted
from refshard_sim.ranks import Outcome, Pool, sharing
from refshard_sim.ranks.processes import MAX_RANKS, check_world_size
from refshard_sim.ranks.torchrun import JobPool, TorchrunJob, current_job

DEFAULT_WORLDS = (4, 6, 8)
START_SECONDS = 300.0
STAND_IN = "stand-in"
BOTH_BACKENDS = "cpu:gloo,cuda:nccl"
"""For groups that also take offloaded tensors."""
# Each NCCL group that has been used holds buffers on the GPU until its process ends.
_MOST_NCCL_GROUPS = 24
# What a backend says when it has no form of a collective for a device. This tells nothing about sharding.
_BACKEND_GAP = re.compile(
    r"No backend type associated with device type \w+|ProcessGroupGloo::\w+: unsupported device type \w+"
    r"|Backend (gloo|nccl) does not support \w+|ProcessGroupNCCL does not support \w+"
)


class CaseNotRunError(UnavailableError):
    """One case cannot run in its world, though others can."""


class World(NamedTuple):
    """What the cases of one size run on."""

    ranks: int
    backend: str
    gpus: int
    hosts: int

    def __str__(self) -> str:
        devices = counted(self.gpus, "GPU") if self.gpus else "CPUs"
        return f"{counted(self.ranks, 'rank')} over {self.backend}, on {devices} of {counted(self.hosts, 'host')}"


def call_by_name(name: str, *arguments: object) -> Any:
    """On a rank: call `module:function` of the simulator. Going by name keeps torch out of the parent."""
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(f"refshard_sim.{module}"), function)(*arguments)


def call_on_gpu(backend: str, name: str, *arguments: object) -> Any:
    """On a rank: `call_by_name`, and wait for the GPU, so that a late error or a hang counts against this call."""
    import torch

    from refshard_sim.bridge.groups import process_groups
    from refshard_sim.ranks.worker import retire

    result = call_by_name(name, *arguments)
    torch.cuda.synchronize()
    if backend == "nccl" and len(process_groups()) > _MOST_NCCL_GROUPS:
        retire()
    return result


class _Prepickled:
    """Unpickles as the value that it was made from. It spares dill's slow pickler the work."""

    def __init__(self, value: object) -> None:
        self._blob = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._blob,)


def _light(value: object) -> object:
    """An argument, pickled by the quick pickler if it can be. Functions are left to dill, which sends any."""
    if not (isinstance(value, str) or callable(value)):
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            return _Prepickled(value)
    return value


class Worlds:
    """A warm pool of local processes for each world size, started on first use."""

    def __init__(self, device: str = "cpu", scratch: Path | None = None) -> None:
        self.device = Topology(device).device_type
        if scratch is not None and not scratch.is_dir():
            raise InputError(f"the scratch folder {quoted(str(scratch))} is not a folder. Make it first.")
        self._scratch = scratch and scratch.resolve()
        self._pools: dict[int, Pool] = {}
        self._closing = contextlib.ExitStack()

    @property
    def lost(self) -> str | None:
        """Why these ranks can run nothing more, if they cannot."""
        return None

    @cached_property
    def gpu_count(self) -> int:
        """How many GPUs the ranks have between them. A process of its own asks, so that no parent starts CUDA."""
        if self.device == "cpu":
            return 0
        with Pool(1) as pool:
            outcome = pool.run(call_by_name, "bridge.cuda:visible_gpus", timeout=START_SECONDS)
        if outcome.failures:
            raise UnavailableError(f"{outcome.failures[0].message} `conform --device stand-in` needs no GPU.")
        return len(outcome.values[0])

    @cached_property
    def on_cpus(self) -> "Worlds":
        """Ranks in the same places, for cases that use no GPU."""
        return self if self.device == "cpu" else self._closing.enter_context(self._new_on_cpus())

    @cached_property
    def on_gpus(self) -> "Worlds":
        """Ranks for cases that need GPUs: these, or else local ones with the stand-in."""
        if self.device != "cpu":
            return self
        return self._closing.enter_context(StandInWorlds(self._scratch, BOTH_BACKENDS))

    def sizes(self, asked: Sequence[int] | None = None) -> tuple[int, ...]:
        """The world sizes to run: those asked for, and the size that NCCL fits if some have too few GPUs."""
        sizes = list(asked or DEFAULT_WORLDS)
        for size in sizes:
            check_world_size(size)
        if self.gpu_count and self.backend(max(sizes)) != "nccl":
            sizes.append(self.gpu_count)
        return tuple(dict.fromkeys(sizes))

    def backend(self, world_size: int) -> str:
        """The backend that joins a world of this size. NCCL needs a GPU for each rank, unless they can share."""
        return "nccl" if world_size <= self.gpu_count or self._can_share_gpus() else "gloo"

    def world(self, world_size: int) -> World:
        """What a world of this size runs on."""
        return World(world_size, self.backend(world_size), min(world_size, self.gpu_count), self._hosts(world_size))

    def run(self, world_size: int, name: str, arguments: tuple[object, ...], timeout: float) -> Outcome:
        """Call the named function on every rank of a world."""
        if world_size not in self._pools:
            self._pools[world_size] = self._new_pool(world_size)
            self._closing.callback(self._pools[world_size].close)
        pool, backend = self._pools[world_size], self.backend(world_size)
        arguments = tuple(map(_light, arguments))
        if self.device == "cpu":
            return pool.run(call_by_name, name, *arguments, timeout=timeout)
        outcome = pool.run(call_on_gpu, backend, name, *arguments, timeout=timeout)
        gaps = [_BACKEND_GAP.search(failure.message) for failure in outcome.failures if failure.kind != "stranded"]
        if gaps and gaps[0] and all(gaps):
            raise CaseNotRunError(f"{self.world(world_size)}: {gaps[0][0]}")
        return outcome

    def shared_folder(self) -> contextlib.AbstractContextManager[str]:
        """A fresh folder that every rank sees, until the context ends."""
        return tempfile.TemporaryDirectory(prefix="refshard-", dir=self._scratch)

    def _can_share_gpus(self) -> bool:
        return self.gpu_count > 0 and sharing.can_share_gpus(self.gpu_count)

    def _hosts(self, world_size: int) -> int:
        return 1

    def _new_on_cpus(self) -> "Worlds":
        return Worlds("cpu", self._scratch)

    def _new_pool(self, world_size: int) -> Pool:
        return Pool(world_size, self.device, self.backend(world_size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()
        self._pools.clear()


class JobWorlds(Worlds):
    """The ranks of a torchrun job. A world smaller than the job is spread over its hosts."""

    def __init__(self, job: TorchrunJob, device: str = "cpu", scratch: Path | None = None) -> None:
        super().__init__(device, scratch)
        self.job = job

    @property
    def lost(self) -> str | None:
        return self.job.lost

    @cached_property
    def _gpus(self) -> list[str | None]:
        return [None] * self.job.size if self.device == "cpu" else self.job.ask("gpu")

    @cached_property
    def gpu_count(self) -> int:
        return len(set(self._gpus) - {None})

    def sizes(self, asked: Sequence[int] | None = None) -> tuple[int, ...]:
        if asked and max(asked) > self.job.size:
            raise InputError(
                f"cannot run a world of {max(asked):,} in a job of {counted(self.job.size, 'rank')}. "
                "Drop --world, or give torchrun more ranks."
            )
        return super().sizes(asked or [min(self.job.size, MAX_RANKS)])

    def members(self, world_size: int) -> list[int]:
        """The job's ranks that form a world: one per GPU before any second, and a turn for each host."""
        turns = list(
            zip(_earlier_uses(self._gpus if self.gpu_count else range(self.job.size)), _earlier_uses(self.job.nodes))
        )
        return sorted(sorted(range(self.job.size), key=turns.__getitem__)[:world_size])

    def shared_folder(self) -> contextlib.AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(prefix="refshard-", dir=self._shared_parent)

    @cached_property
    def _shared_parent(self) -> Path:
        candidates = [self._scratch] if self._scratch else [Path(tempfile.gettempdir()), Path.cwd()]
        for parent in candidates:
            with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="refshard-", dir=parent) as probe:
                if all(self.job.ask("sees", probe)):
                    return parent
        raise UnavailableError(
            f"checkpoints need a folder that every node sees, and {' and '.join(map(str, candidates))} "
            "cannot serve. Name one on a shared file system with --scratch."
        )

    def _can_share_gpus(self) -> bool:
        return False  # Loopback sockets do not reach the other nodes.

    def _hosts(self, world_size: int) -> int:
        return len({self.job.nodes[rank] for rank in self.members(world_size)})

    def _new_on_cpus(self) -> Worlds:
        return JobWorlds(self.job, "cpu", self._scratch)

    def _new_pool(self, world_size: int) -> JobPool:
        return JobPool(self.job, self.members(world_size), self.device, self.backend(world_size))


class StandInWorlds(Worlds):
    """Local CPU ranks that stand in for a host with a GPU for each, joined by NCCL."""

    def __init__(self, scratch: Path | None = None, backends: str = "nccl") -> None:
        super().__init__("cuda", scratch)
        self.gpu_count, self._backends = MAX_RANKS, backends

    def world(self, world_size: int) -> World:
        return World(world_size, "a stand-in for nccl", 0, 1)

    def _new_pool(self, world_size: int) -> Pool:
        return Pool(world_size, STAND_IN, self._backends)


def _earlier_uses(items: Sequence[object]) -> Iterator[int]:
    seen: Counter[object] = Counter()
    for item in items:
        yield seen[item]
        seen[item] += 1


def open_worlds(device: str = "cpu", scratch: Path | None = None) -> Worlds:
    """The ranks of the torchrun job that this process leads, or else local ones."""
    job = current_job()
    if device == STAND_IN:
        if job:
            raise InputError("the stand-in for CUDA runs on local ranks only. Drop torchrun, or use --device cuda.")
        return StandInWorlds(scratch)
    return JobWorlds(job, device, scratch) if job else Worlds(device, scratch)
