"""Looking a failed operation up in the ledger."""

import contextlib
from collections.abc import Iterator

import torch

from refshard.cases.op_names import ATEN_SLICES, Op, public_name
from refshard.cases.ops import OpCase
from refshard.defects import Defect, Failure, matching
from refshard.dtypes import DTYPES
from refshard.errors import RefshardError
from refshard.redistribute import plan_redistribute
from refshard.releases import nearest_release
from refshard_sim.bridge.op_facts import facts_of, find_op, leaves
from refshard_sim.bridge.snapshots import layout_for
from refshard_sim.capture.records import Operation
from refshard_sim.oracle.as_run import calls_as_run, observe
from refshard_sim.oracle.pairing import Parts

_MAIN_ARGUMENTS = ("value", "other", "ord", "size", "dtype")


def known_defects(record: Operation, kind: str, report: str = "", parts: Parts | None = None) -> tuple[Defect, ...]:
    """The entries whose predicates hold for this operation, and that excuse this kind of finding and its report.

    An entry about an aten op's wrong result must also show its symptom in `parts`, the records of all ranks.
    """
    failures = {Failure.ERROR} if kind == "error" else {Failure.WRONG_DATA, Failure.WRONG_METADATA}
    entries = {entry.id: entry for entry in _candidates(record, kind)}
    excusing = [entry for entry in entries.values() if any(entry.excuses(failure, report) for failure in failures)]
    return (*excusing, *_aten_defects(record, kind, report, parts))


def _aten_defects(record: Operation, kind: str, report: str, parts: Parts | None) -> list[Defect]:
    release = nearest_release(torch.__version__).name
    matched = list(dict.fromkeys(entry for call in calls_as_run(record) for entry in matching(call, release)))
    if kind == "error":
        return [entry for entry in matched if entry.excuses(Failure.ERROR, report)]
    observations = list(observe(parts, report)) if matched and parts else []
    return [entry for entry in matched if any(map(entry.explains, observations))]


def _candidates(record: Operation, kind: str) -> Iterator[Defect]:
    release = nearest_release(torch.__version__).name
    # The model refuses some of what torch attempts, and then has no entry to offer.
    with contextlib.suppress(RefshardError):
        if case := op_case_of(record, kind):
            yield from matching(case, release)
    for source, target in record.routes:
        with contextlib.suppress(RefshardError):
            layouts = layout_for(source), layout_for(target)
            yield from plan_redistribute(*layouts, dtype=source.dtype, torch=release).defects


def op_case_of(record: Operation, kind: str) -> OpCase | None:
    op = find_op(record.name) if record.category == "op" else None
    forms = [operand.form for operand in record.inputs if operand.form.ranks]
    if op is None or any(form.gap or form.dtype not in DTYPES for form in forms):
        return None
    facts = facts_of(op)
    arguments = facts.defaults | facts.bind(*record.arguments)
    name = Op.SETITEM if kind == "lost-write" and facts.family in ATEN_SLICES else public_name(facts.family)
    ndim = len(forms[0].shape)
    dims = [dim for dim in leaves(arguments.get("dim")) if dim is not None and -ndim <= dim < ndim]
    argument = next((arguments[name] for name in _MAIN_ARGUMENTS if arguments.get(name) is not None), None)
    return OpCase(
        name,
        tuple(map(layout_for, forms)),
        forms[0].dtype,
        tuple(dim % ndim for dim in dims) or None,
        bool(arguments.get("keepdim")),
        _plain(argument) if argument is not None or name != Op.TO else forms[0].dtype,
    )


def _plain(argument: object) -> object:
    if isinstance(argument, torch.dtype):
        return str(argument).removeprefix("torch.")
    return tuple(argument) if isinstance(argument, list) else argument if isinstance(argument, int | float) else None
