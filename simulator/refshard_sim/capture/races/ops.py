"""What each op reads and writes, on which lane, and when it makes the host wait."""

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type

from refshard_sim.bridge.op_facts import facts_of, leaves
from refshard_sim.bridge.training import EagerMode
from refshard_sim.capture.races.collectives import Collectives
from refshard_sim.capture.races.memory import Memory, Use
from refshard_sim.capture.races.tracker import Tracker, lane_at, plain_memory
from refshard_sim.standin.backward import is_summing_gradients
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.lanes import HOST_LANE
from refshard_sim.standin.locations import HOST, RUNNING
from refshard_sim.standin.tensors import is_pinned

# Their schemas don't say so.
_TOUCH_NOTHING = frozenset({
    "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "is_pinned", "is_same_size", "is_set_to",
    "record_stream", "set_", "resize_", "resize_as_", "_has_same_storage_numel", "_wrap_tensor_autograd",
})  # fmt: skip
# An index picks the elements of their first argument.
_INDEXED = frozenset({
    "index", "index_select", "gather", "take", "embedding", "_embedding_bag", "masked_select", "index_put_",
    "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "scatter_", "scatter_add_", "scatter_reduce_",
    "masked_fill_", "masked_scatter_", "put_",
})  # fmt: skip
_WITH_MASKS = ("index", "index_put", "index_put_", "_index_put_impl_")
_SYNCHRONISING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_COPIES = ("copy_", "_to_copy", "_foreach_copy_")

_Place = tuple[Any, Memory, int]


class _Plan(NamedTuple):
    name: str
    family: str
    is_collective: bool
    arguments: tuple[tuple[int, str, bool], ...]
    """The position and name of each tensor whose values it uses, and whether it writes them."""
    makes_results: bool
    fills_results: bool
    synchronises: bool


