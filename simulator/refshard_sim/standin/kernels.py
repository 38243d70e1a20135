"""Ops that CUDA has and the host lacks, and ops that the host has and CUDA refuses."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from refshard_sim.standin import attention, batch_norm
from refshard_sim.standin.locations import HOST, set_location, storage_of
from refshard_sim.standin.patching import Table, Wrap, register_kernel


def _only_floats(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Refuse a product of integer matrices, as cuBLAS does."""
    first = args[0] if args else None
    if isinstance(first, torch.Tensor) and not (first.is_floating_point() or first.is_complex()):
        name = first.type().rpartition(".")[2].removesuffix("Tensor")
        raise NotImplementedError(f""""addmm_cuda" not implemented for '{name}'""")
    return function(*args, **kwargs)


def _with_lengths_on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    sequences, lengths = function(*args, **kwargs)
    set_location(storage_of(lengths), HOST)
    return sequences, lengths


_PRODUCTS = ("addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv")

ON_GPU: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): _only_floats for name in _PRODUCTS for owner in (torch, torch.Tensor)},
    F.linear: _only_floats,
    **dict.fromkeys((torch._pack_padded_sequence, torch._pad_packed_sequence), _with_lengths_on_host),
}
"""What the function mode calls in the place of a function whose tensors are on a GPU. It gets the function first."""


def _dropout(op: Any, _: Any, input: Any, p: float, train: bool) -> Any:
    """Dropout of a DTensor as CUDA's one op. The host's is four, which DTensor would shard one by one."""
    if isinstance(input, DTensor) and input.is_cuda and train and 0 < p < 1 and input.numel():
        return torch.native_dropout(input, p, train)[0]
    return op.decompose(input, p, train)


def _histogram(op: Any, proceed: Any, input: Any, *args: Any) -> Any:
    """`histc` that takes integers, as CUDA's does. Routers count each expert's tokens with it."""
    return proceed(input, *args) if input.is_floating_point() else proceed(input.double(), *args).to(input.dtype)


def _product_in(op: Any, _: Any, *args: Any, out: Any = None, **scales: Any) -> Any:
    """With `out_dtype`, cuBLAS gives a product of 16-bit matrices as it has summed it, in float32."""
    *operands, dtype = args
    wide = (operand.to(torch.promote_types(operand.dtype, torch.float32)) for operand in operands)
    product = op.overloadpacket.default(*wide, **scales)
    return product.to(dtype) if out is None else out.resize_(product.shape).copy_(product)


def _as_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, proceed, *args, **kwargs: function(*args, **kwargs)


def use_cuda_ops() -> None:
    """Give the host the ops that only CUDA has, and choose among ops as CUDA does."""
    for name, function in (attention.CUDA_ONLY_OPS | batch_norm.CUDA_ONLY_OPS).items():
        register_kernel(f"aten::{name}", _as_kernel(function), "CPU")
    register_kernel("aten::scaled_dot_product_attention", attention.choose_attention, "AutogradCPU")
    register_kernel("aten::dropout", _dropout, "AutogradCPU")
    for name, overload in itertools.product(("mm", "bmm", "addmm", "baddbmm"), ("dtype", "dtype_out")):
        if hasattr(getattr(torch.ops.aten, name), overload):  # Without it, no script can pass `out_dtype=`.
            register_kernel(f"aten::{name}.{overload}", _product_in, "CPU")
    register_kernel("aten::histc", _histogram, "BackendSelect")


def _compile(original: Any, *args: Any, mode: Any = None, options: Any = None, **kwargs: Any) -> Any:
    """`torch.compile` with the eager backend, which spares each rank Inductor's import and its pool of workers."""
    return original(*args, **{**kwargs, "backend": "eager"})


TABLE: Table = {
    "torch.compile": Wrap(_compile),
    # A script may allow only kernels of attention that the host lacks, and this one serves for all of them.
    "torch._C._set_sdp_use_math": Wrap(lambda original, _: original(True)),
}
