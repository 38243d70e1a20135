"""What each op reads and writes, on which lane, and when it makes the host wait."""

import dataclasses
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass_type

from refshard_sim.bridge.op_facts import cache_by_identity, facts_of, leaves
from refshard_sim.bridge.patching import call_torch
from refshard_sim.bridge.training import EagerMode
from refshard_sim.capture.races.collectives import CollectiveLaunches, places_in_collective
from refshard_sim.capture.races.tracker import PLAIN, Place, Tracker, lane_at, plain_memory, renew_memory
from refshard_sim.standin.backward import is_summing_gradients
from refshard_sim.standin.gpus import GPUS
from refshard_sim.standin.lanes import HOST_LANE
from refshard_sim.standin.locations import HOST, RUNNING
from refshard_sim.standin.streams import current_lane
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
_OWN_FRAMES = 5
"""How many of our frames, at least, lie above an op's caller. Skipping them saves most of a trail's cost."""


@dataclasses.dataclass(frozen=True, slots=True)
class _OpAccesses:
    name: str
    family: str
    is_built_in: bool
    is_collective: bool
    arguments: tuple[tuple[int, str, bool, bool], ...]
    """The position and name of each tensor whose values it uses, whether it writes them, and whether by index."""
    makes_results: bool
    fills_results: bool
    synchronises: bool


@cache_by_identity
def _plan_of(op: Any) -> _OpAccesses | None:
    """What an op reads and writes, from its schema. None if it touches no values."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("prim", "profiler"):
        return None
    facts = facts_of(op)
    if facts.family != "lift_fresh" and (facts.is_view or facts.reshapes_in_place or facts.family in _TOUCH_NOTHING):
        return None
    arguments = tuple(
        (position, argument.name, argument.name in facts.written, position == 0 and facts.family in _INDEXED)
        for position, argument in enumerate(op._schema.arguments)
        if "Tensor" in str(argument.type) and (argument.name in facts.written or argument.name not in facts.unread)
    )
    return _OpAccesses(
        facts.name,
        facts.family,
        op.namespace == "aten",
        op.namespace in ("c10d", "_c10d_functional"),
        arguments,
        not facts.returns_argument and any("Tensor" in str(result.type) for result in op._schema.returns),
        not facts.is_uninitialised,
        bool(_SYNCHRONISING_TAGS.intersection(op.tags)) or facts.family in (*_WITH_MASKS, "_linalg_check_errors"),
    )


class Ops:
    def __init__(self, tracker: Tracker, collectives: CollectiveLaunches) -> None:
        self._tracker, self._collectives = tracker, collectives

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op on plain tensors, from inside a dispatch mode."""
        tracker, plan = self._tracker, _plan_of(op)
        if plan is None or not (plan.is_collective or GPUS.is_started or tracker.unfinished):
            return call_torch(op, *args, **kwargs)
        if plan.is_built_in:  # Its kernel calls nothing that we follow.
            result = call_torch(op, *args, **kwargs)
            if RUNNING.location == HOST and not (tracker.has_used_host_memory or plan.family in _COPIES):
                return result
        else:
            result = tracker.unwatched(call_torch, op, *args, **kwargs)
        try:
            with torch._C.DisableTorchFunction():
                if plan.family == "wait_tensor":
                    self._collectives.wait_for_tensor(args[0])
                elif tracker.follows_ops:
                    self._note(plan, args, kwargs, result)
        except Exception as error:
            tracker.listener.fault(error)
            raise
        return result

    def _note(self, plan: _OpAccesses, args: Any, kwargs: Any, result: Any) -> None:
        if is_summing_gradients():
            _new_places(result, _likely_location(args, kwargs))
        elif plan.is_collective:
            values = _given(plan, args, kwargs)
            given = [(place, is_write) for value, is_write, _ in values for place in places_in_collective(value)]
            made = _new_places(result, max([place[1].location for place, _ in given], default=HOST))
            self._collectives.note_op(plan.family, args, given, made)
        elif plan.family == "lift_fresh":  # `torch.tensor(..., device="cuda")`, which is a blocking copy.
            if RUNNING.location is not None:
                HOST_LANE.wait(lane_at(RUNNING.location).mark())
        elif plan.family in _COPIES and _crosses(plan, args):
            self._copy_across(plan, args, kwargs, result)
        elif plan.family == "all_gather_copy_in":  # FSDP2's. It fills its first result, a part of its last argument.
            arguments = (*plan.arguments[:-1], (len(args), "", True, False))
            self._compute(dataclasses.replace(plan, arguments=arguments), (*args, result[0]), kwargs, result)
        else:
            self._compute(plan, args, kwargs, result)

    def _compute(self, plan: _OpAccesses, args: Any, kwargs: Any, result: Any) -> None:
        """Note an ordinary op's use of each tensor, on the stream of that tensor's device.

        This runs for each tensor of each op, so the usual one costs no call of Python's: it is plain, has been seen
        before, and is used whole by its sole lane.
        """
        tracker, use, where, count = self._tracker, None, None, len(args)
        for at, name, is_write, is_indexed in plan.arguments:
            value = args[at] if at < count else kwargs.get(name)
            for tensor in value if type(value) is list else (value,):
                is_usual = type(tensor) in PLAIN and not (is_indexed or tensor.is_nested)
                if is_usual:
                    try:
                        storage = tensor.untyped_storage()
                        memory = storage._refshard_memory
                        location = getattr(storage, "_refshard_location", memory.location)
                        is_usual = location == memory.location and 0 < tensor.nbytes == storage.nbytes()
                    except (AttributeError, RuntimeError):  # Its storage is new to us, or it has none.
                        is_usual = False
                if not is_usual:
                    if not (isinstance(tensor, torch.Tensor) and (place := plain_memory(tensor))):
                        continue
                    tensor, memory = place
                    location = memory.location
                if location == HOST:
                    if memory.uses or memory.sole_lane:
                        tracker.touch(tensor, memory, tracker.use_of(plan.name, HOST_LANE), is_write, is_indexed)
                    continue
                if use is None or location != where:
                    use, where = tracker.use_of(plan.name, current_lane(location), None, _OWN_FRAMES), location
                if not is_usual or use.lane is not memory.sole_lane:
                    tracker.touch(tensor, memory, use, is_write, is_indexed)
                elif is_write:
                    memory.last_write = use
                else:
                    memory.last_read = use
        if use and plan.synchronises and _needs_values_on_host(plan, args, kwargs):
            HOST_LANE.wait(use.lane.mark())
        if not plan.makes_results:
            return
        home = RUNNING.location
        if home is None:
            home = _likely_location(args, kwargs) if where is None else where
        for tensor, memory in _new_places(result, home):
            if home != HOST:
                if use is None or home != where:
                    use, where = tracker.use_of(plan.name, current_lane(home), None, _OWN_FRAMES), home
                memory.allocate(use.lane, use.trail)
                if plan.fills_results and memory.tenants:
                    tracker.touch(tensor, memory, use, is_write=True)
                elif plan.fills_results:
                    memory.last_write = use

    def _copy_across(self, plan: _OpAccesses, args: Any, kwargs: Any, result: Any) -> None:
        """Note a copy between host and GPU.

        The host goes on at once only if it is non-blocking and needs no staging.
        """
        made = _new_places(result, RUNNING.location) if plan.makes_results and RUNNING.location is not None else []
        targets, sources = (made, _places(args[0])) if plan.makes_results else (_places(args[0]), _places(args[1]))
        is_blocking = not kwargs.get("non_blocking", len(args) > 2 and args[2])
        for (target, written), (source, read) in zip(targets, sources):
            on_gpu = self._tracker.use_of(plan.name, lane_at(max(written.location, read.location)))
            is_to_host = written.location == HOST
            host = target if is_to_host else source
            is_pinned_for_it = is_to_host and plan.makes_results
            is_queued = not is_blocking and (
                is_pinned_for_it or (host.is_contiguous() and is_pinned(host.untyped_storage()))
            )
            waits = is_blocking or (is_to_host and not is_queued)
            self._tracker.has_used_host_memory |= is_queued
            if plan.makes_results and not is_to_host:
                written.allocate(on_gpu.lane, on_gpu.trail)
            is_staged = read.location == HOST and not (is_queued or waits)
            reader = dataclasses.replace(on_gpu, lane=HOST_LANE) if is_staged else on_gpu
            self._tracker.touch(source, read, reader, is_write=False)
            self._tracker.touch(target, written, on_gpu, is_write=True)
            if written.is_lent:
                self._tracker.refills.forget(written)
            if is_queued and read.is_lent:
                self._tracker.refills.follow(source, read, on_gpu)
            if waits:
                HOST_LANE.wait(on_gpu.lane.mark())


