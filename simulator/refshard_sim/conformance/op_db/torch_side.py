"""The parts of the area that need torch. `record_on_rank` runs on every rank of a mesh, and the rest on one process."""

import contextlib
import itertools
import pickle
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from refshard.cases.aten import AtenCall, TensorArgument, shards_after
from refshard.defects import Defect, Failure, Observation, ledger
from refshard.dtypes import Array
from refshard.errors import RefshardError
from refshard_sim.bridge import aten_calls
from refshard_sim.bridge.convert import to_torch
from refshard_sim.bridge.meshes import device_mesh
from refshard_sim.bridge.op_db import MOST_ELEMENTS
from refshard_sim.bridge.op_facts import facts_of, find_op
from refshard_sim.bridge.private import RELEASE
from refshard_sim.bridge.snapshots import layout_for, route_between
from refshard_sim.capture.recorder import OpRecorder
from refshard_sim.capture.records import Operation
from refshard_sim.conformance.op_db.other_areas import shown_entries
from refshard_sim.conformance.op_db.trial import CallStatus, CallTrial, Spinning, TorchError
from refshard_sim.oracle.as_run import calls_as_run, observe
from refshard_sim.oracle.judge import Judge
from refshard_sim.oracle.known import known_defects
from refshard_sim.oracle.pairing import Parts
from refshard_sim.oracle.report import Report

_SPIN_SECONDS, _EXPECTED_SPIN_SECONDS = 20, 1.5


class _KeptRecords:
    """Stands where a watched rank has its line to the supervisor."""

    next_serial = itertools.count(1).__next__

    def __init__(self) -> None:
        self.records: list[Operation] = []

    def send(self, record: Operation, size: int) -> None:
        self.records.append(record)


@contextlib.contextmanager
def _limited_cpu_time(call: AtenCall) -> Iterator[None]:
    """Stop an op that spins. A limit on CPU time can be short, since a busy machine does not bring it nearer."""
    is_expected = any(Failure.HANG in entry.failures and entry.applies_to(call) for entry in ledger(RELEASE))
    seconds = _EXPECTED_SPIN_SECONDS if is_expected else _SPIN_SECONDS

    def stop(*_: object) -> None:
        raise Spinning(f"still computing after {seconds} s of CPU time")

    earlier = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


def _record(
    call: AtenCall, tensor_for: Callable[[TensorArgument], Any], move: Callable[..., Any], run: bool = True
) -> Any:
    """This rank's record of the call. `move(torch's function, shard, source, target)` redistributes an operand."""
    kept: Any = _KeptRecords()
    recorder = OpRecorder(kept, 100 * MOST_ELEMENTS)
    op, args, kwargs = aten_calls.bound(call, tensor_for)

    def noted_move(original: Any, shard: torch.Tensor, source: Any, target: Any, **options: Any) -> Any:
        recorder.route(route_between(source, target, shard.dtype))
        return move(original, shard, source, target, **options)

    def attempt() -> Any:
        with _limited_cpu_time(call):
            try:
                return op(*args, **kwargs) if run else None
            except Exception as error:
                raise TorchError(f"{type(error).__name__}: {error}") from error

    with aten_calls.redistributing_with(noted_move), warnings.catch_warnings(action="ignore"):
        recorder.dtensor_op(facts_of(op), args, kwargs, attempt, False)
    return kept.records[0]


def record_on_rank(call: AtenCall) -> bytes:
    """Make the call on real ranks. The record is pickled, since the process that carries it has no torch."""
    mesh = device_mesh(call.mesh)
    aten_calls.forget_strategies()

    def tensor_for(operand: TensorArgument) -> Any:
        return aten_calls.as_dtensor(operand, operand.shards()[dist.get_rank()], mesh)

    if find_op(call.op) is None:
        raise TorchError(f"torch {torch.__version__} has no {call.op}")
    return pickle.dumps(_record(call, tensor_for, lambda original, *args, **options: original(*args, **options)))


def judge(call: AtenCall, records: Sequence[bytes]) -> CallTrial:
    """The verdict on every rank's record."""
    return _judged(call, dict(enumerate(map(pickle.loads, records))))


