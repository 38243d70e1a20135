"""Disturbing a run by about as much as another order of summation would."""

import random
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from refshard.numerics.noise import jitter_amplitude
from refshard_sim.bridge.snapshots import ASYNC_TENSOR
from refshard_sim.bridge.training import EagerMode, out_of_sight
from refshard_sim.capture.training.settings import Jitter

_SUMS = {
    "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "matmul", "linear", "grouped_mm", "scaled_mm",
    "sum", "mean", "var", "std", "var_mean", "norm", "linalg_vector_norm", "foreach_norm", "cumsum", "logsumexp",
    "index_add", "scatter_add", "embedding_dense", "embedding_bag", "mse_loss", "nll_loss_forward",
}  # fmt: skip
_SUM_FAMILIES = ("convolution", "attention", "softmax", "_norm", "rnn", "linalg_")
_CHOICES = {
    "relu", "leaky_relu", "rrelu_with_noise", "hardtanh", "sgn", "sign", "topk", "sort", "argmax", "argmin", "max",
    "min", "max_pool2d_with_indices", "max_pool3d_with_indices",
}  # fmt: skip
_REDUCTIONS = {"linalg_vector_norm", "norm", "_foreach_norm", "sum", "mean", "dot", "cumsum", "var", "std"}
_CASTS = {"to_copy", "copy"}
_TABLE_SIZE = 2**18 + 3
_LONG, _SMALL = 2**10, 2**16
_TIE_WIDTH = 4


class JitterMode(EagerMode):
    """Moves the result of each op that sums, or that casts to a narrower type. Other ops pass the change on."""

    def __init__(self, jitter: Jitter) -> None:
        super().__init__()
        self.is_active = False
        self.is_in_optimizer = False
        self.has_met_choices = False
        self._jitter = jitter
        self._offsets = random.Random(jitter.seed)
        generator = torch.Generator().manual_seed(jitter.seed)
        self._table = torch.rand(2 * _TABLE_SIZE, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
        self._factors: dict[tuple[torch.dtype, torch.device, float], torch.Tensor] = {}
        self._kinds: dict[object, str] = {}

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of the results that it has moved."""
        return {dtype for dtype, _, _ in self._factors}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types or ASYNC_TENSOR in types:
            return NotImplemented
        kind = self._kind(op) if self.is_active else ""
        if kind == "choice" and _is_plain_float(args[0]) and args[0].numel() > 1:
            self.has_met_choices = True
            args = (self._tipped(args[0], in_place=op._schema.is_mutable), *args[1:])
        result = _in_double(op, args, kwargs or {}) if kind == "sum" else None
        result = op(*args, **kwargs or {}) if result is None else result
        if kind == "sum":
            for output in result if isinstance(result, tuple | list) else [result]:
                self._disturb(output)
        elif kind == "cast":
            source = args[1] if op._schema.is_mutable else args[0]
            if _is_plain_float(source) and _is_plain_float(result) and result.itemsize < source.itemsize:
                self._disturb(result, exact=result == source.to(result.device))
        return result

    def _kind(self, op: Any) -> str:
        if op not in self._kinds:
            name = op.__name__.partition(".")[0].strip("_").removesuffix("_backward")
            is_sum = name in _SUMS or any(family in name for family in _SUM_FAMILIES)
            is_choice = op.__name__.partition(".")[0].strip("_") in _CHOICES
            kind = "sum" if is_sum else "choice" if is_choice else "cast" if name in _CASTS else ""
            self._kinds[op] = kind if getattr(op, "namespace", None) == "aten" else ""
        return self._kinds[op]

    def _amplitude(self, tensor: torch.Tensor) -> float:
        least = 0.0 if self.is_in_optimizer else self._jitter.least_roundoff
        return jitter_amplitude(max(torch.finfo(tensor.dtype).eps / 2, least))

    def _window(self, table: torch.Tensor) -> torch.Tensor:
        return table[self._offsets.randrange(_TABLE_SIZE) :][:_TABLE_SIZE]

    def _drawn(self, table: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        window = self._window(table)
        if like.numel() > _TABLE_SIZE:
            window = window.repeat(-(-like.numel() // _TABLE_SIZE))
        return window[: like.numel()].view(like.shape)

    @out_of_sight()
    def _disturb(self, tensor: Any, exact: torch.Tensor | None = None) -> None:
        if not _is_plain_float(tensor) or not tensor.numel() or (0 in tensor.stride() and tensor.numel() > 1):
            return
        key = tensor.dtype, tensor.device, self._amplitude(tensor)
        if key not in self._factors:
            self._factors[key] = (1 + key[2] * self._table).to(
                tensor.device, torch.promote_types(tensor.dtype, torch.float32)
            )
        if exact is None and tensor.numel() > _TABLE_SIZE and tensor.is_contiguous():
            window = self._window(self._factors[key])
            for stretch in tensor.view(-1).split(_TABLE_SIZE):
                stretch.mul_(window[: len(stretch)])
            return
        factors = self._drawn(self._factors[key], tensor)
        if exact is None and tensor.numel() < _SMALL:
            # A count is exact in any order, and the script may use it as an index.
            exact = (tensor == tensor.round()) & (tensor.abs() < 0.25 / torch.finfo(tensor.dtype).eps)
        tensor.mul_(factors if exact is None else factors.masked_fill(exact, 1))

    def _tipped(self, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        """The tensor, moved by a few roundings of its typical element.

        The two directions together tip every near tie.
        """
        if not self._jitter.tie_direction:
            return tensor
        typical = tensor.nan_to_num(0, 0, 0).abs().clamp(max=1e4).float().mean()
        width = _TIE_WIDTH * self._jitter.tie_direction * self._amplitude(tensor) * typical
        shift = (self._drawn(self._table, tensor).to(tensor.device) * width).to(tensor.dtype) * (
            tensor != tensor.round()
        )
        return tensor.add_(shift) if in_place else tensor + shift


def _in_double(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a long float32 reduction, taken in float64; None for any other op.

    A norm of millions of elements loses thousands of roundings, and a shard's loses fewer, so that too is noise.
    """
    tensors = args[0] if isinstance(args[0], tuple | list) else args[:1]
    if op.__name__.partition(".")[0] not in _REDUCTIONS or op._schema.is_mutable or kwargs.get("dtype") is not None:
        return None
    if not all(_is_plain_float(tensor) and tensor.dtype == torch.float32 for tensor in tensors):
        return None
    if isinstance(args[0], tuple | list):
        return [_norm_in_double(op, tensor, args[1:], kwargs) for tensor in tensors]
    wide = (
        [argument.double() if _is_plain_float(argument) else argument for argument in args]
        if args[0].numel() > _LONG
        else None
    )
    return None if wide is None else op(*wide, **kwargs).float()


def _norm_in_double(op: Any, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """One tensor's norm, in float64. A large one goes a stretch at a time, and the norm of their norms is taken."""
    is_long = tensor.numel() > _TABLE_SIZE and tensor.is_contiguous() and next(iter(args), kwargs.get("ord", 2)) == 2
    if is_long:
        tensor = torch.stack([op([stretch.double()])[0] for stretch in tensor.view(-1).split(_TABLE_SIZE)])
    return op([tensor.double()], *args, **kwargs)[0].float()


def _is_plain_float(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    return bool(is_plain and value.is_floating_point() and value.itemsize > 1)
