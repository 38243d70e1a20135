"""Watching torch's draws and a script's tensors, unseen by TorchScript and by torch's modes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.jit._builtins import _register_builtin

from refshard_sim.bridge.patching import intercept

DROPOUTS = tuple(
    name + in_place
    for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    for in_place in ("", "_")
)


def intercept_op(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """As `intercept`, for a function that is one of aten's ops. Scripted code calls the op itself."""
    intercept(owner, name, wrapper)
    _register_builtin(getattr(owner, name), f"aten::{name}")


def intercept_dropout(name: str, wrapper: Callable[..., Any]) -> None:
    """Intercept a dropout op under `torch`, and under `torch._VF`, which `torch.nn.functional` uses."""
    intercept_op(torch, name, wrapper)
    intercept_op(torch._VF, name, wrapper)


def intercept_attention(wrapper: Callable[..., Any]) -> None:
    intercept_op(F, "scaled_dot_product_attention", wrapper)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the ops in this block from every mode, subclass and graph."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its own memory, unlike those of a pending collective or of a tensor under `vmap`."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(local)
    return type(local) in (torch.Tensor, torch.nn.Parameter) and not is_wrapped


def run_scripts_as_written() -> None:
    """Turn TorchScript's optimizer off. It would put its own derivative, with its own draw, in dropout's place."""
    torch._C._set_graph_executor_optimize(False)
