"""A copy of one rank's part of a tensor, as plain data that another process can judge."""

import contextlib
import ctypes
import itertools
import math
import pickle
import zlib
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial

from refshard.dtypes import DTYPES, Array
from refshard.errors import RefshardError
from refshard.layout import Layout, Mesh
from refshard.layout.reductions import check_reducible
from refshard.text import format_shape
from refshard_sim.bridge.convert import from_torch_mesh, layout_of, to_numpy, torch_dtype
from refshard_sim.bridge.patching import call_torch
from refshard_sim.bridge.private import private

DTYPE_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
ASYNC_TENSOR = private("_functional_collectives:AsyncCollectiveTensor")
_MOST_FORMS = 4096
_BULK_BYTES = 2**15
_SUMMED_BYTES, _ROW_BYTES = 2**20, 2**12


class Form(NamedTuple):
    """What a rank takes a tensor to be. A plain tensor has no `ranks`."""

    shape: tuple[int, ...]
    dtype: str
    placements: str = ""
    mesh_shape: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    names: tuple[str, ...] | None = None
    flattened: tuple[tuple[int, ...], ...] = ()
    norm: float | None = None
    """For the partial result of a p-norm, p: its terms combine as a norm, not as a sum."""
    gap: str | None = None
    """Why the model cannot read this layout, in which case `placements` is torch's own text."""

    def describe(self, in_full: bool = False) -> str:
        """`[13x6] S(0),R on mesh dp=2,tp=2`; in full, with the dtype and the mesh's ranks in place of its names."""
        tensor = f"{self.dtype if in_full else ''}[{'x'.join(map(str, self.shape))}]"
        if not self.ranks:
            return f"{tensor} (plain)"
        placements = self.placements.replace("P(sum)", f"P({self.norm:g}-norm)") if self.norm else self.placements
        if in_full:
            return f"{tensor} {placements} on {np.reshape(self.ranks, self.mesh_shape).tolist()}"
        sizes = [f"{name}={size}" for name, size in zip(self.names or (), self.mesh_shape)]
        return f"{tensor} {placements} on mesh {','.join(sizes) or format_shape(self.mesh_shape)}"

    def __str__(self) -> str:
        return self.describe()


Route: TypeAlias = tuple[Form, Form]
"""A redistribute's source and target."""


class Snapshot(NamedTuple):
    """A rank's local tensor: its real shape and dtype, and its bytes in row-major order unless there is a `gap`."""

    form: Form
    shape: tuple[int, ...]
    dtype: str
    data: bytes | bytearray | memoryview = b""
    gap: str | None = None


@lru_cache(maxsize=_MOST_FORMS)
def layout_for(form: Form) -> Layout:
    """The model's layout for a DTensor's form."""
    mesh = Mesh(form.mesh_shape, form.names, ranks=np.reshape(form.ranks, form.mesh_shape))
    for dims in form.flattened:
        mesh = mesh.flatten(*dims)
    return Layout(form.shape, mesh, form.placements)


def take_snapshot(tensor: torch.Tensor, gap: str | None = None, borrow_from: float = math.inf) -> Snapshot:
    """Copy a plain tensor, or a DTensor's shard. With a `gap`, the values are left out. This dispatches no op.

    One of `borrow_from` bytes or more may come as a view of the tensor's own memory.
    """
    local = _local_of(tensor)
    if type(local) is ASYNC_TENSOR:
        local = call_torch(local.trigger_wait) if gap is None else local.elem
    dtype, shape = _dtype_name(local.dtype), tuple(local.shape)
    form = form_of(tensor._spec, tensor.dtype) if isinstance(tensor, DTensor) else Form(shape, dtype)
    gap = gap or form.gap or _why_unreadable(local)
    if gap is not None:
        return Snapshot(form, shape, dtype, b"", gap)
    if "P" in form.placements:
        masked = _masked(local, tensor.placements)
        if masked is None:
            return Snapshot(form, shape, dtype, b"", "a masked Partial whose mask is gone")
        return Snapshot(form, shape, dtype, _raw_bytes(masked))
    is_borrowed = local.nbytes >= borrow_from and _is_one_block(local)
    return Snapshot(form, shape, dtype, _borrowed(local) if is_borrowed else _raw_bytes(local))


