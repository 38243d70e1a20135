"""What ranks send to the oracle. A rank numbers its records in `serial`."""

from typing import Any, NamedTuple

from refshard_sim.bridge.collective_calls import CollectiveCall
from refshard_sim.bridge.snapshots import Form, Route, Snapshot
from refshard_sim.capture.races.records import Exchange, Hazard
from refshard_sim.ranks.sites import Site

RANDOM = "random values"
UNREAD = "values that the op ignores"
UNSETTLED = "values that may yet be overwritten"


class Origin(NamedTuple):
    """Identifies a DTensor across ranks: a hash of the stack that made it, and its number among that stack's."""

    stack: int
    number: int


class Slot(NamedTuple):
    """Stands for one of an operation's `inputs` among its arguments."""

    position: int


class MemoryFormat(NamedTuple):
    """Stands for a `torch.memory_format` among an operation's arguments. Those pickle under the wrong module."""

    name: str


class Operation(NamedTuple):
    """One rank's part in something that the ranks of a mesh do together."""

    serial: int
    category: str
    """`op`, `redistribute`, `from_local`, `to_local`, `fsdp_gather`, `fsdp_reduce`, or a failed `save` or `load`."""
    name: str
    site: Site
    members: tuple[int, ...]
    arguments: tuple[Any, Any]
    inputs: list[Snapshot]
    outputs: list[Any]
    """Snapshots, and results that are not tensors."""
    routes: tuple[Route, ...] = ()
    """The redistributes that it made."""
    origins: tuple[Origin | None, ...] = ()
    """One for each input that is a DTensor."""
    gap: str | None = None
    """Why its values cannot be checked, where the rank knows."""
    kernels: str = "cpu"
    """The kernels that it ran with: `cpu`, `cuda`, or `tf32` for CUDA's with TF32 allowed."""

    @property
    def size(self) -> int:
        """The bytes of tensor data that it carries."""
        return sum([len(tensor.data) for tensor in self.inputs + self.outputs if isinstance(tensor, Snapshot)])

    def without_values(self, gap: str = UNREAD) -> "Operation":
        """The record without its tensors' data, fit to be kept."""

        def strip(values: list[Any]) -> list[Any]:
            return [value._replace(data=b"", gap=gap) if isinstance(value, Snapshot) else value for value in values]

        return self._replace(inputs=strip(self.inputs), outputs=strip(self.outputs))


class Collective(NamedTuple):
    """A collective, send or receive that is about to be issued. The rank waits until it may."""

    serial: int
    site: Site
    call: CollectiveCall
    subscripts: str = ""
    """The string keys that its line uses: `name='bias'`."""

    @property
    def name(self) -> str:
        return self.call.kind


class Alert(NamedTuple):
    """A finding that one rank can make alone."""

    serial: int
    kind: str
    message: str
    operation: Operation
    """Where the trouble began, without values."""


class ShardComparison(NamedTuple):
    """One rank's part of a tensor, held against a checkpoint. With no `problem` and no `gap`, they are equal."""

    form: Form | None = None
    problem: str | None = None
    gap: str | None = None
    is_damaged: bool = False


class CheckpointUse(NamedTuple):
    """A save or a load, sent by the first of the ranks that took part."""

    serial: int
    site: Site
    direction: str
    folder: str
    comparisons: dict[str, dict[int, ShardComparison]]
    """By key and rank."""

    @property
    def name(self) -> str:
        return f"dcp.{self.direction}"


class End(NamedTuple):
    """A rank's last record."""

    serial: int
    raised: bool
    operation: Operation | None
    """The operation that raised, if one did."""
    records: int = 0
    """How many were sent before this one, which shows whether any was lost."""
    met: tuple[str, ...] = ()
    """The silent defects of torch's that the script met, which no single op shows."""


Record = Operation | Collective | Alert | CheckpointUse | Hazard | Exchange | End
