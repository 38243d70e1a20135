"""A rank's side of watching: turning what it intercepts into records."""

import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from refshard_sim.bridge.checkpoint_taps import CheckpointCall
from refshard_sim.bridge.collective_calls import CollectiveCall
from refshard_sim.bridge.cuda import kernels_of
from refshard_sim.bridge.fsdp_taps import GradientTerms
from refshard_sim.bridge.interception import Run, newest_autograd_node, running_autograd_node
from refshard_sim.bridge.op_facts import OpFacts, leaves
from refshard_sim.bridge.snapshots import Route, Snapshot, is_pending, storage_of, take_snapshot
from refshard_sim.capture.aliasing import Aliases
from refshard_sim.capture.checkpoints import compare_with_files, own_rank
from refshard_sim.capture.partial_reads import PartialTerms
from refshard_sim.capture.races.records import Exchange, Hazard
from refshard_sim.capture.records import (
    RANDOM,
    UNREAD,
    UNSETTLED,
    Alert,
    CheckpointUse,
    Collective,
    End,
    MemoryFormat,
    Operation,
    Origin,
    ShardComparison,
    Slot,
)
from refshard_sim.capture.sink import RecordBuffer
from refshard_sim.capture.subscripts import subscripts_at
from refshard_sim.ranks.sites import Frame, Site, fingerprint, stack_from

_SENDABLE = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout)
_TIED_TO_MEMORY = ("as_strided", "set_", "resize_", "record_stream", "is_pinned", "_pin_memory", "sym_")
# In these, each rank passes its copy or its term of one tensor. In a gather or a send, each may pass another.
_PAIRS_LIKE_WITH_LIKE = ("all_reduce", "reduce", "reduce_scatter", "broadcast")
_REMEMBERED_NODES = 2**14
# Kept on the storage, which views share and which, unlike a tensor, is pickled without its attributes.
_ORIGIN = "_refshard_origin"


