"""This rank's process groups: where their members meet, and how far it has got in each."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from refshard_sim.bridge.private import private

GROUP_CREATOR = "_new_process_group_helper"
"""The function in which a rank waits for the other members of a new group."""


def process_groups() -> dict[str, dist.ProcessGroup]:
    """The groups that this rank belongs to, oldest first, by a name on which all members agree."""
    return {name: group for group, name in list(private("distributed_c10d:_world").pg_names.items())}


def groups_begun() -> int:
    """How many groups this rank has begun to create, those that it does not belong to included."""
    return int(private("distributed_c10d:_world").group_count)


def operations_issued(group: dist.ProcessGroup) -> int:
    """How many collectives, sends and receives this rank has issued on `group`."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # A backend that keeps no count, such as the fake one.
        return 0


def meet_through_file(path: str) -> None:
    """Make `init_process_group` meet in a file, where torch's would listen on every interface or call another host."""
    generations = Counter[int | None]()

    def rendezvous(url: str, **_: object) -> Iterator[tuple[dist.Store, int, int]]:
        given = dict(parse_qsl(urlparse(url).query))  # The caller's `rank=` and `world_size=`.
        rank, world_size = (int(given.get(name) or os.environ[name.upper()]) for name in ("rank", "world_size"))
        generations[port := urlparse(url).port] += 1
        yield dist.FileStore(f"{path}.{port}.{generations[port]}", world_size), rank, world_size

    private("rendezvous:_rendezvous_handlers").update(env=rendezvous, tcp=rendezvous)


def forbid_meeting(refuse: Callable[[], object]) -> None:
    """Call `refuse` in place of any rendezvous."""
    handlers = private("rendezvous:_rendezvous_handlers")
    handlers.update(dict.fromkeys(handlers, lambda *_, **__: refuse()))
