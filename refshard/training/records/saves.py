"""The channels for what a script saves, and the files that the ranks' saves and renames leave."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from refshard.training.records.reader import Record
from refshard.training.records.schema import Place, Stored

SAVES, RENAMES = "saves", "renames"


@dataclass(frozen=True)
class SavedTensor:
    key: str
    stored: Stored
    offsets: tuple[int, ...] = ()
    whole_shape: tuple[int, ...] = ()
    """With `offsets`, for a shard of a `ShardedTensor`."""


@dataclass(frozen=True)
class Save:
    """A file that one rank wrote, or the folder of a distributed checkpoint that it coordinated."""

    step: int
    place: Place | None
    site: str
    """A hash of the script's call stack."""
    path: str
    """The host and the absolute path. A buffer in memory has a made-up one."""
    name: str
    """The path as the user knows it."""
    time: int
    """In nanoseconds. It only orders saves and renames."""
    tensors: tuple[SavedTensor, ...] = ()
    """Its tensors of floats, other than an optimizer's state."""
    unread: dict[str, str] = field(default_factory=dict)
    """Why each other key that may hold weights was not recorded. The key is empty if none could be listed."""
    is_collective: bool = False
    generators: tuple[str, ...] = ()
    """In a run that is to be resumed, some bytes of the state of each of torch's generators, in hex."""

    @property
    def is_file(self) -> bool:
        return ":" in self.path


@dataclass(frozen=True)
class FileRename:
    """Of a file or a folder."""

    step: int
    old_path: str
    path: str
    name: str
    time: int


class Written(NamedTuple):
    rank: int
    save: Save


def saves_by_step(record: Record) -> dict[int, list[Written]]:
    """Each rank's last save to each path, under the name that it has once the step's renames are done."""
    renames = sorted(
        (rename for own in record.channel(RENAMES, FileRename) for rename in own), key=lambda one: one.time
    )
    found: dict[int, dict[tuple[int, str], Written]] = defaultdict(dict)
    for rank, saves in enumerate(record.channel(SAVES, Save)):
        for save in saves:
            for rename in renames:
                is_moved = f"{save.path}/".startswith(f"{rename.old_path}/")
                if is_moved and rename.step == save.step and rename.time >= save.time:
                    below = save.path.removeprefix(rename.old_path)
                    save = replace(save, path=rename.path + below, name=rename.name + below)
            found[save.step][rank, save.path] = Written(rank, save)
    return {step: list(found[step].values()) for step in sorted(found)}
