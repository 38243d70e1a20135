"""A model's parameters and buffers, and the unit of FSDP that each falls in."""

from collections.abc import Iterator
from typing import NamedTuple

from refshard.cases.training import Block, Net, Plan

ROOT = ""


class ModelTensor(NamedTuple):
    layer: str
    module: str
    kind: str
    """`weight` or `bias`."""
    shape: tuple[int, ...]
    tensor_dim: int | None = None
    """The dim that tensor parallelism cuts."""
    is_frozen: bool = False
    is_used: bool = True
    is_buffer: bool = False

    @property
    def name(self) -> str:
        return f"{self.module}.{self.kind}"

    @property
    def has_gradient(self) -> bool:
        return self.is_used and not (self.is_frozen or self.is_buffer)


def tensors_of(net: Net, plan: Plan) -> list[ModelTensor]:
    """In the order of `named_parameters`. A tied head has none of its own."""
    table = net.vocabulary, net.width
    tensors = [ModelTensor("embedding", "embedding", "weight", table, plan.embedding_dim, net.has_frozen_embedding)]
    for at, block in enumerate(net.blocks):
        tensors += _of_block(f"blocks.{at}", block, net.width)
    return tensors if net.is_tied else [*tensors, ModelTensor("head", "head", "weight", table, 0)]


def _of_block(layer: str, block: Block, width: int) -> Iterator[ModelTensor]:
    def tensor(module: str, kind: str, shape: tuple[int, ...], dim: int | None = None) -> ModelTensor:
        is_frozen, is_buffer = block.frozen in ("all", module), module == "scale" and block.scale == "buffer"
        return ModelTensor(layer, f"{layer}.{module}", kind, shape, dim, is_frozen, module != "unused", is_buffer)

    if block.norm:
        yield tensor("norm", "weight", (width,))
    if block.norm == "layer":
        yield tensor("norm", "bias", (width,))
    yield tensor("up", "weight", (block.up_width, width), 0)
    if block.has_bias:
        yield tensor("up", "bias", (block.up_width,), 0)
    yield tensor("down", "weight", (width, block.down_width), 1)
    if block.has_bias:
        yield tensor("down", "bias", (width,))
    if block.scale:
        yield tensor("scale", "weight", {"scalar": (), "vector": (1,), "buffer": (width,)}[block.scale])
    if block.has_unused:
        yield tensor("unused", "weight", (3, width))


def units_of(net: Net, plan: Plan) -> dict[str, list[ModelTensor]]:
    """The parameters that FSDP gathers together, by the module that it wraps for them."""
    units: dict[str, list[ModelTensor]] = {}
    for tensor in tensors_of(net, plan):
        if not tensor.is_buffer:
            units.setdefault(_unit_of(tensor, net, plan), []).append(tensor)
    return units


def _unit_of(tensor: ModelTensor, net: Net, plan: Plan) -> str:
    if tensor.layer in ("embedding", "head"):
        return tensor.layer if plan.units == "layers" and not net.is_tied else ROOT
    if plan.units in ("layers", "pairs") and tensor.module.endswith((".up", ".down")):
        return tensor.module if plan.units == "layers" else f"{tensor.layer}.up"
    return ROOT if plan.units == "root" else tensor.layer
