"""Tracing how each tensor gets its value while a script builds its model: drawn, loaded, computed, or never set.

Every op passes its inputs' sources on to its results. They are kept by stretch of memory, since DDP, FSDP and ZeRO
move parameters of every origin through one flat buffer:

    flat buffer   | drawn at line 12 | computed | loaded |
"""

import bisect
import functools
import hashlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from refshard.training.records.schema import Draw, Place, StartOrigin
from refshard_sim.bridge.op_facts import leaves
from refshard_sim.bridge.patching import intercept
from refshard_sim.bridge.snapshots import ASYNC_TENSOR, DTYPE_NAMES
from refshard_sim.bridge.training import EagerMode, keep_mode, local_of
from refshard_sim.capture.training.modules import caller
from refshard_sim.ranks.sites import fingerprint, stack_from

_MOST_SOURCES = 16
_MOST_DRAWS_AT_A_SITE = 4096
_HASHED_VALUES = 8
_COPIES = ("copy_", "clone", "_to_copy", "lift_fresh_copy", "alias_copy")
_WRITE_NOTHING = ("set_", "resize_", "resize_as_", "detach_", "record_stream", "wait_tensor", "send", "barrier")


class _Source(NamedTuple):
    kind: str
    draw: Draw | None = None
    drawn_at: Place | None = None
    restored_at: Place | None = None
    garbage: str = ""
    """For memory that is not set, a hash of what it held."""


Sources: TypeAlias = frozenset[_Source]
Stretch: TypeAlias = tuple[int, int, Sources]
"""The start and stop of some elements, or of some bytes, and where their values came from."""
_COMPUTED, _LOADED, _RECEIVED = (frozenset({_Source(kind)}) for kind in ("computed", "loaded", "received"))


class _Memory:
    """One storage's stretches, in bytes. Bytes that no op was seen to write came from outside torch: from a file."""

    def __init__(self) -> None:
        self._starts, self._sources = [0], [_LOADED]

    def read(self, start: int, stop: int) -> list[Stretch]:
        first, past = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        edges = [start, *self._starts[first + 1 : past], stop]
        return list(zip(edges, edges[1:], self._sources[first:past]))

    def write(self, start: int, stop: int, sources: Sources) -> None:
        first, past = bisect.bisect_left(self._starts, start), bisect.bisect_right(self._starts, stop)
        after = self._sources[past - 1]
        self._starts[first:past], self._sources[first:past] = [start, stop], [sources, after]