class OrderMode(EagerMode):
    """For a rank that has no other mode under which every op runs."""

    is_lowest = True

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self._ops = ops

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self._ops.run(op, args, kwargs or {})


def _given(plan: _OpAccesses, args: Any, kwargs: Any) -> list[tuple[Any, bool, bool]]:
    count = len(args)
    return [(args[at] if at < count else kwargs.get(name), writes, picks) for at, name, writes, picks in plan.arguments]


def _likely_location(args: Any, kwargs: Any) -> int:
    """A guess at the device of an op's results, when it reads no GPU's values and the stand-in has not seen it."""
    named = HOST if GPUS.usual is None or kwargs.get("device") is None else GPUS.usual  # C++ names none for the host.
    return max([place[1].location for place in _places(args[:1])], default=named)


def _crosses(plan: _OpAccesses, args: Any) -> bool:
    """Whether a copy goes from the host to a GPU, or back."""
    locations = [place[1].location for place in _places(args[:2])]
    locations += [RUNNING.location] if plan.makes_results and RUNNING.location is not None else []
    return len({location == HOST for location in locations}) > 1


def _places(value: Any) -> list[Place]:
    if isinstance(value, torch.Tensor):
        return [found] if (found := plain_memory(value)) else []
    return [place for item in value for place in _places(item)] if isinstance(value, list | tuple) else []


def _new_places(result: Any, location: int) -> list[Place]:
    """The results that lie in new memory. Memory shared with an argument has been marked as seen by now."""
    if type(result) is not torch.Tensor:
        items = result if isinstance(result, list | tuple) else ()
        return [place for item in items for place in _new_places(item, location)]
    is_plain = result.layout is torch.strided and not (result.is_nested or result.is_meta)
    if not is_plain or hasattr(storage := result.untyped_storage(), "_refshard_memory"):
        return []
    return [(result, renew_memory(storage, location))]


def _needs_values_on_host(plan: _OpAccesses, args: Any, kwargs: Any) -> bool:
    if plan.family not in _WITH_MASKS:
        return kwargs.get("output_size") is None
    has_mask = any(index is not None and index.dtype == torch.bool for index in leaves(args[1]))
    return has_mask and (plan.family == "index" or args[2].numel() > 1)  # One value is filled in by the mask alone.
