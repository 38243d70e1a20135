"""Area `gradients`: the backward of an op, against the dense gradient and the model's backward ops."""

from typing import Any, NamedTuple

import numpy as np

from refshard.arrays import DistArray, Trace, trace
from refshard.arrays.autograd import grad
from refshard.cases.ops import OpGradientCase
from refshard.defects import Failure, matching
from refshard.defects.symptom import Observation
from refshard.dtypes import as_dtype
from refshard.numerics.operand import Operand
from refshard.numerics.reference import Computation, Reference
from refshard.numerics.tolerance import Tolerance
from refshard.ops.facts import TORCHS_BACKWARDS, defects_of
from refshard.releases import Release
from refshard.rulecheck.functions import NumpyFunction
from refshard.rulecheck.trials import draw_array
from refshard_sim.bridge.op_calls import REFUSALS
from refshard_sim.conformance import scripts
from refshard_sim.conformance.areas.ops import draw_operands, hold_to_dense, may_refuse, shards_of
from refshard_sim.conformance.areas.ops_calls import run_numpy, torch_calls
from refshard_sim.conformance.areas.redistribute import expected_collectives
from refshard_sim.conformance.check import Check, Side

_SATURATING = ("tanh", "sigmoid")
"""Their derivatives are taken from their results, which are near 1."""


class _ModelledBackward(NamedTuple):
    tensors: list[DistArray]
    """The operands, and last the gradient of the result."""
    gradients: list[Any]
    sent: Trace
    references: list[Reference]
    """For each operand, its dense gradient."""


def _run_model(case: OpGradientCase, release: Release, device: str = "cpu") -> _ModelledBackward:
    leaves = [operand.requires_grad_() for operand in draw_operands(case.forward, release, device)]
    arriving = draw_array(case.grad, as_dtype(case.forward.dtype), np.random.default_rng(1), signed=True)
    arriving.torch, arriving.topology = release.name, leaves[0].topology
    with trace() as sent:
        gradients = list(grad(run_numpy(case.forward, leaves), leaves, arriving))
    dense = NumpyFunction(lambda *arrays: run_numpy(case.forward, list(arrays)))
    operands = [Operand.from_shards(array.locals(), array.layout) for array in (*leaves, arriving)]

    def reference(at: int) -> Reference:
        computation = Computation(
            lambda wholes: [dense.differentiate(wholes[:-1], wholes[-1:])[at]],
            cancels_beside=-1 if case.forward.op in _SATURATING else None,
        )
        return Reference(computation, operands)

    return _ModelledBackward([*leaves, arriving], gradients, sent, list(map(reference, range(len(leaves)))))


def _may_refuse(case: OpGradientCase, release: Release) -> bool:
    """Whether torch may refuse the backward. It undoes broadcasting by a view, which cannot drop a sharded dim."""
    shape, splits = case.grad.shape, case.grad.splits
    was_broadcast = any(operand.ndim < len(shape) for operand in case.forward.inputs)
    drops_a_shard = was_broadcast and shape[-1] == 1 and bool(splits[-1])
    return drops_a_shard or case.forward.op in release.gradients.missing or may_refuse(case.forward, release)


def check_op_gradient(case: OpGradientCase, check: Check) -> None:
    ours, call = _run_model(case, check.release, check.device), torch_calls(case.forward)[-1]
    for at, (gradient, reference) in enumerate(zip(ours.gradients, ours.references)):
        hold_to_dense(check, Side.MODEL, gradient.locals(), gradient.layout, reference, f"the model's gradient {at}")
    wholes = [tensor.full() for tensor in ours.tensors]
    if matching(case.forward, check.release) or any(
        defects_of(event.choice) for event in ours.sent.events if event.choice
    ):
        check.unchecked.add("DTensor's gradient, where an op of either pass is in the ledger: area ops judges those")
        if dense := check.on_ranks("bridge.gradients:dense_op_backward", call, wholes, check.device):
            _hold_references(check, dense[0], ours)
        return
    seen = check.on_ranks(
        "bridge.gradients:op_backward", call, [(shards_of(tensor), tensor.layout) for tensor in ours.tensors], wholes,
        check.device, may_refuse=_may_refuse(case, check.release), saying=REFUSALS,
    )  # fmt: skip
    if seen is None:
        return
    _hold_references(check, seen[0]["dense"], ours)
    for at, reference in enumerate(ours.references):
        shards, layouts = zip(*(answer["held"][at] for answer in seen))
        inputs = list(map(shards_of, ours.tensors))
        with check.observing(Observation(case, actual=shards, inputs=inputs, layout=layouts[0])):
            hold_to_dense(check, Side.TORCH, shards, layouts[0], reference, f"torch's gradient {at} as {layouts[0]}")
    if case.forward.op in TORCHS_BACKWARDS:
        _compare_choices(ours, seen, check)
    else:
        check.unchecked.add(
            "a gradient's placements, where the model's backward ops are its own: only values were compared"
        )


def _hold_references(check: Check, dense: list[Any], ours: _ModelledBackward) -> None:
    """Hold the model's gradients on one rank to dense torch's, since both sides are then held to those."""
    for at, (gradient, reference) in enumerate(zip(dense, ours.references)):
        hold_to_dense(check, Side.MODEL, [gradient], None, reference, f"dense torch's gradient {at}, against ours")


def _compare_choices(ours: _ModelledBackward, seen: list[Any], check: Check) -> None:
    placements = [str(gradient.layout) for gradient in ours.gradients], [str(layout) for _, layout in seen[0]["held"]]
    check.compare(Side.BEHAVIOUR, Failure.WRONG_PLAN, "the gradients' placements", placements[:1], placements[1:])
    steps = [step for event in ours.sent.backward.events for step in event.steps]
    # Which operand's gradient comes first is no part of the model.
    expected, issued = expected_collectives(steps, check.world_size), [answer["collectives"] for answer in seen]
    check.compare(
        Side.BEHAVIOUR,
        Failure.WRONG_PLAN,
        "the backward's collectives",
        list(map(sorted, expected)),
        list(map(sorted, issued)),
    )


def op_gradient_script(case: OpGradientCase, release: Release) -> str:
    ours, mesh = _run_model(case, release), case.grad.mesh
    names = [f"x{at}" for at in range(len(ours.gradients))]
    body = scripts.mesh_lines(mesh)
    for name, array in zip([*names, "arriving"], ours.tensors):
        body += scripts.dtensor_lines(name, shards_of(array), array.layout)
    body += [*(f"{name}.requires_grad_()" for name in names), f"{torch_calls(case.forward)[-1]}.backward(arriving)"]
    for name, gradient, reference in zip(names, ours.gradients, ours.references):
        if case.forward.op in TORCHS_BACKWARDS:
            body.append(
                f'expect("placements", {scripts.placements_code(gradient.layout)}, list({name}.grad.placements))'
            )
        (dense,) = reference.outputs
        rtol, atol = Tolerance().bounds(dense, dense.dtype.name)
        body += [
            f"dense, full = {scripts.tensor_code(dense)}, {name}.grad.full_tensor()",
            f'expect("gradient", dense, dense if torch.allclose(full, dense, {rtol:.1e}, {atol:.1e}) else full)',
        ]
    return scripts.script(mesh.world_size, body)