def checksum(tensor: torch.Tensor) -> int | None:
    """A checksum of a plain tensor or a DTensor's shard, with no copy where it can. None if it cannot be read."""
    with torch._C.DisableTorchFunction():
        local = _local_of(tensor)
        if _why_unreadable(local):
            return None
        data = _memory_of(local) if _is_one_block(local) and local.numel() else _raw_bytes(local)
    if len(data) < _SUMMED_BYTES:
        return zlib.crc32(data)
    # Sums of rows of words are several times as quick, and miss only a shuffle within a row.
    whole = len(data) - len(data) % _ROW_BYTES
    sums = np.frombuffer(data, np.uint64, whole // 8).reshape(-1, _ROW_BYTES // 8).sum(1)
    return zlib.crc32(data[whole:], zlib.crc32(sums.data))


def _local_of(tensor: torch.Tensor) -> Any:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def _why_unreadable(local: torch.Tensor) -> str | None:
    if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a tensor subclass, {type(local).__name__}"
    if local.is_meta:
        return "a meta tensor"
    if local.layout != torch.strided or local.dtype not in DTYPE_NAMES:
        return "a sparse or quantised tensor"
    if local.numel() and not local.untyped_storage().nbytes():
        return "storage that FSDP has freed"
    return None


def _is_one_block(local: torch.Tensor) -> bool:
    return bool(local.is_cpu and local.is_contiguous() and not (local.is_conj() or local.is_neg()))


def _memory_of(local: torch.Tensor) -> memoryview:
    memory: memoryview = _view_memory(local.data_ptr(), local.nbytes, _READ_ONLY)
    return memory


def _borrowed(local: torch.Tensor) -> memoryview:
    """A read-only view of a tensor's memory, which keeps the tensor alive."""
    block: Any = (ctypes.c_ubyte * local.nbytes).from_address(local.data_ptr())
    block.owner = local
    return memoryview(block).toreadonly()


def _raw_bytes(local: torch.Tensor) -> bytearray:
    if not _is_one_block(local):
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            local = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local)
    size = local.nbytes
    container = _Bulk if size > _BULK_BYTES else bytearray
    return container(_memory_of(local)) if size else bytearray()


