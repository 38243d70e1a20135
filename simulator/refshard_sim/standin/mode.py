"""The function mode that follows tensors from op to op, once a script has used a GPU."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.kernels import ON_GPU
from refshard_sim.standin.locations import (
    HOST,
    RUNNING,
    known_location,
    locate_results,
    location_of,
    location_of_op,
    run_at,
)
from refshard_sim.standin.mixing import is_host_array, keeps_to_one_device, refuse_mixing, refuse_numpy
from refshard_sim.standin.tensors import FROM_NUMBERS, create

# Calls that make no new storage. They are most of what a mode sees, so they take the shortest way through.
_ATTRIBUTES = ("data", "device", "dtype", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_nested")
_MORE_ATTRIBUTES = ("is_sparse", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("data_ptr", "detach", "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "item")
_MORE_METHODS = ("numel", "permute", "set_", "size", "stride", "tolist", "transpose", "untyped_storage", "view")
_MAKE_NO_STORAGE = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES + _MORE_ATTRIBUTES]
    + [getattr(torch.Tensor, name) for name in _METHODS + _MORE_METHODS]
    + [torch.is_complex]
)
_GRAD = vars(torch._C.TensorBase)["grad"].__get__
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_TAKE_NUMBERS = frozenset({"_shape_as_tensor", *(name.replace(".", "_") for name in FROM_NUMBERS)})
_TAKE_DATA = frozenset({"as_tensor", "asarray", "tensor"})
_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def _leave_gradient_behind(tensor: torch.Tensor) -> None:
    """Pin a gradient's location before its tensor moves, since it stays where autograd made it."""
    # Asked whether it is a leaf, a view whose base was since written to raises.
    if not tensor._is_view() and tensor.is_leaf and (location := location_of(tensor)) is not None:
        locate_results(_GRAD(tensor), location)


class _LocationMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _MAKE_NO_STORAGE or RUNNING.location is not None:
            return function(*args, **kwargs)
        if function == _SET_DATA:
            _leave_gradient_behind(args[0])
        if function == _GRAD:  # An optimizer asks for each several times, and only the first needs to locate it.
            gradient = function(*args)
            if gradient is None or known_location(gradient) is not None:
                return gradient
        elif isinstance(function, _OPS):
            # A dispatch mode also brings here the calls of C++, in which "cpu" may be the real device of a GPU tensor.
            names_a_gpu = "cuda" in str(kwargs.get("device"))
            return create(function, *args, **kwargs) if names_a_gpu else function(*args, **kwargs)
        name = getattr(function, "__name__", None)
        arguments = (*args, *kwargs.values()) if kwargs else args
        is_from_data = name in _TAKE_DATA and args and not isinstance(args[0], torch.Tensor)
        if is_from_data or name in _TAKE_NUMBERS or (name == "normal" and ("size" in kwargs or len(args) > 2)):
            arguments = (kwargs.get("out"),)
        known: set[int] = set()
        location = location_of_op(arguments, known)
        if location is None:
            return function(*args, **kwargs)
        is_certain = location in known and keeps_to_one_device(function)
        if len(known) > 1 and keeps_to_one_device(function):
            refuse_mixing(function.__name__, arguments)
            location = HOST if is_host_array(arguments[0]) else location  # The GPU's tensors were only numbers.
        if location != HOST and name in ("numpy", "__array__"):
            refuse_numpy(args[0], kwargs)
        if location >= 0 and function in ON_GPU:
            args, function = (function, *args), ON_GPU[function]
        if location == GPUS.usual and not (is_certain and "generator" in kwargs):
            result = function(*args, **kwargs)
        else:
            result = run_at(location, function, args, kwargs)
        if is_certain or location != GPUS.usual:
            locate_results(result, location)
        return result


class _HostMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _SET_DATA:
            _leave_gradient_behind(args[0])
        result, known = function(*args, **kwargs or {}), set[int]()
        may_be_new = function not in _MAKE_NO_STORAGE and function != _GRAD and not isinstance(function, _OPS)
        if may_be_new and args and not (kwargs and "device" in kwargs) and RUNNING.location is None:
            arguments = (*args, *kwargs.values()) if kwargs else args
            if location_of_op(arguments, known) == HOST and known:
                locate_results(result, HOST)
        return result


def following_the_host() -> TorchFunctionMode:
    """A mode for backward passes, whose hooks the main one misses. What they make of CPU tensors stays on the host."""
    return _HostMode()


def follow_locations() -> None:
    """Put the mode under those that are active, so that it outlives their `with` blocks."""
    if threading.current_thread() is not threading.main_thread():
        return
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)  # This one insists on the bottom.
    above = [mode for mode in _get_current_function_mode_stack() if mode is not default_device]
    for _ in above:
        _pop_mode()
    for mode in (_LocationMode(), *above):
        _push_mode(mode)