class OpRecorder:
    """The observer of one rank."""

    def __init__(self, buffer: RecordBuffer, max_elements: int) -> None:
        self._buffer = buffer
        self._max_elements = max_elements
        self._aliases = Aliases(self._alarm)
        self._terms = PartialTerms(self._alarm, self.fault)
        self._routes: list[Route] = []
        self._forward_stacks: list[tuple[int, tuple[Frame, ...]]] = [(-1, ())] * _REMEMBERED_NODES
        self._last_stack: tuple[Frame, ...] = ()
        self._made_at: Counter[int] = Counter()
        self._async_save_site = Site()
        self._last_failure: tuple[int, Operation] | None = None
        """The id of the last exception that an operation raised, and that operation."""

    def snapshot(self, tensor: torch.Tensor, gap: str | None = None) -> Snapshot:
        """A tensor's local part, without its values if there is a `gap` or the tensor is too large."""
        if gap is None and tensor.numel() > self._max_elements:
            gap = f"more than {self._max_elements:,} elements"
        return take_snapshot(tensor, gap)

    def dtensor_op(self, facts: OpFacts, args: Any, kwargs: Any, run: Run, replaced: bool) -> Any:
        arguments = facts.bind(args, kwargs)
        tensors = [(name, tensor) for name, value in arguments.items() for tensor in _tensors(value)]
        inputs = [self.snapshot(tensor, UNREAD if name in facts.unread else None) for name, tensor in tensors]
        template = _Template()
        sendable = template.fill(args), {name: template.fill(value) for name, value in kwargs.items()}
        gap = template.gap or _gap_of(facts, arguments, replaced)
        record = self._begin("op", facts.name, sendable, [tensor for _, tensor in tensors], gap, inputs)
        record = record._replace(kernels=kernels_of(tensors[0][1], facts.family)) if tensors else record
        result = self._run(record, run)
        outputs = facts.outputs(arguments, result)
        self._note_origins(outputs)
        silent = None if gap == RANDOM else gap
        record = self._end(record, [self._output(output, silent) for output in outputs])
        if facts.is_view and record.routes:
            self._note_view(tensors[0][1], outputs, record)
        elif self._aliases.any and not facts.reshapes_in_place:
            self._aliases.note_reads(_storages(tensor for name, tensor in tensors if name not in facts.unread))
            written = _storages(tensor for name, tensor in tensors if name in facts.written)
            self._aliases.note_writes(written, record.without_values())
        return result

    def _output(self, value: object, gap: str | None) -> object:
        if isinstance(value, torch.Tensor):
            return self.snapshot(value, gap)
        return value if isinstance(value, _SENDABLE) else None

    def _note_view(self, base: torch.Tensor, views: list[Any], record: Operation) -> None:
        self._aliases.note_reads(_storages([base]))
        for original in _storages([base]):
            for copy in {id(storage): storage for storage in _storages(views) if storage is not original}.values():
                self._aliases.note_copy(original, copy, record.without_values())

    def plain_op(self, facts: OpFacts, args: Any, kwargs: Any, result: Any) -> None:
        self._buffer.active = True
        if self._terms.any:
            self._terms.note_op(facts, args, kwargs, result)

    def collective(self, call: CollectiveCall, args: Any, nested: bool) -> None:
        if self._terms.any and not nested:
            self._terms.note_handed_on(args)
        subscripts = subscripts_at(sys._getframe()) if call.kind in _PAIRS_LIKE_WITH_LIKE and not nested else ""
        self._buffer.send_and_wait(Collective(self._buffer.next_serial(), self._site(), call, subscripts))

    def redistribute(self, source: DTensor, run: Run, via: torch.dtype | None) -> Any:
        self._note_read(source)
        record = self._begin("redistribute", "redistribute", ((Slot(0),), {"via": via}), [source])
        result = self._run(record, run)
        target = next(leaves(result))
        self._note_origins([target])
        self._end(record, [self.snapshot(target)])
        return result

    def from_local(self, local: torch.Tensor, run: Run, settled: bool) -> Any:
        if self._terms.any:
            self._terms.note_handed_on(local)
        result = run()
        self._end(self._begin_alone("from_local", result, settled), [])
        self._note_origins([result])
        return result

    def to_local(self, source: DTensor, settled: bool) -> None:
        self._note_read(source)
        record = self._end(self._begin_alone("to_local", source, settled), [], makes_node=False)
        if is_pending(source) and running_autograd_node() is None:
            self._terms.note_taken(source, record.without_values())

    def fsdp_gather(self, name: str, sharded: DTensor, gathered: torch.Tensor) -> None:
        record = self._begin("fsdp_gather", f"FSDP's all-gather of {name}", ((Slot(0),), {}), [sharded])
        self._end(record, [self.snapshot(gathered)], makes_node=False)

    def fsdp_reduce(self, name: str, before: GradientTerms, gradient: DTensor | None) -> None:
        inputs = [before.terms, *filter(None, [before.earlier])]
        arguments = tuple(map(Slot, range(len(inputs)))), {"via": before.via, "divisor": before.divisor}
        record = self._begin("fsdp_reduce", f"FSDP's reduce-scatter of {name}", arguments, [], before.gap, inputs)
        self._end(record, [] if gradient is None else [self.snapshot(gradient)], makes_node=False)

    def checkpoint(self, call: CheckpointCall) -> None:
        rank = own_rank()
        by_rank = dict(call.all_gather((rank, compare_with_files(call, rank))))
        comparisons: dict[str, dict[int, ShardComparison]] = {}
        for member, by_key in by_rank.items():
            for key, comparison in by_key.items():
                comparisons.setdefault(key, {})[member] = comparison
        if rank == min(by_rank):
            is_async = call.direction == "save" and threading.current_thread() is not threading.main_thread()
            site = self._async_save_site if is_async and self._async_save_site.frames else self._site()
            self._buffer.post(CheckpointUse(self._buffer.next_serial(), site, call.direction, call.folder, comparisons))

    def checkpoint_failed(self, direction: str, tensors: dict[str, torch.Tensor], error: BaseException) -> None:
        sharded = [self.snapshot(tensor, UNREAD) for tensor in tensors.values() if isinstance(tensor, DTensor)]
        distinct = list({tensor.form: tensor for tensor in sharded}.values())
        self._last_failure = id(error), self._begin(direction, f"dcp.{direction}", ((), {}), [], inputs=distinct)

    def async_save(self, is_visible: bool) -> None:
        site = self._async_save_site = self._site()
        if not is_visible and not own_rank():
            unseen = {"": {0: ShardComparison(gap="a save in another process")}}
            self._buffer.post(CheckpointUse(self._buffer.next_serial(), site, "save", "", unseen))

    def constructed(self, tensor: DTensor) -> None:
        self._site()
        self._note_origins([tensor])

    def route(self, route: Route) -> None:
        self._routes.append(route)

    def note_autograd_node(self) -> None:
        node = newest_autograd_node()
        if self._forward_stacks[node % _REMEMBERED_NODES][0] != node and running_autograd_node() is None:
            self._forward_stacks[node % _REMEMBERED_NODES] = node, self._last_stack

    def next_serial(self) -> int:
        return self._buffer.next_serial()

    def post(self, record: Hazard | Exchange) -> None:
        self._buffer.post(record)

    def is_our_own_work(self) -> bool:
        """Never: snapshots dispatch no op."""
        return False

    def fault(self, error: Exception) -> None:
        """Our own code has raised. Some exceptions only pass through it: the script's signal handlers run anywhere."""
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        from_handler = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
        if not (from_handler or isinstance(error, RecursionError)):
            self._buffer.fail(error)

    def finish(self, error: BaseException | None, met: tuple[str, ...] = ()) -> None:
        """Report what only the script's end can show, and close the buffer."""
        if error is None:
            self._aliases.finish()
        self._terms.finish()
        failure = self._last_failure
        operation = failure[1] if failure and failure[0] == id(error) else None
        self._buffer.close(End(self._buffer.next_serial(), error is not None, operation, met=met))

    def _site(self) -> Site:
        stack = stack_from(sys._getframe(2))
        if stack != self._last_stack:  # Equal stacks share one object, which a batch then pickles once.
            self._last_stack = stack
        node = running_autograd_node()
        if node is None:
            return Site(self._last_stack)
        remembered, forward = self._forward_stacks[node % _REMEMBERED_NODES]
        return Site(self._last_stack, forward if remembered == node else ())

    def _begin(
        self,
        category: str,
        name: str,
        arguments: Any,
        tensors: list[torch.Tensor],
        gap: str | None = None,
        inputs: list[Snapshot] | None = None,
    ) -> Operation:
        self._routes = []
        inputs = inputs or [self.snapshot(tensor) for tensor in tensors]
        members = tuple(sorted({rank for snapshot in inputs for rank in snapshot.form.ranks}))
        origins = tuple(
            [getattr(storage_of(tensor), _ORIGIN, None) for tensor in tensors if isinstance(tensor, DTensor)]
        )
        serial = self._buffer.next_serial()
        return Operation(serial, category, name, self._site(), members, arguments, inputs, [], (), origins, gap)

    def _begin_alone(self, category: str, tensor: DTensor, settled: bool) -> Operation:
        return self._begin(category, category, ((), {}), [tensor], None if settled else UNSETTLED)

    def _note_origins(self, values: list[Any]) -> None:
        for storage in _storages(value for value in values if isinstance(value, DTensor)):
            if not hasattr(storage, _ORIGIN):
                stack = fingerprint(self._last_stack)
                self._made_at[stack] += 1
                setattr(storage, _ORIGIN, Origin(stack, self._made_at[stack]))

    def _run(self, record: Operation, run: Run) -> Any:
        try:
            return run()
        except Exception as error:
            self._last_failure = id(error), self._end(record._replace(gap="it raised"), []).without_values()
            raise

    def _end(self, record: Operation, outputs: list[Any], makes_node: bool = True) -> Operation:
        record = record._replace(outputs=outputs, routes=tuple(self._routes))
        if makes_node:
            self.note_autograd_node()
        if not dist.is_initialized() or dist.get_rank() in record.members:
            self._buffer.send(record, record.size)
        return record

    def _note_read(self, tensor: torch.Tensor) -> None:
        if self._aliases.any:
            self._aliases.note_reads(_storages([tensor]))

    def _alarm(self, kind: str, message: str, operation: Operation) -> None:
        self._buffer.post(Alert(self._buffer.next_serial(), kind, message, operation))


class _Template:
    """Copies arguments, with a slot in place of each tensor."""

    def __init__(self) -> None:
        self._slots = 0
        self.gap: str | None = None

    def fill(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._slots += 1
            return Slot(self._slots - 1)
        if isinstance(value, list | tuple):
            return [self.fill(item) for item in value]
        if isinstance(value, _SENDABLE):
            return value
        if isinstance(value, torch.memory_format):
            return MemoryFormat(str(value).removeprefix("torch."))
        if not isinstance(value, torch.Generator):
            self.gap = f"an argument of type {type(value).__name__}"
        return None


def _gap_of(facts: OpFacts, arguments: dict[str, Any], replaced: bool) -> str | None:
    if facts.is_uninitialised:
        return "uninitialised values"
    if facts.is_random(arguments):
        return RANDOM
    if facts.family.startswith(_TIED_TO_MEMORY):
        return "it depends on how memory is laid out"
    return "replaced by a fused or custom handler" if replaced else None


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _storages(tensors: Iterable[torch.Tensor]) -> list[object]:
    return [storage for storage in map(storage_of, tensors) if storage is not None]
