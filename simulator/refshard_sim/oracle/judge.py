"""Checking what the ranks of a mesh did together against the same thing done on whole tensors."""

import dataclasses
from collections import Counter

import numpy as np

from refshard.dtypes import is_integral
from refshard.numerics.rounding import beyond, unit_roundoff, widen
from refshard.text import format_ranks, format_shape
from refshard_sim.bridge.snapshots import Snapshot, layout_for
from refshard_sim.capture.records import RANDOM, UNREAD, UNSETTLED, Alert, Operation
from refshard_sim.oracle.assembly import Discrepancy, Sharded, group_ranks, replicated_form, show
from refshard_sim.oracle.causes import likely_cause, wrong_value
from refshard_sim.oracle.computations import chooses_equally, computation_of, only_copies
from refshard_sim.oracle.known import known_defects
from refshard_sim.oracle.pairing import Parts
from refshard_sim.oracle.reference import EXACT_COMPARISON, TorchReference, Unchecked
from refshard_sim.oracle.report import Finding, Report
from refshard_sim.ranks.sites import fingerprint

_ITEM = "aten._local_scalar_dense.default"
_DIFFERENT_ARGUMENTS = "ranks passed different arguments"
_USE_FULL_TENSOR = "Call full_tensor() first, on every rank."


class _BadInput(Discrepancy):
    """The operation was given shards that stand for nothing, so no entry of the ledger about it applies."""


class Judge:
    """Counts operations in a report, and collects findings: one for each kind and place."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._random_divergence: Operation | None = None
        self._unpaired_stacks: set[int] = set()
        self.findings: dict[tuple[object, ...], Finding] = {}
        self.noticed_at: Counter[tuple[object, ...]] = Counter()
        """For each finding, the serial of the record that first showed it."""

    def check(self, parts: Parts) -> None:
        """Check one operation, given every member's record of it."""
        record = parts[min(parts)]
        try:
            if len({(len(part.inputs), len(part.outputs), part.gap) for part in parts.values()}) > 1:
                raise Unchecked(_DIFFERENT_ARGUMENTS)
            # FSDP's parameters, and lists of tensors, may lie on smaller meshes, each of which is checked.
            for anchor in {_meshes(part): rank for rank, part in reversed(parts.items())}.values():
                with np.errstate(all="ignore"):
                    self._check_around(anchor, parts)
        except Unchecked as reason:
            self._report.note_unchecked(record.category, str(reason), record.site)
            return
        except Discrepancy as found:
            self._add(
                found.kind, str(found), record, found.ranks, by_torch=not isinstance(found, _BadInput), parts=parts
            )
        self._report.checked[record.category] += 1

    def note_unpaired(self, rank: int, record: Operation) -> None:
        """Count an operation that other ranks of its mesh did not run."""
        self._report.note_unchecked(record.category, "not run by every rank of its mesh", record.site)
        self._unpaired_stacks.add(fingerprint(record.site.frames))
        form = record.inputs[0].form
        if record.name == _ITEM and not form.gap and any(form.mesh_shape[dim] > 1 for dim in layout_for(form).partials):
            message = f"item() of {form} gives one rank's term of a pending reduction, not its value."
            self._add("partial-read", f"{message} {_USE_FULL_TENSOR}", record, (rank,))

    def note_alert(self, rank: int, alert: Alert) -> None:
        """Take a finding that a rank made by itself."""
        self._add(alert.kind, alert.message, alert.operation, (rank,), alert.serial)

    def _add(
        self,
        kind: str,
        message: str,
        record: Operation,
        ranks: tuple[int, ...],
        noticed: int = 0,
        by_torch: bool = True,
        parts: Parts | None = None,
    ) -> None:
        key = kind, record.site.own_frame
        if earlier := self.findings.get(key):
            if earlier.message == message:
                self.findings[key] = dataclasses.replace(earlier, ranks=tuple(sorted({*earlier.ranks, *ranks})))
            return
        known = known_defects(record, kind, parts=parts) if by_torch else ()
        self.findings[key] = Finding(
            kind, message, record.site, ranks, record.serial, record.name, layouts_of(record), known
        )
        self.noticed_at[key] = noticed or record.serial

    def _check_around(self, anchor: int, parts: Parts) -> None:
        record = parts[anchor]
        try:
            inputs = [self._input(anchor, parts, position) for position in range(len(record.inputs))]
        except Discrepancy as found:
            if self._are_different_tensors(parts):
                raise Unchecked("ranks passed different tensors") from None
            raise _BadInput(found.kind, str(found), list(found.ranks)) from None
        outputs = {
            position: _assemble(anchor, parts, "outputs", position)
            for position, output in enumerate(record.outputs)
            if isinstance(output, Snapshot)
        }
        gaps = [record.gap, *(tensor.gap for tensor in [*inputs, *outputs.values()])]
        gap = next((gap for gap in gaps if gap not in (None, UNREAD, UNSETTLED)), None)
        if gap == RANDOM and any(_diverges(output) for output in outputs.values() if not output.gap):
            self._random_divergence = self._random_divergence or record
        if gap:
            raise Unchecked(gap)
        if record.name == _ITEM:
            _check_item(inputs[0], parts)
        elif record.outputs:
            _check_outputs(record, parts, inputs, outputs)

    def _are_different_tensors(self, parts: Parts) -> bool:
        """Whether ranks reached one line with different tensors, as when they deal parameters out among themselves.

        One tensor may also be made on different lines, in the branches of an `if`. Those lines never pair.
        """
        for origins in zip(*(part.origins for part in parts.values())):
            if len(set(origins)) > 1 and not any(
                origin and origin.stack in self._unpaired_stacks for origin in origins
            ):
                return True
        return False

    def _input(self, anchor: int, parts: Parts, position: int) -> Sharded:
        record = parts[anchor]
        tensor = _assemble(anchor, parts, "inputs", position)
        if tensor.gap:
            return tensor
        try:
            tensor.check_replicas()
        except Discrepancy as found:
            if not record.inputs[position].form.ranks:
                raise Unchecked(_DIFFERENT_ARGUMENTS) from None
            # Freshly initialised parameters may differ until a checkpoint or a broadcast overwrites them.
            if record.gap == UNSETTLED or only_copies(record):
                raise Unchecked("replicas differ, in values that are only passed along") from None
            raise found.restated(f"{_role(record, 'inputs', position)}: ", self._why_replicas_differ(record)) from None
        return tensor

    def _why_replicas_differ(self, record: Operation) -> str:
        if origin := self._random_divergence:
            return (
                f" Likely cause: {origin.name} at {origin.site} drew different numbers on each replica. "
                "On a CPU mesh torch does not synchronise generators: give replicas the same seed."
            )
        if record.category == "from_local" and record.site.forward:
            return " Likely cause: each rank's gradient is a term of a sum, which grad_placements=[Partial()] declares."
        return ""


