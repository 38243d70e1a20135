"""Finding copies of a model that are no modules: a moving average in a dict or a list of tensors."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from refshard.training.records.schema import Declared
from refshard_sim.bridge.training import local_of
from refshard_sim.capture.training.modules import script_variables
from refshard_sim.capture.training.slots import TensorSlot, has_values


def copies_of(slots: Sequence[TensorSlot], has_trained: bool) -> Iterator[TensorSlot]:
    """The copies of the model among the script's variables and their attributes.

    Sums of gradients and moments are shaped like a copy too. But they start as constants, and later have other values
    than the parameters.
    """
    trained = [slot for slot in slots if slot.is_trained and slot.declared.in_module]
    masters = {id(link.tensor) for slot in slots for link in slot.links}
    seen = set()
    for title, container in _containers():
        if id(container) in seen:
            continue
        seen.add(id(container))
        pairs = [(key, slot) for key, slot in _paired(container, trained) if id(container[key]) not in masters]
        pairs = [(key, slot) for key, slot in pairs if _is_own_memory(container[key], slot.tensor())]
        if any(_is_copy(container[key], slot.tensor() if has_trained else None) for key, slot in pairs):
            declared = Declared("parameter", in_module=False, is_spare=True)
            for key, slot in pairs:
                yield TensorSlot(
                    f"{title}.{slot.name}", declared, functools.partial(_entry, container, key), slot.sharding
                )


def _containers() -> Iterator[tuple[str, Any]]:
    for name, value in script_variables():
        is_holder = not isinstance(value, type | ModuleType | Optimizer | torch.Tensor) and "__dict__" in dir(
            type(value)
        )
        attributes = (
            {key: item for key, item in vars(value).items() if not str(key).startswith("_")} if is_holder else {}
        )
        for title, found in [(name, value), *((f"{name}.{key}", item) for key, item in attributes.items())]:
            if isinstance(found, dict | list) and found:
                first = next(iter(found.values())) if isinstance(found, dict) else found[0]
                if isinstance(first, torch.Tensor):
                    yield title, found


def _paired(container: Any, trained: Sequence[TensorSlot]) -> list[tuple[Any, TensorSlot]]:
    """Pair a container's keys with parameters: a list by order, and a dict by name, without wrappers' prefixes."""
    if not isinstance(container, Mapping):
        return list(enumerate(trained)) if len(container) == len(trained) else []
    by_name = {slot.name: slot for slot in trained}
    pairs = []
    for key in container if len(container) <= 4 * len(trained) + 64 else ():
        words = key.split(".") if isinstance(key, str) else []
        endings = (".".join(words[at:]) for at in range(len(words)))
        if name := next((ending for ending in endings if ending in by_name), None):
            pairs.append((key, by_name[name]))
    return pairs


def _is_own_memory(copy: Any, parameter: torch.Tensor | None) -> bool:
    """Whether `copy` is shaped like the parameter, in memory of its own. A state dict's tensors are not."""
    if not (isinstance(copy, torch.Tensor) and has_values(copy) and copy.is_floating_point()) or parameter is None:
        return False
    ours, theirs = local_of(copy), local_of(parameter)
    is_alike = type(ours) is type(theirs) is torch.Tensor and ours.layout == theirs.layout == torch.strided
    return is_alike and ours.shape == theirs.shape and ours.data_ptr() != theirs.data_ptr()


def _is_copy(copy: torch.Tensor, parameter: torch.Tensor | None) -> bool:
    """Whether it is no constant, and has the values of `parameter` if that is given."""
    with torch._C._DisableTorchDispatch():
        ours, theirs = (
            local_of(one).reshape(-1)[:64].cpu() for one in (copy, copy if parameter is None else parameter)
        )
        return len(ours.float().unique()) > 1 and torch.equal(ours, theirs.to(ours.dtype))


def _entry(container: Any, key: Any) -> torch.Tensor | None:
    """The tensor at `key` now. The script may put a new one there at each step, or empty the container."""
    found = container.get(key) if isinstance(container, dict) else next(iter(container[key : key + 1]), None)
    return found if isinstance(found, torch.Tensor) else None
