"""What a record's JSON files say. notes/reference/training-records.md describes the format."""

from dataclasses import dataclass, field, replace
from pathlib import Path

FORMAT = "refshard training record"
VERSION = 1
TAIL = "tail"
"""The channel of what a rank takes in after its last step, as for an evaluation."""
NO_GRAD = " no_grad"
"""Ends the site of an input that is made with gradients off."""
MASTER = "the master copy"
"""The key under which a check of resuming records master weights among an optimizer's state."""
START = 0
"""The step whose values are those before any update."""


@dataclass(frozen=True)
class Place:
    """A line of the user's code."""

    file: str
    line: int


@dataclass(frozen=True)
class Sharding:
    """How torch says that a rank's tensor is a part of a larger one."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...] = ()
    mesh_shape: tuple[int, ...] = ()
    placements: str = ""
    """A DTensor's placements, in our notation."""
    span: tuple[int, ...] = ()
    """For a piece of a flat buffer, its start and stop in the flattened tensor."""


@dataclass(frozen=True)
class Stored:
    """One rank's tensor, and where among that rank's files its values lie."""

    step: int
    file: int
    key: str
    shape: tuple[int, ...]
    dtype: str
    sharding: Sharding | None = None


@dataclass(frozen=True)
class Share:
    """The part of a whole tensor that a framework says a rank's plain tensor is."""

    shape: tuple[int, ...]
    dim: int = 0
    spans: tuple[tuple[int, ...], ...] = ()
    """Starts and stops along `dim`: several for a fused tensor, and none if the rank has all of it."""
    is_tied: bool = False
    """Whether it is a copy of another module's tensor, which `Declared.layer_name` then names."""


@dataclass(frozen=True)
class Declared:
    """A parameter or buffer, as a rank has it."""

    kind: str
    """`parameter` or `buffer`."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied tensor."""
    persistent: bool = True
    partition_dim: int | None = None
    partition_stride: int = 1
    in_module: bool = True
    """False for a tensor that only an optimizer holds."""
    is_watched: bool = False
    """Whether `RecordedStep.own_gradients` has it in every step in which autograd reaches it."""
    layer_name: str | None = None
    """Its name in the whole model, where an adapter knows that a rank counts its layers or its experts from 0."""
    is_optimized: bool = False
    """Whether an optimizer holds it, or a copy of it."""
    needs_gradient: bool = False
    is_spare: bool = False
    """Whether it belongs to a model that the script has neither called nor optimized, such as a moving average."""
    is_gathered: bool = False
    """Whether FSDP shards it, and gathers it for each use."""
    share: Share | None = None


@dataclass(frozen=True)
class Draw:
    """One call of a random op."""

    site: str
    """A hash of the script's call stack."""
    values: str
    """A hash of the shape and the first few results."""


@dataclass(frozen=True)
class StartOrigin:
    """How a tensor got its starting value."""

    kinds: tuple[str, ...]
    """Some of `drawn`, `loaded`, `computed` (from constants), `unset` (never written) and `received` (from a rank)."""
    draws: tuple[Draw, ...] = ()
    drawn_at: Place | None = None
    restored_at: Place | None = None
    """The call of `load_state_dict` that put it in the place of other values."""


@dataclass(frozen=True)
class Update:
    """The optimizer's part in one parameter's step."""

    place: Place | None
    settings: dict[str, str]
    gradients: tuple[Stored, ...]
    optimizer: str = ""
    """The name of the optimizer's class."""
    may_reduce: bool = False
    """Whether its step is the script's own code, which can communicate."""
    has_overflowed: bool = False
    """Whether a gradient scaler found infinities here."""
    is_skipped: bool = False
    """Whether the scaler skipped the update. A run that follows another skips where that one did."""
    base_rate: str = ""
    """The learning rate that the optimizer was built with."""
    is_premade: bool = False
    """Whether a framework has put the update itself in the gradient's place."""


@dataclass(frozen=True)
class OptimizerState:
    """What the optimizer keeps for one parameter, once the step is over."""

    tensors: dict[str, tuple[Stored, ...]]
    """The entries that have a value for each element of the parameter."""
    counts: dict[str, int]


@dataclass
class Activation:
    """A tensor that entered or left a module, and the gradient that came back to it."""

    module: str
    point: str
    """`input` or `output`."""
    path: str
    """Its place among the module's results."""
    call: int
    """Which of the step's top-level calls it was a part of."""
    is_top: bool
    place: Place | None
    value: Stored
    gradient: Stored | None = None
    backward_order: int = 0


@dataclass
class ModuleCall:
    """A call of a module from outside any other."""

    module: str
    arguments: dict[str, Stored] = field(default_factory=dict)
    """The tensors that are data, or need no gradient."""
    modules: list[str] = field(default_factory=list)
    """Every module that it ran, itself included, in order."""
    targets: list[Stored] = field(default_factory=list)
    """What loss functions held its results against."""


@dataclass(frozen=True)
class Batch:
    """The tensors that a `DataLoader` gave."""

    loader: int
    tensors: dict[str, Stored]
    indices: tuple[int, ...] = ()
    """The indices of its samples, if the loader did more than stack their tensors."""
    contents: str = ""
    """Where there are indices, a hash of the batch's arrays, numbers and texts."""


class InputKind:
    """How an input is made."""

    DRAWN, PERMUTED, SAMPLED = DRAWS = "drawn", "permuted", "sampled"
    """What is sampled is drawn by a model's own probabilities, with gradients off."""
    PICKED = "picked"
    """Cut from other data, or put together from it."""
    IMPORTED = "imported"
    """From numpy or a list."""
    FILLED = "filled"


