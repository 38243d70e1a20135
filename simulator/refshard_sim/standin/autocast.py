"""CUDA's autocast: the host's is turned on with it, and keeps in float32 the ops that CUDA's does."""

from typing import Any

import torch

from refshard_sim.standin.patching import Table, Wrap, register_kernel

# CUDA's autocast runs these in float32, and the host's leaves them in the dtype that they are given.
FLOAT32_OPS = (
    *("acos", "asin", "cosh", "cosine_similarity", "dist", "erfinv", "exp", "expm1", "group_norm", "layer_norm"),
    *("log", "log10", "log1p", "log2", "logsumexp", "native_layer_norm", "pdist", "pow.Scalar", "pow.Tensor_Scalar"),
    *("pow.Tensor_Tensor", "reciprocal", "renorm", "rsqrt", "sinh", "softplus", "tan"),
    *("cumprod", "cumsum", "linalg_vector_norm", "log_softmax.int", "norm.Scalar", "norm.ScalarOpt_dim"),
    *("softmax.int", "sum", "sum.dim_IntList"),
)
_AUTOCAST_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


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


def _in_float32(op: Any, proceed: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    names_a_dtype = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_ON_HOST), torch._C.DisableTorchFunction():
        if torch.is_autocast_enabled("cuda") and not names_a_dtype:
            args = tuple(map(widened, args))
        return op(*args, **kwargs)


def keep_float32_ops() -> None:
    """Add CUDA's list of float32 ops to the host's autocast, for while it stands in."""
    for name in FLOAT32_OPS:
        register_kernel(f"aten::{name}", _in_float32, "AutocastCPU")


TABLE: Table = {"torch.amp.autocast.__enter__": Wrap(_enter), "torch.amp.autocast.__exit__": Wrap(_exit)}
