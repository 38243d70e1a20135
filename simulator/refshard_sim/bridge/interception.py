"""Seeing every DTensor op, redistribute, `from_local`, `to_local` and collective of a process as it happens."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch._C import DisableTorchFunction
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from refshard_sim.bridge.collective_calls import NAMESPACES, CollectiveCall, describe_call
from refshard_sim.bridge.cuda import keep_backward_on_this_thread
from refshard_sim.bridge.op_facts import OpFacts, facts_of
from refshard_sim.bridge.patching import call_torch, guarded, is_our_fault, replace, wrap
from refshard_sim.bridge.private import private
from refshard_sim.bridge.snapshots import ASYNC_TENSOR, DTYPE_NAMES, Route, forget_forms, route_between, wrap_local

Run = Callable[[], Any]
RunOp = Callable[[Any, Any, dict[str, Any]], Any]
"""Runs an op on its arguments, which are plain tensors."""
# With `loss_parallel`, these two still mean what they say. Its backward ops are fused, and do not.
_FAITHFUL_HANDLERS = ("_log_softmax", "nll_loss_forward", "nll_loss2d_forward")
_HAS_INIT = DTensor.__init__ is not object.__init__  # In torch 2.7, `__new__` does it all.


class Observer(Protocol):
    """What is told of each event. Where it is given `run`, it calls that once and returns the result."""

    def dtensor_op(self, facts: OpFacts, args: Any, kwargs: Any, run: Run, replaced: bool) -> Any: ...
    def plain_op(self, facts: OpFacts, args: Any, kwargs: Any, result: Any) -> None: ...
    def collective(self, call: CollectiveCall, args: Any, nested: bool) -> None: ...
    def redistribute(self, source: DTensor, run: Run, via: torch.dtype | None) -> Any: ...
    def from_local(self, local: torch.Tensor, run: Run, settled: bool) -> Any: ...
    def to_local(self, source: DTensor, settled: bool) -> None: ...
    def constructed(self, tensor: DTensor) -> None: ...
    def route(self, route: Route) -> None: ...
    def note_autograd_node(self) -> None: ...
    def fault(self, error: Exception) -> None: ...


class _ThreadState(threading.local):
    nested = False
    """Inside an event, whose inner workings are torch's business."""
    muted = False
    """In a future's callback. That runs under the mode only if the future was already done, so never report it."""


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer, max_elements: int, run_op: RunOp) -> None:
        super().__init__()
        self.observer = observer
        self.state = _ThreadState()
        self.enabled = True
        self._max_elements, self._run_op = max_elements, run_op
        self._handlers = private("tensor:DTensor._op_dispatcher._custom_op_handlers")
        self._stock_handlers = dict(self._handlers)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under watch, and the guard against it costs more than most ops.

    @property
    def is_watching(self) -> bool:
        return self.enabled and not self.state.nested and not self.state.muted

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, reporting only its collectives."""
        self.state.nested = True
        try:
            return function(*args, **kwargs)
        finally:
            self.state.nested = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state, kwargs = self.state, kwargs or {}
        try:
            if not self.enabled or state.muted or not isinstance(op, OpOverload):
                return call_torch(op, *args, **kwargs)
            if types:
                if any(issubclass(kind, DTensor) for kind in types):
                    return self._dtensor_op(op, args, kwargs) if self.is_watching else NotImplemented
                if any(kind is not ASYNC_TENSOR and is_traceable_wrapper_subclass_type(kind) for kind in types):
                    return NotImplemented
            facts = facts_of(op)
            if facts.namespace in NAMESPACES and (call := describe_call(facts, facts.bind(args, kwargs))):
                self.observer.collective(call, args, state.nested)
            if types or facts.namespace != "aten":  # Python may implement it, and that code needs the function modes.
                result = self._run_op(op, args, kwargs)
            else:
                with DisableTorchFunction():  # Unwatched, no function mode would see this call.
                    result = self._run_op(op, args, kwargs)
            # Zeros are as good a value as any for uninitialised memory, and keep replicas equal.
            if facts.is_uninitialised and _has_memory(result) and result.numel() <= self._max_elements:
                with torch._C._DisableTorchDispatch():
                    result.zero_()
            if not state.nested:
                self.observer.plain_op(facts, args, kwargs, result)
            return result
        except Exception as error:
            if is_our_fault(error):
                self.observer.fault(error)
            raise

    def _dtensor_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            # Re-entered, the mode declines this op, which leaves it to DTensor, and sees the collectives within.
            with self:
                return self.unwatched(call_torch, op, *args, **kwargs)

        facts = facts_of(op)
        replaced = self._handlers.get(op) is not self._stock_handlers.get(op) and facts.family not in _FAITHFUL_HANDLERS
        return self.observer.dtensor_op(facts, args, kwargs, run, replaced)


def _has_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.dtype in DTYPE_NAMES


class Interception:
    """Reports to `observer` until stopped. Forks, such as data loaders, report nothing."""

    def __init__(self, observer: Observer, max_elements: int, run_op: RunOp) -> None:
        self._observer = observer
        self._mode = _Mode(observer, max_elements, run_op)
        for target, wrapper, is_static in (
            ("tensor._redistribute:Redistribute.forward", self._redistribute, True),
            ("tensor._redistribute:Redistribute.backward", self._redistribute_backward, True),
            ("tensor._api:_FromTorchTensor.forward", self._from_local, True),
            ("tensor._api:DTensor.__init__", self._construct, False),
            ("tensor._api:DTensor.to_local", self._to_local, False),
            ("tensor._api:redistribute_local_tensor", self._from_local_backward, False),
            ("tensor._redistribute:redistribute_local_tensor", self._route, False),
            ("tensor._dispatch:redistribute_local_tensor", self._route, False),
        ):
            wrap(target, guarded(wrapper, observer.fault), is_static)
        backward = "tensor._api:_ToTorchTensor.backward"
        if "from_local" not in private(backward).__code__.co_names:  # Before torch 2.13, it builds the DTensor itself.
            wrap(backward, guarded(self._to_local_backward, observer.fault), static=True)
        wrap("device_mesh:DeviceMesh._flatten", _flatten)
        replace(torch._C.Future, "then", torch._C.Future.then, self._chain)
        replace(DTensor, "__deepcopy__", DTensor.__deepcopy__, guarded(self._deep_copy, observer.fault))
        draw = guarded(self._truncated_normal, observer.fault)
        replace(torch.nn.init, "_no_grad_trunc_normal_", torch.nn.init._no_grad_trunc_normal_, draw)
        torch.compiler.set_stance("force_eager")
        keep_backward_on_this_thread()
        os.register_at_fork(after_in_child=self.stop)
        self._mode.__enter__()

    def stop(self) -> None:
        """Report no more."""
        self._mode.enabled = False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Report nothing that this thread does inside the block."""
        state = self._mode.state
        was_muted, state.muted = state.muted, True
        try:
            yield
        finally:
            state.muted = was_muted

    def _chain(self, original: Any, future: Any, callback: Callable[[Any], Any]) -> Any:
        def muted_callback(done: Any) -> Any:
            with self.muted():
                return callback(done)

        return original(future, muted_callback)

    def _truncated_normal(self, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Report it as one random op. Inside, each rank draws again until its own shard is in range."""
        if not (self._mode.is_watching and isinstance(tensor, DTensor)):
            return original(tensor, *args, **kwargs)
        run = functools.partial(self._mode.unwatched, original, tensor, *args, **kwargs)
        return self._observer.dtensor_op(facts_of(torch.ops.aten.normal_.default), (tensor,), {}, run, False)

    def _deep_copy(self, original: Any, tensor: DTensor, memo: dict[int, object]) -> Any:
        copy = original(tensor, memo)  # Its local tensor is a copy of the attribute, which no op has made.
        if self._mode.is_watching:
            self._observer.constructed(copy)
        return copy

    def _construct(self, original: Any, tensor: DTensor, *args: Any, **kwargs: Any) -> None:
        if _HAS_INIT:
            original(tensor, *args, **kwargs)
        if self._mode.is_watching:
            self._observer.constructed(tensor)

    def _redistribute(self, original: Any, ctx: Any, source: DTensor, *args: Any, **kwargs: Any) -> Any:
        if not self._mode.is_watching:
            return original(ctx, source, *args, **kwargs)
        options = [argument.get("op_dtype") if isinstance(argument, dict) else argument for argument in args]
        via = next((option for option in options if isinstance(option, torch.dtype)), None)
        return self._observer.redistribute(
            source, lambda: self._mode.unwatched(original, ctx, source, *args, **kwargs), via
        )

    def _redistribute_backward(self, original: Any, ctx: Any, gradient: DTensor) -> Any:
        if not self._mode.is_watching or not isinstance(gradient, DTensor):
            return original(ctx, gradient)
        via = getattr(ctx, "bwd_op_dtype", getattr(ctx, "backward_dtype", None))
        return self._observer.redistribute(gradient, lambda: self._mode.unwatched(original, ctx, gradient), via)

    def _from_local_backward(self, original: Any, local: torch.Tensor, source: Any, target: Any, **kwargs: Any) -> Any:
        if not self._mode.is_watching:
            return self._route(original, local, source, target, **kwargs)

        def run() -> tuple[DTensor, torch.Tensor]:
            result = self._mode.unwatched(self._route, original, local, source, target, **kwargs)
            return wrap_local(result, target), result

        return self._observer.redistribute(wrap_local(local, source), run, None)[1]

    def _route(self, original: Any, local: torch.Tensor, source: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if self._mode.enabled and self._mode.state.nested:
            self._observer.route(route_between(source, target, local.dtype))
        return original(local, source, target, *args, **kwargs)

    def _from_local(self, original: Any, ctx: Any, local: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._mode.is_watching:
            return original(ctx, local, *args, **kwargs)
        # SequenceParallel wraps each rank's own fresh parameters, which a checkpoint may yet overwrite.
        settled = all(frame.f_code.co_name != "_replicate_module_fn" for frame in itertools.islice(_callers(), 10))
        return self._observer.from_local(
            local, lambda: self._mode.unwatched(original, ctx, local, *args, **kwargs), settled
        )

    def _to_local_backward(self, original: Any, ctx: Any, gradient: torch.Tensor) -> Any:
        if not self._mode.is_watching:
            return original(ctx, gradient)
        return self._observer.from_local(gradient, lambda: self._mode.unwatched(original, ctx, gradient)[0], True), None

    def _to_local(self, original: Any, source: DTensor, **kwargs: Any) -> Any:
        if not self._mode.is_watching:
            return original(source, **kwargs)
        # Torch's own code, such as a checkpoint load, also takes local tensors in order to overwrite them.
        self._observer.to_local(source, not sys._getframe(3).f_globals.get("__name__", "").startswith("torch."))
        result = self._mode.unwatched(original, source, **kwargs)
        self._observer.note_autograd_node()
        return result


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        yield frame


def _flatten(original: Any, *args: Any, **kwargs: Any) -> Any:
    forget_forms()
    return original(*args, **kwargs)


def on_reading_values(note: Callable[[torch.Tensor], None]) -> None:
    """Call `note` when a tensor's values pass into Python by one of the ways that dispatch no op."""

    def read(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        note(tensor)
        return original(tensor, *args, **kwargs)

    for method in ("tolist", "numpy", "__repr__"):
        replace(torch.Tensor, method, getattr(torch.Tensor, method), read)


def newest_autograd_node() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_autograd_node() -> int | None:
    """The number of the autograd node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