class Origins(EagerMode):
    """The dispatch mode that traces origins: from the script's start until it trains, and when it makes a parameter."""

    def __init__(self) -> None:
        super().__init__()
        self._memories: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._draws: dict[str, list[Draw]] = {}
        self._restoring: Place | None = None
        self._has_numpy_generator = self._has_numpy_file = False
        self._numpy_state = _numpy_state()
        intercept(nn.Module, "load_state_dict", self._load_state_dict)
        intercept(np.random, "default_rng", self._new_numpy_generator)
        for name in ("load", "fromfile", "loadtxt", "genfromtxt"):
            intercept(np, name, self._read_with_numpy)

    def trace(self, is_on: bool) -> None:
        keep_mode(self, is_on)

    def origin_of(self, tensor: torch.Tensor) -> StartOrigin | None:
        """How a tensor got its values, or None if that is not known."""
        local = local_of(tensor)
        if not _is_traced(local):
            return None
        sources = _joined(sources for _, _, sources in self._read(local))
        if all(source.kind == "unset" and source.garbage != _hash_of(local) for source in sources):
            return None  # Something that is no op of torch's may have written to it.
        return StartOrigin(
            tuple(sorted({source.kind for source in sources})),
            tuple(sorted({source.draw for source in sources if source.draw}, key=str)),
            min(filter(None, (source.drawn_at for source in sources)), key=str, default=None),
            min(filter(None, (source.restored_at for source in sources)), key=str, default=None),
        )

    def unused_draws(self, origins: Iterable[StartOrigin]) -> list[Draw]:
        used = {draw for origin in origins for draw in origin.draws}
        return [draw for draws in self._draws.values() for draw in draws if draw not in used]

    def _load_state_dict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self._restoring = self._restoring, self._restoring or caller()
        try:
            return original(*args, **kwargs)
        finally:
            self._restoring = outer

    def _new_numpy_generator(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_numpy_generator = True
        return original(*args, **kwargs)

    def _read_with_numpy(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_numpy_file = True
        return original(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types or ASYNC_TENSOR in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if not hasattr(op, "_schema"):
            # DTensor draws on a GPU through a higher-order op, which is given the real one and its arguments.
            at = next((at for at, inner in enumerate(args) if hasattr(inner, "_schema")), None)
            op, args = (op, args) if at is None else (args[at], args[at + 1 :])
        if role := _role(op):
            with torch._C.DisableTorchFunction():
                self._note(op, role, args, kwargs or {}, result)
        return result

    def _note(self, op: Any, role: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if role == "collective":
            return self._note_collective(op, args)
        written, read = _written_and_read(op, args, kwargs, result)
        if not written:
            return None
        if role == "copy" and read and (source := read[-1]).shape == written[0].shape:
            return self._copy([source], written[0])
        if role == "join" and (written[0].ndim == 1 or not any(args[1:2])):
            return self._copy(read, written[0])
        if role == "pad" and written[0].ndim == 1 and args[1][0] == 0 <= args[1][1]:
            self._write(written[0], _COMPUTED)
            return self._copy(read, written[0])
        for at, tensor in enumerate(written):
            own = read[at :: len(written)] if role == "foreach" and len(read) % len(written) == 0 else read
            self._write(tensor, self._sources_of(role, tensor, own))
        return None

    def _sources_of(self, role: str, result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> Sources:
        if role == "unset":
            return frozenset({_Source("unset", garbage=_hash_of(result))})
        if role == "draw" or (role == "literal" and result.numel() > 1 and self._has_drawn_with_numpy()):
            may_be_loaded = role == "literal" and self._has_numpy_file
            return self._drawn(result) | _LOADED if may_be_loaded else self._drawn(result)
        if role in ("literal", "fill"):
            return _COMPUTED
        found = [sources for tensor in inputs for _, _, sources in self._read(tensor)]
        return _joined([*found, _RECEIVED] if role == "functional collective" else found)

    def _has_drawn_with_numpy(self) -> bool:
        """Whether numpy may have drawn anything. Its draws are unseen, so any array is then taken for one."""
        return self._has_numpy_generator or _numpy_state() != self._numpy_state

    def _drawn(self, result: torch.Tensor) -> Sources:
        site = f"{fingerprint(stack_from(sys._getframe())):x}"
        draw = Draw(site, _hash_of(result))
        if len(draws := self._draws.setdefault(site, [])) < _MOST_DRAWS_AT_A_SITE:
            draws.append(draw)
        return frozenset({_Source("drawn", draw, caller())})

    def _note_collective(self, op: Any, args: Any) -> None:
        """Note that the first argument is written from other ranks, and from the second if that has tensors."""
        outputs, inputs = (list(filter(_is_traced, leaves(argument))) for argument in args[:2])
        name = op.__name__.partition(".")[0]
        if name == "broadcast_" and dist.ProcessGroup.unbox(args[1]).rank() == args[2]:
            return
        for tensor in outputs:
            own = [tensor] if "reduce" in name and not inputs else inputs
            self._write(tensor, self._sources_of("functional collective", tensor, own))

    def _copy(self, parts: Sequence[torch.Tensor], target: torch.Tensor) -> None:
        """Note that `target` is the parts, one after the other. Each keeps its own stretches."""
        if not all(tensor.is_contiguous() for tensor in (*parts, target)):
            stretches = [(0, target.numel(), self._sources_of("", target, parts))]
        else:
            stretches, done = [], 0
            for part in parts:
                stretches += [(done + start, done + stop, sources) for start, stop, sources in self._read(part)]
                done += part.numel()
        if self._restoring and _draws_in(stretches) != _draws_in(self._read(target)):
            stretches = [
                (start, stop, frozenset(source._replace(restored_at=self._restoring) for source in sources))
                for start, stop, sources in stretches
            ]
        if not target.is_contiguous():
            return self._write(target, stretches[0][2])
        memory, (offset, _) = self._memory(target), _span(target)
        for start, stop, sources in stretches:
            if start < stop:
                memory.write(offset + start * target.itemsize, offset + stop * target.itemsize, sources)
        return None

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        storage = tensor.untyped_storage()
        memory: _Memory | None = self._memories.get(storage)
        if memory is None:
            memory = self._memories[storage] = _Memory()
        return memory

    def _read(self, tensor: torch.Tensor) -> list[Stretch]:
        """A tensor's stretches, counted in elements from its first."""
        (offset, past), size = _span(tensor), tensor.itemsize
        stretches = self._memory(tensor).read(offset, past)
        return [((start - offset) // size, (stop - offset) // size, sources) for start, stop, sources in stretches]

    def _write(self, tensor: torch.Tensor, sources: Sources) -> None:
        start, stop = _span(tensor)
        if stop - start > tensor.nbytes:  # What lies between its elements keeps its own sources.
            sources = _joined([sources, *(kept for _, _, kept in self._read(tensor))])
        self._memory(tensor).write(start, stop, sources)


@functools.cache
def _role(op: Any) -> str:
    """What an op does with the sources of its inputs. Nothing, for a view."""
    name = op.__name__.partition(".")[0]
    if not hasattr(op, "_schema") or name in _WRITE_NOTHING or "barrier" in name:
        return ""
    if name == "lift_fresh":
        return "literal"
    if op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags:
        return ""
    if op.namespace in ("c10d", "_c10d_functional"):
        return "collective" if op.namespace == "c10d" else "functional collective"
    if torch.Tag.nondeterministic_seeded in op.tags and not any(word in name for word in ("attention", "dropout")):
        return "draw"
    if "empty" in name:
        return "unset"
    if name in ("fill_", "zero_") or name.startswith("new_") or name.endswith("_like"):
        return "fill"
    if name.startswith("_foreach"):
        return "foreach"
    return "copy" if name in _COPIES else {"cat": "join", "constant_pad_nd": "pad"}.get(name, "compute")


def _written_and_read(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[list[Any], list[Any]]:
    written, read = [], []
    for at, parameter in enumerate(op._schema.arguments):
        tensors = list(filter(_is_traced, leaves(args[at] if at < len(args) else kwargs.get(parameter.name))))
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        written += tensors if is_written else []
        read += [] if parameter.is_out or (is_written and "copy" in op.__name__.partition(".")[0][-5:]) else tensors
    return written or list(filter(_is_traced, leaves(result))), read


def _is_traced(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return bool(value.layout == torch.strided and not value.is_nested and not value.is_meta and value.numel())


def _hash_of(tensor: torch.Tensor) -> str:
    """A hash of the tensor's shape and its first few values."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        is_readable = tensor.dtype in DTYPE_NAMES and tensor.untyped_storage().nbytes()
        row = tensor.detach()[(0,) * max(tensor.ndim - 1, 0)].reshape(-1)
        first = row[:_HASHED_VALUES].tolist() if is_readable else None
    return hashlib.sha1(repr((tensor.shape, first)).encode(), usedforsecurity=False).hexdigest()[:16]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes from its first element to just past its last."""
    first = tensor.storage_offset()
    last = first + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def _joined(groups: Iterable[Sources]) -> Sources:
    """The sources of a result. Constants and padding add nothing to others, and of many only one of each kind stays."""
    sources: Sources = frozenset().union(*groups)
    written = frozenset(source for source in sources if source.kind != "unset")
    sources = (written - _COMPUTED) or written or sources or _COMPUTED
    if len(sources) > _MOST_SOURCES:
        return frozenset({(source.kind, source.restored_at): source for source in sources}.values())
    return sources


def _draws_in(stretches: Sequence[Stretch]) -> set[Draw | None]:
    return {source.draw for _, _, sources in stretches for source in sources}


def _numpy_state() -> tuple[int, int]:
    state: Any = np.random.get_state(legacy=False)
    return int(state["state"]["key"][-1]), int(state["state"]["pos"])
