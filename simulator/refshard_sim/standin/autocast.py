"""CUDA's autocast: the host's is turned on with it, and casts the ops that CUDA's does, and no others."""

import functools
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from refshard.errors import UnavailableError
from refshard_sim.bridge.op_facts import leaves
from refshard_sim.standin.locations import is_on_host
from refshard_sim.standin.patching import Table, Wrap, register_kernel
from refshard_sim.standin.replacements import note_lacking

# How torch's header names its lists of ops, and what each list's tensors are cast to.
_POLICIES = {
    "LOWER_PRECISION_FP": "narrow",
    "FP32": "float32",
    "FP32_SET_OPT_DTYPE": "float32",
    "DIFFERENT_REDISPATCH_SIGNATURE": "float32",
    "PROMOTE": "widest",
}
_AUTOCAST_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_CAST = (torch.float16, torch.bfloat16, torch.float32)
_real_autocast_dtype = torch.get_autocast_dtype  # Widening changes what the script is told.


@functools.cache
def cuda_policies() -> dict[str, str]:
    """For each op that CUDA's autocast casts, such as `softmax.int`: "narrow", "float32" or "widest"."""
    header = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    lists = dict(re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", header.read_text(encoding="utf-8")))
    if not lists.keys() >= _POLICIES.keys():
        raise UnavailableError(f"torch {torch.__version__} does not list autocast's ops in {header} as expected.")
    return {
        quoted or f"{name}.{overload}".removesuffix("."): policy
        for macro, policy in _POLICIES.items()
        for name, overload, quoted in re.findall(r'\b_\((\w+)(?:, (\w+))?\)|"([\w.]+)"', lists[macro])
    }


def _enter(original: Any, context: Any) -> Any:
    result = original(context)
    if context.device == "cuda":
        context.outer_on_host = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        _set_on_host(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
    return result


def _exit(original: Any, context: Any, *error: object) -> Any:
    if context.device == "cuda":
        _set_on_host(*context.outer_on_host)
    return original(context, *error)


def _set_on_host(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


def _is_castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CAST and not is_on_host(value)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return torch._C.TensorBase.to(value, dtype) if _is_castable(value) else value


def _as_on_cuda(policy: str, op: Any, proceed: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        if not torch.is_autocast_enabled("cuda"):
            return proceed(*args, **kwargs)
        values = list(leaves([*args, *kwargs.values()]))
        has_float32 = any(_is_castable(value) and value.dtype == torch.float32 for value in values)
        is_wide = policy == "float32" or (policy == "widest" and has_float32)
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_ON_HOST):
            if not any(isinstance(value, torch.dtype) for value in values):
                args = _cast(list(args), torch.float32 if is_wide else _real_autocast_dtype("cpu"))
            return op(*args, **kwargs)


def _only_on_host(on_host: Any, op: Any, proceed: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        if torch.is_autocast_enabled("cuda"):
            return proceed(*args, **kwargs)
        return on_host.call_boxed(_AUTOCAST_ON_HOST, *args, **kwargs)


def _unsafe_loss(op: Any, _: Any, *args: Any) -> Any:
    if torch.is_autocast_enabled("cuda") and not is_on_host(args[0]):
        raise RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. Use "
            "binary_cross_entropy_with_logits or BCEWithLogitsLoss in the place of them and the sigmoid."
        )
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_ON_HOST):
        return op(*(value.float() if getattr(value, "dtype", None) in _CAST else value for value in args))


def cast_as_cuda_does() -> None:
    """Make the host's autocast cast the ops that CUDA's does. Those that both cast keep the host's kernels."""
    on_host, on_cuda = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in ("AutocastCPU", "AutocastCUDA")
    )
    kernels = {f"aten::{name}": functools.partial(_as_on_cuda, policy) for name, policy in cuda_policies().items()}
    kernels = {name: kernel for name, kernel in kernels.items() if name not in on_host}
    if hasattr(torch.library, "get_kernel"):  # From torch 2.9 on.
        for name in on_host - on_cuda:
            kernels[name] = functools.partial(_only_on_host, torch.library.get_kernel(name, "AutocastCPU"))
    else:
        note_lacking(["torch.library.get_kernel"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of each kernel that is replaced.
        for name, kernel in (kernels | {"aten::binary_cross_entropy": _unsafe_loss}).items():
            register_kernel(name, kernel, "AutocastCPU")


TABLE: Table = {"torch.amp.autocast.__enter__": Wrap(_enter), "torch.amp.autocast.__exit__": Wrap(_exit)}