class _Bulk(bytearray):
    """Bytes that a pickler may leave out of band, to be sent without another copy."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return (_itself, (pickle.PickleBuffer(self),)) if int(protocol) >= 5 else (bytearray, (bytes(self),))


def _itself(data: bytearray) -> bytearray:
    return data


# Torch offers no view of a tensor's bytes for every dtype that doesn't dispatch several ops.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


def _masked(local: torch.Tensor, placements: Any) -> torch.Tensor | None:
    """The term that a masked Partial really holds: rows that another rank looked up are garbage until zeroed."""
    for placement in placements:
        if hasattr(placement, "mask_buffer"):
            mask = placement.mask_buffer.data
            if mask is None or mask.shape != local.shape[: mask.ndim]:
                return None
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                local = local.masked_fill(mask.reshape(*mask.shape, *[1] * (local.ndim - mask.ndim)), 0)
    return local


# Each entry holds its mesh, so that no other mesh can take that id.
_forms: dict[tuple[object, ...], tuple[Form, object]] = {}


def form_of(spec: Any, dtype: torch.dtype) -> Form:
    """The form of a `DTensorSpec`."""
    order = getattr(spec, "shard_order", None), getattr(spec, "use_strided_shard_as_shard_order", None)
    key = id(spec.mesh), tuple(spec.placements), spec.shape, dtype, order
    if (found := _forms.get(key)) is None:
        if len(_forms) >= _MOST_FORMS:
            forget_forms()
        with torch._C._DisableTorchDispatch():
            found = _forms[key] = _read_form(spec, _dtype_name(dtype)), spec.mesh
    return found[0]


def forget_forms() -> None:
    """Empty the cache of forms, as is needed when a mesh is flattened."""
    _forms.clear()


def _read_form(spec: Any, dtype: str) -> Form:
    mesh = from_torch_mesh(spec.mesh)
    form = Form(tuple(spec.shape), dtype, "", mesh.shape, tuple(mesh.members), mesh.names, _flattened(spec.mesh, mesh))
    partials = [placement for placement in spec.placements if placement.is_partial()]
    norms = {getattr(partial, "norm_type", None) for partial in partials if partial.reduce_op == "sum"}
    plain = SimpleNamespace(
        mesh=spec.mesh,
        shape=spec.shape,
        placements=[
            Partial(placement.reduce_op) if _is_known_partial(placement) else placement for placement in spec.placements
        ],
        shard_order=getattr(spec, "shard_order", None),
        use_strided_shard_as_shard_order=getattr(spec, "use_strided_shard_as_shard_order", True),
    )
    with contextlib.suppress(RefshardError):
        layout = layout_of(SimpleNamespace(_spec=plain))
        check_reducible(layout.pending_reduction()[0], DTYPES[dtype if dtype in DTYPES else "uint8"])
        if norms <= {None} or (len(norms) == 1 and len({partial.reduce_op for partial in partials}) == 1):
            return form._replace(placements=str(layout), norm=next(iter(norms), None))
    return form._replace(placements=",".join(map(str, spec.placements)), gap="placements that the model lacks")


def _is_known_partial(placement: Any) -> bool:
    return type(placement).__name__.lstrip("_") in ("NormPartial", "MaskPartial")


def _flattened(device_mesh: Any, mesh: Mesh) -> tuple[tuple[int, ...], ...]:
    """The sets of mesh dims for which a flattened mesh exists, which lets torch merge collectives."""
    root = getattr(device_mesh, "_root_mesh", None) or device_mesh
    flat = [set(flat.mesh.flatten().tolist()) for flat in getattr(root, "_flatten_mapping", {}).values()]
    if not flat or dist.get_rank() not in mesh.members:
        return ()
    subsets = (dims for size in range(2, mesh.ndim + 1) for dims in itertools.combinations(range(mesh.ndim), size))
    return tuple(dims for dims in subsets if set(mesh.submesh(*dims, rank=dist.get_rank()).members) in flat)


def route_between(source: Any, target: Any, dtype: torch.dtype) -> Route:
    """The forms of two specs. A target may leave its shape unsaid."""
    if target.tensor_meta is None:
        target = type(target)(target.mesh, target.placements, tensor_meta=source.tensor_meta)
    return form_of(source, dtype), form_of(target, dtype)


def spec_like(tensor: DTensor, placements: Any, dtype: torch.dtype) -> Any:
    """A DTensor's spec with other placements and another dtype."""
    spec = tensor._spec
    return type(spec)(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta._replace(dtype=dtype))


def wrap_local(local: torch.Tensor, spec: Any) -> DTensor:
    """A DTensor around `local`, made with no check, no autograd and no communication."""
    return DTensor(local, spec, requires_grad=local.requires_grad)


def is_pending(tensor: DTensor) -> bool:
    """Whether a DTensor has a reduction over more than one rank still to come."""
    return any(
        placement.is_partial() and size > 1 for placement, size in zip(tensor.placements, tensor.device_mesh.shape)
    )


def storage_of(tensor: torch.Tensor) -> object | None:
    """The storage under a tensor or a DTensor's shard, which all true views share."""
    local = _local_of(tensor)
    local = local.elem if type(local) is ASYNC_TENSOR else local
    return local.untyped_storage() if local.layout == torch.strided else None


def view_as_torch(array: Array) -> torch.Tensor:
    """A contiguous tensor on an array's memory, where possible. It must not be written to."""
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(torch_dtype(array.dtype))


def view_as_numpy(tensor: torch.Tensor) -> Array:
    """An array on a CPU tensor's memory, where possible."""
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"]))
    return (
        np.asarray(tensor.numpy(force=True)) if DTYPES[_dtype_name(tensor.dtype)].isbuiltin == 1 else to_numpy(tensor)
    )
