"""The `data.pkl` of `torch.save`: plain values, and tensors as views of the archive's storages."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from refshard.storage.findings import UNSUPPORTED, CheckpointError, brief, problem
from refshard.storage.records.archive import Archive, Member
from refshard.storage.records.element_types import ELEMENT_TYPES, STORAGE_CLASSES, is_shape
from refshard.storage.records.payload import Payload, StorageView
from refshard.storage.records.unpickle import PLAIN_CLASSES, AllowList, Opaque, PickleError, Unpickler
from refshard.storage.sources.source import Window
from refshard.text import format_bytes

LARGEST_VALUE = 2**30
LARGEST_EXPANSION = 2**28
"""The most bytes that an expanded tensor may stand for, so that a small file never makes a huge array."""
_LARGEST_TENSOR_PICKLE = 2**16
_STORAGE_DTYPES = {f"torch.{storage}": dtype for dtype, storage in STORAGE_CLASSES.items()}


def open_tensor(window: Window) -> Payload:
    """The tensor in a `torch.save` record."""
    archive = Archive(window)
    view = _parse_view(archive.read("data.pkl", _LARGEST_TENSOR_PICKLE))
    member = storage_of(view, archive.members)
    refuse_large_expansion(view)
    archive.check_all_but([view.storage])
    return Payload(view, window.part(member.start, member.size), member if archive.has_checksums else None)


def read_value(window: Window) -> object:
    """The plain value in a `torch.save` record. Tensors inside it become read-only arrays."""
    archive = Archive(window)
    storage = functools.cache(lambda name: archive.read(name, window.length))

    def as_array(view: StorageView) -> object:
        return inner_tensor(view, storage(storage_of(view, archive.members).name))

    return unpickle_saved(archive.read("data.pkl", LARGEST_VALUE), as_array)


def inner_tensor(view: StorageView, storage: bytes) -> object:
    """A tensor inside a plain value: an array, unless that would take a copy or stand for far more than is stored."""
    if view.conjugated or view.negated or view.nbytes > max(len(storage), LARGEST_EXPANSION):
        return Opaque("torch.Tensor", (view, storage))
    return view.over(storage)


def storage_of(view: StorageView, members: Mapping[str, Member]) -> Member:
    """The member that holds a view's elements."""
    if view.storage not in members:
        raise problem("bad-record", f"the record's zip lacks {brief(view.storage)}")
    member = members[view.storage]
    if member.size < view.stretch.stop:
        cause = f"the record's tensor needs {view.stretch.stop:,} bytes, but it holds {member.size:,}"
        raise problem("bad-record", cause)
    return member


def refuse_large_expansion(view: StorageView) -> None:
    if view.nbytes > max(len(view.stretch), LARGEST_EXPANSION):
        limit = format_bytes(LARGEST_EXPANSION)
        raise problem(UNSUPPORTED, f"it is expanded to {format_bytes(view.nbytes)}, and we read at most {limit}")


def unreadable_tensor(value: Opaque) -> CheckpointError:
    """The error for a tensor subclass, or for a sparse or quantized tensor."""
    maker = value.args[1] if value.name.endswith("from_type_v2") and value.args and len(value.args) > 1 else value
    return problem(
        UNSUPPORTED, f"it is not a plain dense tensor of a dtype that we know: it is built by {brief(maker)}"
    )


@functools.lru_cache(maxsize=256)
def _parse_view(data: bytes) -> StorageView:
    view = unpickle_saved(data, lambda view: view)
    if isinstance(view, StorageView):
        return view
    if isinstance(view, Opaque) and view.name.startswith("torch."):
        raise unreadable_tensor(view)
    raise problem("bad-record", f"the record holds {brief(view)}, not a tensor")


class _RecordUnpickler(Unpickler):
    def persistent(self, identifier: Any) -> object:
        return Opaque("torch.Storage", tuple(identifier[1:3]))


def unpickle_saved(data: bytes, make_tensor: Callable[[StorageView], object]) -> object:
    """What was saved, with `make_tensor(view)` for each dense tensor."""

    def rebuild(name: str, *args: Any) -> object:
        dtype, flags = (args[6], args[7:]) if name.endswith("v3") else (None, args[6:])
        view = _view(dtype, args[0], args[1], args[2], args[3], flags[0] if flags else None)
        return Opaque(f"torch._utils.{name}", args) if view is None else make_tensor(view)

    def with_attributes(*args: Any) -> object:
        match args:
            case Opaque(name=name), Opaque(name="torch.Tensor"), tuple(inner), _ if name in dense:
                return dense[name](*inner)
        return Opaque("torch._tensor._rebuild_from_type_v2", args)

    names = "_rebuild_tensor_v2", "_rebuild_tensor_v3"
    dense = {f"torch._utils.{name}": functools.partial(rebuild, name) for name in names}
    allowed: AllowList = {
        **PLAIN_CLASSES,
        **dense,
        "torch._tensor._rebuild_from_type_v2": with_attributes,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    }
    try:
        return _RecordUnpickler(data, allowed).load()
    except PickleError as error:
        raise problem("bad-record", f"the record's data.pkl cannot be read: {error}") from None


def _view(dtype: object, storage: object, offset: Any, shape: Any, strides: Any, flags: object) -> StorageView | None:
    """None for a dtype that we cannot read, or cannot conjugate or negate."""
    if not isinstance(storage, Opaque) or storage.name != "torch.Storage" or storage.args is None:
        raise ValueError("a tensor has no storage")
    storage_class, name = storage.args
    named = storage_class if dtype is None else dtype
    if not (isinstance(named, Opaque) and isinstance(name, str) and is_shape(shape) and len(strides) == len(shape)):
        raise ValueError("a tensor's dtype, shape or strides are malformed")
    if not all(is_shape((number,)) for number in (offset, *strides)):
        raise ValueError("a tensor's strides or offset are out of range")
    dtype_name = _STORAGE_DTYPES.get(named.name, named.name.removeprefix("torch."))
    conjugated, negated = (isinstance(flags, dict) and flags.get(flag) is True for flag in ("conj", "neg"))
    if dtype_name not in ELEMENT_TYPES:
        return None
    if (conjugated or negated) and ELEMENT_TYPES[dtype_name].kind not in ("c" if conjugated else "cfi"):
        return None
    return StorageView(dtype_name, tuple(shape), tuple(strides), offset, f"data/{name[:100]}", conjugated, negated)
