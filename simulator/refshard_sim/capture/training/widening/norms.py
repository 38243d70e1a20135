"""Long norms and dot products, summed in stages as a GPU sums them.

The host adds the terms one by one, and loses 0.01% of a million. Clipping would pass that error on to every gradient.
"""

from typing import Any

import torch

from refshard_sim.bridge.nominal_dtypes import without_modes
from refshard_sim.standin.patching import register_kernel

_ROW = 1024


def _norm(
    op: Any, proceed: Any, tensor: Any, order: float = 2, dim: Any = None, keepdim: bool = False, **more: Any
) -> Any:
    with without_modes():
        is_long = tensor.dtype is torch.float32 and tensor.layout == torch.strided and tensor.numel() > _ROW
        is_whole = not dim or len(dim) == tensor.ndim
        if not (is_long and is_whole and order > 0) or more.get("dtype") is torch.float64:
            return proceed(tensor, order, dim, keepdim, **more)
        flat = tensor.reshape(-1)
        rows, rest = flat.split([len(flat) - len(flat) % _ROW, len(flat) % _ROW])
        terms = torch.cat([op(rows.view(-1, _ROW), order, [1]), rest]).double()
        return op(terms, order).float().view([1] * tensor.ndim if keepdim else [])


def _dot(op: Any, proceed: Any, left: Any, right: Any) -> Any:
    with without_modes():
        is_long = left.dtype is right.dtype is torch.float32 and left.ndim == 1 and left.numel() > _ROW
        return (left * right).sum() if is_long and left.shape == right.shape else proceed(left, right)


def sum_norms_in_stages() -> None:
    register_kernel("aten::linalg_vector_norm", _norm, "BackendSelect")
    register_kernel("aten::dot", _dot, "BackendSelect")
