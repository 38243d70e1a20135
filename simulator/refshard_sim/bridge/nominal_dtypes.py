"""Float32 tensors that stand for bfloat16 or float16 ones.

A tensor's nominal dtype is the one that it has when the script runs in its own precision. It is kept on the storage,
which views share.
"""

import mmap
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from refshard_sim.bridge.private import private

NARROW = (torch.bfloat16, torch.float16)
without_modes = torch._C.DisableTorchFunction
builtin_to = torch._C.TensorBase.to

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_INNER = ("_local_tensor", "elem")  # Of a DTensor, and of an AsyncCollectiveTensor.


def wide(dtype: Any) -> Any:
    """Float32 for a narrow float; anything else as it is."""
    return torch.float32 if type(dtype) is torch.dtype and dtype in NARROW else dtype


class Demand:
    """Whether a narrow float has been asked for, here or in a fork such as a `DataLoader`'s worker."""

    def __init__(self) -> None:
        self.is_here = False
        self._shared: mmap.mmap | None = None

    def start(self) -> None:
        self._shared = mmap.mmap(-1, 1)

    def note(self) -> None:
        if not self.is_here and self._shared is not None:
            self.is_here, self._shared[0] = True, 1

    @property
    def is_anywhere(self) -> bool:
        return self._shared is not None and bool(self._shared[0])


DEMAND = Demand()


def storage_of(tensor: Any) -> Any:
    """A tensor's storage, or None if it has none. Call this and what follows inside `without_modes`."""
    while type(tensor) not in _PLAIN:
        inner = next((found for name in _INNER if (found := getattr(tensor, name, None)) is not None), None)
        if not isinstance(inner, torch.Tensor):
            break
        tensor = inner
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def label_of(storage: Any) -> torch.dtype:
    return getattr(storage, "_refshard_nominal", torch.float32)


def nominal_of(tensor: torch.Tensor) -> torch.dtype:
    dtype = tensor.dtype
    return label_of(storage_of(tensor)) if dtype is torch.float32 else dtype


def label(tensor: Any, nominal: torch.dtype) -> None:
    """Say what a float32 tensor stands for. Any other value is left alone."""
    if isinstance(tensor, torch.Tensor) and tensor.dtype is torch.float32 and wide(nominal) is torch.float32:
        if nominal is not torch.float32:
            DEMAND.note()
        if (storage := storage_of(tensor)) is not None:
            storage._refshard_nominal = nominal


def copy_location(source: Any, target: Any) -> None:
    """Give a storage the device that the stand-in says another is on."""
    if hasattr(source, "_refshard_location"):
        target._refshard_location = source._refshard_location


def widen_in_place(tensor: torch.Tensor) -> bool:
    """Widen a tensor that was loaded or made out of our sight. Those that shared its memory will share the new."""
    DEMAND.note()
    storage, dtype = storage_of(tensor), tensor.dtype
    bits = getattr(storage, "_refshard_bits", None)
    if type(tensor) not in _PLAIN or storage is None or not tensor.is_leaf or (bits and bits() is not None):
        return False
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        copies = vars(storage).setdefault("_refshard_wide", {})
        if dtype not in copies:
            copies[dtype] = tensor.detach().as_strided((storage.nbytes() // 2,), (1,), 0).float()
            label(copies[dtype], dtype)
            copy_location(storage, storage_of(copies[dtype]))
        tensor.data = copies[dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return True


def keep_narrow_while_viewed(bits: torch.Tensor) -> None:
    """Keep narrow views of `bits` from being widened, while the script may still read or write through it."""
    if (storage := storage_of(bits)) is not None:
        storage._refshard_bits = weakref.ref(bits if bits._base is None else bits._base)


def keep_mode_everywhere(mode: TorchFunctionMode) -> None:
    """Enter a mode for good. Torch would leave it out of backward passes, callbacks and threads."""

    def in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if mode in _get_current_function_mode_stack():
                return function(*args, **kwargs)
            with mode:
                return function(*args, **kwargs)

        return call

    mode.__enter__()
    autograd: Any = torch.autograd
    autograd._engine_run_backward = in_mode(autograd._engine_run_backward)
    thread: Any = threading.Thread
    thread._bootstrap_inner = in_mode(thread._bootstrap_inner)
    future: Any = torch._C.Future
    then = future.then
    future.then = lambda self, callback: then(self, in_mode(callback))


def widen_declared_dtypes() -> None:
    """Widen the dtypes that no mode sees: of wrapper subclasses, sharded tensors' metadata and DDP's reducer."""

    def make_wrapper(*args: Any, **kwargs: Any) -> Any:
        if (nominal := kwargs.get("dtype")) not in NARROW:
            return make(*args, **kwargs)
        wrapper = make(*args, **kwargs | {"dtype": torch.float32})
        with without_modes():
            label(wrapper, nominal)
        return wrapper

    tensor: Any = torch.Tensor
    make, tensor._make_wrapper_subclass = tensor._make_wrapper_subclass, staticmethod(make_wrapper)
    meta = private("tensor._dtensor_spec:TensorMeta")
    meta.__new__ = lambda cls, shape, stride, dtype: tuple.__new__(cls, (shape, stride, wide(dtype)))
    properties = private("_shard.sharded_tensor.metadata:TensorProperties")
    properties.__setattr__ = lambda self, name, value: object.__setattr__(self, name, wide(value))
    reducer: Any = torch.distributed.Reducer
    set_dtype = reducer._set_mixed_precision_param_dtype
    reducer._set_mixed_precision_param_dtype = lambda self, dtype: set_dtype(self, wide(dtype))


def label_across_processes() -> None:
    """Keep tensors' labels in the pickler through which a `DataLoader`'s workers send their batches."""

    def reduce(tensor: torch.Tensor) -> Any:
        with without_modes():
            nominal = nominal_of(tensor)
        return _rebuild, (nominal, *torch.multiprocessing.reductions.reduce_tensor(tensor))

    ForkingPickler.register(torch.Tensor, reduce)


def _rebuild(nominal: torch.dtype, rebuild: Callable[..., Any], args: Any) -> Any:
    tensor = rebuild(*args)
    with without_modes():
        label(tensor, nominal)
    return tensor


def label_gradients_of_functions() -> None:
    """Label the gradients that an `autograd.Function`'s backward pass gets with the dtypes of its outputs."""
    function: Any = torch.autograd.Function
    node: Any = torch.autograd.function.BackwardCFunction
    apply, apply_backward = vars(function)["apply"], node.apply

    def forward(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        result = apply.__get__(None, cls)(*args, **kwargs)
        if DEMAND.is_here:
            with without_modes():
                for output in result if isinstance(result, tuple) else (result,):
                    if isinstance(output, torch.Tensor) and isinstance(output.grad_fn, node):
                        vars(output.grad_fn).setdefault("_refshard_nominal", {})[output.output_nr] = nominal_of(output)
        return result

    def backward(context: Any, *gradients: Any) -> Any:
        with without_modes():
            for index, nominal in getattr(context, "_refshard_nominal", {}).items():
                label(gradients[index], nominal)
        return apply_backward(context, *gradients)

    function.apply, node.apply = classmethod(forward), backward
