"""What each process of a torchrun job does for rank 0: it keeps a child that can be killed, and has it run the calls.

A case can strand, abort or hang the ranks that run it, and torchrun would end the whole job for any of those.
"""

import os

import dill
from multiprocess.connection import Connection

from refshard_sim.ranks.call import News, Remains
from refshard_sim.ranks.local import LocalRanks
from refshard_sim.ranks.processes import fork_server
from refshard_sim.ranks.progress import Progress


class RankAgent:
    """One child for each pool that this rank is in."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._children: dict[str, LocalRanks] = {}
        self._busy: LocalRanks | None = None

    def gpu(self) -> str:
        """The id of the GPU that this rank's children take."""
        from refshard_sim.bridge.cuda import visible_gpus

        gpus = visible_gpus()
        return gpus[int(os.environ.get("LOCAL_RANK", "0")) % len(gpus)]

    def sees(self, folder: str) -> bool:
        """Whether this rank's host has the folder, and can write to it."""
        return os.access(folder, os.W_OK)

    def start(self, pool: str, world: tuple[int, ...]) -> None:
        """Fork this rank's child, if it is among `world`, the job's ranks that make up the pool."""
        if self._rank in world:
            environment = {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "LOCAL_RANK")}
            environment |= {"RANK": str(world.index(self._rank)), "WORLD_SIZE": str(len(world))}
            self._children[pool] = LocalRanks(fork_server(), 1, f"{__name__}:serve_in", environment)

    def send(self, pool: str, call: bytes) -> None:
        """Hand the child a call. It is packed here, since import paths and folders differ by node."""
        self._busy = self._children.get(pool)
        if self._busy:
            self._busy.send(_run, (call,))

    def listen(self, seconds: float, probe: bool) -> News | None:
        """How the call ended, once, if it does so in time. Otherwise, with `probe`, how far it has got."""
        news = self._busy.listen([0], seconds, probe).get(0) if self._busy else None
        if not isinstance(news, Progress | None):
            self._busy = None
        return news

    def abandon(self) -> Remains | None:
        """Where the child stands, if it is still in its call."""
        child, self._busy = self._busy, None
        return child.abandon([0])[0] if child else None

    def stop(self, pool: str) -> None:
        """End this rank's child in a pool."""
        if pool in self._children:
            self._children.pop(pool).close()


def _run(call: bytes) -> object:
    __tracebackhide__ = True
    function, arguments = dill.loads(call)
    return function(*arguments)


def serve_in(connection: Connection, side: Connection, environment: dict[str, str | None]) -> None:
    """On a child: serve with the job's network and its own rank, in place of a local pool's."""
    from refshard_sim.ranks.worker import serve

    for name, value in environment.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    serve(connection, side)


def join_through_store(prefix: str, device: str, backend: str) -> None:
    """On a child: join the others in a default process group. They meet at the job's own store."""
    import torch
    import torch.distributed as dist

    from refshard_sim.bridge.cuda import take_gpu
    from refshard_sim.ranks.worker import reseed

    torch.set_num_threads(1)
    reseed()
    if device == "cuda":
        backend = take_gpu(int(os.environ.get("LOCAL_RANK", "0")), backend)
    store = dist.PrefixStore(prefix, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    dist.init_process_group(
        backend, store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
    )