class Given:
    """What the reference was given in place of one of its own inputs."""

    OWN = ""
    ALIKE = "alike"
    """The values that all ranks had."""
    JOINED = "joined"
    """The ranks' values, in their order along the first dim."""
    REPEATED = "repeated"
    """The values that all ranks had, once for each rank's batch."""
    GUESSED = "guessed"
    """The ranks' values, in an order or with a padding that may not be the script's."""


@dataclass(frozen=True)
class Occasion:
    """One call of an op, named so that another run of the script can find its own."""

    kind: str
    site: str
    place: Place | None
    settings: str
    """A draw's bounds, mean and the like."""
    after: int
    """The last step in which an optimizer has had its turn."""
    index: int
    """Its number among the calls at this site since step `after`."""
    total: int
    """Its number among all the calls at this site."""
    is_early: bool
    """Whether training has yet to begin."""
    rollout: int = 0
    """For sampled tokens: which of this site's rollouts since `after`. A training call or a new batch ends one."""
    position: int = 0
    """Its number among the draws of that rollout."""

    @property
    def is_drawn(self) -> bool:
        return self.kind in InputKind.DRAWS

    def of_item(self, at: int) -> "Occasion":
        """The occasion of one item, for an op that gives a list."""
        return replace(self, site=f"{self.site} [{at}]")


@dataclass(frozen=True)
class Input:
    """Random numbers, or data that the script has cut out, on their way to the model or its loss."""

    occasion: Occasion
    value: Stored
    given: str
    chances: Stored | None = None
    """For sampled tokens, the probability that this run's model gave each."""


@dataclass(frozen=True)
class Divisor:
    """A number that the script divides a loss or a gradient by."""

    place: Place | None
    value: str


@dataclass
class RecordedStep:
    """One rank's part of one optimizer step."""

    values: dict[str, Stored] = field(default_factory=dict)
    """Parameters and buffers, once the step is over."""
    late: list[str] = field(default_factory=list)
    """Parameters whose values arrived during the next forward pass, and were read after it."""
    touched_last: list[str] = field(default_factory=list)
    """Parameters that the script wrote to between its last step and its end, as it does after no other step."""
    updates: dict[str, Update] = field(default_factory=dict)
    states: dict[str, OptimizerState] = field(default_factory=dict)
    """At the start of a resumed run, what each optimizer had before its first step."""
    loss_scale: str = ""
    origins: dict[str, StartOrigin] = field(default_factory=dict)
    """At the start: how each tensor got its value, if that was traced."""
    unused_draws: list[Draw] = field(default_factory=list)
    """At the start: draws that went into no parameter or buffer, or were overwritten there."""
    own_gradients: dict[str, Stored] = field(default_factory=dict)
    """Evenly spaced elements of what autograd gave each parameter here, before any reduction."""
    gradient_terms: dict[str, Stored] = field(default_factory=dict)
    """The same elements, in a row for each backward pass, where there were several."""
    activations: list[Activation] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    choices: list[Stored] = field(default_factory=list)
    """What routers chose from. Each row has a few features of a token, and then its scores."""
    divisors: dict[str, Divisor] = field(default_factory=dict)
    """The first divisor at each site."""
    is_feed_guessed: bool = False
    """Whether a batch was given that may not be what the script would have made, or a draw was too large to record."""
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """This rank's process groups. One that has no name is keyed `#0`, `#1`..."""
    random_modules: list[str] = field(default_factory=list)
    """Modules that drew random numbers, though dropout was off."""
    drawn_to: str = ""
    """A hash of where the random generators stand at the optimizer's step, if they moved after the first call."""
    narrow_types: list[str] = field(default_factory=list)
    """The floats of under 32 bits that it reduced over ranks or, if its rounding is disturbed, computed in."""
    dropout: dict[str, str] = field(default_factory=dict)
    """The highest rate of dropout that each module asked for. It is 0 in evaluation mode."""
    unrecorded: dict[str, str] = field(default_factory=dict)
    """Why each of these tensors could not be copied."""
    has_meshes: bool = False
    """Whether the script has made a `DeviceMesh`, and so may have DTensors."""
    is_redrawn: bool = False
    """Whether the script built its model again before this step, and drew new weights for it."""
    is_trimmed: bool = False
    """Whether activations were left out for their size."""

    @property
    def is_skipped(self) -> bool:
        """Whether a gradient scaler skipped every update. Such a step does not count among those asked for."""
        return bool(self.updates) and all(update.is_skipped for update in self.updates.values())


@dataclass(frozen=True)
class Header:
    """What one rank ran, and the tensors that it started with."""

    format: str
    version: int
    rank: int
    world_size: int
    torch: str
    tf32: bool
    tensors: dict[str, Declared]
    steps_asked: int = 0
    """0 in a record that does not say."""
    final_step: int | None = None
    """The last step, once the script has come to its own end."""
    epoch_ends: tuple[tuple[int, ...], ...] = ()
    """For each `DataLoader`, how many batches it had given each time that it ran out."""
    loader_lengths: tuple[int, ...] = ()
    """What `len` gave for each dataset's loader, in the order in which the script asked."""


def rank_folder(record: Path, rank: int) -> Path:
    return record / f"rank-{rank:05}"


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step:04}.json"


def tensor_file(folder: Path, step: int, file: int) -> Path:
    return folder / f"step-{step:04}-{file:04}.safetensors"


def header_file(folder: Path) -> Path:
    return folder / "header.json"


def channel_file(folder: Path, channel: str) -> Path:
    return folder / f"{channel}.jsonl"


def sample_stride(size: int) -> int:
    """The spacing of the elements in `RecordedStep.own_gradients`."""
    return max(1, size // 64) | 1
