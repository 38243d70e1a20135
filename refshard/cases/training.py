"""A case of area `training`: a small language model, and how ranks train it."""

from dataclasses import dataclass
from typing import ClassVar

from refshard.cases.state import Terse
from refshard.layout.mesh import Mesh

SINGLE_STAGE_SCHEDULES = ("GPipe", "1F1B")
LOOPED_SCHEDULES = ("LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble")
V_SCHEDULES = ("ZBVZeroBubble", "DualPipeV")
SPLITTING_SCHEDULES = ("InterleavedZeroBubble", *V_SCHEDULES)
"""These take the gradients of a stage's inputs and of its weights in separate passes."""


@dataclass(frozen=True, repr=False)
class Block(Terse):
    """`x + scale(down(activation(up(norm(x)))))`."""

    hidden: int = 2
    """The width between `up` and `down`, or attention's heads."""
    activation: str = "tanh"
    """`tanh`, `gelu` or `attention`."""
    norm: str = ""
    """`layer`, `rms`, or empty for none."""
    has_bias: bool = False
    scale: str = ""
    """A parameter that is a `scalar` or a `vector` of one element, a `buffer` that changes at each step, or empty."""
    frozen: str = ""
    """What does not train: `up`, `all`, or empty for nothing."""
    has_unused: bool = False
    """Whether it has a layer that it never calls."""
    ends_in_rrelu: bool = False
    calls: int = 1
    head_width: ClassVar[int] = 8

    @property
    def up_width(self) -> int:
        return self.hidden * 3 * self.head_width if self.activation == "attention" else self.hidden

    @property
    def down_width(self) -> int:
        return self.hidden * self.head_width if self.activation == "attention" else self.hidden


@dataclass(frozen=True, repr=False)
class Net(Terse):
    """An embedding, some blocks and a head, with a cross-entropy loss."""

    blocks: tuple[Block, ...] = (Block(),)
    vocabulary: int = 4
    width: int = 4
    is_tied: bool = False
    has_frozen_embedding: bool = False
    """One that is tied is never frozen."""

    @property
    def layers(self) -> list[str]:
        return ["embedding", *(f"blocks.{at}" for at in range(len(self.blocks))), "head"]

    @property
    def has_unused(self) -> bool:
        return any(block.has_unused and block.frozen != "all" for block in self.blocks)

    @property
    def has_buffers(self) -> bool:
        return any(block.scale == "buffer" for block in self.blocks)


