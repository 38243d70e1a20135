"""Choosing an op's cases. This needs torch, for its samples and for the rows of its rules."""

import dataclasses
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from refshard.cases.aten import AtenCall
from refshard_sim.bridge.aten_calls import (
    decompositions_traced,
    offered_placements,
    remembering_shapes,
    takes_its_strides,
)
from refshard_sim.bridge.op_db import is_borrowed, traced_calls
from refshard_sim.bridge.op_facts import facts_of, find_op
from refshard_sim.conformance.op_db.drawing import Drawer
from refshard_sim.conformance.op_db.trial import CallStatus, CallTrial, Case

_SAMPLES_PER_ROUND, _LEAST_SAMPLES, _MOST_SAMPLES = 16, 3, 100
_ROWS_PER_CALL = 3
# Each trace costs about 10 ms, and their number grows exponentially with the operands.
_MOST_DECOMPOSITIONS, _MOST_REDRAWS = 40, 10
_TOO_COSTLY = f"torch would trace its decomposition more than {_MOST_DECOMPOSITIONS} times"


def rounds_of(name: str, seed: int, world_sizes: Sequence[int], rounds: int) -> list[Case] | str:
    """Some rounds of cases, each over every aten op that the op calls. Or why it has none."""
    plan = _RoundPlanner(name, seed, world_sizes, _SAMPLES_PER_ROUND * rounds)
    return plan.obstacle or list({repr(call): call for _ in range(rounds) for call in plan.one_round()}.values())


def first_cases(name: str, seed: int, world_sizes: Sequence[int], count: int) -> list[Case] | str:
    """`count` cases of an op, or why it has none."""
    plan = _RoundPlanner(name, seed, world_sizes, max(count // 2, _LEAST_SAMPLES))
    endless = (call for _ in itertools.count() for call in plan.one_round())
    return plan.obstacle or list(itertools.islice(endless, count))


class _RoundPlanner:
    def __init__(self, name: str, seed: int, world_sizes: Sequence[int], samples: int) -> None:
        traced = traced_calls(name, seed, min(samples, _MOST_SAMPLES))
        self.obstacle = traced if isinstance(traced, str) else None
        by_op = defaultdict(list)
        for call in [] if isinstance(traced, str) else traced:
            by_op[call.op].append(call)
        self._chooser = random.Random(f"{seed} {name}")
        self._drawers = {op: Drawer(calls, world_sizes, self._chooser) for op, calls in by_op.items()}
        self._own = [op for op in by_op if not is_borrowed(name, facts_of(find_op(op)).family)] or list(by_op)[:1]

    def one_round(self) -> Iterator[Case]:
        """One round of cases. An aten op that has its own entry in the database gets just one here."""
        turns = [op for op in self._drawers for _ in range(_turns(op) if op in self._own else 1)]
        self._chooser.shuffle(turns)
        for op in turns:
            drawer = self._drawers[op]
            yield _affordable(drawer.draw)
            if (
                op in self._own
                and isinstance(call := _affordable(drawer.draw_sharded), AtenCall)
                and call.operands[0].layout.numel
            ):
                with remembering_shapes():
                    rows = offered_placements(call)
                yield from drawer.from_offers(call, rows, _ROWS_PER_CALL)


def _turns(op: str) -> int:
    """An op's cases in each round. Fewer if it is pointwise or writes, since such ops share their rules."""
    facts = facts_of(find_op(op))
    if facts.is_uninitialised or facts.is_seeded or (facts.is_pointwise and facts.written):
        return 1
    return 2 if facts.is_pointwise or facts.written else 4


def _with_strides_that_it_takes(call: AtenCall) -> AtenCall:
    """The call, made contiguous if its kernel refuses or misreads other strides even on whole tensors."""
    if not any(operand.memory_order for operand in call.operands) or takes_its_strides(call):
        return call
    return call.map_operands(lambda operand: dataclasses.replace(operand, memory_order=None))


def _affordable(draw: Callable[[], AtenCall]) -> Case:
    for _ in range(_MOST_REDRAWS):
        call = _with_strides_that_it_takes(draw())
        if decompositions_traced(call) <= _MOST_DECOMPOSITIONS:
            return call
    return CallTrial(call, CallStatus.UNCHECKED, message=_TOO_COSTLY)
