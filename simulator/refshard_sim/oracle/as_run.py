"""An op as each rank ran it, after torch had redistributed its operands. The ledger's aten entries look at this."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from refshard.cases.aten import AtenCall, Constant, TensorArgument, shards_after
from refshard.defects.aten.entry import CallObservation
from refshard.dtypes import DTYPES, Array
from refshard.layout import Layout
from refshard.layout.meaning import terms_of
from refshard_sim.bridge.aten_calls import plain_argument
from refshard_sim.bridge.op_facts import facts_of, find_op
from refshard_sim.bridge.snapshots import Form, Snapshot, layout_for, view_as_numpy, view_as_torch
from refshard_sim.capture.records import UNREAD, MemoryFormat, Operation, Slot
from refshard_sim.oracle.computations import computation_of
from refshard_sim.oracle.pairing import Parts
from refshard_sim.oracle.reference import Unchecked

_MOST_READINGS = 16


def _forms(record: Operation, snapshots: Sequence[Snapshot]) -> list[Form]:
    """The forms of an op's tensors. A plain one counts as replicated on the mesh of the others."""
    meshed = next(operand.form for operand in record.inputs if operand.form.ranks)
    replicated = meshed._replace(placements=",".join("R" * len(meshed.mesh_shape)), norm=None)
    return [
        snapshot.form if snapshot.form.ranks else replicated._replace(shape=snapshot.shape, dtype=snapshot.dtype)
        for snapshot in snapshots
    ]


def calls_as_run(record: Operation) -> Iterator[AtenCall]:
    """The call, with defaults filled in. A record does not say which of two like operands moved, so each is given."""
    op = find_op(record.name) if record.category == "op" else None
    every_form = [*(operand.form for operand in record.inputs), *itertools.chain(*record.routes)]
    if op is None or any(form.gap or form.dtype not in DTYPES for form in every_form):
        return
    forms, facts = _forms(record, record.inputs), facts_of(op)
    routes = [route for route in record.routes if route[0] in forms]
    readings = itertools.product(*([at for at, form in enumerate(forms) if form == source] for source, _ in routes))
    in_order = (moved for moved in itertools.islice(readings, _MOST_READINGS**2) if list(moved) == sorted(set(moved)))
    for moved in itertools.islice(in_order, _MOST_READINGS):
        operands = [TensorArgument(layout_for(form), form.dtype) for form in forms]
        for at, (source, target) in zip(moved, routes):
            operands[at] = TensorArgument(layout_for(target), source.dtype, moved_from=layout_for(source))
        given = facts.bind(*record.arguments)
        arguments = given | {name: value for name, value in facts.defaults.items() if name not in given}
        yield AtenCall(record.name, {name: _filled(value, operands) for name, value in arguments.items()})


def _filled(value: Any, operands: list[TensorArgument]) -> Any:
    if isinstance(value, Slot):
        return operands[value.position]
    if isinstance(value, MemoryFormat):
        return Constant(value.name)
    return [_filled(item, operands) for item in value] if isinstance(value, list) else plain_argument(value)


def observe(parts: Parts, report: str) -> Iterator[CallObservation]:
    """What the ranks of one mesh were handed and gave, for each of `calls_as_run`."""
    record = parts[min(parts)]
    forms = _forms(record, record.inputs)
    ranks = forms[0].ranks
    if any(operand.gap not in (None, UNREAD) for operand in record.inputs) or any(
        form.ranks != ranks for form in forms
    ):
        return
    if not parts.keys() >= set(ranks) or any(
        parts[rank].inputs[at].shape != layout_for(form).local_shape(rank)
        for rank in ranks
        for at, form in enumerate(forms)
    ):
        return
    given = [{rank: _array(parts[rank].inputs[at]) for rank in ranks} for at in range(len(forms))]
    terms = [_terms(shards, layout_for(form)) for shards, form in zip(given, forms)]
    actual = [tuple(map(_array, parts[rank].outputs)) for rank in ranks]
    results = [output.form for output in record.outputs if isinstance(output, Snapshot)]
    layouts = tuple(layout_for(form) for form in results if form.ranks and not form.gap)
    for call in calls_as_run(record):
        inputs = [shards_after(whole, operand.given, operand.layout) for whole, operand in zip(terms, call.operands)]
        on_shards = [on_plain_tensors(record, [operand[rank] for operand in inputs]) for rank in ranks]
        yield CallObservation(
            call, actual=actual, inputs=inputs, report=report, given=given, on_shards=on_shards, results=layouts
        )


def _array(value: Any) -> Any:
    if not isinstance(value, Snapshot):
        return value
    if value.gap:
        return np.zeros(value.shape, DTYPES[value.dtype])
    return np.frombuffer(value.data, DTYPES[value.dtype]).reshape(value.shape)


def _terms(shards: dict[int, Array], layout: Layout) -> Array:
    sizes = [layout.mesh.shape[mesh_dim] for mesh_dim in layout.partials]
    return np.stack(terms_of(shards, layout)).reshape((*sizes, *layout.shape))


def on_plain_tensors(record: Operation, shards: list[Array]) -> tuple[Any, ...] | None:
    """The op on plain tensors, or None if it refuses them."""
    computation = computation_of(record)
    assert computation is not None
    try:
        results = computation.run([view_as_torch(shard.copy()) for shard in shards])
    except Unchecked:
        return None
    return tuple(view_as_numpy(result) if isinstance(result, torch.Tensor) else result for result in results)