def _meshes(record: Operation) -> tuple[tuple[int, ...], ...]:
    return tuple([tensor.form.ranks for tensor in record.inputs + record.outputs if isinstance(tensor, Snapshot)])


def _role(record: Operation, side: str, position: int) -> str:
    if record.category in ("from_local", "to_local"):
        return record.name
    number = f" {position}" if sum(isinstance(tensor, Snapshot) for tensor in getattr(record, side)) > 1 else ""
    return f"{'input' if side == 'inputs' else 'result'}{number} of {record.name}"


def _assemble(anchor: int, parts: Parts, side: str, position: int) -> Sharded:
    record = parts[anchor]
    snapshots = {rank: getattr(part, side)[position] for rank, part in parts.items()}
    if not all(isinstance(snapshot, Snapshot) for snapshot in snapshots.values()):
        raise Unchecked(_DIFFERENT_ARGUMENTS)
    form = snapshots[anchor].form
    if form.gap:
        raise Unchecked(form.gap)
    if not form.ranks:
        if side == "inputs" and any(snapshot.form != form for snapshot in snapshots.values()):
            raise Unchecked(_DIFFERENT_ARGUMENTS)
        snapshots = {
            rank: snapshot._replace(form=replicated_form(snapshot.form, record.members))
            for rank, snapshot in snapshots.items()
        }
    elif anchor not in form.ranks or not snapshots.keys() >= set(form.ranks):
        raise Unchecked("operands on different meshes")
    try:
        return Sharded(snapshots, anchor)
    except Discrepancy as found:
        raise found.restated(f"{_role(record, side, position)}: ") from None


def _diverges(tensor: Sharded) -> bool:
    try:
        tensor.check_replicas()
    except Discrepancy:
        return True
    return False