@functools.cache
def _plan_of(op: Any) -> _Plan | None:
    """None for an op that touches no values."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("prim", "profiler"):
        return None
    facts = facts_of(op)
    if facts.family != "lift_fresh" and (facts.is_view or facts.reshapes_in_place or facts.family in _TOUCH_NOTHING):
        return None
    arguments = tuple(
        (position, argument.name, argument.name in facts.written)
        for position, argument in enumerate(op._schema.arguments)
        if "Tensor" in str(argument.type) and (argument.name in facts.written or argument.name not in facts.unread)
    )
    return _Plan(
        facts.name,
        facts.family,
        op.namespace in ("c10d", "_c10d_functional"),
        arguments,
        not facts.returns_argument,
        not facts.is_uninitialised,
        bool(_SYNCHRONISING_TAGS.intersection(op.tags)) or facts.family in (*_WITH_MASKS, "_linalg_check_errors"),
    )


class OrderMode(EagerMode):
    is_lowest = True

    def __init__(self, tracker: Tracker, collectives: Collectives) -> None:
        super().__init__()
        self._tracker, self._collectives = tracker, collectives

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        tracker, kwargs = self._tracker, kwargs or {}
        with torch._C.DisableTorchFunction():
            plan = _plan_of(op)
            if plan is None or not (GPUS.is_started or tracker.unfinished or plan.is_collective):
                return op(*args, **kwargs)
            if not tracker.is_own_thread:
                return op(*args, **kwargs)
            was_muted, tracker.is_muted = tracker.is_muted, True
            try:
                result = op(*args, **kwargs)
            finally:
                tracker.is_muted = was_muted
            try:
                if plan.family == "wait_tensor":
                    self._collectives.wait_for_tensor(args[0])
                elif tracker.is_on and not (was_muted or tracker.listener.is_our_own_work() or is_summing_gradients()):
                    self._note(plan, args, kwargs, result)
            except Exception as error:
                tracker.listener.fault(error)
                raise
        return result

    def _note(self, plan: _Plan, args: Any, kwargs: Any, result: Any) -> None:
        given = [
            (place, is_write, position == 0 and plan.family in _INDEXED)
            for position, name, is_write in plan.arguments
            for place in _places(args[position] if position < len(args) else kwargs.get(name))
        ]
        location = RUNNING.location
        if location is None:
            known = [place[2] for place, _, _ in given] or [place[2] for place in _places(args[:1])]
            location = max(known) if known else HOST if GPUS.usual is None else GPUS.usual
        made = self._results(plan, result, [place[1] for place, _, _ in given], location) if plan.makes_results else []
        if plan.is_collective:
            self._collectives.note_op(plan.family, args, [(place, is_write) for place, is_write, _ in given], made)
        elif plan.family in _COPIES and len({place[2] == HOST for place in (*made, *(one[0] for one in given))}) > 1:
            self._copy_across(plan, args, kwargs, made)
        elif plan.family == "lift_fresh":  # `torch.tensor(..., device="cuda")`, which is a blocking copy.
            if RUNNING.location not in (None, HOST):
                HOST_LANE.wait(lane_at(location).mark())
        else:
            self._compute(plan, args, kwargs, given, made, result)

    def _results(self, plan: _Plan, result: Any, given: list[Memory], location: int) -> list[_Place]:
        """Those in new memory."""
        made = []
        for tensor, memory, _ in _places(result):
            if memory not in given and not memory.uses:
                memory.location = location
                made.append((tensor, memory, location))
        return made

    def _compute(
        self,
        plan: _Plan,
        args: Any,
        kwargs: Any,
        given: list[tuple[_Place, bool, bool]],
        made: list[_Place],
        result: Any,
    ) -> None:
        tracker, uses = self._tracker, dict[int, Use]()
        if plan.family == "all_gather_copy_in":  # FSDP2's. It fills its first result, which is a part of an argument.
            given = [*given[:-1], (_places(result)[0], True, False)]
        for (tensor, memory, location), is_write, is_indexed in given:
            if location != HOST or memory.uses:
                use = uses.get(location) or uses.setdefault(location, tracker.use_of(plan.name, lane_at(location)))
                tracker.touch(tensor, memory, use, is_write, is_indexed)
        for tensor, memory, location in made:
            if location != HOST:
                use = uses.get(location) or uses.setdefault(location, tracker.use_of(plan.name, lane_at(location)))
                memory.allocate(use.lane, use.trail)
                if plan.fills_results:
                    tracker.touch(tensor, memory, use, is_write=True)
        if plan.synchronises and _needs_values_on_host(plan, args, kwargs):
            for use in uses.values():
                HOST_LANE.wait(use.lane.mark())

    def _copy_across(self, plan: _Plan, args: Any, kwargs: Any, made: list[_Place]) -> None:
        """Only a non-blocking copy that needs no staging on the host outlives its call there."""
        targets, sources = (made, _places(args[0])) if made else (_places(args[0]), _places(args[1]))
        is_blocking = not kwargs.get("non_blocking", len(args) > 2 and args[2])
        for target, source in zip(targets, sources):
            on_gpu = self._tracker.use_of(plan.name, lane_at(max(target[2], source[2])))
            host = target[0] if target[2] == HOST else source[0]
            is_direct = bool(made and target[2] == HOST) or (is_pinned(host.untyped_storage()) and host.is_contiguous())
            is_queued = is_direct and not is_blocking
            waits = is_blocking or (target[2] == HOST and not is_queued)
            if made and target[2] != HOST:
                target[1].allocate(on_gpu.lane, on_gpu.trail)
            for (tensor, memory, location), is_write in ((source, False), (target, True)):
                use = on_gpu if location != HOST or is_queued or waits else on_gpu._replace(lane=HOST_LANE)
                self._tracker.touch(tensor, memory, use, is_write)
            if waits:
                HOST_LANE.wait(on_gpu.lane.mark())


def _places(value: Any) -> list[_Place]:
    if isinstance(value, torch.Tensor):
        return [found] if (found := plain_memory(value)) else []
    return [place for item in value for place in _places(item)] if isinstance(value, list | tuple) else []


def _needs_values_on_host(plan: _Plan, args: Any, kwargs: Any) -> bool:
    if plan.family not in _WITH_MASKS:
        return kwargs.get("output_size") is None
    has_mask = any(index is not None and index.dtype == torch.bool for index in leaves(args[1]))
    return has_mask and (plan.family == "index" or args[2].numel() > 1)  # One value is filled in by the mask alone.
