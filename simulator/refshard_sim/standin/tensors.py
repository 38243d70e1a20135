"""Making tensors on a GPU, moving them there and back, and saying where they are."""

import functools
from typing import Any

import numpy as np
import torch

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.locations import (
    HOST,
    known_location,
    locate_results,
    location_named,
    location_of,
    location_of_op,
    run_at,
    set_location,
    storage_of,
)
from refshard_sim.standin.patching import Constructor, Getter, Table, Wrap, is_called_from, under

TRACERS = ("torch._dynamo", "torch._inductor", "torch._subclasses", "torch._export", "torch.export", "torch.fx")
"""Torch's tracers. They are told that tensors are on the CPU, or they would build CUDA graphs."""

FROM_NUMBERS = (
    *("arange", "empty", "empty_permuted", "empty_strided", "eye", "full", "linspace", "logspace", "ones", "range"),
    *("scalar_tensor", "tril_indices", "triu_indices", "zeros", "fft.fftfreq", "fft.rfftfreq"),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
)
"""Factories for which a tensor argument is only a size or a value, and so does not place the result."""
_FACTORIES = (
    *FROM_NUMBERS,
    *("normal", "sparse_coo_tensor", "sparse_csr_tensor", "tensor", "Tensor.new"),
    *(f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")),
    *(f"Tensor.new_{name}" for name in ("empty", "empty_strided", "full", "ones", "tensor", "zeros")),
)
_LEGACY_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")

_torch_to = torch._C.TensorBase.to
_TorchDevice = torch.device
_torch_parse_to = torch._C._nn._parse_to
_registered_memory: set[int] = set()


def create(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may be given `device=` and `pin_memory=`."""
    if kwargs.get("pin_memory"):
        return _pin(create(function, *args, **{**kwargs, "pin_memory": False}))
    device = kwargs.get("device")
    location = None if device is None else location_named(device)
    if location is None or (location == HOST and not GPUS.is_started):
        return function(*args, **kwargs)
    if location != HOST:
        GPUS.use(location)
    result = run_at(location, function, args, {**kwargs, "device": "cpu"})
    if isinstance(result, torch.Tensor) and not _is_guess(device):
        set_location(storage_of(result), location)
    return result


def _create_random(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A random factory. With no device it draws on the host, even outside our mode, as in a recomputed forward."""
    if not GPUS.is_started or kwargs.get("device") is not None or "out" in kwargs:
        return create(function, *args, **kwargs)
    result = run_at(HOST, create, (function, *args), kwargs)
    locate_results(result, HOST)
    return result


def _convert(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`as_tensor` shares memory with its data only if it need not move it."""
    device, data = kwargs.get("device"), args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if device is None or not isinstance(data, torch.Tensor | np.ndarray) or location_named(device) is None:
        return create(function, *args, **kwargs)
    return _to(_torch_to, function(*args, **{**kwargs, "device": "cpu"}), device)


def _from_host_memory(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    set_location(storage_of(result), HOST)
    return result


def _make_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.device`, where a bare index names a GPU. A CPU build of torch has no accelerator for it to name."""
    is_index = len(args) == 1 and type(args[0]) is int and not kwargs
    return original("cuda", args[0]) if is_index else original(*args, **kwargs)


def _parse_to(original: Any, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    elif type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    elif args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    return original(*args, **kwargs)


def _to(original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "other" in kwargs or "tensor" in kwargs:
        args = (kwargs.pop("other") if "other" in kwargs else kwargs.pop("tensor"), *args)
    if args and isinstance(args[0], torch.dtype) and "device" not in kwargs:
        return original(tensor, *args, **kwargs)
    if len(args) == 1 and not kwargs and type(args[0]) is _TorchDevice and type(tensor) is torch.Tensor:
        is_there = args[0].type == "cuda" and args[0].index is not None and args[0].index == location_of(tensor)
        if is_there:  # Clipping and optimizers ask this of every tensor.
            return tensor
    # After the device and the dtype come two flags, `non_blocking` and `copy`. Torch's parser takes only the first.
    has_both_flags = len(args) > 2 and type(args[-1]) is type(args[-2]) is bool
    copy = args[-1] if has_both_flags else kwargs.get("copy", False)
    options = {name: value for name, value in kwargs.items() if name != "copy"}
    device, dtype, non_blocking, memory_format = _parse_to(
        _torch_parse_to, *args[: -1 if has_both_flags else None], **options
    )
    target = None if device is None else location_named(device)
    if target is None or (target == HOST and not GPUS.is_started):
        return original(tensor, *args, **kwargs)
    if target != HOST:
        GPUS.use(target)
    source = location_of(tensor)
    copy = copy or source not in (None, target)
    moved_args = {"dtype": dtype, "non_blocking": non_blocking, "copy": copy, "memory_format": memory_format}
    # A subclass would take "cpu" for a move to the host, so it is given only where the tensor is somewhere else.
    moved = run_at(target, original, (tensor,), moved_args if source is not None else {"device": "cpu", **moved_args})
    if moved is not tensor and not _is_guess(args[0] if args else kwargs.get("device")):
        set_location(storage_of(moved), target)
    return _pin(moved) if non_blocking and target == HOST and source not in (None, HOST) else moved


def _cuda(_: Any, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _to(_torch_to, tensor, "cuda" if device is None else device, non_blocking=non_blocking, **options)


def _cpu(_: Any, tensor: Any, **options: Any) -> Any:
    return _to(_torch_to, tensor, "cpu", **options)


def _type_as(_: Any, tensor: Any, other: Any) -> Any:
    return _to(_torch_to, tensor, other)


def _type(original: Any, tensor: Any, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = original(tensor)
        return name.replace("torch.", "torch.cuda.") if tensor.is_cuda and ".cuda." not in name else name
    if isinstance(dtype, torch.dtype):
        return original(tensor, dtype, **options)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    if not name.startswith("torch.cuda."):
        return original(tensor.cpu(), dtype, **options)
    return tensor.to("cuda", getattr(torch, name.removeprefix("torch.cuda.")).dtype)


def _legacy_type(name: str) -> Constructor:
    """`torch.cuda.FloatTensor` and its like."""
    on_host = getattr(torch, name)

    def make(_: Any, *args: Any, device: Any = None) -> Any:
        return on_host(*args).cuda(device)

    return Constructor(make, lambda value: isinstance(value, torch.Tensor) and value.type() == f"torch.cuda.{name}")


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda", ""))
    torch.set_default_device("cuda" if ".cuda" in name else None)


def _pin(tensor: Any) -> Any:
    storage = storage_of(tensor)
    if storage is not None:
        set_location(storage, HOST)
        storage._refshard_pinned = True
    return tensor


def _pin_memory(_: Any, tensor: Any, device: Any = None) -> Any:
    return tensor if tensor.is_pinned() else _pin(tensor.clone())


def _is_pinned(_: Any, tensor: Any, device: Any = None) -> bool:
    storage = storage_of(tensor)
    return storage is not None and is_pinned(storage)


def is_pinned(storage: Any) -> bool:
    return hasattr(storage, "_refshard_pinned") or storage.data_ptr() in _registered_memory


class _CudaRuntime:
    """The part of `torch.cuda.cudart()` that training uses. Zero means success."""

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        _registered_memory.add(address)
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        _registered_memory.discard(address)
        return 0

    def cudaProfilerStart(self) -> int:
        return 0

    cudaProfilerStop = cudaProfilerStart


def _with_default_device(
    original: Any, context: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """`set_default_device` and `with torch.device(...)` add the device after the factories' wrappers have run."""
    if context.device.type == "cuda" and function in torch.utils._device._device_constructors():
        wrapper = _convert if function in (torch.as_tensor, torch.asarray) else create
        if (kwargs or {}).get("device") is None:
            return wrapper(function, *args, **{**(kwargs or {}), "device": context.device})
    return original(context, function, types, args, kwargs)


def _begin_default_device(original: Any, context: Any, device: Any) -> None:
    original(context, device)
    if context.device.type == "cuda":
        GPUS.start()  # The stack of modes cannot be rearranged later, from inside this one.


def _restore_storage(original: Any, storage: Any, location: str) -> Any:
    """`torch.load` of what a real GPU saved, or with a `map_location` that names one."""
    if not str(location).startswith("cuda"):
        return original(storage, location)
    return _storage_to_gpu(storage, location)


def _storage_to_gpu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    index = GPUS.current if device is None else location_named(device)
    assert index is not None
    GPUS.use(index)
    set_location(storage, index)
    return storage


def _map_location(original: Any, map_location: Any) -> Any:
    """Files saved here say "cpu" for every tensor, so only `map_location` shows that one belongs on the host."""
    restore = original(map_location)
    if str(map_location) != "cpu":
        return restore

    def restore_to_host(storage: Any, location: str) -> Any:
        set_location(storage, HOST)
        return restore(storage, location)

    return restore_to_host


def _gpu_of(tensor: Any) -> int | None:
    """The GPU that the code reading an attribute is told of."""
    if is_called_from(TRACERS, depth=3):
        return None
    location = location_of(tensor)
    return None if location == HOST else location


@functools.cache
def _gpu_device(index: int) -> Any:
    return torch.device("cuda", index)


@functools.cache
def _guessed_device(index: int) -> Any:
    """The device of a tensor whose location is a guess. It equals `_gpu_device`'s, and is told from it by identity."""
    return torch.device("cuda", index)


def _is_guess(target: Any) -> bool:
    """Whether a device, or a tensor in its place, is only guessed. What is put there is then no more certain."""
    if isinstance(target, torch.Tensor):
        return known_location(target) is None and location_of(target) != HOST
    return GPUS.usual is not None and target is _guessed_device(GPUS.usual)


def _device(tensor: Any, real: Any) -> Any:
    index = _gpu_of(tensor)
    if index is None:
        return real
    return _guessed_device(index) if known_location(tensor) is None else _gpu_device(index)


def _get_device(original: Any, tensor: Any) -> int:
    location = location_of(tensor)
    return original(tensor) if location is None else location


def _group_by_device(original: Any, lists: Any, with_indices: bool = False) -> Any:
    """Group tensors by their stand-in devices. C++ would put all on the host, and optimizers their scalars there."""
    groups: dict[tuple[Any, torch.dtype], tuple[list[list[Any]], list[int]]] = {}
    for (device, dtype), (columns, indices) in original(lists, True).items():
        locations = [location_of_op((tensor,), set()) for tensor in columns[0]]
        for location in dict.fromkeys(locations):
            rows = [row for row, own in enumerate(locations) if own == location]
            parts = [[column[row] for row in rows] if column else [] for column in columns]
            key = device if location is None or location == HOST else _gpu_device(location), dtype
            groups[key] = parts, [indices[row] for row in rows] if with_indices else []
    return groups


TABLE: Table = {
    **under("torch", dict.fromkeys(_FACTORIES, Wrap(create))),
    **under("torch", dict.fromkeys(("rand", "randint", "randn", "randperm"), Wrap(_create_random))),
    **under("torch", dict.fromkeys(("as_tensor", "asarray"), Wrap(_convert))),
    **under("torch.cuda", {f"{name}Tensor": _legacy_type(f"{name}Tensor") for name in _LEGACY_TYPES}),
    "torch.device": Constructor(_make_device),
    "torch.set_default_tensor_type": Wrap(_set_default_tensor_type),
    "torch._C._nn._parse_to": Wrap(_parse_to),
    "torch.Tensor.to": Wrap(_to),
    "torch.Tensor.cuda": Wrap(_cuda),
    "torch.Tensor.type": Wrap(_type),
    "torch.Tensor.pin_memory": Wrap(_pin_memory),
    "torch.Tensor.is_pinned": Wrap(_is_pinned),
    "torch.UntypedStorage.cuda": _storage_to_gpu,
    "torch.cuda.cudart": _CudaRuntime,
    "torch.utils._device.DeviceContext.__init__": Wrap(_begin_default_device),
    "torch.utils._device.DeviceContext.__torch_function__": Wrap(_with_default_device),
    "torch.serialization.default_restore_location": Wrap(_restore_storage),
    "torch.serialization._get_restore_location": Wrap(_map_location),
}

TABLE_ON_FIRST_USE: Table = {
    **under("torch", dict.fromkeys(("from_numpy", "frombuffer"), Wrap(_from_host_memory))),
    "torch.Tensor.device": Getter(_device),
    "torch.Tensor.is_cuda": Getter(lambda tensor, real: _gpu_of(tensor) is not None or real),
    "torch.Tensor.is_cpu": Getter(lambda tensor, real: _gpu_of(tensor) is None and real),
    "torch.Tensor.get_device": Wrap(_get_device),
    "torch._C._group_tensors_by_device_and_dtype": Wrap(_group_by_device),
    "torch.Tensor.cpu": Wrap(_cpu),
    "torch.Tensor.type_as": Wrap(_type_as),
    "torch.Tensor._make_wrapper_subclass": Wrap(create),
}
