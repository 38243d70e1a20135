"""How a tensor lies in memory. NCCL is given only an address and a count."""

import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def order_of_dims(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dims that are longer than one, from the largest stride to the smallest."""
    return tuple(sorted((dim for dim in range(tensor.ndim) if tensor.shape[dim] > 1), key=tensor.stride, reverse=True))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order."""
    expected = 1
    for dim in reversed(order_of_dims(tensor)):
        if tensor.stride(dim) != expected:
            return not tensor.numel()
        expected *= tensor.shape[dim]
    return True


def is_in_order(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous, or so with its channels last."""
    other = _CHANNELS_LAST.get(tensor.ndim, torch.contiguous_format)
    return bool(tensor.is_contiguous() or tensor.is_contiguous(memory_format=other))


def raw_memory(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that NCCL would take: as many elements as the tensor has, in a row from its first."""
    end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    if tensor.numel() and end > tensor.untyped_storage().nbytes():
        raise RuntimeError("NCCL ignores strides, and would go past the end of this tensor. Make it contiguous.")
    return tensor.as_strided((tensor.numel(),), (1,))
