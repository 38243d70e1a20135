"""What `refshard op` prints."""

import math

from refshard.arrays.planned_backward import InputGradient, plan_op_backward
from refshard.cli.output import print_table
from refshard.cli.sharding.rank_report import defects_json, exact_total, mesh_json, say, warn_of_defects
from refshard.defects import Defect
from refshard.layout import Layout
from refshard.ops import Choice, OpSpec
from refshard.ops.facts import defects_of, is_torchs_backward, is_torchs_choice
from refshard.ops.rules.reductions import inner_plans
from refshard.ops.schema import describe, listed_outputs
from refshard.redistribute import Collective, RedistributePlan, Step, gradient_layout
from refshard.text import counted, format_bytes

_MOST_ROWS = 12


def _microseconds(cost: float) -> str:
    return "inf" if math.isinf(cost) else f"{cost:,.3f}"


def _finite(cost: float) -> float | None:
    return None if math.isinf(cost) else cost


def _labelled_plans(choice: Choice) -> list[tuple[int | None, RedistributePlan]]:
    """Each input's plan by its index, then those inside the op."""
    return [*enumerate(choice.plans), *((None, plan) for plan in inner_plans(choice))]


def _predicted_time(choice: Choice) -> float | None:
    if choice.op_schema.topology.timings is None:
        return None
    return sum((plan.predicted_time or 0.0 for _, plan in _labelled_plans(choice) if plan.steps), 0.0)


def _costs(strategy: OpSpec) -> list[float]:
    return [costs[0] for costs in strategy.redistribute_cost or ()]


def print_choice(choice: Choice, show_all: bool) -> None:
    schema, candidates = choice.op_schema, choice.candidates
    plans = _labelled_plans(choice)
    say(f"{schema} on mesh {choice.operands[0].mesh}, torch {schema.torch}")
    print()
    by_cost = sorted(range(len(candidates)), key=lambda index: (index != choice.index, candidates[index].cost))
    shown = by_cost if show_all else by_cost[:_MOST_ROWS]
    rows = [
        [
            "*" if index == choice.index else "",
            index,
            *(candidates[index].input_specs or ()),
            listed_outputs(candidates[index].output_specs)[0],
            _microseconds(candidates[index].cost),
        ]
        for index in shown
    ]
    headers = ["", "#", *(f"input {at}" for at in range(len(choice.operands))), "output", "cost, µs"]
    print_table(headers, rows, right=["#", "cost, µs"])
    if len(shown) < len(candidates):
        say(f"The cheapest {len(shown)} of {counted(len(candidates), 'candidate')}. --all lists every one.")
    print()
    say(f"#{choice.index} wins: {choice.reason}. The result is {describe(choice.outputs[0])}.")
    if not is_torchs_choice(choice):
        say("This rule is ours. Torch may place the same values otherwise, or decline the op.")
    _print_plans(plans)
    if (predicted := _predicted_time(choice)) is not None:
        say(f"Predicted time on the calibrated links: {predicted:,.0f} µs.")
    if choice.outputs[0].partials:
        say("The result is Partial: its reduction is still to come, and is not in the cost.")
    warn_of_defects(defects_of(choice), schema.torch)


def _print_plans(plans: list[tuple[int | None, RedistributePlan]]) -> None:
    for index, plan in plans:
        for step in plan.steps:
            say(f"{'inside the op' if index is None else f'input {index}'}: {step}", indent="  ")
    count = sum(step.collective is not Collective.NONE for _, plan in plans for step in plan.steps)
    received = sum(exact_total(plan.bytes_received) for _, plan in plans)
    say(f"{counted(count, 'collective')}; the ranks receive {format_bytes(received)}." if count else "Nothing is sent.")


def collective_json(step: Step) -> dict[str, object]:
    return {"collective": step.collective, "mesh_dims": step.mesh_dims, "from": str(step.src), "to": str(step.dst)}


def as_json(choice: Choice) -> dict[str, object]:
    schema, plans = choice.op_schema, _labelled_plans(choice)
    candidates = [
        {
            "inputs": [str(spec) for spec in candidate.input_specs or ()],
            "output": str(listed_outputs(candidate.output_specs)[0]),
            "input_costs": list(map(_finite, _costs(candidate))),
            "cost": _finite(candidate.cost),
        }
        for candidate in choice.candidates
    ]
    return {
        "op": schema.name,
        "torch": schema.torch,
        "mesh": mesh_json(choice.operands[0].mesh),
        "inputs": [{"shape": spec.shape, "placements": str(spec.layout)} for spec in choice.operands],
        "output": {"shape": choice.outputs[0].shape, "placements": str(choice.outputs[0])},
        "candidates": candidates,
        "winner": {"index": choice.index, **candidates[choice.index], "reason": choice.reason},
        "follows_torch": is_torchs_choice(choice),
        "collectives": [
            {"input": index, **collective_json(step)}
            for index, plan in plans
            for step in plan.steps
            if step.collective is not Collective.NONE
        ],
        "bytes_received": sum(exact_total(plan.bytes_received) for _, plan in plans),
        "predicted_time": _predicted_time(choice),
        "defects": defects_json(defects_of(choice)),
    }


class OpBackward:
    """The backward of `choice`, for a gradient with the placements `grad`."""

    def __init__(self, choice: Choice, grad: str | None) -> None:
        self._choice, result = choice, choice.outputs[0]
        self._grad = gradient_layout(result) if grad is None else Layout(result.shape, result.mesh, grad)
        self._gradients = plan_op_backward(choice, self._grad)

    def _defects(self) -> list[Defect]:
        choices = [event.choice for gradient in self._gradients for event in gradient.sent.events if event.choice]
        return list({defect.id: defect for choice in choices for defect in defects_of(choice)}.values())

    def print(self) -> None:
        print()
        say(f"Backward, for a gradient that arrives as [{self._grad}]:")
        for gradient in self._gradients:
            self._print_gradient(gradient)
        count = sum(len(gradient.sent.collectives) for gradient in self._gradients)
        received = format_bytes(sum(gradient.sent.bytes_received for gradient in self._gradients))
        say(f"{counted(count, 'collective')}; the ranks receive {received}." if count else "Nothing is sent.")
        if not is_torchs_backward(self._choice):
            say("These backward ops are ours. Torch may place the same gradients otherwise.")
        warn_of_defects(self._defects(), self._choice.op_schema.torch)

    def _print_gradient(self, gradient: InputGradient) -> None:
        held = self._choice.operands[gradient.input].layout
        say(f"input {gradient.input} is [{held}], and its gradient is [{gradient.layout}].")
        for event in gradient.sent.events:
            say(f"  {event.action}", indent="    ")
        if pending := [at for at in gradient.layout.partials if at not in held.partials]:
            say(
                f"  Along mesh dim {','.join(map(held.mesh.dim_name, pending))} each rank has only a term of it. "
                "That reduction is still to come.",
                indent="  ",
            )

    def as_json(self) -> dict[str, object]:
        return {
            "grad": str(self._grad),
            "gradients": list(map(_gradient_json, self._gradients)),
            "bytes_received": sum(gradient.sent.bytes_received for gradient in self._gradients),
            "follows_torch": is_torchs_backward(self._choice),
            "defects": defects_json(self._defects()),
        }


def _gradient_json(gradient: InputGradient) -> dict[str, object]:
    events = gradient.sent.events
    return {
        "input": gradient.input,
        "placements": str(gradient.layout),
        "ops": [{"op": event.op, "strategy": event.strategy} for event in events],
        "collectives": [collective_json(step) for event in events for step in event.steps],
    }
