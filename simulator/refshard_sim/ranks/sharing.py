"""Real NCCL among more ranks than there are GPUs.

NCCL refuses two ranks on one GPU only if they are on one host, and takes a rank's host from NCCL_HOSTID. No GPU has
tried this, so it is used only once a probe has passed.
"""

import functools

from refshard.errors import UnavailableError
from refshard_sim.ranks.pool import Pool

_PROBE_SECONDS = 60.0


def sharing_variables(rank: int) -> dict[str, str]:
    """The variables that make NCCL take each rank for a host of its own, reached over loopback sockets."""
    return {"NCCL_HOSTID": f"refshard-{rank}", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


@functools.cache
def can_share_gpus(gpus: int) -> bool:
    """Whether NCCL reduces and sends rightly among one more rank than this host's `gpus`."""
    size = gpus + 1
    try:
        with Pool(size, "cuda", "nccl") as pool:
            outcome = pool.run(_probe, timeout=_PROBE_SECONDS)
    except UnavailableError:
        return False
    return outcome.ok and outcome.values == [(sum(range(size)), (rank - 1) % size) for rank in range(size)]


def _probe() -> tuple[int, int]:
    """The sum of the ranks, and the rank before this one. It imports on the rank, to keep torch out of the parent."""
    import torch
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    total, mine, theirs = (torch.tensor([rank], device="cuda") for _ in range(3))
    dist.all_reduce(total)
    ring = [dist.P2POp(dist.isend, mine, (rank + 1) % size), dist.P2POp(dist.irecv, theirs, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return total.item(), theirs.item()
