"""A race in words: its two lines, their streams, the tensor, and the wait that is missing."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from refshard_sim.capture.races.memory import Freed, Memory, Use
from refshard_sim.capture.races.trails import describe_trail, list_trail
from refshard_sim.ranks.sites import is_hidden
from refshard_sim.standin.lanes import HOST_LANE
from refshard_sim.standin.locations import storage_of


def describe_race(tensor: Any, memory: Memory, later: Use, writes: bool, earlier: Use, has_written: bool) -> str:
    return (
        f"{_doer(later)} {'writes' if writes else 'reads'} {_describe_tensor(tensor, memory)}, "
        f"on {later.lane.name}, while {_still(earlier, has_written)}. {_missing_wait(later, earlier)}"
    )


def describe_refill(tensor: Any, memory: Memory, noticed: Use, copy: Use) -> str:
    return (
        f"Before {describe_trail(noticed.trail)}, the host writes to {_describe_tensor(tensor, memory)}, through a "
        f"numpy array, while {_still(copy, is_write=False)}. {_missing_wait(noticed, copy)}"
    )


def describe_reuse(later: Use, freed: Freed) -> str:
    used = freed.use.lane.name
    return (
        f"{_doer(later)} writes to new memory on {later.lane.name}. That may be the memory of the tensor "
        f"that was made at {describe_trail(freed.made)} and freed at "
        f"{describe_trail(freed.freed)}, while {_still(freed.use, freed.is_write)}. Before it is freed, call its "
        f"record_stream() with {used}, or make {freed.home.name} wait for that."
    )


def list_stacks(later: Use, earlier: Use) -> str:
    """Both calls' stacks, if a library makes either. Otherwise the message has said all there is."""
    if max(len(later.trail), len(earlier.trail)) < 2:
        return ""
    return "\n".join(["The earlier call:", *list_trail(earlier.trail), "The later call:", *list_trail(later.trail)])


def _describe_tensor(tensor: Any, memory: Memory) -> str:
    what = _name_of(tensor) or (f"the tensor made at {describe_trail(memory.made)}" if memory.made else "a tensor")
    return f"{what}, {str(tensor.dtype).removeprefix('torch.')}[{'x'.join(map(str, tensor.shape))}]"


def _doer(use: Use) -> str:
    return f"{use.name} at {describe_trail(use.trail, use.forward)}"


def _still(use: Use, is_write: bool) -> str:
    return f"{_doer(use)} may still be {'writing' if is_write else 'reading'} it on {use.lane.name}"


def _missing_wait(later: Use, earlier: Use) -> str:
    waiter = later.issued_on or later.lane
    if earlier.lane.kind != "stream":
        is_per_stream = earlier.lane.kind == "nccl" and waiter is not HOST_LANE
        where = f", with {waiter.name} current" if is_per_stream else ""
        return f"Call wait() on that {earlier.name}'s work first{where}."
    if waiter.kind != "stream":
        return f"Call synchronize() first, on {earlier.lane.name} or on an event that it records after the copy."
    return f"Make {waiter.name} wait for {earlier.lane.name} between the two, with wait_stream() or an event."


def _name_of(tensor: Any) -> str | None:
    """A name for the tensor: that of the parameter or variable that holds it, or that shares its memory."""
    storage, stretch = storage_of(tensor), (tensor.storage_offset(), tensor.numel())
    named = [(name, getattr(tensor, "_local_tensor", tensor)) for name, tensor in _named_tensors()]
    named = [(name, tensor) for name, tensor in named if storage_of(tensor) is storage]
    if same := [name for name, tensor in named if (tensor.storage_offset(), tensor.numel()) == stretch]:
        return same[0]
    name, largest = max(named, key=lambda pair: pair[1].numel(), default=(None, tensor))
    return name and f"{'a part of' if largest.numel() > tensor.numel() else 'the buffer that holds'} {name}"


def _named_tensors() -> Iterator[tuple[str, Any]]:
    modules = [
        found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module) and "_modules" in vars(found)
    ]
    children = {id(child) for module in modules for child in module._modules.values()}
    for root in (module for module in modules if id(module) not in children):
        for path, module in torch.nn.Module.named_modules(root):
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield (whole := f"{path}.{name}".removeprefix(".")), tensor
                    if tensor.is_leaf and tensor.grad is not None:
                        yield f"the gradient of {whole}", tensor.grad
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if not is_hidden(frame.f_code.co_filename):
            variables = list(frame.f_locals.items())
            yield from ((f"`{name}`", value) for name, value in variables if issubclass(type(value), torch.Tensor))