def _check_item(tensor: Sharded, parts: Parts) -> None:
    value = tensor.value.reshape(())
    read = {rank: np.asarray(part.outputs[0]) for rank, part in parts.items()}
    if is_integral(value.dtype):
        wrong = [rank for rank, number in read.items() if number != value]
    else:
        allowance = 2 * unit_roundoff(tensor.form.dtype) * widen(tensor.spread).real if tensor.is_rounded else 0.0
        wrong = [rank for rank, number in read.items() if beyond(number, widen(value), allowance).any()]
    if wrong:
        seen = group_ranks({rank: str(read[rank]) for rank in wrong})
        message = "; ".join(f"{text} on {format_ranks(ranks)}" for text, ranks in seen.items())
        message = f"item() of {tensor.form} gives {message}, where the value is {show(value)}."
        if tensor.layout.partials:
            raise Discrepancy("partial-read", f"{message} Each rank reads its own term. {_USE_FULL_TENSOR}", wrong)
        raise Discrepancy("wrong-value", message, wrong)


def _check_outputs(record: Operation, parts: Parts, inputs: list[Sharded], outputs: dict[int, Sharded]) -> None:
    # Compared as text, since NaN is a common argument and does not equal itself.
    others = [part.arguments for part in parts.values() if part.arguments != record.arguments]
    if any(repr(arguments) != repr(record.arguments) for arguments in others):
        for position, output in outputs.items():
            _check_output(record, position, output, None, inputs)
        raise Unchecked(_DIFFERENT_ARGUMENTS)
    computation = computation_of(record)
    if computation is None:
        raise Unchecked("an op that the script registers")
    reference = TorchReference(computation, inputs)
    if len(reference.outputs) != len(record.outputs):
        message = f"{record.name} gives {len(record.outputs)} results, and {len(reference.outputs)} on whole inputs."
        raise Discrepancy("wrong-shape", message, list(parts))
    for position, expected in enumerate(reference.outputs):
        if position in outputs and isinstance(expected, np.ndarray):
            _check_output(record, position, outputs[position], reference, inputs)
        elif isinstance(expected, int):
            _check_answer(parts, position, expected, inputs)


def _check_answer(parts: Parts, position: int, expected: int, inputs: list[Sharded]) -> None:
    """Check a result that is a Python integer or boolean, as that of `torch.equal` is."""
    wrong = [rank for rank, part in parts.items() if part.outputs[position] != expected]
    if wrong and any(operand.is_rounded for operand in inputs):
        raise Unchecked(EXACT_COMPARISON)
    if wrong:
        record = parts[wrong[0]]
        message = f"{record.name} gives {record.outputs[position]}, and {expected} on whole inputs."
        raise Discrepancy("wrong-value", message, wrong)


def _check_output(
    record: Operation, position: int, output: Sharded, reference: TorchReference | None, inputs: list[Sharded]
) -> None:
    role = f"{_role(record, 'outputs', position)}: "
    expected = reference.outputs[position] if reference else None
    if expected is not None and (expected.shape, expected.dtype.name) != (output.form.shape, output.form.dtype):
        raise Discrepancy(
            "wrong-shape" if expected.shape != output.form.shape else "wrong-dtype",
            f"{role}it is {output.form.dtype} {format_shape(output.form.shape)}, where whole inputs give "
            f"{expected.dtype.name} {format_shape(expected.shape)}.",
            list(output.form.ranks),
        )
    try:
        output.check_replicas()
    except Discrepancy as found:
        raise found.restated(role, "" if expected is None else likely_cause(output, expected)) from None
    if reference is None or expected is None:
        return
    wrong = reference.wrong_elements(position, output)
    if wrong is not None and (inputs[0].gap or not chooses_equally(record, inputs[0].value, output.value, expected)):
        raise wrong_value(output, expected, wrong).restated(role)


def layouts_of(record: Operation) -> tuple[str, ...]:
    """The layouts of an operation's tensors. Those of results start with an arrow."""
    results = [f"-> {output.form}" for output in record.outputs if isinstance(output, Snapshot)]
    if not results and record.category == "redistribute":
        results = [f"-> {target}" for _, target in record.routes[-1:]]
    return (*(str(operand.form) for operand in record.inputs), *results)
