"""What a rank says of the order of its work. Importing this imports no torch."""

from typing import NamedTuple

from refshard_sim.ranks.sites import Site


class Hazard(NamedTuple):
    """A race, or a tensor whose memory NCCL would misread."""

    serial: int
    kind: str
    name: str
    """The op or collective at `site`."""
    message: str
    site: Site
    other: Site = Site()
    """For a race, the site of the work that may still be running."""
    detail: str = ""


class Transfer(NamedTuple):
    """One send or receive over NCCL. The peer's rank is global."""

    is_send: bool
    peer: int
    shape: tuple[int, ...]
    size: int
    """Its size in bytes."""
    order: tuple[int, ...]
    """Its dims as they lie in memory."""


class Exchange(NamedTuple):
    """An ungrouped send or receive, or a batch of them. Those of one communicator run in the order of issue."""

    serial: int
    site: Site
    group: str
    transfers: tuple[Transfer, ...]
    is_paired: bool
    """Whether it has a communicator for just these two ranks, and not the group's."""

    @property
    def name(self) -> str:
        if len(self.transfers) > 1:
            return "batch_isend_irecv"
        return "send" if self.transfers[0].is_send else "recv"
