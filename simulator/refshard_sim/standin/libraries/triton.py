"""Triton's kernels, run by Triton's own interpreter.

`TRITON_INTERPRET` would come too late, since torch has imported Triton before a rank starts. So kernels stay what they
are on a GPU, and their launches are redirected.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from refshard.dtypes import DTYPES
from refshard_sim.bridge.nominal_dtypes import DEMAND, NARROW
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.libraries.importing import Hooks
from refshard_sim.standin.missing import no_stand_in
from refshard_sim.standin.patching import Table, Wrap, apply, constant, under
from refshard_sim.standin.replacements import note_replaced

_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("tanh", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "floor", "ceil", "rint")},
    "pow": np.power,
    "rsqrt": lambda values: 1 / np.sqrt(values),
}
_NO_TIME = constant([0.0, 0.0, 0.0])
"""A benchmark under which all configurations tie, so that the autotuner takes the first on every rank."""


def _launch(compile_and_launch: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
    if warmup:
        return
    name = f"the Triton kernel {kernel.fn.__name__}"
    note_replaced(name)
    signature = inspect.signature(kernel.fn)
    bound = signature.bind(*args, **{key: value for key, value in options.items() if key in signature.parameters})
    bound.apply_defaults()
    grid = tuple(grid(bound.arguments) if callable(grid) else grid)
    # A kernel reads memory, so it has to be told the dtypes that `compare` has widened.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        is_narrow = any(isinstance(arg, torch.Tensor) and arg.dtype in NARROW for arg in bound.arguments.values())
        try:
            with _interpreting(widens=DEMAND.is_here and not is_narrow):
                _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **options)
            return
        except Exception as error:
            failure = error
        # The compiler needs no GPU. What it refuses is a fault of the script, and the rest a limit of the interpreter.
        try:
            compile_and_launch(kernel, *args, grid=grid, warmup=True, **options)
        except importlib.import_module("triton").CompilationError:
            raise
        except Exception as error:
            failure.add_note(f"Nor could it be compiled here: {error!r}")
    raise no_stand_in(f"{name}, which Triton's interpreter cannot run") from failure


@contextlib.contextmanager
def _interpreting(widens: bool) -> Iterator[None]:
    """Set Triton's language up for its interpreter, and undo that afterwards.

    Its own changes would break the compiler.
    """
    language = _interpreter().tl
    semantic = getattr(language.semantic, "TritonSemantic", language.semantic)
    owners = language, language.core, language.math, language.tensor, language.dtype, semantic
    before = [dict(vars(owner)) for owner in owners]
    for name, member in vars(language.tensor).items():
        if isinstance(member, _interpreter().triton.JITFunction):
            setattr(language.tensor, name, functools.partialmethod(member))
    if widens:
        semantic.cast = Wrap(_cast_widely).around(semantic.cast)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        for owner, members in zip(owners, before):
            for name, member in list(vars(owner).items()):
                if name not in members:
                    delattr(owner, name)
                elif member is not members[name]:
                    setattr(owner, name, members[name])


def _cast_widely(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Under `compare`'s widening, a kernel's own casts to 16-bit floats round no more than torch's do."""
    language = _interpreter().tl
    narrow = language.bfloat16, language.float16
    return original(*(language.float32 if any(arg is kind for kind in narrow) else arg for arg in args), **kwargs)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return _interpreter().InterpretedFunction(function)


@functools.cache
def _interpreter() -> Any:
    apply(under("triton.runtime.interpreter", _REPAIRS))
    return importlib.import_module("triton.runtime.interpreter")


def _is_bfloat16(kind: Any) -> bool:
    return bool(kind.scalar.is_bf16())


def _cast(original: Any, builder: Any, source: Any, kind: Any) -> Any:
    if not _is_bfloat16(kind):
        return original(builder, source, kind)
    return _interpreter().TensorHandle(source.data.astype(DTYPES["bfloat16"]), kind.scalar)


def _bfloat16_constant(builder: Any, value: float) -> Any:
    return _cast(None, builder, builder.get_fp32(value), _interpreter().tl.bfloat16)


def _argument(original: Any, value: Any) -> Any:
    """A compiled kernel gets a float as a tensor, with a tensor's methods."""
    if not isinstance(value, float):
        return original(value)
    interpreter = _interpreter()
    return interpreter.tl.tensor(interpreter.interpreter_builder.get_fp32(value), interpreter.tl.float32)


def _allow_indexing(original: Any, tensor: Any, *args: Any) -> None:
    """NumPy 2.4 no longer takes an array of one element for a number."""
    original(tensor, *args)
    tensor.__index__ = lambda self: int(self.handle.data.item())


_REPAIRS: Table = {
    # It keeps bfloat16 as uint16, and would add and multiply the bits as integers.
    "_get_np_dtype": Wrap(lambda original, kind: DTYPES["bfloat16"] if _is_bfloat16(kind) else original(kind)),
    "InterpreterBuilder.cast_impl": Wrap(_cast),
    "InterpreterBuilder.get_bf16": _bfloat16_constant,
    "_implicit_cvt": Wrap(_argument),
    "_patch_lang_tensor": Wrap(_allow_indexing),
}


def _from_libdevice(stub: Any, first: Any, *others: Any) -> Any:
    """A libdevice function, by numpy. The real ones have no body, and only the compiler knows them."""
    if stub.__name__ not in _LIBDEVICE:
        raise NotImplementedError(f"libdevice.{stub.__name__} is not interpreted")
    values = [other.handle.data if hasattr(other, "handle") else getattr(other, "value", other) for other in others]
    result = _LIBDEVICE[stub.__name__](first.handle.data, *values).astype(first.handle.data.dtype)
    return type(first)(_interpreter().TensorHandle(result, first.dtype), first.type)


def _fill_libdevice(libdevice: Any) -> None:
    for name, stub in inspect.getmembers(libdevice, inspect.isfunction):
        setattr(libdevice, name, Wrap(_from_libdevice).around(stub))


def _redirect_launches(triton: Any) -> None:
    table = {
        "jit.JITFunction.run": Wrap(_launch),
        "jit.JITFunction.__call__": lambda function, *args, **kwargs: _interpreted(function.fn)(*args, **kwargs),
        "autotuner.Autotuner._bench": _NO_TIME,
        "autotuner.Autotuner.check_disk_cache": Wrap(lambda original, tuner, key, configs, tune: tune()),
    }
    apply(under("triton.runtime", table))
    properties = {"multiprocessor_count": 132, "max_shared_mem": 232448, "max_num_regs": 65536, "warpSize": 32}
    driver = SimpleNamespace(
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
        get_current_device=lambda: GPUS.current,
        get_active_torch_device=lambda: torch.device("cuda", GPUS.current),
        get_device_interface=constant(torch.cuda),
        get_current_stream=constant(0),
        get_benchmarker=constant(_NO_TIME),
        utils=SimpleNamespace(get_device_properties=constant(properties)),
    )
    triton.runtime.driver.set_active(driver)


HOOKS: Hooks = {"triton": _redirect_launches, "triton.language.extra.libdevice": _fill_libdevice}