@dataclass(frozen=True, repr=False)
class Plan(Terse):
    """How `stages * replicas * shards * tensor` ranks share the work. The default is one rank with plain torch."""

    data: str = ""
    """`ddp`, `fsdp1`, `fsdp2`, or empty for no data parallelism."""
    replicas: int = 1
    shards: int = 1
    context: int = 1
    """How many neighbours among the `replicas * shards` cut one batch's sequence between them."""
    rotation: str = "allgather"
    """How those pass keys and values on: `allgather` or `alltoall`."""

    tensor: int = 1
    tensor_style: str = ""
    """What passes between modules under tensor parallelism: `local` tensors or a `dtensor`. Empty without it."""
    splits_sequence: bool = False
    splits_loss: bool = False
    embedding_dim: int = 0
    """Whether tensor parallelism cuts the embedding by token, or by feature."""

    stages: int = 1
    schedule: str = ""
    """A name for torch's `get_schedule_class`."""
    microbatches: int = 1
    scales_loss: bool = False
    """Whether the loss is divided by the microbatches. Else the schedule divides the gradients."""
    declares_shapes: bool = False
    """Whether stages are given examples of their inputs and outputs. Else torch runs them to find out."""

    units: str = "root"
    """What FSDP wraps beside the root: `blocks`, their `layers` too, or each one's up and down as `pairs`."""
    reshard: bool | int = True
    """`reshard_after_forward`."""
    prefetch: str = ""
    """`forward`, `backward`, `both`, or empty for no explicit prefetching."""
    shard_dim: int = 0
    """Of the matrices that FSDP2's ranks divide there."""
    offloads: bool = False
    flattens: bool = False
    """FSDP1 without `use_orig_params`."""
    has_bucket_views: bool = False
    has_static_graph: bool = False
    has_small_buckets: bool = False
    reduces_wide: bool = False
    """Whether mixed precision reduces in the parameters' own dtype."""

    accumulation: int = 1
    skips: str = ""
    """What all passes of a step but the last leave out: `sync`, `sync+reshard` or `all-reduce`."""
    recompute: str = ""
    """`plain`, `reentrant`, `selective`, or empty for no recomputation."""
    recomputes_outside: bool = False
    """Whether the model calls `checkpoint` around each block, and so around FSDP's hooks. Else a wrapper is inside."""
    compiles: str = ""
    """What is compiled, with the backend `aot_eager`: `blocks`, the `whole` model, or empty for nothing."""
    evaluates: str = ""
    """Where a forward pass without gradients comes: `after` the optimizer's step, `before` it, or empty for nowhere."""

    @property
    def world_size(self) -> int:
        return self.stages * self.replicas * self.shards * self.tensor

    @property
    def is_parallel(self) -> bool:
        return self != Plan()

    @property
    def batches(self) -> int:
        """How many ranks have different samples."""
        return self.replicas * self.shards // self.context

    @property
    def mesh(self) -> Mesh:
        return Mesh((self.stages, self.replicas, self.shards, self.tensor), ("stage", "replica", "shard", "tensor"))

    @property
    def stage_ranks(self) -> list[int]:
        """Each stage's place along the mesh's first dim."""
        forwards = list(range(self.stages))
        if self.schedule in V_SCHEDULES:
            return forwards + forwards[::-1]
        return forwards * (2 if self.schedule in LOOPED_SCHEDULES else 1)


@dataclass(frozen=True, repr=False)
class TrainingCase(Terse):
    """Three steps. With a `save`, the last is taken by a new model under `next_plan`, from a checkpoint."""

    net: Net = Net()
    plan: Plan = Plan()
    rows: int = 1
    """The samples of one step, over all ranks."""
    length: int = 2
    optimizer: str = "SGD"
    """`SGD`, `AdamW`, `Adagrad` or `RMSprop`. Each has weight decay, and keeps some state."""
    kernel: str = ""
    """`foreach`, `fused`, or empty for the optimizer's plain loop."""
    clips: str = ""
    """The norm by which gradients are clipped: `2`, `inf`, or empty for no clipping."""
    keeps_gradients: bool = False
    """Whether `zero_grad` zeroes them, and does not drop them."""
    precision: str = ""
    """FSDP's mixed precision, `float32` over float64 or `bfloat16` over float32; `autocast` to bfloat16; or empty."""
    device: str = "cpu"
    save: str = ""
    """`sharded`, `flattened`, `async`, `full` on every rank, `broadcast` from rank 0, or empty for no save.

    That loads the model and the optimizer in a call each, and `broadcast-together` in one.
    """
    next_plan: Plan = Plan()

    @property
    def dtype(self) -> str:
        """Of the parameters that the optimizer has."""
        return "float64" if self.precision == "float32" else "float32"

    @property
    def is_broadcast(self) -> bool:
        return self.save.startswith("broadcast")

    @property
    def has_full_state(self) -> bool:
        return self.save == "full" or self.is_broadcast

    @property
    def has_flat_state(self) -> bool:
        return self.save == "flattened" or (self.save == "async" and any(plan.stages > 1 for plan in self.plans))

    @property
    def legs(self) -> list[tuple[Plan, range]]:
        """Each plan, with its steps."""
        return [(self.plan, range(2)), (self.next_plan, range(2, 3))] if self.save else [(self.plan, range(3))]

    @property
    def plans(self) -> list[Plan]:
        return [plan for plan, _ in self.legs]


def stage_layers(net: Net, plan: Plan) -> list[list[str]]:
    """The layers of each stage, dealt out as evenly as can be."""
    layers, count = net.layers, len(plan.stage_ranks)
    return [layers[stage * len(layers) // count : (stage + 1) * len(layers) // count] for stage in range(count)]
