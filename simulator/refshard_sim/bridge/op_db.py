"""Torch's op database, and the aten calls that its samples make on whole tensors."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refshard.cases.aten import AtenCall, TensorArgument
from refshard.errors import UnavailableError
from refshard.layout import Layout, Mesh
from refshard_sim.bridge.aten_calls import CONSTANTS, plain_argument
from refshard_sim.bridge.op_facts import facts_of

MOST_ELEMENTS = 2500
"""Of one operand. Sharding rules look at shapes, so larger tensors would only cost more."""
_SAMPLES_READ = 300
_DTYPES = ("float32", "float64", "complex64", "complex128", "int64", "int32", "bool")
_DTYPE_NAMES = {getattr(torch, name): name for name in (*_DTYPES, "float16", "bfloat16", "uint8", "int8")}
_ONE_RANK = Mesh(1)
_NO_CALLS = f"on CPUs its samples pass no strided tensor of up to {MOST_ELEMENTS:,} elements to an aten op"


@cache
def _database() -> dict[str, Any]:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        raise UnavailableError(
            f"torch's op database cannot be imported: {error}. Try: pip install expecttest"
        ) from None
    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in op_db}


def op_names() -> list[str]:
    """Every op of the database. A variant's name follows its op's, as in `div.floor_rounding`."""
    return list(_database())


@cache
def _families_with_an_entry() -> frozenset[str]:
    return frozenset({"detach", "alias", "_to_copy", "_unsafe_view"}).union(*map(_own_families, _database().values()))


def _own_families(info: Any) -> set[str]:
    return {info.name.rpartition(".")[2], info.name.replace(".", "_"), info.aten_name or info.name}


def is_borrowed(name: str, family: str) -> bool:
    """Whether an aten op that `name` calls has an entry of its own in the database, which checks it more closely."""
    plain = family.removesuffix("_")
    return plain in _families_with_an_entry() and plain not in _own_families(_database()[name])


class _Unwritable(Exception):
    """An argument has no form as plain data."""


def _written_down(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_written_down(item) for item in value]
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, (int, float, complex, str, type(None), torch.device, *CONSTANTS)):
            raise _Unwritable
        return plain_argument(value)
    if value.layout != torch.strided or value.dtype not in _DTYPE_NAMES or value.numel() > MOST_ELEMENTS:
        raise _Unwritable
    values = tuple(value.detach().resolve_conj().resolve_neg().reshape(-1).tolist())
    return TensorArgument(Layout(tuple(value.shape), _ONE_RANK, "R"), _DTYPE_NAMES[value.dtype], values)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = None
        with contextlib.suppress(_Unwritable):
            arguments = facts_of(op).bind(args, kwargs or {})
            call = AtenCall(str(op), {name: _written_down(value) for name, value in arguments.items()})
        result = op(*args, **(kwargs or {}))
        if call and call.operands and op.namespace == "aten":
            self.calls.append(call)
        return result


def _traced(form: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[AtenCall]]:
    """Whole tensors refuse some forms of some samples, such as one in place that broadcasts. Those give no calls."""
    with contextlib.suppress(Exception), _Tracer() as tracer:
        return form(*args, **kwargs), tracer.calls
    return None, []


def _calls_of(info: Any, sample: Any) -> Iterator[AtenCall]:
    arguments = sample.input, *sample.args
    result, calls = _traced(info.op, *arguments, **sample.kwargs)
    yield from calls
    leaves = [leaf for leaf in tree_leaves((arguments, sample.kwargs)) if getattr(leaf, "requires_grad", False)]
    outputs = [leaf for leaf in tree_leaves(result) if getattr(leaf, "requires_grad", False)]
    if leaves and outputs and all(output.layout == torch.strided for output in outputs):
        upstream = [torch.randn_like(output) for output in outputs]
        yield from _traced(torch.autograd.grad, outputs, leaves, upstream, allow_unused=True)[1]
    with torch.no_grad():
        if info.supports_out and calls:
            out = tree_map_only(torch.Tensor, torch.zeros_like, result)
            out = tuple(out) if isinstance(out, tuple) else out
            yield from _traced(info.op, *arguments, **{**sample.kwargs, "out": out})[1]
        if info.inplace_variant and isinstance(sample.input, torch.Tensor):
            yield from _traced(info.inplace_variant, sample.input.clone(), *sample.args, **sample.kwargs)[1]


def _dtypes(info: Any) -> list[Any]:
    """The op's first floating dtype, and its first integer one."""
    supported = [dtype for name in _DTYPES if (dtype := getattr(torch, name)) in info.supported_dtypes("cpu")]
    inexact = [dtype for dtype in supported if dtype.is_floating_point or dtype.is_complex]
    return inexact[:1] + [dtype for dtype in supported if dtype not in inexact][:1]


def traced_calls(name: str, seed: int, samples: int) -> list[AtenCall] | str:
    """The calls that some of an op's samples make: forward, backward, `out=` and in place. Or why there are none."""
    info, chooser = _database()[name], random.Random(f"{seed} {name}")
    calls: list[AtenCall] = []
    if not (dtypes := _dtypes(info)):
        return "the database has no samples of it for CPUs"
    with warnings.catch_warnings(action="ignore"):
        for dtype, count in zip(dtypes, (samples, samples // 3)):
            torch.manual_seed(seed)
            differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            differentiable &= dtype.is_floating_point or dtype.is_complex
            read = list(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, differentiable), _SAMPLES_READ))
            for sample in chooser.sample(read, min(count, len(read))):
                calls += _calls_of(info, sample)
    return calls or _NO_CALLS