def judge_failure(call: AtenCall, records: Sequence[bytes | None], kind: str, report: str) -> CallTrial:
    """The verdict where some ranks raised, crashed or hung. Any rank that came through saw how operands were moved."""
    record = next((pickle.loads(record) for record in records if record), None)
    record = record or _record_posing_as(
        0, call, {id(operand): operand.shards() for operand in call.operands}, run=False
    )
    calls = tuple(calls_as_run(record))
    observations = tuple(Observation(case, failure=Failure(kind), report=report) for case in calls)
    known = known_defects(record, kind, report) if kind == Failure.ERROR else ()
    others = _ids(_in_other_areas(known))  # An error has been held to their patterns already.
    return CallTrial(call, CallStatus.FAILS, kind, report, calls, observations, others, others)


def _in_other_areas(known: Sequence[Defect]) -> list[Defect]:
    return [defect for defect in known if not isinstance(defect.pinned, AtenCall)]


def _ids(entries: Sequence[Defect]) -> tuple[str, ...]:
    return tuple(entry.id for entry in entries)


def _judged(call: AtenCall, parts: Parts) -> CallTrial:
    report = Report(torch.__version__, len(parts))
    oracle = Judge(report)
    with warnings.catch_warnings(action="ignore"):
        oracle.check(parts)
    calls = tuple(calls_as_run(parts[0]))
    for finding in oracle.findings.values():
        seen = tuple(observe(parts, finding.message))
        others = _in_other_areas(finding.known)
        shown = shown_entries(others, parts[0], finding.kind, seen) if others else []
        return CallTrial(call, CallStatus.FAILS, finding.kind, finding.message, calls, seen, _ids(others), _ids(shown))
    for _, reason in report.unchecked:
        return CallTrial(call, CallStatus.UNCHECKED, message=reason)
    return CallTrial(call, CallStatus.AGREES, as_run=calls)


class _NeedsRanks(BaseException):
    """The call does what only real ranks can show. Torch would dress an `Exception` up as its own."""


def screen(calls: Sequence[AtenCall]) -> list[CallTrial | None]:
    """Try calls in this process alone, as each rank in turn. None means that real ranks must decide.

    This is several times cheaper, since torch works each strategy out once. Operands are cut from their known values
    where torch would communicate, so an op that has code of its own is left to real ranks.
    """
    aten_calls.forget_strategies()
    with aten_calls.remembering_shapes():
        return [None if aten_calls.has_own_handler(find_op(call.op)) else _screened(call) for call in calls]


def _screened(call: AtenCall) -> CallTrial | None:
    parts, errors = {}, []
    shards = {id(operand): operand.shards() for operand in call.operands}
    for rank in call.mesh.members:
        if aten_calls.strategy_depends_on_rank(find_op(call.op)):
            aten_calls.forget_strategies()
        try:
            parts[rank] = _record_posing_as(rank, call, shards)
        except (_NeedsRanks, Spinning):
            return None
        except TorchError as error:
            errors.append(str(error))
            if isinstance(error.__cause__, NotImplementedError) or "Sharding propagation failed" in str(error):
                break  # These come before anything that depends on the rank.
    if errors:
        return None if parts else CallTrial(call, CallStatus.UNSUPPORTED, message=errors[0])
    return _judged(call, parts)


def _record_posing_as(rank: int, call: AtenCall, shards: dict[int, dict[int, Array]], run: bool = True) -> Operation:
    operands: dict[int, TensorArgument] = {}

    def tensor_for(operand: TensorArgument) -> Any:
        tensor = aten_calls.as_dtensor(operand, shards[id(operand)][rank], mesh)
        operands[id(tensor._local_tensor)] = operand
        return tensor

    def cut(original: Any, shard: torch.Tensor, source: Any, target: Any, **options: Any) -> torch.Tensor:
        operand, (_, form) = operands.get(id(shard)), route_between(source, target, shard.dtype)
        if operand is None or form.gap or not aten_calls.is_plain_move(source, target):
            raise _NeedsRanks
        try:
            return to_torch(shards_after(operand.terms(), operand.layout, layout_for(form))[rank])
        except RefshardError:
            raise _NeedsRanks from None

    with aten_calls.posing_as(rank, call.mesh) as mesh:
        record: Operation = _record(call, tensor_for, cut, run)
    return record
